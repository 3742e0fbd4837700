//! The socket of a UDP port that leads to the guest. It may be bound to all of the host's addresses, and a client takes a reply only
//! from the address that it asked, so each datagram's local address is kept for the reply.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::AsRawFd;

use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendmsg, setsockopt,
    sockopt,
};
use socket2::Socket;

/// The two ends of a client's datagrams.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Addresses {
    pub client: SocketAddr,
    /// The host's address that the client sent to. It is unknown for a datagram that came before [`prepare`], and if
    /// the guest spoke first.
    pub local: Option<IpAddr>,
}

/// Has the kernel report the local address of each datagram.
pub fn prepare(socket: &Socket) -> io::Result<()> {
    // The first fails on an IPv4 socket.
    Ok(setsockopt(socket, sockopt::Ipv6RecvPacketInfo, &true)
        .or_else(|_| setsockopt(socket, sockopt::Ipv4PacketInfo, &true))?)
}

/// Reads one datagram into `buffer`, and returns its length and its addresses.
pub fn receive(socket: &Socket, buffer: &mut [u8]) -> io::Result<(usize, Addresses)> {
    let mut control = nix::cmsg_space!(libc::in6_pktinfo);
    let mut buffers = [IoSliceMut::new(buffer)];
    let message = recvmsg::<SockaddrStorage>(
        socket.as_raw_fd(),
        &mut buffers,
        Some(&mut control),
        MsgFlags::empty(),
    )?;
    let local = message.cmsgs()?.find_map(|control| match control {
        ControlMessageOwned::Ipv4PacketInfo(info) => {
            Some(IpAddr::from(info.ipi_spec_dst.s_addr.to_ne_bytes()))
        }
        ControlMessageOwned::Ipv6PacketInfo(info) => Some(IpAddr::from(info.ipi6_addr.s6_addr)),
        _ => None,
    });
    let client = message.address.and_then(|address| {
        let v4 = address.as_sockaddr_in().map(|v4| SocketAddr::from(*v4));
        v4.or(address.as_sockaddr_in6().map(|v6| SocketAddr::from(*v6)))
    });
    let addresses = Addresses {
        client: client.ok_or(io::ErrorKind::InvalidData)?,
        local: local.filter(|local| !local.is_multicast()),
    };
    Ok((message.bytes, addresses))
}

/// Sends `data` to a client, from the address that it asked.
pub fn reply(socket: &Socket, addresses: Addresses, data: &[u8]) -> io::Result<()> {
    let in_addr = |address: Ipv4Addr| libc::in_addr {
        s_addr: u32::from_ne_bytes(address.octets()),
    };
    let source = match addresses.local {
        Some(IpAddr::V4(local)) => Some(ControlMessage::Ipv4PacketInfo(&libc::in_pktinfo {
            ipi_ifindex: 0,
            ipi_spec_dst: in_addr(local),
            ipi_addr: in_addr(Ipv4Addr::UNSPECIFIED),
        })),
        Some(IpAddr::V6(local)) => Some(ControlMessage::Ipv6PacketInfo(&libc::in6_pktinfo {
            ipi6_addr: libc::in6_addr {
                s6_addr: local.octets(),
            },
            ipi6_ifindex: 0,
        })),
        None => None,
    };
    let client = SockaddrStorage::from(addresses.client);
    sendmsg(
        socket.as_raw_fd(),
        &[IoSlice::new(data)],
        source.as_slice(),
        MsgFlags::empty(),
        Some(&client),
    )?;
    Ok(())
}
