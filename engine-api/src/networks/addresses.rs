//! A network's subnet, and the addresses in it.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// Ranges, and the prefix of the subnets to cut from each. The first two are Docker's.
const POOLS: [([u8; 4], u8, u8); 3] = [
    ([172, 16, 0, 0], 12, 16),
    ([192, 168, 0, 0], 16, 20),
    ([10, 200, 0, 0], 16, 24),
];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Addresses {
    pub subnet: Ipv4Net,
    pub gateway: Ipv4Addr,
    /// Where free addresses are taken from, if not from all of the subnet.
    pub range: Option<Ipv4Net>,
    /// Addresses that are never handed out, by name.
    pub reserved: BTreeMap<String, Ipv4Addr>,
}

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

fn is_host_of(subnet: Ipv4Net, address: Ipv4Addr) -> bool {
    subnet.contains(&address) && address != subnet.network() && address != subnet.broadcast()
}

impl Addresses {
    /// A subnet that is asked for may hide the host's `routes`; one that we choose does not.
    pub fn new(request: AddressRequest, taken: &[Ipv4Net], routes: &[Ipv4Net]) -> Result<Self> {
        let is_clear = |subnet: Ipv4Net, others: &[Ipv4Net]| {
            !others.iter().any(|other| overlap(subnet, *other))
        };
        let cut = |(base, prefix, size): ([u8; 4], u8, u8)| {
            Ipv4Net::new(base.into(), prefix).ok()?.subnets(size).ok()
        };
        // Docker starts at 172.17.
        let free = || {
            POOLS
                .into_iter()
                .filter_map(cut)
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

    pub fn check(&self, address: Ipv4Addr) -> Result<()> {
        is_host_of(self.subnet, address)
            .then_some(())
            .ok_or_else(|| {
                Error::Invalid(format!(
                    "Invalid address {address}: It does not belong to any of this network's subnets"
                ))
            })
    }

    /// The address that is wanted, or the lowest that is free.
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
