//! What a runner's gateway is told of its container's networks.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;

use bulkhead_protocol::Interface;
use ipnet::Ipv4Net;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use serde::{Deserialize, Serialize};

use crate::egress::Egress;

/// Each packet costs a guest far more than each byte, and ours never cross a real wire.
pub const MTU: u16 = 65520;

/// Everything but the peers and the published ports.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    /// Published ports lead to the first.
    pub endpoints: Vec<Endpoint>,
    /// Where other names are looked up, in order.
    pub resolvers: Vec<SocketAddr>,
    /// The host's address, which a network's gateway address stands for.
    pub host: Option<Ipv4Addr>,
    /// All of the engine's networks. The host's routes to these addresses lead somewhere else.
    pub subnets: Vec<Ipv4Net>,
    /// What the container may reach.
    pub egress: Egress,
    /// The tag of the network that containers are on unless they choose one. There, `egress` holds for peers too.
    pub common_vlan: Option<u16>,
}

/// A container's place on one network.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Endpoint {
    /// As the guest has it.
    pub interface: Interface,
    /// The network's name, which may follow a container's.
    pub network: String,
    /// What it is called there.
    pub names: Vec<String>,
    /// Names that only this container has for others there, and their real ones.
    pub links: BTreeMap<String, String>,
}

/// Another container on one of those networks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Peer {
    /// The tag that we, not the peer, have for that network.
    pub vlan: u16,
    /// The only source address that is taken from it.
    pub address: Ipv4Addr,
    /// Its hardware address.
    pub mac: [u8; 6],
    /// What it is called there.
    pub names: Vec<String>,
}

/// A protocol that has ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Transport {
    /// TCP.
    Tcp,
    /// UDP.
    Udp,
}

/// A port of the guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Port {
    /// Its number.
    pub number: u16,
    /// Its protocol.
    pub transport: Transport,
}

/// The two ends of a link between runners. Each message on it is one IP packet.
pub fn link() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(socketpair(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )?)
}

/// The hardware address that goes with an IP address, as on Docker.
pub fn mac_for(address: Ipv4Addr) -> [u8; 6] {
    let [a, b, c, d] = address.octets();
    [0x02, 0x42, a, b, c, d]
}
