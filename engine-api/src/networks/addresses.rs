//! A network's subnets, and the addresses in them.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpAddrRange, IpNet, Ipv4AddrRange, Ipv4Net, Ipv6AddrRange, Ipv6Net};
use serde::{Deserialize, Serialize};

use crate::digest::Id;
use crate::error::{Error, Result};

/// A range of addresses from which subnets of one size are cut.
struct Pool {
    range: Ipv4Net,
    subnet_prefix: u8,
}

/// Where a network gets its IPv4 subnet if it asks for none. The first two pools are Docker's.
const POOLS: [Pool; 3] = [
    Pool {
        range: Ipv4Net::new_assert(Ipv4Addr::new(172, 16, 0, 0), 12),
        subnet_prefix: 16,
    },
    Pool {
        range: Ipv4Net::new_assert(Ipv4Addr::new(192, 168, 0, 0), 16),
        subnet_prefix: 20,
    },
    Pool {
        range: Ipv4Net::new_assert(Ipv4Addr::new(10, 200, 0, 0), 16),
        subnet_prefix: 24,
    },
];

/// A network's addresses of one family. They are stored in its record, so their serialized names must never change.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Addresses {
    pub subnet: IpNet,
    pub gateway: IpAddr,
    /// Where free addresses are taken from, if not from all of the subnet.
    pub range: Option<IpNet>,
    /// Addresses that are never handed out, by name.
    pub reserved: BTreeMap<String, IpAddr>,
}

/// What the user asked of a new network's addresses of one family. Whatever is `None` is chosen for them.
#[derive(Default)]
pub struct AddressRequest {
    pub subnet: Option<IpNet>,
    pub gateway: Option<IpAddr>,
    pub range: Option<IpNet>,
    pub reserved: BTreeMap<String, IpAddr>,
}

fn is_clear(subnet: IpNet, others: &[IpNet]) -> bool {
    !(others.iter()).any(|other| subnet.contains(other) || other.contains(&subnet))
}

/// Whether a container or a gateway can have this address in the subnet. IPv6 has no broadcast address.
fn is_host_of(subnet: IpNet, address: IpAddr) -> bool {
    subnet.contains(&address)
        && address != subnet.network()
        && (address.is_ipv6() || address != subnet.broadcast())
}

/// Returns the addresses of `range` that a container or a gateway can have in `subnet`, from the lowest.
fn hosts(subnet: IpNet, range: IpNet) -> impl Iterator<Item = IpAddr> {
    let all: IpAddrRange = match range {
        IpNet::V4(range) => Ipv4AddrRange::new(range.network(), range.broadcast()).into(),
        IpNet::V6(range) => Ipv6AddrRange::new(range.network(), range.broadcast()).into(),
    };
    all.filter(move |address| is_host_of(subnet, *address))
}

fn check_subnet(subnet: IpNet) -> Result<()> {
    let (is_unicast, prefixes) = match subnet.network() {
        IpAddr::V4(first) => (
            !first.is_loopback() && (1..224).contains(&first.octets()[0]),
            8..=30,
        ),
        IpAddr::V6(first) => {
            let is_special =
                first.segments()[0] == 0 || first.is_multicast() || first.is_unicast_link_local();
            (!is_special, 8..=126)
        }
    };
    if subnet == subnet.trunc() && is_unicast && prefixes.contains(&subnet.prefix_len()) {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "invalid subnet {subnet}: it must be a unicast network from /{} to /{}",
        prefixes.start(),
        prefixes.end()
    )))
}

impl Addresses {
    /// Checks a request for IPv4 and fills it in. `taken` are the other networks' subnets. A subnet that we choose also
    /// avoids the host's `routes`, which it would hide from containers; one that the user asks for may overlap them.
    pub fn new_ipv4(request: AddressRequest, taken: &[IpNet], routes: &[IpNet]) -> Result<Self> {
        // The first subnet is skipped, since Docker starts at 172.17.
        let free = || {
            POOLS
                .into_iter()
                .filter_map(|pool| pool.range.subnets(pool.subnet_prefix).ok())
                .flatten()
                .skip(1)
                .map(IpNet::V4)
                .find(|subnet| is_clear(*subnet, taken) && is_clear(*subnet, routes))
        };
        let subnet = request.subnet.or_else(free).ok_or_else(|| {
            Error::Conflict("all predefined address pools have been fully subnetted".to_owned())
        })?;
        Self::new(subnet, request, taken)
    }

