//! The few requests of rtnetlink(7) with which init sets up interfaces, addresses and routes.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use libc::*;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

const IFLA_VLAN_ID: u16 = 1;
const CREATE_OR_REPLACE: c_int = NLM_F_CREATE | NLM_F_REPLACE;
const NLMSG_HDRLEN: usize = size_of::<nlmsghdr>();
const NLA_HDRLEN: usize = size_of::<nlattr>();
const NLA_ALIGNTO: usize = 4;
/// `AF_INET` and `AF_INET6`, in the one byte that messages have for them.
const FAMILY_INET: u8 = 2;
const FAMILY_INET6: u8 = 10;

/// A VLAN to be made.
pub struct Vlan<'a> {
    /// The index of the device that carries it.
    pub parent: u32,
    pub tag: u16,
    pub name: &'a str,
    pub mac: [u8; 6],
    /// Whether it looks up its neighbours' MAC addresses.
    pub has_neighbours: bool,
    /// The network namespace that it is made in.
    pub namespace: BorrowedFd<'a>,
}

/// A routing socket. It acts on the network namespace that it was opened in, wherever its user has moved since.
pub struct Netlink(OwnedFd);

/// Encodes an `nlattr` with its value and padding.
fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = u16::try_from(NLA_HDRLEN + value.len()).unwrap_or(0);
    let mut bytes = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(NLA_ALIGNTO), 0);
    bytes
}

fn address_attribute(kind: u16, address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => attribute(kind, &address.octets()),
        IpAddr::V6(address) => attribute(kind, &address.octets()),
    }
}

fn family(address: IpAddr) -> u8 {
    match address {
        IpAddr::V4(_) => FAMILY_INET,
        IpAddr::V6(_) => FAMILY_INET6,
    }
}

fn interface_name(name: &str) -> Vec<u8> {
    attribute(IFLA_IFNAME, format!("{name}\0").as_bytes())
}

/// Encodes an `ifinfomsg` that sets these flags of an interface, and leaves its others alone.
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
    /// Opens a socket in the calling thread's network namespace.
    pub fn open() -> io::Result<Self> {
        Ok(Self(socket_with(
            AddressFamily::NETLINK,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            None,
        )?))
    }

    /// Returns the index of the interface called `name`.
    pub fn index_of(&self, name: &str) -> io::Result<u32> {
        Ok(rustix::net::netdevice::name_to_index(&self.0, name)?)
    }

    /// Sends a message whose body is `parts`, and waits for the kernel's acknowledgement.
    fn request(&self, kind: u16, flags: c_int, parts: &[Vec<u8>]) -> io::Result<()> {
        let body = parts.concat();
        let length = u32::try_from(NLMSG_HDRLEN + body.len()).unwrap_or(0);
        let flags = u16::try_from(flags | NLM_F_REQUEST | NLM_F_ACK).unwrap_or(0);
        let sequence_and_port = [0; 8];
        let message = [
            &length.to_ne_bytes()[..],
            &kind.to_ne_bytes(),
            &flags.to_ne_bytes(),
            &sequence_and_port,
            &body,
        ];
        rustix::io::write(&self.0, &message.concat())?;
        // The acknowledgement is a header and an `nlmsgerr`, which starts with the negated errno.
        let mut reply = [0; NLMSG_HDRLEN + size_of::<c_int>()];
        rustix::io::read(&self.0, &mut reply)?;
        let [.., a, b, c, d] = reply;
        match i32::from_ne_bytes([a, b, c, d]) {
            0 => Ok(()),
            negated => Err(io::Error::from_raw_os_error(-negated)),
        }
    }

    /// Names an interface and brings it up.
    pub fn bring_up_as(&self, index: u32, name: &str) -> io::Result<()> {
        self.request(RTM_NEWLINK, 0, &[link(index, IFF_UP), interface_name(name)])
    }

    /// Deletes an interface, and with it its addresses and routes.
    pub fn delete(&self, index: u32) -> io::Result<()> {
        self.request(RTM_DELLINK, 0, &[link(index, 0)])
    }

    /// Makes a VLAN of a device in this socket's namespace, and brings it up.
    pub fn add_vlan(&self, vlan: &Vlan) -> io::Result<()> {
        let details = [
            attribute(IFLA_INFO_KIND, b"vlan"),
            attribute(
                IFLA_INFO_DATA,
                &attribute(IFLA_VLAN_ID, &vlan.tag.to_ne_bytes()),
            ),
        ];
        let arp = if vlan.has_neighbours { 0 } else { IFF_NOARP };
        let parts = [
            link(0, IFF_UP | arp),
            attribute(IFLA_LINK, &vlan.parent.to_ne_bytes()),
            interface_name(vlan.name),
            attribute(IFLA_ADDRESS, &vlan.mac),
            attribute(IFLA_NET_NS_FD, &vlan.namespace.as_raw_fd().to_ne_bytes()),
            attribute(IFLA_LINKINFO, &details.concat()),
        ];
        self.request(RTM_NEWLINK, NLM_F_CREATE | NLM_F_EXCL, &parts)
    }

    /// Gives an interface an address, and for IPv4 the broadcast address of its network, if that has one.
    pub fn add_address(&self, index: u32, address: IpAddr, prefix: u8) -> io::Result<()> {
        let flags = if address.is_ipv6() { IFA_F_NODAD } else { 0 };
        let flags = flags.try_into().map_err(io::Error::other)?;
        let scope = if bulkhead_protocol::is_link_local(address) {
            RT_SCOPE_LINK
        } else {
            RT_SCOPE_UNIVERSE
        };
        // This is an `ifaddrmsg`: family, prefix length, flags, scope and interface.
        let header = [[family(address), prefix, flags, scope], index.to_ne_bytes()];
        let mut parts = vec![header.concat(), address_attribute(IFA_LOCAL, address)];
        if let (IpAddr::V4(address), ..31) = (address, prefix) {
            let broadcast = address.to_bits() | u32::MAX >> prefix;
            parts.push(attribute(IFA_BROADCAST, &broadcast.to_be_bytes()));
        }
        self.request(RTM_NEWADDR, CREATE_OR_REPLACE, &parts)
    }

    /// Routes the network `destination`/`prefix` through `gateway`, in place of any route that it had.
    pub fn replace_route(
        &self,
        destination: IpAddr,
        prefix: u8,
        gateway: IpAddr,
    ) -> io::Result<()> {
        self.replace_route_by(destination, prefix, address_attribute(RTA_GATEWAY, gateway))
    }

    /// Makes the interface `index`, with no gateway, the default route of the family of `any`.
    pub fn replace_direct_route(&self, any: IpAddr, index: u32) -> io::Result<()> {
        self.replace_route_by(any, 0, attribute(RTA_OIF, &index.to_ne_bytes()))
    }

    fn replace_route_by(&self, destination: IpAddr, prefix: u8, hop: Vec<u8>) -> io::Result<()> {
        // This is an `rtmsg`, with no source prefix, type of service or flags.
        let header = [
            [family(destination), prefix, 0, 0],
            [RT_TABLE_MAIN, RTPROT_BOOT, RT_SCOPE_UNIVERSE, RTN_UNICAST],
            0_u32.to_ne_bytes(),
        ];
        let parts = [
            header.concat(),
            address_attribute(RTA_DST, destination),
            hop,
        ];
        self.request(RTM_NEWROUTE, CREATE_OR_REPLACE, &parts)
    }
}
