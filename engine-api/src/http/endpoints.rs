//! A container's networks and ports, as they come in requests and go out in inspect and the list.

use std::collections::BTreeMap;

use bulkhead_vmm::network::Port;
use serde::Deserialize;
use serde_json::{Value, json};

use super::create::{is_set, refuse_if};
use super::request::decode;
use crate::containers::{Options, View, transport_name};
use crate::error::{Error, Result};
use crate::go_json::member;
use crate::networks::{Attachment, BRIDGE, NONE, Networks};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct EndpointConfig {
    #[serde(rename = "IPAMConfig")]
    ipam_config: IpamConfig,
    aliases: Vec<String>,
    links: Vec<String>,
    mac_address: String,
    driver_opts: BTreeMap<String, String>,
}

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
    let bytes = hex::decode(text.replace([':', '-'], ""))
        .ok()
        .and_then(|bytes| <[u8; 6]>::try_from(bytes).ok());
    match bytes.filter(|mac| mac[0] & 1 == 0 && *mac != [0; 6]) {
        None if !text.is_empty() => Err(Error::Invalid(format!(
            "invalid MacAddress {text:?}: it must be a unicast address"
        ))),
        mac => Ok(mac),
    }
}

pub fn show_mac(mac: [u8; 6]) -> String {
    mac.map(|byte| format!("{byte:02x}")).join(":")
}

pub fn attachment(network: &str, config: &Value) -> Result<Attachment> {
    let EndpointConfig {
        ipam_config,
        aliases,
        links,
        mac_address,
        driver_opts,
    } = decode(config)?;
    refuse_if(
        !ipam_config.ipv6.is_empty(),
        "IPv6Address",
        "its networks are IPv4 only",
    )?;
    refuse_if(
        !ipam_config.link_local.is_empty(),
        "LinkLocalIPs",
        "an interface has one address",
    )?;
    refuse_if(
        driver_opts
            .keys()
            .any(|key| key.starts_with("com.docker.network.")),
        "DriverOpts",
        "there is no bridge to apply them to",
    )?;
    let address = Some(&ipam_config.ipv4)
        .filter(|text| !text.is_empty())
        .map(|text| text.parse())
        .transpose();
    let address = address
        .map_err(|_| Error::Invalid(format!("invalid IPv4 address: {}", ipam_config.ipv4)))?;
    Ok(Attachment {
        network: network.to_owned(),
        aliases,
        links,
        address,
        mac: parse_mac(&mac_address)?,
        options: driver_opts,
        seat: None,
    })
}

/// The networks of a create request. That of `NetworkMode` is first, and takes the older top-level settings.
pub fn attachments(
    networks: &Networks,
    body: &Value,
    options: &Options,
) -> Result<Vec<Attachment>> {
    if member(body, "NetworkDisabled").is_some_and(is_set) {
        return Ok(vec![attachment(NONE, &Value::Null)?]);
    }
    let name_of = |given: &str| {
        networks
            .find(given)
            .map_or_else(|_| given.to_owned(), |network| network.spec.name.clone())
    };
    let given = member(body, "NetworkingConfig")
        .and_then(|config| member(config, "EndpointsConfig")?.as_object());
    let mut all = given
        .into_iter()
        .flatten()
        .map(|(network, config)| attachment(&name_of(network), config))
        .collect::<Result<Vec<_>>>()?;
    let is_default = ["", "default"].contains(&options.network_mode.as_str());
    let mode = if is_default {
        BRIDGE.to_owned()
    } else {
        name_of(&options.network_mode)
    };
    match all.iter().position(|attachment| attachment.network == mode) {
        Some(index) => all[..=index].rotate_right(1),
        None if is_default && !all.is_empty() => {}
        None => all.insert(0, attachment(&mode, &Value::Null)?),
    }
    let first = &mut all[0];
    first.mac = first.mac.or(parse_mac(
        member(body, "MacAddress")
            .and_then(Value::as_str)
            .unwrap_or_default(),
    )?);
    let links: Vec<_> = options
        .links
        .iter()
        .filter(|link| !first.links.contains(link))
        .cloned()
        .collect();
    first.links.extend(links);
    Ok(all)
}

