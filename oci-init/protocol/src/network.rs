//! The container's network interfaces, as the host describes them to init.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::{Deserialize, Serialize};

use crate::EtcFiles;

/// The address of Docker's embedded name server. The guest routes this one loopback address to the gateway.
pub const RESOLVER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 11);

/// A second address of that name server, which the containers of a Docker in Docker can reach too.
pub const ROUTED_RESOLVER: Ipv4Addr = Ipv4Addr::new(169, 254, 0, 11);

/// Returns whether `address` is a link-local unicast address, of either family.
pub fn is_link_local(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    }
}

/// A container's whole view of its networks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Interfaces {
    /// One interface for each network. The first leads to the name server, and has the default route unless it is
    /// internal.
    pub interfaces: Vec<Interface>,
    /// The files in `/etc` that go with these interfaces.
    pub files: EtcFiles,
}

/// A container's interface on one network.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Interface {
    /// The interface's VLAN tag on the VM's one network device. The first is 1, and is called `eth0`.
    pub vlan: u16,
    /// The interface's hardware address.
    pub mac: [u8; 6],
    /// The container's IPv4 address on the network. It is unspecified on the host's network, as is `gateway`.
    pub address: Ipv4Addr,
    /// The length of the network's prefix.
    pub prefix: u8,
    /// The runner's address on that network.
    pub gateway: Ipv4Addr,
    /// Whether the network has no way out.
    pub internal: bool,
    /// Its address on a network that has IPv6.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ipv6: Option<Ipv6Address>,
    /// The addresses of `--link-local-ip`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub link_local: Vec<IpAddr>,
    /// On the host's network, the host's addresses, each with the length of its prefix. The interface has them all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host_addresses: Option<Vec<(IpAddr, u8)>>,
}

/// An interface's place in an IPv6 subnet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ipv6Address {
    /// The container's address.
    pub address: Ipv6Addr,
    /// The length of the subnet's prefix.
    pub prefix: u8,
    /// The runner's address.
    pub gateway: Ipv6Addr,
}

impl Interface {
    /// Describes an interface that has only an IPv4 address, with Docker's MAC address for that, and a way out.
    pub fn new(vlan: u16, address: Ipv4Addr, prefix: u8, gateway: Ipv4Addr) -> Self {
        Self {
            vlan,
            mac: Self::mac_for(address),
            address,
            prefix,
            gateway,
            internal: false,
            ipv6: None,
            link_local: Vec::new(),
            host_addresses: None,
        }
    }

    /// Returns the MAC address for an IP address, by Docker's scheme: `02:42` and then the four octets.
    pub fn mac_for(address: Ipv4Addr) -> [u8; 6] {
        let [a, b, c, d] = address.octets();
        [0x02, 0x42, a, b, c, d]
    }

    /// Whether this is the interface of a container on the host's network.
    pub fn is_on_host_network(&self) -> bool {
        self.host_addresses.is_some()
    }

    /// Whether the interface has any IPv6 address.
    pub fn has_ipv6(&self) -> bool {
        self.ipv6.is_some() || self.link_local.iter().any(IpAddr::is_ipv6)
    }

    /// Returns every address beside the IPv4 one: of IPv6, of `--link-local-ip`, and the link-local one that the kernel
    /// derives from the MAC address (RFC 4291, appendix A).
    pub fn further_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let [a, b, c, d, e, f] = self.mac;
        let identifier = u64::from_be_bytes([a ^ 2, b, c, 0xff, 0xfe, d, e, f]);
        let derived = Ipv6Addr::from_bits(0xfe80 << 112 | u128::from(identifier));
        (self.ipv6.map(|ipv6| ipv6.address).into_iter())
            .chain(self.has_ipv6().then_some(derived))
            .map(IpAddr::V6)
            .chain(self.link_local.iter().copied())
    }

    /// Whether the container may send from `address` here. On the host's network it cannot pose as another container, so
    /// any address will do.
    pub fn has_address(&self, address: IpAddr) -> bool {
        address == self.address
            || self.is_on_host_network()
            || self.further_addresses().any(|own| own == address)
    }

    /// Returns the container's address and its gateway's, of the same family as `other`, if it has those.
    pub fn address_and_gateway(&self, other: IpAddr) -> Option<(IpAddr, IpAddr)> {
        match other {
            _ if self.is_on_host_network() => None,
            IpAddr::V4(_) => Some((self.address.into(), self.gateway.into())),
            IpAddr::V6(_) => self
                .ipv6
                .map(|ipv6| (ipv6.address.into(), ipv6.gateway.into())),
        }
    }
}
