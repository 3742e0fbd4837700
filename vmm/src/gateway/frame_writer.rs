//! Builds the frames that the gateway sends to the guest: datagrams, ICMP messages, TCP resets, and answers about
//! neighbours.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use bulkhead_protocol::Interface;
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, EthernetAddress, Icmpv4Message, Icmpv4Packet, Icmpv6Message,
    Icmpv6Packet, Icmpv6Repr, IpProtocol, IpRepr, Ipv6Repr, NdiscNeighborFlags, NdiscRepr,
    TCP_HEADER_LEN, TcpPacket, TcpSeqNumber, UDP_HEADER_LEN, UdpPacket,
};
use tracing::debug;
use zerocopy::IntoBytes;

use super::liveness::Acknowledgement;
use super::packet::{
    ETH_P_8021Q, ETH_P_ARP, ETH_P_IP, ETH_P_IPV6, FlowKey, Protocol, VlanEthernetHeader,
};
use crate::frames::Outbox;
use crate::network::MTU;

/// The time to live of our packets, which is Linux's default.
const TTL: u8 = 64;
/// The hop limit without which a neighbour advertisement is ignored (RFC 4861, 7.1.2).
const NEIGHBOR_HOP_LIMIT: u8 = 255;
const ICMP_HEADER_LEN: usize = 8;
/// How much of a packet an ICMP error quotes. RFC 792 asks for the IP header and at least eight more bytes.
const MAX_QUOTED: usize = 96;

/// Why a destination is unreachable.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unreachable {
    Network,
    Host,
    /// The guest's programs see this as a refused connection.
    Port,
}

impl Unreachable {
    /// Returns the reason that gives the guest's program the nearest thing to the host's `error`.
    pub fn from_error(error: &io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::ConnectionRefused => Self::Port,
            io::ErrorKind::NetworkUnreachable => Self::Network,
            _ => Self::Host,
        }
    }

    /// Returns the code in ICMP (RFC 792), and the one in ICMPv6 (RFC 4443).
    fn codes(self) -> (u8, u8) {
        match self {
            Self::Network => (0, 0),
            Self::Host => (1, 3),
            Self::Port => (3, 4),
        }
    }
}

/// Writes frames to one of the guest's interfaces, from one MAC address.
#[derive(Clone, Copy)]
pub struct FrameWriter {
    header: VlanEthernetHeader,
    /// The interface's gateways, which are the sources of ICMP errors about routing. The host's network has none.
    gateway: Option<Ipv4Addr>,
    ipv6_gateway: Option<Ipv6Addr>,
}

impl FrameWriter {
    /// Creates a writer of frames that come from the MAC address `source`.
    pub fn new(interface: &Interface, source: [u8; 6]) -> Self {
        let header = VlanEthernetHeader {
            destination: interface.mac,
            source,
            tpid: ETH_P_8021Q.into(),
            tci: interface.vlan.into(),
            ethertype: ETH_P_IP.into(),
        };
        Self {
            header,
            gateway: Some(interface.gateway).filter(|_| !interface.is_on_host_network()),
            ipv6_gateway: interface.ipv6.map(|ipv6| ipv6.gateway),
        }
    }

    /// Creates a writer of frames that come from the interface's gateway.
    pub fn from_gateway(interface: &Interface) -> Self {
        Self::new(interface, Interface::mac_for(interface.gateway))
    }

    /// Sends a frame with a payload of `length` bytes, which start as zeros and which `fill` writes. The frame of an
    /// IPv6 packet gets that EtherType.
    pub fn send<T>(
        mut self,
        nic: &mut Outbox,
        length: usize,
        fill: impl FnOnce(&mut [u8]) -> T,
    ) -> T {
        let header_length = size_of_val(&self.header);
        nic.send(header_length + length, |frame| {
            let (start, payload) = frame.split_at_mut(header_length);
            let filled = fill(payload);
            if payload.first().is_some_and(|byte| byte >> 4 == 6) {
                self.header.ethertype = ETH_P_IPV6.into();
            }
            start.copy_from_slice(self.header.as_bytes());
            filled
        })
    }

    /// Sends an IP packet, whose payload starts as zeros and is written by `fill`. One that has no valid `header`, or
    /// exceeds the MTU, is dropped.
    fn send_ip(
        self,
        nic: &mut Outbox,
        header: Option<IpRepr>,
        fill: impl FnOnce(&IpRepr, &mut [u8]),
    ) {
        let Some(header) = header.filter(|header| header.buffer_len() <= MTU.into()) else {
            debug!("dropped a packet for the guest that exceeds the MTU");
            return;
        };
        self.send(nic, header.buffer_len(), |buffer| {
            header.emit(&mut *buffer, &ChecksumCapabilities::default());
            fill(&header, &mut buffer[header.header_len()..]);
        });
    }

