//! Parses the frames that the guest sends and the packets that peers send, and finds the flow that a packet belongs to.
//! None of these bytes is trusted.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use bulkhead_protocol::Interface;
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, IPV4_HEADER_LEN, IPV6_HEADER_LEN, Icmpv4Message,
    Icmpv4Packet, Icmpv6Message, Icmpv6Packet, IpProtocol, Ipv4Packet, Ipv6Packet, TcpPacket,
    UdpPacket,
};
use zerocopy::big_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::frames::VLAN_ETH_HLEN;
use crate::network::MTU;

// The EtherTypes, named as in `linux/if_ether.h`.
pub const ETH_P_8021Q: u16 = 0x8100;
pub const ETH_P_IP: u16 = 0x0800;
pub const ETH_P_IPV6: u16 = 0x86dd;
pub const ETH_P_ARP: u16 = 0x0806;
/// The bits of a VLAN tag that hold the VLAN's id.
pub const VLAN_VID_MASK: u16 = 0x0fff;

/// An Ethernet header with an IEEE 802.1Q tag. Every frame has one, and its VLAN says which network the frame is on.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct VlanEthernetHeader {
    pub destination: [u8; 6],
    pub source: [u8; 6],
    /// The tag protocol identifier, which is `ETH_P_8021Q`.
    pub tpid: U16,
    /// The tag control information: a priority, and the VLAN's id.
    pub tci: U16,
    pub ethertype: U16,
}

/// The protocols that the gateway carries to the outside.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Protocol {
    Tcp,
    Udp,
    /// ICMP or ICMPv6 echo. In a [`FlowKey`], the guest's port is the echo's identifier and the remote port is zero.
    Ping,
}

/// The five-tuple that identifies a flow, with the addresses as the guest sees them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FlowKey {
    pub protocol: Protocol,
    pub guest: SocketAddr,
    pub remote: SocketAddr,
}

impl FlowKey {
    /// Swaps the two ends, which makes the key of a packet to the guest that of its flow.
    pub fn reversed(self) -> Self {
        Self {
            guest: self.remote,
            remote: self.guest,
            ..self
        }
    }

    /// Returns the remote port, if the protocol has ports.
    pub fn remote_port(self) -> Option<u16> {
        (self.protocol != Protocol::Ping).then_some(self.remote.port())
    }
}

/// The payload of a frame that the gateway accepts.
pub enum Content<'a> {
    /// A request for the MAC address of this IP address (RFC 826).
    ArpRequest(Ipv4Addr),
    /// The same for IPv6 (RFC 4861).
    NeighborSolicitation {
        target: Ipv6Addr,
        source: Ipv6Addr,
    },
    Ip(IpPacket<'a>),
}

/// A whole IPv4 or IPv6 packet that is within the MTU.
pub struct IpPacket<'a> {
    pub source: IpAddr,
    pub destination: IpAddr,
    /// What follows the IP header. For IPv6 that may be an extension header, and then the packet belongs to no flow.
    pub protocol: IpProtocol,
    is_fragment: bool,
    pub payload: &'a [u8],
    /// The header and the payload, without any padding after them.
    pub bytes: &'a [u8],
}

