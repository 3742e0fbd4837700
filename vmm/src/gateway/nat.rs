//! The gateway's address translation: which address the host dials for a destination of the guest's, and which addresses
//! the guest sees for a client of one of its ports. These limits hold whatever the container's egress policy says.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use bulkhead_protocol::{Interface, is_link_local};
use ipnet::{IpNet, Ipv4Net};

use crate::egress::is_ordinary;
use crate::network::Settings;

/// Returns the IPv4 subnet of `interface`, or only its own address if its prefix length is invalid.
pub fn subnet(interface: &Interface) -> Ipv4Net {
    Ipv4Net::new(interface.address, interface.prefix).unwrap_or_else(|_| interface.address.into())
}

/// Returns whether `address` is in one of the subnets of a container's network.
pub fn is_on_link(interface: &Interface, address: IpAddr) -> bool {
    match (address, interface.ipv6) {
        _ if interface.is_on_host_network() => false,
        (IpAddr::V4(address), _) => subnet(interface).contains(&address),
        (IpAddr::V6(_), None) => false,
        (IpAddr::V6(_), Some(own)) => {
            IpNet::new(own.address.into(), own.prefix).is_ok_and(|subnet| subnet.contains(&address))
        }
    }
}

/// Returns whether `address` is one of the runner's on a container's network.
pub fn is_gateway(interface: &Interface, address: IpAddr) -> bool {
    let own = interface.address_and_gateway(address);
    own.is_some_and(|(_, gateway)| gateway == address)
}

fn is_first_address(subnet: IpNet, address: IpAddr) -> bool {
    match (subnet.network(), address) {
        (IpAddr::V4(first), IpAddr::V4(address)) => first.to_bits() | 1 == address.to_bits(),
        (IpAddr::V6(first), IpAddr::V6(address)) => first.to_bits() | 1 == address.to_bits(),
        _ => false,
    }
}

/// Returns the address that the host dials when the guest sends to `wanted` from `interface`, or `None` if that is
/// unreachable.
pub fn destination(settings: &Settings, interface: &Interface, wanted: IpAddr) -> Option<IpAddr> {
    if interface.is_on_host_network() {
        return (is_ordinary(wanted) || wanted.is_loopback()).then_some(wanted);
    }
    if interface.internal || interface.address_and_gateway(wanted).is_none() {
        return None;
    }
    // The first address of any of the daemon's networks is taken for its gateway, which stands for the host.
    let is_host = is_gateway(interface, wanted)
        || (settings.all_subnets()).any(|subnet| is_first_address(subnet, wanted));
    // The other addresses there are containers', which are reached over links or not at all.
    let is_container = is_on_link(interface, wanted)
        || (settings.all_subnets()).any(|subnet| subnet.contains(&wanted));
    let address = match wanted {
        IpAddr::V4(_) if is_host => settings.host?.into(),
        IpAddr::V6(_) if is_host => settings.ipv6_host?.into(),
        _ if is_container => return None,
        _ => wanted,
    };
    is_ordinary(address).then_some(address)
}

/// Returns the guest's address and the client's, as the guest sees them for a client of a published port. A client that
/// the guest could not answer at its real address, or would take for another container, appears as the gateway.
pub fn published_addresses(
    settings: &Settings,
    interface: &Interface,
    client: IpAddr,
) -> (IpAddr, IpAddr) {
    let client = client.to_canonical();
    let (own, gateway) = (interface.address_and_gateway(client))
        .unwrap_or((interface.address.into(), interface.gateway.into()));
    let is_reachable = destination(settings, interface, client) == Some(client);
    (own, if is_reachable { client } else { gateway })
}

/// Returns whether a guest on the host's network has `address` itself.
pub fn is_local(interface: &Interface, address: IpAddr) -> bool {
    let mut own = interface.host_addresses.iter().flatten();
    address.is_loopback() || own.any(|(own, _)| *own == address)
}

/// Returns the guest's address for a `client` that came to the host's address `local`, or `None` if the guest may not
/// answer it. An address that the host has gained since the guest started appears as one that the guest has.
pub fn host_network_address(
    interface: &Interface,
    client: IpAddr,
    local: Option<IpAddr>,
) -> Option<IpAddr> {
    let is_fit =
        |address: &IpAddr| address.is_ipv4() == client.is_ipv4() && is_local(interface, *address);
    let known = interface
        .host_addresses
        .iter()
        .flatten()
        .map(|(own, _)| *own);
    let loopback = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
    let mut choices = local.into_iter().chain(known).chain(loopback);
    choices.find(is_fit).filter(|_| !is_link_local(client))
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
            "::",
            "::1",
            "::ffff:127.0.0.1",
            "::ffff:198.51.100.7",
            "64:ff9b::169.254.169.254",
            "fe80::1",
            "fd00:ec2::254",
            "ff02::1",
        ] {
            assert_eq!(leads_to(wanted), None, "{wanted}");
        }
    }

    #[test]
    fn public_and_private_addresses_are_dialled_unless_they_are_the_engines() {
        assert_eq!(leads_to("198.51.100.7").unwrap(), "198.51.100.7");
        assert_eq!(leads_to("10.1.2.3").unwrap(), "10.1.2.3");
        assert_eq!(leads_to("172.19.0.2"), None);
        assert_eq!(leads_to("2001:db8:9::7").unwrap(), "2001:db8:9::7");
        assert_eq!(leads_to("2001:db8:18::7"), None);
    }

    #[test]
    fn the_hosts_network_leads_to_its_loopback_and_never_to_a_link_local_address() {
        let on_host = Interface {
            host_addresses: Some(vec![("192.0.2.1".parse().unwrap(), 24)]),
            ..interface()
        };
        let is_reachable =
            |wanted: &str| destination(&settings(), &on_host, wanted.parse().unwrap()).is_some();
        assert_eq!(
            ["127.0.0.53", "::1", "172.19.0.2"].map(is_reachable),
            [true; 3]
        );
        let barred = [
            "169.254.169.254",
            "::ffff:169.254.169.254",
            "fe80::1",
            "fd00:ec2::254",
        ];
        assert_eq!(barred.map(is_reachable), [false; 4]);

        let seen = |client: &str, local: &str| {
            host_network_address(&on_host, client.parse().unwrap(), local.parse().ok())
        };
        assert_eq!(seen("127.0.0.1", "127.0.0.2"), "127.0.0.2".parse().ok());
        assert_eq!(seen("198.51.100.7", "192.0.2.99"), "192.0.2.1".parse().ok());
        assert_eq!(seen("169.254.0.7", "192.0.2.1"), None);
    }

    #[test]
    fn a_gateway_address_means_the_host_but_never_its_loopback() {
        let with_host = |host: &str| Settings {
            host: host.parse().ok(),
            ..settings()
        };
        let gateway = interface().gateway;
        assert_eq!(
            destination(&with_host("192.0.2.1"), &interface(), gateway.into()),
            "192.0.2.1".parse().ok()
        );
        assert_eq!(
            destination(&with_host("127.0.0.1"), &interface(), gateway.into()),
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
            destination(
                &settings(),
                &internal,
                Ipv4Addr::new(198, 51, 100, 7).into()
            ),
            None
        );
    }

    #[test]
    fn a_local_client_appears_as_the_gateway() {
        let seen = |client: &str| {
            let (_, seen) = published_addresses(&settings(), &interface(), client.parse().unwrap());
            seen.to_string()
        };
        assert_eq!(
            ["127.0.0.1", "::1", "198.51.100.7"].map(seen),
            ["172.18.0.1", "2001:db8:18::1", "198.51.100.7"]
        );
    }
}
