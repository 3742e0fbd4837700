//! Parses the networks that a request attaches a container to. Docker calls a container's place on one network an
//! endpoint. `network_settings` renders them.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::str::FromStr;

use bulkhead_protocol::is_link_local;
use serde::Deserialize;
use serde_json::Value;

use super::request::decode;
use super::unsupported::{is_used, unsupported};
use crate::containers::{Options, owner_in};
use crate::error::{Error, Result};
use crate::go_json::member;
use crate::networks::{Attachment, BRIDGE, NONE, Networks};

/// The bit of a MAC address's first byte that makes it a group's address.
const MULTICAST_BIT: u8 = 1;
const MAX_LINK_LOCAL_ADDRESSES: usize = 32;

/// The settings of one endpoint in a request.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct EndpointConfig {
    #[serde(rename = "IPAMConfig")]
    ipam_config: IpamConfig,
    aliases: Vec<String>,
    links: Vec<String>,
    mac_address: String,
    gw_priority: i64,
    driver_opts: BTreeMap<String, String>,
}

/// The addresses that a request chooses for an endpoint.
#[derive(Default, Deserialize)]
#[serde(default)]
struct IpamConfig {
    #[serde(rename = "IPv4Address")]
    ipv4: String,
    #[serde(rename = "IPv6Address")]
    ipv6: String,
    #[serde(rename = "LinkLocalIPs")]
    link_local: Vec<String>,
}

fn parse_mac(text: &str) -> Result<Option<[u8; 6]>> {
    if text.is_empty() {
        return Ok(None);
    }
    let mut mac = [0; 6];
    let is_well_formed = hex::decode_to_slice(text.replace([':', '-'], ""), &mut mac).is_ok();
    if !is_well_formed || mac[0] & MULTICAST_BIT != 0 || mac == [0; 6] {
        return Err(Error::Invalid(format!(
            "invalid MacAddress {text:?}: it must be a unicast address"
        )));
    }
    Ok(Some(mac))
}

/// Parses an address, or a subnet. Empty text is none.
pub fn parse_address<T: FromStr>(field: &str, text: &str) -> Result<Option<T>> {
    let parsed = (!text.is_empty()).then(|| text.parse()).transpose();
    parsed.map_err(|_| Error::Invalid(format!("invalid {field}: {text}")))
}

fn parse_link_local(texts: &[String]) -> Result<Vec<IpAddr>> {
    if texts.len() > MAX_LINK_LOCAL_ADDRESSES {
        return Err(Error::Invalid(format!(
            "LinkLocalIPs is over the limit of {MAX_LINK_LOCAL_ADDRESSES}"
        )));
    }
    let parse = |text: &String| {
        let address = text.parse().ok().filter(|address| is_link_local(*address));
        address.ok_or_else(|| Error::Invalid(format!("invalid link-local IP address: {text}")))
    };
    texts.iter().map(parse).collect()
}

/// Parses the settings of an endpoint on `network`. A `config` of null gives the defaults.
pub fn attachment(network: &str, config: &Value) -> Result<Attachment> {
    let config: EndpointConfig = decode(config)?;

    if let Some(key) = config
        .driver_opts
        .keys()
        .find(|key| key.starts_with("com.docker.network."))
    {
        let reason = if key.ends_with(".sysctls") {
            "use --sysctl, with the interface's name"
        } else {
            "there is no bridge to apply it to"
        };
        return Err(unsupported(&format!("{key} in DriverOpts"), reason));
    }
    Ok(Attachment {
        network: network.to_owned(),
        aliases: config.aliases,
        links: config.links,
        address: parse_address("IPv4 address", &config.ipam_config.ipv4)?,
        ipv6_address: parse_address("IPv6 address", &config.ipam_config.ipv6)?,
        link_local: parse_link_local(&config.ipam_config.link_local)?,
        mac: parse_mac(&config.mac_address)?,
        options: config.driver_opts,
        gateway_priority: config.gw_priority,
        endpoint: None,
    })
}

/// Parses the networks in the `body` of a create request. The list starts with the network that `NetworkMode` names, and
/// is empty if that names a container.
pub fn attachments(
    networks: &Networks,
    body: &Value,
    options: &Options,
) -> Result<Vec<Attachment>> {
    if is_used(body, "NetworkDisabled") && owner_in(&options.network_mode).is_none() {
        return Ok(vec![attachment(NONE, &Value::Null)?]);
    }
    // A network may be given by its id. One that is not found keeps the name that it was given by.
    let name_of = |given: &str| match networks.find(given) {
        Ok(network) => network.spec.name.clone(),
        Err(_) => given.to_owned(),
    };
    let endpoints = member(body, "NetworkingConfig")
        .and_then(|config| member(config, "EndpointsConfig")?.as_object());
    let mut all = Vec::new();
    for (network, config) in endpoints.into_iter().flatten() {
        all.push(attachment(&name_of(network), config)?);
    }

    let is_default_mode = ["", "default"].contains(&options.network_mode.as_str());
    let primary = if is_default_mode {
        BRIDGE.to_owned()
    } else {
        name_of(&options.network_mode)
    };
    match all
        .iter()
        .position(|attachment| attachment.network == primary)
    {
        Some(index) => all[..=index].rotate_right(1),
        // The default bridge is only for a container that names no network at all.
        None if is_default_mode && !all.is_empty() => {}
        None => all.insert(0, attachment(&primary, &Value::Null)?),
    }
    apply_legacy_settings(&mut all[0], body, options)?;
    if owner_in(&options.network_mode).is_some() && all.remove(0).mac.is_some() {
        return Err(Error::invalid(
            "conflicting options: mac-address and the network mode",
        ));
    }
    Ok(all)
}

/// Gives the first endpoint the MAC address and the links that older clients set for the container as a whole.
fn apply_legacy_settings(first: &mut Attachment, body: &Value, options: &Options) -> Result<()> {
    let mac = member(body, "MacAddress").and_then(Value::as_str);
    first.mac = first.mac.or(parse_mac(mac.unwrap_or_default())?);
    let links: Vec<_> = options
        .links
        .iter()
        .filter(|link| !first.links.contains(link))
        .cloned()
        .collect();
    first.links.extend(links);
    Ok(())
}
