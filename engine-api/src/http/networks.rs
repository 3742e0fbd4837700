//! The routes of `docker network`.

use std::collections::BTreeMap;
use std::str::FromStr;

use bollard_stubs::models::{
    self, ConfigReference, IpamConfig, NetworkContainer, NetworkCreateResponse,
    NetworkPruneResponse,
};
use hyper::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::models::{non_empty_map, string_map};
use super::request::{Request, decode};
use super::response::{self, Answer};
use super::unsupported::{is_used, refuse_field, unsupported};
use super::{endpoints, format};
use crate::error::{Error, Result};
use crate::filters::Labels;
use crate::go_json::member;
use crate::networks::{AddressRequest, Addresses, Member, Network, NetworkSpec};

/// The body of a request to create a network.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct CreateOptions {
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

/// The IP address management that a request asks for.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Ipam {
    driver: String,
    config: Vec<Pool>,
}

/// One subnet in a request. What is left empty is chosen by the daemon.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Pool {
    subnet: String,
    gateway: String,
    #[serde(rename = "IPRange")]
    range: String,
    auxiliary_addresses: BTreeMap<String, String>,
}

/// One network, in the list or on its own.
#[derive(Serialize)]
struct NetworkDetails {
    #[serde(flatten)]
    model: models::Network,
    #[serde(rename = "IPAM")]
    ipam: IpamDetails,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct IpamDetails {
    driver: &'static str,
    config: Vec<IpamConfig>,
    /// This is always `null`.
    options: (),
}

/// Parses an address or a subnet. Empty text is none.
fn parse_ipv4<T: FromStr>(field: &str, text: &str) -> Result<Option<T>> {
    if text.is_empty() {
        return Ok(None);
    }
    text.parse().map(Some).map_err(|_| {
        Error::Invalid(format!(
            "invalid {field} {text:?}: Bulkhead's networks are IPv4 only"
        ))
    })
}

fn parse_pool(pool: Pool) -> Result<AddressRequest> {
    let mut addresses = AddressRequest {
        subnet: parse_ipv4("Subnet", &pool.subnet)?,
        gateway: parse_ipv4("Gateway", &pool.gateway)?,
        range: parse_ipv4("IPRange", &pool.range)?,
        reserved: BTreeMap::new(),
    };
    for (name, text) in pool.auxiliary_addresses {
        if let Some(address) = parse_ipv4("address", &text)? {
            addresses.reserved.insert(name, address);
        }
    }
    Ok(addresses)
}

/// Refuses every kind of network but a local bridge with one IPv4 subnet. `wanted` was decoded from `body`.
fn check_supported(wanted: &CreateOptions, body: &Value) -> Result<()> {
    if !["", "bridge"].contains(&wanted.driver.as_str()) {
        return Err(unsupported(
            &format!("the Driver {:?}", wanted.driver),
            "use bridge",
        ));
    }
    if !["", "default"].contains(&wanted.ipam.driver.as_str()) {
        return Err(unsupported("this IPAM Driver", "use default"));
    }
    if wanted.ipam.config.len() > 1 {
        return Err(unsupported("several subnets in IPAM", "a network has one"));
    }
    refuse_field(body, "EnableIPv6", "its networks are IPv4 only")?;
    if member(body, "EnableIPv4") == Some(&Value::Bool(false)) {
        return Err(unsupported(
            "EnableIPv4=false",
            "its networks are IPv4 only",
        ));
    }
    let needs_swarm = is_used(body, "Ingress")
        || is_used(body, "ConfigOnly")
        || member(body, "ConfigFrom").is_some_and(|from| is_used(from, "Network"))
        || !["", "local"].contains(&wanted.scope.as_str());
    if needs_swarm {
        return Err(unsupported(
            "Ingress, ConfigOnly, ConfigFrom or this Scope",
            "there is no swarm",
        ));
    }
    Ok(())
}

/// Refuses the bridge driver's options that would change something, and returns a warning about those that cannot
/// matter. As on Docker, options that are not the bridge driver's are only stored.
fn check_driver_options(options: &BTreeMap<String, String>) -> Result<String> {
    let mut warnings = Vec::new();
    for (key, value) in options {
        let Some(option) = key.strip_prefix("com.docker.network.") else {
            continue;
        };
        match (option, value.as_str()) {
            // These are the defaults.
            ("bridge.enable_icc" | "bridge.enable_ip_masquerade", "true")
            | ("bridge.host_binding_ipv4", "0.0.0.0") => {}
            // Packets end at the gateway, so the host has no interface to name and never sees their size.
            ("driver.mtu" | "bridge.name", _) => {
                warnings.push(format!("{key} has no effect in Bulkhead"));
            }
            _ => return Err(unsupported(key, "there is no bridge to apply it to")),
        }
    }
    Ok(warnings.join("; "))
}

/// Handles `POST /networks/create`.
pub async fn create(mut request: Request) -> Result<Answer> {
    let body = request.json().await?;
    let mut wanted: CreateOptions = decode(&body)?;
    check_supported(&wanted, &body)?;
    let warning = check_driver_options(&wanted.options)?;
    let addresses = parse_pool(wanted.ipam.config.pop().unwrap_or_default())?;
    let spec = NetworkSpec {
        name: wanted.name,
        internal: wanted.internal,
        attachable: wanted.attachable,
        labels: wanted.labels,
        options: wanted.options,
    };
    let network = request.engine.networks.create(spec, addresses)?;
    request.engine.containers.refresh_gateways();
    Ok(response::json_with(
        StatusCode::CREATED,
        &NetworkCreateResponse {
            id: network.id.to_string(),
            warning,
        },
    ))
}

fn render_pool(addresses: &Addresses) -> IpamConfig {
    IpamConfig {
        subnet: Some(addresses.subnet.to_string()),
        gateway: Some(addresses.gateway.to_string()),
        ip_range: addresses.range.map(|range| range.to_string()),
        auxiliary_addresses: non_empty_map(&addresses.reserved),
    }
}

fn render_member(member: &Member) -> NetworkContainer {
    let interface = &member.endpoint.interface;
    NetworkContainer {
        name: Some(member.container_name.clone()),
        endpoint_id: Some(member.endpoint.id.to_string()),
        mac_address: Some(format::mac_address(interface.mac)),
        ipv4_address: Some(format!("{}/{}", interface.address, interface.prefix)),
        ipv6_address: Some(String::new()),
    }
}

fn render(network: &Network, members: &[Member]) -> NetworkDetails {
    let containers = members
        .iter()
        .map(|member| (member.container.to_string(), render_member(member)));
    NetworkDetails {
        model: models::Network {
            name: Some(network.spec.name.clone()),
            id: Some(network.id.to_string()),
            created: Some(format::time(Some(network.created))),
            scope: Some("local".to_owned()),
            driver: Some(network.driver().to_owned()),
            internal: Some(network.spec.internal),
            attachable: Some(network.spec.attachable),
            containers: Some(containers.collect()),
            options: Some(string_map(&network.spec.options)),
            labels: Some(string_map(&network.spec.labels)),
            enable_ipv4: Some(true),
            enable_ipv6: Some(false),
            ingress: Some(false),
            config_only: Some(false),
            config_from: Some(ConfigReference {
                network: Some(String::new()),
            }),
            ..Default::default()
        },
        ipam: IpamDetails {
            driver: "default",
            config: network.addresses.iter().map(render_pool).collect(),
            options: (),
        },
    }
}

/// Handles `GET /networks`. As on Docker, the list leaves out each network's containers.
pub async fn list(request: Request) -> Result<Answer> {
    let found = request.engine.networks.list(&request.filters()?)?;
    let rendered: Vec<_> = found.iter().map(|network| render(network, &[])).collect();
    Ok(response::json(&rendered))
}

/// Handles `GET /networks/{name}`.
pub async fn inspect(request: Request) -> Result<Answer> {
    let network = request.engine.networks.find(&request.name)?;
    let members = request.engine.networks.members(&network.id);
    Ok(response::json(&render(&network, &members)))
}

/// Handles `DELETE /networks/{name}`.
pub async fn remove(request: Request) -> Result<Answer> {
    request.engine.networks.remove(&request.name)?;
    request.engine.containers.refresh_gateways();
    Ok(response::empty(StatusCode::NO_CONTENT))
}

/// Handles `POST /networks/prune`.
pub async fn prune(request: Request) -> Result<Answer> {
    let removed = request.engine.networks.prune(&request.filters()?)?;
    request.engine.containers.refresh_gateways();
    Ok(response::json(&NetworkPruneResponse {
        networks_deleted: Some(removed),
    }))
}

fn container_in(body: &Value) -> &str {
    member(body, "Container")
        .and_then(Value::as_str)
        .unwrap_or_default()
}

/// Handles `POST /networks/{name}/connect`.
pub async fn connect(mut request: Request) -> Result<Answer> {
    let body = request.json().await?;
    let network = request.engine.networks.find(&request.name)?;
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

/// Handles `POST /networks/{name}/disconnect`. The container's own list is tried first, because a stopped container may
/// still name a network that has been removed.
pub async fn disconnect(mut request: Request) -> Result<Answer> {
    let body = request.json().await?;
    let container = request.engine.containers.find(container_in(&body))?;
    let is_attached_by_name = container
        .view()
        .attachments
        .iter()
        .any(|attachment| attachment.network == request.name);
    let name = if is_attached_by_name {
        request.name
    } else {
        let network = request.engine.networks.find(&request.name)?;
        network.spec.name.clone()
    };
    container.disconnect(name).await?;
    Ok(response::empty(StatusCode::OK))
}
