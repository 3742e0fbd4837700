//! A network's subnet, and the addresses in it.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// A range of addresses from which subnets of one size are cut.
struct Pool {
    range: Ipv4Net,
    subnet_prefix: u8,
}

/// Where a network gets its subnet if it asks for none. The first two pools are Docker's.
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

/// A network's addresses. They are stored in its record, so their serialized names must never change.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Addresses {
    pub subnet: Ipv4Net,
    pub gateway: Ipv4Addr,
    /// Where free addresses are taken from, if not from all of the subnet.
    pub range: Option<Ipv4Net>,
    /// Addresses that are never handed out, by name.
    pub reserved: BTreeMap<String, Ipv4Addr>,
}

/// What the user asked of a new network's addresses. Whatever is `None` is chosen for them.
#[derive(Default)]
pub struct AddressRequest {
    pub subnet: Option<Ipv4Net>,
    pub gateway: Option<Ipv4Addr>,
    pub range: Option<Ipv4Net>,
    pub reserved: BTreeMap<String, Ipv4Addr>,
}

fn overlap(one: Ipv4Net, other: Ipv4Net) -> bool {
    one.contains(&other) || other.contains(&one)
}

/// Whether a container or a gateway can have this address in the subnet.
fn is_host_of(subnet: Ipv4Net, address: Ipv4Addr) -> bool {
    subnet.contains(&address) && address != subnet.network() && address != subnet.broadcast()
}

impl Addresses {
    /// Checks a request and fills it in. `taken` are the other networks' subnets. A subnet that we choose also avoids the
    /// host's `routes`, which it would hide from containers; one that the user asks for may overlap them.
    pub fn new(request: AddressRequest, taken: &[Ipv4Net], routes: &[Ipv4Net]) -> Result<Self> {
        let is_clear = |subnet: Ipv4Net, others: &[Ipv4Net]| {
            !others.iter().any(|other| overlap(subnet, *other))
        };
        // The first subnet is skipped, since Docker starts at 172.17.
        let free = || {
            POOLS
                .into_iter()
                .filter_map(|pool| pool.range.subnets(pool.subnet_prefix).ok())
                .flatten()
                .skip(1)
                .find(|subnet| is_clear(*subnet, taken) && is_clear(*subnet, routes))
        };
        let subnet = request.subnet.or_else(free).ok_or_else(|| {
            Error::Conflict("all predefined address pools have been fully subnetted".to_owned())
        })?;
        let first = subnet.network();
        if subnet != subnet.trunc()
            || !(8..=30).contains(&subnet.prefix_len())
            || first.is_loopback()
            || !(1..224).contains(&first.octets()[0])
        {
            return Err(Error::Invalid(format!(
                "invalid subnet {subnet}: it must be a unicast network from /8 to /30"
            )));
        }
        if !is_clear(subnet, taken) {
            return Err(Error::Forbidden(
                "Pool overlaps with other one on this address space".to_owned(),
            ));
        }
        let gateway = request
            .gateway
            .unwrap_or(Ipv4Addr::from_bits(first.to_bits() + 1));
        if !is_host_of(subnet, gateway)
            || request.range.is_some_and(|range| !subnet.contains(&range))
        {
            return Err(Error::Invalid(format!(
                "the gateway and the IP range must lie within the subnet {subnet}"
            )));
        }
        Ok(Self {
            subnet,
            gateway,
            range: request.range,
            reserved: request.reserved,
        })
    }

    /// Fails unless the address is one that a container can have on this network.
    pub fn check(&self, address: Ipv4Addr) -> Result<()> {
        is_host_of(self.subnet, address)
            .then_some(())
            .ok_or_else(|| {
                Error::Invalid(format!(
                    "Invalid address {address}: It does not belong to any of this network's subnets"
                ))
            })
    }

    /// Returns the address that is wanted if it is free, or with none wanted, the lowest free one.
    pub fn allocate(
        &self,
        wanted: Option<Ipv4Addr>,
        in_use: impl Fn(Ipv4Addr) -> bool,
    ) -> Result<Ipv4Addr> {
        let is_free = |address: &Ipv4Addr| {
            *address != self.gateway
                && !self.reserved.values().any(|reserved| reserved == address)
                && !in_use(*address)
        };
        let Some(wanted) = wanted else {
            let range = self.range.unwrap_or(self.subnet);
            let mut all = ipnet::Ipv4AddrRange::new(range.network(), range.broadcast())
                .filter(|address| is_host_of(self.subnet, *address));
            return all.find(is_free).ok_or_else(|| {
                Error::Conflict(
                    "no available IPv4 addresses on this network's address pools".to_owned(),
                )
            });
        };
        self.check(wanted)?;
        Some(wanted)
            .filter(is_free)
            .ok_or_else(|| Error::Forbidden("Address already in use".to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn net(text: &str) -> Ipv4Net {
        text.parse().unwrap()
    }

    #[test]
    fn a_chosen_subnet_avoids_other_networks_and_the_hosts_routes() {
        let chosen = Addresses::new(
            AddressRequest::default(),
            &[net("172.17.0.0/16")],
            &[net("172.18.5.0/24")],
        )
        .unwrap();
        assert_eq!(
            (chosen.subnet, chosen.gateway),
            (net("172.19.0.0/16"), Ipv4Addr::new(172, 19, 0, 1))
        );
    }

    #[test]
    fn a_small_subnet_runs_out() {
        let request = AddressRequest {
            subnet: Some(net("10.0.0.0/30")),
            ..AddressRequest::default()
        };
        let addresses = Addresses::new(request, &[], &[]).unwrap();
        let only = addresses.allocate(None, |_| false).unwrap();
        assert_eq!(only, Ipv4Addr::new(10, 0, 0, 2));
        assert!(addresses.allocate(None, |address| address == only).is_err());
    }
}
