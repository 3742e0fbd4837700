//! The routes of `docker network`.

use std::collections::BTreeMap;

use bollard_stubs::models::{
    self, ConfigReference, IpamConfig, NetworkContainer, NetworkCreateResponse,
    NetworkPruneResponse,
};
use hyper::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::endpoints::parse_address;
use super::models::{non_empty_map, string_map};
use super::request::{Request, decode};
use super::response::{self, Answer};
use super::unsupported::{is_used, unsupported};
use super::{endpoints, format};
use crate::error::Result;
use crate::filters::Labels;
use crate::go_json::member;
use crate::networks::{AddressRequest, Addresses, Member, Network, NetworkSpec, SubnetRequest};

/// The driver option that older clients set in place of `EnableIPv6`.
const ENABLE_IPV6_OPTION: &str = "com.docker.network.enable_ipv6";

/// The body of a request to create a network.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct CreateOptions {
    name: String,
    driver: String,
    scope: String,
    internal: bool,
    attachable: bool,
    #[serde(rename = "EnableIPv6")]
    enable_ipv6: bool,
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

fn parse_pool(pool: Pool) -> Result<AddressRequest> {
    let mut addresses = AddressRequest {
        subnet: parse_address("Subnet", &pool.subnet)?,
        gateway: parse_address("Gateway", &pool.gateway)?,
        range: parse_address("IPRange", &pool.range)?,
        reserved: BTreeMap::new(),
    };
    for (name, text) in pool.auxiliary_addresses {
        if let Some(address) = parse_address("address", &text)? {
            addresses.reserved.insert(name, address);
        }
    }
    Ok(addresses)
}

/// Sorts a request's pools by their family. A network always has IPv4, and IPv6 if `has_ipv6`.
fn parse_subnets(
    pools: Vec<Pool>,
    has_ipv6: bool,
    warnings: &mut Vec<String>,
) -> Result<SubnetRequest> {
    let mut subnets = SubnetRequest::default();
    for pool in pools {
        let request = parse_pool(pool)?;
        let is_ipv6 = request.subnet.is_some_and(|subnet| subnet.addr().is_ipv6());
        let family = if is_ipv6 {
            &mut subnets.ipv6
        } else {
            &mut subnets.ipv4
        };
        if family.replace(request).is_some() {
            return Err(unsupported(
                "several subnets of one family in IPAM",
                "a network has one of each",
            ));
        }
    }
    subnets.ipv4.get_or_insert_default();
    if has_ipv6 {
        subnets.ipv6.get_or_insert_default();
    } else if let Some(request) = subnets.ipv6.take() {
        subnets.unused = request.subnet;
        warnings.push(
            "the IPv6 subnet has no effect without EnableIPv6, and nor has an address in it"
                .to_owned(),
        );
    }
    Ok(subnets)
}

/// Refuses every kind of network but a local bridge that has IPv4. `wanted` was decoded from `body`.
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

    if member(body, "EnableIPv4") == Some(&Value::Bool(false)) {
        return Err(unsupported(
            "EnableIPv4=false",
            "every network has IPv4, and may have IPv6 beside it",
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

/// Refuses the bridge driver's options that would change something, and returns warnings about those that cannot
/// matter. As on Docker, options that are not the bridge driver's are only stored.
fn check_driver_options(options: &BTreeMap<String, String>) -> Result<Vec<String>> {
    let mut warnings = Vec::new();
    for (key, value) in options {
        let Some(option) = key.strip_prefix("com.docker.network.") else {
            continue;
        };
        match (option, value.as_str()) {
            // These are the defaults.
            ("bridge.enable_icc" | "bridge.enable_ip_masquerade", "true")
            | ("bridge.host_binding_ipv4", "0.0.0.0")
            | ("bridge.gateway_mode_ipv4" | "bridge.gateway_mode_ipv6", "nat") => {}
            ("enable_ipv6", "true" | "false") => {}
            // Packets end at the gateway, so the host has no interface to name and never sees their size.
            ("driver.mtu" | "bridge.name", _) => {
                warnings.push(format!("{key} has no effect in Bulkhead"));
            }
            _ => return Err(unsupported(key, "there is no bridge to apply it to")),
        }
    }
    Ok(warnings)
}

/// Handles `POST /networks/create`.
pub async fn create(mut request: Request) -> Result<Answer> {
    let body = request.json().await?;
    let wanted: CreateOptions = decode(&body)?;
    check_supported(&wanted, &body)?;
    let mut warnings = check_driver_options(&wanted.options)?;
    let has_ipv6 = wanted.enable_ipv6
        || wanted
            .options
            .get(ENABLE_IPV6_OPTION)
            .is_some_and(|value| value == "true");
    let subnets = parse_subnets(wanted.ipam.config, has_ipv6, &mut warnings)?;
    let spec = NetworkSpec {
        name: wanted.name,
        internal: wanted.internal,
        attachable: wanted.attachable,
        labels: wanted.labels,
        options: wanted.options,
    };
    let network = request.engine.networks.create(spec, subnets)?;
    request.engine.containers.refresh_gateways();
    Ok(response::json_with(
        StatusCode::CREATED,
        &NetworkCreateResponse {
            id: network.id.to_string(),
            warning: warnings.join("; "),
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
    let interface = Some(&member.endpoint.interface).filter(|own| !own.is_on_host_network());
    let ipv4 = interface.map(|own| format!("{}/{}", own.address, own.prefix));
    let ipv6 = interface
        .and_then(|own| own.ipv6)
        .map(|own| format!("{}/{}", own.address, own.prefix));
    NetworkContainer {
        name: Some(member.container_name.clone()),
        endpoint_id: Some(member.endpoint.id.to_string()),
        mac_address: Some(
            interface
                .map(|own| format::mac_address(own.mac))
                .unwrap_or_default(),
        ),
        ipv4_address: Some(ipv4.unwrap_or_default()),
        ipv6_address: Some(ipv6.unwrap_or_default()),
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
            enable_ipv6: Some(network.ipv6.is_some()),
            ingress: Some(false),
            config_only: Some(false),
            config_from: Some(ConfigReference {
                network: Some(String::new()),
            }),
            ..Default::default()
        },
        ipam: IpamDetails {
            driver: "default",
            config: network.all_addresses().map(render_pool).collect(),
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
