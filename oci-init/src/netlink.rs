//! The few requests of rtnetlink(7) that init makes.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;

use libc::*;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

const IFLA_VLAN_ID: u16 = 1;
const CREATE: c_int = NLM_F_CREATE | NLM_F_REPLACE;
const INET: u8 = 2;

/// It acts on the network namespace that it was opened in.
pub struct Netlink(OwnedFd);

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = u16::try_from(4 + value.len()).unwrap_or(0);
    let mut bytes = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn interface_name(name: &str) -> Vec<u8> {
    attribute(IFLA_IFNAME, format!("{name}\0").as_bytes())
}

/// An `ifinfomsg` that sets these flags, and leaves the others.
fn link(index: u32, flags: c_int) -> Vec<u8> {
    [
        [0; 4],
        index.to_ne_bytes(),
        flags.to_ne_bytes(),
        flags.to_ne_bytes(),
    ]
    .concat()
}

impl Netlink {
    pub fn open() -> io::Result<Self> {
        Ok(Self(socket_with(
            AddressFamily::NETLINK,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            None,
        )?))
    }

    pub fn index_of(&self, name: &str) -> io::Result<u32> {
        Ok(rustix::net::netdevice::name_to_index(&self.0, name)?)
    }

    fn request(&self, kind: u16, flags: c_int, parts: &[Vec<u8>]) -> io::Result<()> {
        let body = parts.concat();
        let length = u32::try_from(16 + body.len()).unwrap_or(0);
        let flags = u16::try_from(flags | NLM_F_REQUEST | NLM_F_ACK).unwrap_or(0);
        rustix::io::write(
            &self.0,
            &[
                &length.to_ne_bytes()[..],
                &kind.to_ne_bytes(),
                &flags.to_ne_bytes(),
                &[0; 8],
                &body,
            ]
            .concat(),
        )?;
        // A header, and then the negated errno.
        let mut answer = [0; 20];
        rustix::io::read(&self.0, &mut answer)?;
        let [.., a, b, c, d] = answer;
        match i32::from_ne_bytes([a, b, c, d]) {
            0 => Ok(()),
            negated => Err(io::Error::from_raw_os_error(-negated)),
        }
    }

    pub fn raise_as(&self, index: u32, name: &str) -> io::Result<()> {
        self.request(RTM_NEWLINK, 0, &[link(index, IFF_UP), interface_name(name)])
    }

    pub fn delete(&self, index: u32) -> io::Result<()> {
        self.request(RTM_DELLINK, 0, &[link(index, 0)])
    }

    /// Makes a VLAN of `parent` in the namespace that PID 1 is in now.
    pub fn add_vlan(&self, parent: u32, tag: u16, name: &str, mac: [u8; 6]) -> io::Result<()> {
        let details = [
            attribute(IFLA_INFO_KIND, b"vlan"),
            attribute(IFLA_INFO_DATA, &attribute(IFLA_VLAN_ID, &tag.to_ne_bytes())),
        ];
        let parts = [
            link(0, IFF_UP),
            attribute(IFLA_LINK, &parent.to_ne_bytes()),
            interface_name(name),
            attribute(IFLA_ADDRESS, &mac),
            attribute(IFLA_NET_NS_PID, &1_u32.to_ne_bytes()),
            attribute(IFLA_LINKINFO, &details.concat()),
        ];
        self.request(RTM_NEWLINK, NLM_F_CREATE | NLM_F_EXCL, &parts)
    }

    pub fn add_address(&self, index: u32, address: Ipv4Addr, prefix: u8) -> io::Result<()> {
        let broadcast = address.to_bits() | u32::MAX.checked_shr(prefix.into()).unwrap_or(0);
        let header = [[INET, prefix, 0, RT_SCOPE_UNIVERSE], index.to_ne_bytes()].concat();
        self.request(
            RTM_NEWADDR,
            CREATE,
            &[
                header,
                attribute(IFA_LOCAL, &address.octets()),
                attribute(IFA_BROADCAST, &broadcast.to_be_bytes()),
            ],
        )
    }

    pub fn replace_route(
        &self,
        (destination, prefix): (Ipv4Addr, u8),
        gateway: Ipv4Addr,
    ) -> io::Result<()> {
        let header = vec![
            INET,
            prefix,
            0,
            0,
            RT_TABLE_MAIN,
            RTPROT_BOOT,
            RT_SCOPE_UNIVERSE,
            RTN_UNICAST,
            0,
            0,
            0,
            0,
        ];
        self.request(
            RTM_NEWROUTE,
            CREATE,
            &[
                header,
                attribute(RTA_DST, &destination.octets()),
                attribute(RTA_GATEWAY, &gateway.octets()),
            ],
        )
    }
}
