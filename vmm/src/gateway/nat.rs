//! The gateway's address translation: which address the host dials for a destination of the guest's, and which source
//! the guest sees for a client of a published port. These limits hold whatever the container's egress policy says.

use std::net::{IpAddr, Ipv4Addr};

use bulkhead_protocol::Interface;
use ipnet::Ipv4Net;

use crate::egress::is_ordinary;
use crate::network::Settings;

/// Returns the subnet of `interface`, or only its own address if its prefix length is invalid.
pub fn subnet(interface: &Interface) -> Ipv4Net {
    Ipv4Net::new(interface.address, interface.prefix).unwrap_or_else(|_| interface.address.into())
}

/// Returns the address that the host dials when the guest sends to `wanted` from `interface`, or `None` if that is
/// unreachable.
pub fn destination(
    settings: &Settings,
    interface: &Interface,
    wanted: Ipv4Addr,
) -> Option<Ipv4Addr> {
    if interface.internal {
        return None;
    }
    // The first address of any of the daemon's networks is taken for its gateway, which stands for the host.
    let is_gateway = wanted == interface.gateway
        || settings
            .subnets
            .iter()
            .any(|subnet| subnet.hosts().next() == Some(wanted));
    // The other addresses there are containers', which are reached over links or not at all.
    let is_container = subnet(interface).contains(&wanted)
        || settings
            .subnets
            .iter()
            .any(|subnet| subnet.contains(&wanted));
    let address = if is_gateway {
        settings.host?
    } else if is_container {
        return None;
    } else {
        wanted
    };
    is_ordinary(address).then_some(address)
}

/// Returns the source address that the guest sees for a client of a published port. A client that the guest could not
/// answer at its real address, or would take for another container, appears as the gateway.
pub fn apparent_source(settings: &Settings, interface: &Interface, client: IpAddr) -> Ipv4Addr {
    match client.to_canonical() {
        IpAddr::V4(client) if destination(settings, interface, client) == Some(client) => client,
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