impl<'a> IpPacket<'a> {
    /// Returns the packet at the start of `bytes`, if it is well formed.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let packet = match bytes.first()? >> 4 {
            4 => Self::parse_ipv4(bytes)?,
            6 => Self::parse_ipv6(bytes)?,
            _ => return None,
        };
        (packet.bytes.len() <= MTU.into()).then_some(packet)
    }

    fn parse_ipv4(bytes: &'a [u8]) -> Option<Self> {
        let packet = Ipv4Packet::new_checked(bytes).ok()?;
        (usize::from(packet.header_len()) >= IPV4_HEADER_LEN).then(|| Self {
            source: packet.src_addr().into(),
            destination: packet.dst_addr().into(),
            protocol: packet.next_header(),
            is_fragment: packet.more_frags() || packet.frag_offset() != 0,
            payload: packet.payload(),
            bytes: &bytes[..packet.total_len().into()],
        })
    }

    fn parse_ipv6(bytes: &'a [u8]) -> Option<Self> {
        let packet = Ipv6Packet::new_checked(bytes).ok()?;
        Some(Self {
            source: packet.src_addr().into(),
            destination: packet.dst_addr().into(),
            protocol: packet.next_header(),
            is_fragment: false,
            payload: packet.payload(),
            bytes: &bytes[..IPV6_HEADER_LEN + packet.payload().len()],
        })
    }

    fn icmpv6(&self) -> Option<Icmpv6Packet<&'a [u8]>> {
        let is_icmpv6 = self.source.is_ipv6() && self.protocol == IpProtocol::Icmpv6;
        Icmpv6Packet::new_checked(self.payload)
            .ok()
            .filter(|_| is_icmpv6)
    }

    /// Returns the flow that a packet of the guest's belongs to, and the packet's data: the payload for UDP, and the
    /// whole segment or message for TCP and ping. Fragments and other protocols belong to no flow.
    pub fn classify(&self) -> Option<(FlowKey, &'a [u8])> {
        let key = |protocol, guest_port, remote_port| FlowKey {
            protocol,
            guest: SocketAddr::new(self.source, guest_port),
            remote: SocketAddr::new(self.destination, remote_port),
        };
        let payload = self.payload;
        match self.protocol {
            _ if self.is_fragment => None,
            IpProtocol::Tcp => {
                let tcp = TcpPacket::new_checked(payload).ok()?;
                Some((key(Protocol::Tcp, tcp.src_port(), tcp.dst_port()), payload))
            }
            IpProtocol::Udp => {
                let udp = UdpPacket::new_checked(payload).ok()?;
                Some((
                    key(Protocol::Udp, udp.src_port(), udp.dst_port()),
                    udp.payload(),
                ))
            }
            IpProtocol::Icmp if self.source.is_ipv4() => {
                let icmp = Icmpv4Packet::new_checked(payload).ok()?;
                let is_ping = icmp.msg_type() == Icmpv4Message::EchoRequest;
                is_ping.then(|| (key(Protocol::Ping, icmp.echo_ident(), 0), payload))
            }
            _ => {
                let icmp = self.icmpv6()?;
                let is_ping = icmp.msg_type() == Icmpv6Message::EchoRequest;
                is_ping.then(|| (key(Protocol::Ping, icmp.echo_ident(), 0), payload))
            }
        }
    }
}

/// Parses a frame from the guest, and returns it with the interface that it came from. Its VLAN, its source MAC address
/// and an IP packet's source address must all be that interface's, so the guest cannot pose as another container.
pub fn parse<'a, 'b>(
    frame: &'a [u8],
    mut interfaces: impl Iterator<Item = &'b Interface>,
) -> Option<(&'b Interface, Content<'a>)> {
    let (header, payload) = VlanEthernetHeader::read_from_prefix(frame).ok()?;
    if header.tpid != ETH_P_8021Q {
        return None;
    }
    let vlan = header.tci.get() & VLAN_VID_MASK;
    let interface =
        interfaces.find(|interface| interface.vlan == vlan && interface.mac == header.source)?;
    let content = match header.ethertype.get() {
        ETH_P_IP | ETH_P_IPV6 => {
            let packet = IpPacket::parse(payload)?;
            interface
                .has_address(packet.source)
                .then(|| content_of(packet))?
        }
        ETH_P_ARP => match ArpRepr::parse(&ArpPacket::new_checked(payload).ok()?).ok()? {
            ArpRepr::EthernetIpv4 {
                operation: ArpOperation::Request,
                target_protocol_addr,
                ..
            } => Content::ArpRequest(target_protocol_addr),
            _ => return None,
        },
        _ => return None,
    };
    Some((interface, content))
}

fn content_of(packet: IpPacket<'_>) -> Content<'_> {
    match (packet.source, packet.icmpv6()) {
        (IpAddr::V6(source), Some(icmp)) if icmp.msg_type() == Icmpv6Message::NeighborSolicit => {
            let target = icmp.target_addr();
            Content::NeighborSolicitation { target, source }
        }
        _ => Content::Ip(packet),
    }
}

/// Whether a frame has a TCP segment that carries no data, and neither opens nor ends its connection.
pub fn is_bare_acknowledgement(frame: &[u8]) -> bool {
    let packet = frame.get(VLAN_ETH_HLEN..).and_then(IpPacket::parse);
    packet
        .filter(|packet| packet.protocol == IpProtocol::Tcp)
        .and_then(|packet| TcpPacket::new_checked(packet.payload).ok())
        .is_some_and(|segment| segment.segment_len() == 0 && !segment.rst())
}
