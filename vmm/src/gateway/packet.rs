//! Parses the frames that the guest sends and the packets that peers send, and finds the flow that a packet belongs to.
//! None of these bytes is trusted.

use std::net::{Ipv4Addr, SocketAddrV4};

use bulkhead_protocol::Interface;
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, IPV4_HEADER_LEN, Icmpv4Message, Icmpv4Packet, IpProtocol,
    Ipv4Packet, TcpPacket, UdpPacket,
};
use zerocopy::big_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::network::MTU;

// The EtherTypes, named as in `linux/if_ether.h`.
pub const ETH_P_8021Q: u16 = 0x8100;
pub const ETH_P_IP: u16 = 0x0800;
pub const ETH_P_ARP: u16 = 0x0806;
/// The bits of a VLAN tag that hold the VLAN's id.
const VLAN_VID_MASK: u16 = 0x0fff;

/// An Ethernet header with an IEEE 802.1Q tag. Every frame has one, and its VLAN says which network the frame is on.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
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
    /// ICMP echo. In a [`FlowKey`], the guest's port is the echo's identifier and the remote port is zero.
    Ping,
}

/// The five-tuple that identifies a flow, with the addresses as the guest sees them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FlowKey {
    pub protocol: Protocol,
    pub guest: SocketAddrV4,
    pub remote: SocketAddrV4,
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
    Ip(Ipv4Packet<&'a [u8]>),
}

/// Returns the IPv4 packet at the start of `bytes`, without any padding after it, if it is whole and comes from
/// `source`.
pub fn parse_ipv4_from(bytes: &[u8], source: Ipv4Addr) -> Option<Ipv4Packet<&[u8]>> {
    let packet = Ipv4Packet::new_checked(bytes).ok()?;
    let is_well_formed = packet.version() == 4
        && usize::from(packet.header_len()) >= IPV4_HEADER_LEN
        && packet.total_len() <= MTU;
    if !is_well_formed || packet.src_addr() != source {
        return None;
    }
    Some(Ipv4Packet::new_unchecked(
        &bytes[..packet.total_len().into()],
    ))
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
        ETH_P_IP => Content::Ip(parse_ipv4_from(payload, interface.address)?),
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

/// Returns the flow that a packet of the guest's belongs to, and the packet's data: the payload for UDP, and the whole
/// segment or message for TCP and ping. Fragments and other protocols belong to no flow.
pub fn classify<'a>(packet: &Ipv4Packet<&'a [u8]>) -> Option<(FlowKey, &'a [u8])> {
    if packet.more_frags() || packet.frag_offset() != 0 {
        return None;
    }
    let key = |protocol, guest_port, remote_port| FlowKey {
        protocol,
        guest: SocketAddrV4::new(packet.src_addr(), guest_port),
        remote: SocketAddrV4::new(packet.dst_addr(), remote_port),
    };
    let payload = packet.payload();
    match packet.next_header() {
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
        IpProtocol::Icmp => {
            let icmp = Icmpv4Packet::new_checked(payload).ok()?;
            if icmp.msg_type() != Icmpv4Message::EchoRequest {
                return None;
            }
            Some((key(Protocol::Ping, icmp.echo_ident(), 0), payload))
        }
        _ => None,
    }
}
