//! The container's network interfaces, as the host describes them to init.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use crate::EtcFiles;

/// The address of Docker's embedded name server. The guest routes this one loopback address to the gateway.
pub const RESOLVER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 11);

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
    /// The container's address on the network.
    pub address: Ipv4Addr,
    /// The length of the network's prefix.
    pub prefix: u8,
    /// The runner's address on that network.
    pub gateway: Ipv4Addr,
    /// Whether the network has no way out.
    pub internal: bool,
}