    /// Does the same for IPv6. A subnet that we choose is a unique local one (RFC 4193), whose random bits are those
    /// that the `network`'s id starts with.
    pub fn new_ipv6(request: AddressRequest, taken: &[IpNet], network: &Id) -> Result<Self> {
        let random = u128::from_str_radix(&network.short()[..10], 16).unwrap_or(0);
        let local = Ipv6Net::new_assert(Ipv6Addr::from_bits(0xfd << 120 | random << 80), 64);
        Self::new(request.subnet.unwrap_or(local.into()), request, taken)
    }

    fn new(subnet: IpNet, request: AddressRequest, taken: &[IpNet]) -> Result<Self> {
        check_subnet(subnet)?;
        if !is_clear(subnet, taken) {
            return Err(Error::Forbidden(
                "Pool overlaps with other one on this address space".to_owned(),
            ));
        }
        let gateway = (request.gateway.or_else(|| hosts(subnet, subnet).next()))
            .filter(|gateway| is_host_of(subnet, *gateway));
        match gateway {
            Some(gateway) if request.range.is_none_or(|range| subnet.contains(&range)) => {
                Ok(Self {
                    subnet,
                    gateway,
                    range: request.range,
                    reserved: request.reserved,
                })
            }
            _ => Err(Error::Invalid(format!(
                "the gateway and the IP range must lie within the subnet {subnet}"
            ))),
        }
    }

    /// Fails unless the address is one that a container can have among `addresses`, which a network may lack.
    pub fn check(addresses: Option<&Self>, address: IpAddr) -> Result<()> {
        if addresses.is_some_and(|addresses| is_host_of(addresses.subnet, address)) {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "Invalid address {address}: It does not belong to any of this network's subnets"
        )))
    }

    /// Returns the address that is wanted if it is free, or with none wanted, the lowest free one.
    pub fn allocate(
        &self,
        wanted: Option<IpAddr>,
        in_use: impl Fn(IpAddr) -> bool,
    ) -> Result<IpAddr> {
        let is_free = |address: &IpAddr| {
            *address != self.gateway
                && !self.reserved.values().any(|reserved| reserved == address)
                && !in_use(*address)
        };
        let Some(wanted) = wanted else {
            let family = if self.gateway.is_ipv4() {
                "IPv4"
            } else {
                "IPv6"
            };
            let mut all = hosts(self.subnet, self.range.unwrap_or(self.subnet));
            return all.find(is_free).ok_or_else(|| {
                Error::Conflict(format!(
                    "no available {family} addresses on this network's address pools"
                ))
            });
        };
        Self::check(Some(self), wanted)?;
        Some(wanted)
            .filter(is_free)
            .ok_or_else(|| Error::Forbidden("Address already in use".to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn net(text: &str) -> IpNet {
        text.parse().unwrap()
    }

    #[test]
    fn a_chosen_subnet_avoids_other_networks_and_the_hosts_routes() {
        let (taken, routes) = ([net("172.17.0.0/16")], [net("172.18.5.0/24")]);
        let chosen = Addresses::new_ipv4(AddressRequest::default(), &taken, &routes).unwrap();
        assert_eq!(
            (chosen.subnet, chosen.gateway),
            (net("172.19.0.0/16"), IpAddr::from([172, 19, 0, 1]))
        );
    }

    #[test]
    fn a_chosen_ipv6_subnet_is_a_unique_local_one_of_64_bits() {
        let chosen = Addresses::new_ipv6(AddressRequest::default(), &[], &Id::random()).unwrap();
        assert!(net("fd00::/8").contains(&chosen.subnet) && chosen.subnet.prefix_len() == 64);
        assert!(
            chosen
                .allocate(None, |_| false)
                .unwrap()
                .to_string()
                .ends_with("::2")
        );
    }

    #[test]
    fn a_small_subnet_runs_out() {
        let request = AddressRequest {
            subnet: Some(net("10.0.0.0/30")),
            ..AddressRequest::default()
        };
        let addresses = Addresses::new_ipv4(request, &[], &[]).unwrap();
        let only = addresses.allocate(None, |_| false).unwrap();
        assert_eq!(only, IpAddr::from([10, 0, 0, 2]));
        assert!(addresses.allocate(None, |address| address == only).is_err());
    }
}