    /// Sends the guest what a datagram socket received for the flow `key`: UDP's payload, or a whole echo message.
    pub fn send_datagram(self, nic: &mut Outbox, key: FlowKey, data: &[u8]) {
        match key.protocol {
            Protocol::Udp => {
                let header = ip_header(key, IpProtocol::Udp, UDP_HEADER_LEN + data.len());
                self.send_ip(nic, header, |_, bytes| write_udp(bytes, key, data));
            }
            Protocol::Ping if data.len() >= ICMP_HEADER_LEN => self.send_echo_reply(nic, key, data),
            Protocol::Ping | Protocol::Tcp => {}
        }
    }

    /// Sends `echo`, a request or a reply, as a reply. The host's ping socket has an identifier of its own, so the
    /// guest's is put back.
    fn send_echo_reply(self, nic: &mut Outbox, key: FlowKey, echo: &[u8]) {
        self.send_ip(nic, icmp_header(key, echo.len()), |header, bytes| {
            bytes.copy_from_slice(echo);
            // Both versions have the identifier in the same place.
            Icmpv4Packet::new_unchecked(&mut *bytes).set_echo_ident(key.guest.port());
            let messages = (Icmpv4Message::EchoReply, Icmpv6Message::EchoReply);
            finish_icmp(header, bytes, messages, (0, 0));
        });
    }

    /// Resets the connection that the guest's `segment` belongs to, which the gateway does not have. A segment that is
    /// itself a reset, or acknowledges nothing, gets no reply.
    pub fn send_reset(self, nic: &mut Outbox, key: FlowKey, segment: &TcpPacket<&[u8]>) {
        if segment.ack() && !segment.rst() {
            self.send_reset_at(nic, key, segment.ack_number());
        }
    }

    /// Resets the connection `key`, on which the guest expects the byte `sequence` next.
    pub fn send_reset_at(self, nic: &mut Outbox, key: FlowKey, sequence: TcpSeqNumber) {
        self.send_empty_segment(nic, key, sequence, |segment| segment.set_rst(true));
    }

    /// Sends a segment that only acknowledges.
    pub fn send_acknowledgement(self, nic: &mut Outbox, key: FlowKey, fields: Acknowledgement) {
        self.send_empty_segment(nic, key, fields.sequence, |segment| {
            segment.set_ack(true);
            segment.set_ack_number(fields.acknowledged);
            segment.set_window_len(fields.window);
        });
    }

    fn send_empty_segment(
        self,
        nic: &mut Outbox,
        key: FlowKey,
        sequence: TcpSeqNumber,
        set_fields: impl FnOnce(&mut TcpPacket<&mut [u8]>),
    ) {
        const HEADER_LENGTH_FIELD: u8 = 20;
        let header = ip_header(key, IpProtocol::Tcp, TCP_HEADER_LEN);
        self.send_ip(nic, header, |header, bytes| {
            let mut segment = TcpPacket::new_unchecked(bytes);
            segment.set_src_port(key.remote.port());
            segment.set_dst_port(key.guest.port());
            segment.set_seq_number(sequence);
            segment.set_header_len(HEADER_LENGTH_FIELD);
            set_fields(&mut segment);
            segment.fill_checksum(&header.src_addr(), &header.dst_addr());
        });
    }

    /// Tells the guest that its `packet`, of which the start is enough, could not be delivered.
    pub fn send_unreachable(
        self,
        nic: &mut Outbox,
        mut key: FlowKey,
        reason: Unreachable,
        packet: &[u8],
    ) {
        // A closed port is reported by the destination, and anything else by the router on the way.
        let router = match key.remote.ip() {
            _ if reason == Unreachable::Port => None,
            IpAddr::V4(_) => self.gateway.map(IpAddr::V4),
            IpAddr::V6(_) => self.ipv6_gateway.map(IpAddr::V6),
        };
        key.remote.set_ip(router.unwrap_or(key.remote.ip()));
        let quoted = quote(packet);
        self.send_ip(
            nic,
            icmp_header(key, ICMP_HEADER_LEN + quoted.len()),
            |header, bytes| {
                bytes[ICMP_HEADER_LEN..].copy_from_slice(quoted);
                let messages = (Icmpv4Message::DstUnreachable, Icmpv6Message::DstUnreachable);
                finish_icmp(header, bytes, messages, reason.codes());
            },
        );
    }
}

/// Gives an ICMP message its type, its code and its checksum. The first of each pair is for IPv4.
fn finish_icmp(
    header: &IpRepr,
    bytes: &mut [u8],
    messages: (Icmpv4Message, Icmpv6Message),
    codes: (u8, u8),
) {
    match header {
        IpRepr::Ipv4(_) => {
            let mut icmp = Icmpv4Packet::new_unchecked(bytes);
            icmp.set_msg_type(messages.0);
            icmp.set_msg_code(codes.0);
            icmp.fill_checksum();
        }
        IpRepr::Ipv6(header) => {
            let mut icmp = Icmpv6Packet::new_unchecked(bytes);
            icmp.set_msg_type(messages.1);
            icmp.set_msg_code(codes.1);
            icmp.fill_checksum(&header.src_addr, &header.dst_addr);
        }
    }
}

