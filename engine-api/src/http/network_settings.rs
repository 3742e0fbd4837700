//! A container's networks and ports, as `docker inspect` and `docker ps` show them.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;

use bollard_stubs::models::{self, EndpointIpamConfig, PortBinding, PortMap, PortTypeEnum};
use bulkhead_vmm::network::{Port, Transport};
use serde::Serialize;

use super::format;
use super::models::{non_empty, non_empty_map};
use crate::containers::{View, transport_name};
use crate::networks::{Attachment, BRIDGE, Networks};

/// A container's place on one network. The fields beside the model are `null` when they are empty.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Endpoint {
    #[serde(flatten)]
    model: models::EndpointSettings,
    #[serde(rename = "IPAMConfig")]
    ipam_config: Option<EndpointIpamConfig>,
    links: Option<Vec<String>>,
    aliases: Option<Vec<String>>,
    #[serde(rename = "DNSNames")]
    dns_names: Option<Vec<String>>,
    driver_opts: Option<HashMap<String, String>>,
}

/// A container's endpoints by the name of their network, which is all of `NetworkSettings` in the list of containers.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Endpoints {
    networks: BTreeMap<String, Endpoint>,
}

/// The `NetworkSettings` of `docker inspect`.
#[derive(Serialize)]
pub struct NetworkSettings {
    #[serde(flatten)]
    model: models::NetworkSettings,
    #[serde(flatten)]
    endpoints: Endpoints,
}

/// Renders an endpoint's ids and addresses. Those that it has only while its container runs are otherwise empty.
fn addresses(networks: &Networks, attachment: &Attachment) -> models::EndpointSettings {
    let endpoint = attachment.endpoint.as_ref();
    let interface =
        (endpoint.map(|endpoint| &endpoint.interface)).filter(|own| !own.is_on_host_network());
    let ipv6 = interface.and_then(|interface| interface.ipv6);
    // A stopped container may name a network that has been removed.
    let network_id = networks
        .find(&attachment.network)
        .map(|network| network.id.to_string());
    let gateway = interface
        .filter(|interface| !interface.internal)
        .map(|interface| interface.gateway.to_string());
    let ipv6_gateway = ipv6.filter(|_| gateway.is_some());
    let address = interface.map(|interface| interface.address.to_string());
    let mac = interface.map(|interface| interface.mac).or(attachment.mac);
    models::EndpointSettings {
        network_id: Some(network_id.unwrap_or_default()),
        endpoint_id: Some(
            endpoint
                .map(|endpoint| endpoint.id.to_string())
                .unwrap_or_default(),
        ),
        gateway: Some(gateway.unwrap_or_default()),
        ip_address: Some(address.unwrap_or_default()),
        ip_prefix_len: Some(interface.map_or(0, |interface| interface.prefix.into())),
        mac_address: Some(mac.map(format::mac_address).unwrap_or_default()),
        gw_priority: Some(attachment.gateway_priority),
        ipv6_gateway: Some(
            ipv6_gateway
                .map(|ipv6| ipv6.gateway.to_string())
                .unwrap_or_default(),
        ),
        global_ipv6_address: Some(
            ipv6.map(|ipv6| ipv6.address.to_string())
                .unwrap_or_default(),
        ),
        global_ipv6_prefix_len: Some(ipv6.map_or(0, |ipv6| ipv6.prefix.into())),
        ..Default::default()
    }
}

fn endpoint(networks: &Networks, view: &View, attachment: &Attachment) -> Endpoint {
    let chosen = EndpointIpamConfig {
        ipv4_address: attachment.address.map(|address| address.to_string()),
        ipv6_address: attachment.ipv6_address.map(|address| address.to_string()),
        link_local_ips: non_empty(
            attachment
                .link_local
                .iter()
                .map(ToString::to_string)
                .collect(),
        ),
    };
    Endpoint {
        model: addresses(networks, attachment),
        ipam_config: Some(chosen).filter(|chosen| *chosen != EndpointIpamConfig::default()),
        links: non_empty(attachment.links.clone()).filter(|_| attachment.network != BRIDGE),
        aliases: non_empty(attachment.aliases.clone()),
        dns_names: non_empty(view.names_on(attachment)),
        driver_opts: non_empty_map(&attachment.options),
    }
}

/// Renders the container's endpoint on each of its networks.
pub fn endpoints(networks: &Networks, view: &View) -> Endpoints {
    let mut by_network = BTreeMap::new();
    for attachment in &view.attachments {
        by_network.insert(
            attachment.network.clone(),
            endpoint(networks, view, attachment),
        );
    }
    Endpoints {
        networks: by_network,
    }
}

/// Returns each port of a running container, with the host's addresses on which it is published.
fn ports(view: &View) -> BTreeMap<Port, Vec<SocketAddr>> {
    let mut ports: BTreeMap<_, Vec<_>> = BTreeMap::new();
    if view.status.is_active() && !view.is_on_host_network() && !view.joins_network() {
        ports.extend(view.exposed_ports().map(|port| (port, Vec::new())));
    }
    for published in &view.published {
        ports
            .entry(published.port)
            .or_default()
            .push(published.host);
    }
    ports
}

/// Renders the ports for `docker inspect`, where one that is exposed but not published is `null`.
fn port_map(view: &View) -> PortMap {
    let binding = |host: &SocketAddr| PortBinding {
        host_ip: Some(host.ip().to_string()),
        host_port: Some(host.port().to_string()),
    };
    let mut map = PortMap::new();
    for (port, hosts) in ports(view) {
        let key = format!("{}/{}", port.number, transport_name(port));
        map.insert(key, non_empty(hosts.iter().map(binding).collect()));
    }
    map
}

/// Renders the ports for `docker ps`: an entry for each address on which a port is published, or one without an address.
pub fn port_list(view: &View) -> Vec<models::Port> {
    let mut list = Vec::new();
    for (port, hosts) in ports(view) {
        let entry = |host: Option<&SocketAddr>| models::Port {
            ip: host.map(|host| host.ip().to_string()),
            public_port: host.map(SocketAddr::port),
            private_port: port.number,
            typ: Some(match port.transport {
                Transport::Tcp => PortTypeEnum::TCP,
                Transport::Udp => PortTypeEnum::UDP,
            }),
        };
        if hosts.is_empty() {
            list.push(entry(None));
        }
        list.extend(hosts.iter().map(|host| entry(Some(host))));
    }
    list
}

/// Renders the `NetworkSettings` of `docker inspect`.
pub fn network_settings(networks: &Networks, view: &View) -> NetworkSettings {
    // The addresses on the default bridge are repeated at the top level, where older clients look for them.
    let unattached = Attachment::default();
    let on_bridge = view
        .attachments
        .iter()
        .find(|attachment| attachment.network == BRIDGE);
    let bridge = addresses(networks, on_bridge.unwrap_or(&unattached));
    NetworkSettings {
        model: models::NetworkSettings {
            ports: Some(port_map(view)),
            bridge: Some(String::new()),
            sandbox_id: Some(String::new()),
            sandbox_key: Some(String::new()),
            hairpin_mode: Some(false),
            endpoint_id: bridge.endpoint_id,
            gateway: bridge.gateway,
            ip_address: bridge.ip_address,
            ip_prefix_len: bridge.ip_prefix_len,
            mac_address: bridge.mac_address,
            ipv6_gateway: bridge.ipv6_gateway,
            global_ipv6_address: bridge.global_ipv6_address,
            global_ipv6_prefix_len: bridge.global_ipv6_prefix_len,
            ..Default::default()
        },
        endpoints: endpoints(networks, view),
    }
}
