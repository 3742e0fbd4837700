//! Where a guest's traffic may go.

use std::net::Ipv4Addr;

use bulkhead_protocol::Interface;
use ipnet::Ipv4Net;

use crate::egress::is_ordinary;
use crate::network::Settings;

pub fn subnet(interface: &Interface) -> Ipv4Net {
    Ipv4Net::new(interface.address, interface.prefix).unwrap_or_else(|_| interface.address.into())
}

/// The address that the host dials when the guest, from `interface`, asks for `wanted`.
pub fn destination(
    settings: &Settings,
    interface: &Interface,
    wanted: Ipv4Addr,
) -> Option<Ipv4Addr> {
    let is_gateway = settings
        .subnets
        .iter()
        .any(|subnet| subnet.hosts().next() == Some(wanted))
        || wanted == interface.gateway;
    let is_engines = || {
        settings
            .subnets
            .iter()
            .any(|subnet| subnet.contains(&wanted))
            || subnet(interface).contains(&wanted)
    };
    let address = match () {
        () if interface.internal => None,
        () if is_gateway => settings.host,
        () if is_engines() => None,
        () => Some(wanted),
    };
    address.filter(|address| is_ordinary(*address))
}

/// The address that a client of a published port appears to have. One that the guest could not answer, or would take
/// for a neighbour's, appears as the gateway.
pub fn apparent_source(
    settings: &Settings,
    interface: &Interface,
    client: std::net::IpAddr,
) -> Ipv4Addr {
    match client.to_canonical() {
        std::net::IpAddr::V4(client)
            if destination(settings, interface, client) == Some(client) =>
        {
            client
        }
        _ => interface.gateway,
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::{interface, settings};
    use super::*;

    fn leads_to(wanted: &str) -> Option<String> {
        destination(&settings(), &interface(), wanted.parse().unwrap())
            .map(|address| address.to_string())
    }

    #[test]
    fn loopback_and_link_local_addresses_are_out_of_reach() {
        for wanted in [
            "127.0.0.1",
            "127.0.0.11",
            "127.255.0.9",
            "0.0.0.0",
            "0.1.2.3",
            "169.254.169.254",
            "224.0.0.1",
            "255.255.255.255",
        ] {
            assert_eq!(leads_to(wanted), None, "{wanted}");
        }
    }

    #[test]
    fn public_and_private_addresses_are_dialled_unless_they_are_the_engines() {
        assert_eq!(leads_to("198.51.100.7").unwrap(), "198.51.100.7");
        assert_eq!(leads_to("10.1.2.3").unwrap(), "10.1.2.3");
        assert_eq!(leads_to("172.19.0.2"), None);
    }

    #[test]
    fn a_gateway_address_means_the_host_but_never_its_loopback() {
        let with_host = |host: &str| Settings {
            host: host.parse().ok(),
            ..settings()
        };
        let gateway = interface().gateway;
        assert_eq!(
            destination(&with_host("192.0.2.1"), &interface(), gateway),
            "192.0.2.1".parse().ok()
        );
        assert_eq!(
            destination(&with_host("127.0.0.1"), &interface(), gateway),
            None
        );
    }

    #[test]
    fn an_internal_network_leads_nowhere() {
        let internal = Interface {
            internal: true,
            ..interface()
        };
        assert_eq!(
            destination(&settings(), &internal, Ipv4Addr::new(198, 51, 100, 7)),
            None
        );
    }

    #[test]
    fn a_local_client_appears_as_the_gateway() {
        let seen = |client: &str| {
            apparent_source(&settings(), &interface(), client.parse().unwrap()).to_string()
        };
        assert_eq!(
            ["127.0.0.1", "::1", "198.51.100.7"].map(seen),
            ["172.18.0.1", "172.18.0.1", "198.51.100.7"]
        );
    }
}
