//! The network routes.

use std::collections::BTreeMap;
use std::str::FromStr;

use hyper::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::create::{refuse_if, uses};
use super::request::{Request, decode};
use super::response::{self, Answer};
use super::{endpoints, format};
use crate::error::{Error, Result};
use crate::filters::Labels;
use crate::go_json::member;
use crate::networks::{AddressRequest, Addresses, Member, Network, NetworkSpec};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Creation {
    name: String,
    driver: String,
    scope: String,
    internal: bool,
    attachable: bool,
    labels: Labels,
    options: BTreeMap<String, String>,
    #[serde(rename = "IPAM")]
    ipam: Ipam,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Ipam {
    driver: String,
    config: Vec<Pool>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Pool {
    subnet: String,
    gateway: String,
    #[serde(rename = "IPRange")]
    range: String,
    auxiliary_addresses: BTreeMap<String, String>,
}

fn ipv4<T: FromStr>(field: &str, text: &str) -> Result<Option<T>> {
    let parsed = (!text.is_empty()).then(|| text.parse()).transpose();
    parsed.map_err(|_| {
        Error::Invalid(format!(
            "invalid {field} {text:?}: Bulkhead's networks are IPv4 only"
        ))
    })
}

/// Returns the warning. As on Docker, options that are not the bridge driver's are only kept.
fn screen_options(options: &BTreeMap<String, String>) -> Result<String> {
    let mut discarded = Vec::new();
    for (key, value) in options {
        match (key.strip_prefix("com.docker.network."), value.as_str()) {
            (None, _)
            | (Some("bridge.enable_icc" | "bridge.enable_ip_masquerade"), "true")
            | (Some("bridge.host_binding_ipv4"), "0.0.0.0") => {}
            // Packets end at the gateway, so the host's path never sees their size.
            (Some("driver.mtu" | "bridge.name"), _) => {
                discarded.push(format!("{key} has no effect in Bulkhead"))
            }
            _ => refuse_if(true, key, "there is no bridge to apply it to")?,
        }
    }
    Ok(discarded.join("; "))
}

pub async fn create(mut request: Request) -> Result<Answer> {
    let body = request.json().await?;
    let Creation {
        name,
        driver,
        scope,
        internal,
        attachable,
        labels,
        options,
        mut ipam,
    } = decode(&body)?;
    refuse_if(
        !["", "bridge"].contains(&driver.as_str()),
        &format!("the Driver {driver:?}"),
        "use bridge",
    )?;
    refuse_if(
        !["", "default"].contains(&ipam.driver.as_str()),
        "this IPAM Driver",
        "use default",
    )?;
    refuse_if(
        ipam.config.len() > 1,
        "several subnets in IPAM",
        "a network has one",
    )?;
    refuse_if(
        uses(&body, "EnableIPv6"),
        "EnableIPv6",
        "its networks are IPv4 only",
    )?;
    let is_swarms = uses(&body, "Ingress")
        || uses(&body, "ConfigOnly")
        || member(&body, "ConfigFrom").is_some_and(|from| uses(from, "Network"));
    refuse_if(
        is_swarms || !["", "local"].contains(&scope.as_str()),
        "Ingress, ConfigOnly, ConfigFrom or this Scope",
        "there is no swarm",
    )?;
    let (warning, pool) = (
        screen_options(&options)?,
        ipam.config.pop().unwrap_or_default(),
    );
    let reserved = pool.auxiliary_addresses.iter().filter_map(|(name, text)| {
        Some(
            ipv4("address", text)
                .transpose()?
                .map(|address| (name.clone(), address)),
        )
    });
    let addresses = AddressRequest {
        subnet: ipv4("Subnet", &pool.subnet)?,
        gateway: ipv4("Gateway", &pool.gateway)?,
        range: ipv4("IPRange", &pool.range)?,
        reserved: reserved.collect::<Result<_>>()?,
    };
    let network = request.engine.networks.create(
        NetworkSpec {
            name,
            internal,
            attachable,
            labels,
            options,
        },
        addresses,
    )?;
    request.engine.containers.refresh_gateways();
    Ok(response::json_with(
        StatusCode::CREATED,
        &json!({"Id": network.id, "Warning": warning}),
    ))
}

fn render_pool(addresses: &Addresses) -> Value {
    let mut pool = json!({"Subnet": addresses.subnet, "Gateway": addresses.gateway});
    if let Some(range) = addresses.range {
        pool["IPRange"] = json!(range);
    }
    if !addresses.reserved.is_empty() {
        pool["AuxiliaryAddresses"] = json!(addresses.reserved);
    }
    pool
}

fn render(network: &Network, members: &[Member]) -> Value {
    let member = |Member {
                      container,
                      container_name,
                      seat,
                      ..
                  }: &Member| {
        let details = json!({
            "Name": container_name,
            "EndpointID": seat.id,
            "MacAddress": endpoints::show_mac(seat.interface.mac),
            "IPv4Address": format!("{}/{}", seat.interface.address, seat.interface.prefix),
            "IPv6Address": "",
        });
        (container.to_string(), details)
    };
    let pools: Value = network.addresses.iter().map(render_pool).collect();
    json!({
        "Name": network.spec.name,
        "Id": network.id,
        "Created": format::time(Some(network.created)),
        "Scope": "local",
        "Driver": network.driver(),
        "IPAM": {"Driver": "default", "Options": null, "Config": pools},
        "Internal": network.spec.internal,
        "Attachable": network.spec.attachable,
        "Containers": members.iter().map(member).collect::<Value>(),
        "Options": network.spec.options,
        "Labels": network.spec.labels,
        "EnableIPv6": false, "Ingress": false, "ConfigOnly": false, "ConfigFrom": {"Network": ""},
    })
}

pub async fn list(request: Request) -> Result<Answer> {
    Ok(response::json(
        &request
            .engine
            .networks
            .list(&request.filters()?)?
            .iter()
            .map(|network| render(network, &[]))
            .collect(),
    ))
}

pub async fn inspect(request: Request) -> Result<Answer> {
    let network = request.engine.networks.find(&request.name)?;
    Ok(response::json(&render(
        &network,
        &request.engine.networks.members(&network.id),
    )))
}

pub async fn remove(request: Request) -> Result<Answer> {
    request.engine.networks.remove(&request.name)?;
    request.engine.containers.refresh_gateways();
    Ok(response::empty(StatusCode::NO_CONTENT))
}

pub async fn prune(request: Request) -> Result<Answer> {
    let removed = request.engine.networks.prune(&request.filters()?)?;
    request.engine.containers.refresh_gateways();
    Ok(response::json(&json!({"NetworksDeleted": removed})))
}

fn container_in(body: &Value) -> &str {
    member(body, "Container")
        .and_then(Value::as_str)
        .unwrap_or_default()
}

pub async fn connect(mut request: Request) -> Result<Answer> {
    let (body, network) = (
        request.json().await?,
        request.engine.networks.find(&request.name)?,
    );
    let attachment = endpoints::attachment(
        &network.spec.name,
        member(&body, "EndpointConfig").unwrap_or(&Value::Null),
    )?;
    request
        .engine
        .containers
        .find(container_in(&body))?
        .connect(attachment)
        .await?;
    Ok(response::empty(StatusCode::OK))
}

/// A stopped container may still name a network that has been removed.
pub async fn disconnect(mut request: Request) -> Result<Answer> {
    let body = request.json().await?;
    let container = request.engine.containers.find(container_in(&body))?;
    let is_named = container
        .view()
        .attachments
        .iter()
        .any(|attachment| attachment.network == request.name);
    let name = if is_named {
        request.name
    } else {
        request
            .engine
            .networks
            .find(&request.name)?
            .spec
            .name
            .clone()
    };
    container.disconnect(name).await?;
    Ok(response::empty(StatusCode::OK))
}