/// Fills `bytes`, which are within the MTU, with a datagram from the remote end of a flow to the guest.
fn write_udp(bytes: &mut [u8], key: FlowKey, data: &[u8]) {
    let length = bytes.len().try_into().unwrap_or(0);
    let mut udp = UdpPacket::new_unchecked(bytes);
    udp.set_src_port(key.remote.port());
    udp.set_dst_port(key.guest.port());
    udp.set_len(length);
    udp.payload_mut().copy_from_slice(data);
    // Over IPv4 the checksum stays zero, which means that there is none (RFC 768).
    if key.guest.is_ipv6() {
        udp.fill_checksum(&key.remote.ip().into(), &key.guest.ip().into());
    }
}

/// Builds the IP packet of a datagram that seems to come from the guest, unless it would exceed the MTU.
pub fn udp_packet_from_guest(key: FlowKey, data: &[u8]) -> Option<Vec<u8>> {
    let header = ip_header(key.reversed(), IpProtocol::Udp, UDP_HEADER_LEN + data.len())
        .filter(|header| header.buffer_len() <= MTU.into())?;
    let mut packet = vec![0; header.buffer_len()];
    header.emit(&mut packet, &ChecksumCapabilities::default());
    write_udp(&mut packet[header.header_len()..], key.reversed(), data);
    Some(packet)
}

/// Returns the header of a packet from the remote end of a flow to the guest, if the two are of one family.
fn ip_header(key: FlowKey, next_header: IpProtocol, payload_len: usize) -> Option<IpRepr> {
    let (source, destination) = (key.remote.ip(), key.guest.ip());
    (source.is_ipv4() == destination.is_ipv4()).then(|| {
        IpRepr::new(
            source.into(),
            destination.into(),
            next_header,
            payload_len,
            TTL,
        )
    })
}

fn icmp_header(key: FlowKey, payload_len: usize) -> Option<IpRepr> {
    let protocol = match key.guest.ip() {
        IpAddr::V4(_) => IpProtocol::Icmp,
        IpAddr::V6(_) => IpProtocol::Icmpv6,
    };
    ip_header(key, protocol, payload_len)
}

/// Returns as much of the start of `packet` as an ICMP error about it needs.
pub fn quote(packet: &[u8]) -> &[u8] {
    &packet[..packet.len().min(MAX_QUOTED)]
}

/// Tells the guest's `interface` that `address` is at `mac` (RFC 826).
pub fn send_arp_reply(nic: &mut Outbox, interface: &Interface, address: Ipv4Addr, mac: [u8; 6]) {
    let reply = ArpRepr::EthernetIpv4 {
        operation: ArpOperation::Reply,
        source_hardware_addr: EthernetAddress(mac),
        source_protocol_addr: address,
        target_hardware_addr: EthernetAddress(interface.mac),
        target_protocol_addr: interface.address,
    };
    let mut writer = FrameWriter::new(interface, mac);
    writer.header.ethertype = ETH_P_ARP.into();
    writer.send(nic, reply.buffer_len(), |buffer| {
        reply.emit(&mut ArpPacket::new_unchecked(buffer))
    });
}

/// Tells the guest's `interface`, which has asked from the address `asker`, that `target` is at `mac` (RFC 4861).
pub fn send_neighbor_advertisement(
    nic: &mut Outbox,
    interface: &Interface,
    asker: Ipv6Addr,
    target: Ipv6Addr,
    mac: [u8; 6],
) {
    let mut flags = NdiscNeighborFlags::SOLICITED | NdiscNeighborFlags::OVERRIDE;
    let is_gateway = interface.ipv6.is_some_and(|ipv6| ipv6.gateway == target);
    flags.set(NdiscNeighborFlags::ROUTER, is_gateway);
    let message = Icmpv6Repr::Ndisc(NdiscRepr::NeighborAdvert {
        flags,
        target_addr: target,
        lladdr: Some(EthernetAddress(mac).into()),
    });
    let header = Ipv6Repr {
        src_addr: target,
        dst_addr: asker,
        next_header: IpProtocol::Icmpv6,
        payload_len: message.buffer_len(),
        hop_limit: NEIGHBOR_HOP_LIMIT,
    };
    FrameWriter::new(interface, mac).send_ip(nic, Some(header.into()), |_, bytes| {
        let mut icmp = Icmpv6Packet::new_unchecked(bytes);
        message.emit(&target, &asker, &mut icmp, &ChecksumCapabilities::default());
    });
}
