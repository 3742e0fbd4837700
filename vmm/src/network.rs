//! What the daemon tells a runner's gateway about its container's networks. These types are part of the daemon-runner
//! protocol.
//!
//! A guest has one network card, and each of its networks is a VLAN on that card. The tags are private to one guest.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;

use bulkhead_protocol::Interface;
use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use serde::{Deserialize, Serialize};

use crate::egress::Egress;

/// The MTU of the guest's network card. It is near IPv4's maximum because each packet costs a guest far more than each
/// byte, and these packets never cross a real wire.
pub const MTU: u16 = 65520;

/// The gateway's configuration, except for its peers and published ports, which come with descriptors.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    /// The container's networks. Published ports lead to the first that is not internal.
    pub endpoints: Vec<Endpoint>,
    /// The DNS servers for names that are not containers', in the order in which they are tried.
    pub resolvers: Vec<SocketAddr>,
    /// The host's own address. Connections to a network's gateway address are made to this one.
    pub host: Option<Ipv4Addr>,
    /// The subnets of all the daemon's networks. The gateway never dials these addresses, because from the host they
    /// lead to something other than containers.
    pub subnets: Vec<Ipv4Net>,
    /// The same as `host`, for IPv6.
    pub ipv6_host: Option<Ipv6Addr>,
    /// The same as `subnets`, for IPv6.
    pub ipv6_subnets: Vec<Ipv6Net>,
    /// The destinations that the container may reach.
    pub egress: Egress,
    /// The VLAN of the default network, which containers are on unless they choose another. On that network `egress`
    /// applies to other containers too.
    pub common_vlan: Option<u16>,
}

impl Settings {
    /// Returns the guest's interface on each network, in the order of the endpoints.
    pub(crate) fn interfaces(&self) -> impl Iterator<Item = &Interface> {
        self.endpoints.iter().map(|endpoint| &endpoint.interface)
    }

    /// Returns the subnets of all the daemon's networks, of both families.
    pub(crate) fn all_subnets(&self) -> impl Iterator<Item = IpNet> {
        let ipv6 = self.ipv6_subnets.iter().copied().map(IpNet::V6);
        self.subnets.iter().copied().map(IpNet::V4).chain(ipv6)
    }
}

/// A container's attachment to one network.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Endpoint {
    /// The VLAN and addresses, as init configures them in the guest.
    pub interface: Interface,
    /// The network's name. In DNS, `NAME.NETWORK` resolves like `NAME`.
    pub network: String,
    /// The container's DNS names on this network. Reverse lookups give the first.
    pub names: Vec<String>,
    /// The container's `--link` aliases, each mapped to the real name of another container on this network.
    pub links: BTreeMap<String, String>,
}

/// Another container on a network that this one is attached to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Peer {
    /// This container's VLAN for that network. The peer may have another.
    pub vlan: u16,
    /// The peer's IPv4 address.
    pub address: Ipv4Addr,
    /// Its other addresses on that network. Its packets are dropped unless they come from one of all these.
    #[serde(default)]
    pub further_addresses: Vec<IpAddr>,
    /// The peer's MAC address.
    pub mac: [u8; 6],
    /// The peer's DNS names on that network.
    pub names: Vec<String>,
}

impl Peer {
    /// Returns all of the peer's addresses.
    pub(crate) fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        let further = self.further_addresses.iter().copied();
        [self.address.into()].into_iter().chain(further)
    }

    pub(crate) fn has_address(&self, address: IpAddr) -> bool {
        self.addresses().any(|own| own == address)
    }
}

/// The transport protocol of a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Transport {
    /// TCP.
    Tcp,
    /// UDP.
    Udp,
}

/// A port in the container, such as Docker's `80/tcp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Port {
    /// The port number.
    pub number: u16,
    /// The protocol that the number belongs to.
    pub transport: Transport,
}

/// Creates a link between two runners' gateways: a socket pair on which each message is one IP packet.
pub fn link() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(socketpair(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )?)
}