fn endpoint(networks: &Networks, view: &View, attachment: &Attachment) -> Value {
    let (seat, names) = (attachment.seat.as_ref(), view.names_on(attachment));
    let interface = seat.map(|seat| &seat.interface);
    let or_null = |list: &[String]| (!list.is_empty()).then(|| list.to_vec());
    json!({
        "IPAMConfig": attachment.address.map(|address| json!({"IPv4Address": address})),
        "Links": or_null(&attachment.links),
        "Aliases": or_null(&attachment.aliases),
        "DNSNames": or_null(&names),
        "DriverOpts": (!attachment.options.is_empty()).then_some(&attachment.options),
        "NetworkID": networks.find(&attachment.network).map(|network| network.id.to_string()).unwrap_or_default(),
        "EndpointID": seat.map(|seat| seat.id.as_str()).unwrap_or_default(),
        "Gateway": interface.filter(|found| !found.internal).map(|found| found.gateway.to_string()).unwrap_or_default(),
        "IPAddress": interface.map(|found| found.address.to_string()).unwrap_or_default(),
        "IPPrefixLen": interface.map_or(0, |found| found.prefix),
        "MacAddress": interface.map(|found| found.mac).or(attachment.mac).map(show_mac).unwrap_or_default(),
        "IPv6Gateway": "", "GlobalIPv6Address": "", "GlobalIPv6PrefixLen": 0,
    })
}

pub fn by_network(networks: &Networks, view: &View) -> Value {
    view.attachments
        .iter()
        .map(|attachment| (&attachment.network, endpoint(networks, view, attachment)))
        .collect()
}

/// Each port of a running container, with where it is published.
fn ports(view: &View) -> BTreeMap<Port, Vec<std::net::SocketAddr>> {
    let mut ports: BTreeMap<_, Vec<_>> = view
        .exposed_ports()
        .filter(|_| view.status.is_active())
        .map(|port| (port, Vec::new()))
        .collect();
    view.published.iter().for_each(|published| {
        ports
            .entry(published.port)
            .or_default()
            .push(published.host)
    });
    ports
}

pub fn network_settings(networks: &Networks, view: &View) -> Value {
    let entry = |(port, hosts): (Port, Vec<std::net::SocketAddr>)| {
        let bindings: Vec<_> = hosts
            .iter()
            .map(|host| json!({"HostIp": host.ip(), "HostPort": host.port().to_string()}))
            .collect();
        (
            format!("{}/{}", port.number, transport_name(port)),
            (!bindings.is_empty()).then_some(bindings),
        )
    };
    let mut settings = json!({
        "Ports": ports(view).into_iter().map(entry).collect::<Value>(),
        "Networks": by_network(networks, view),
        "Bridge": "", "SandboxID": "", "SandboxKey": "", "HairpinMode": false,
    });
    // The default bridge's are also at the top, where older clients look.
    let bridge = view
        .attachments
        .iter()
        .find(|attachment| attachment.network == BRIDGE)
        .cloned()
        .unwrap_or_default();
    let bridge = endpoint(networks, view, &bridge);
    let fields = "EndpointID Gateway IPAddress IPPrefixLen MacAddress \
                  IPv6Gateway GlobalIPv6Address GlobalIPv6PrefixLen";
    for field in fields.split(' ') {
        settings[field] = bridge[field].clone();
    }
    settings
}

pub fn listed_ports(view: &View) -> Vec<Value> {
    let mut listed = Vec::new();
    for (port, hosts) in ports(view) {
        let (number, kind) = (port.number, transport_name(port));
        listed.extend(
            hosts
                .is_empty()
                .then(|| json!({"PrivatePort": number, "Type": kind})),
        );
        for (ip, public) in hosts.iter().map(|host| (host.ip(), host.port())) {
            listed
                .push(json!({"IP": ip, "PrivatePort": number, "PublicPort": public, "Type": kind}));
        }
    }
    listed
}
