//! Builds the frames that the gateway sends to the guest: datagrams, ICMP messages, TCP resets and ARP replies.

use std::io;
use std::net::Ipv4Addr;

use bulkhead_protocol::Interface;
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, EthernetAddress, IPV4_HEADER_LEN, Icmpv4Message,
    Icmpv4Packet, IpProtocol, Ipv4Packet, Ipv4Repr, TCP_HEADER_LEN, TcpPacket, TcpSeqNumber,
    UDP_HEADER_LEN, UdpPacket,
};
use tracing::debug;
use zerocopy::IntoBytes;

use super::liveness::Acknowledgement;
use super::packet::{ETH_P_8021Q, ETH_P_ARP, ETH_P_IP, FlowKey, Protocol, VlanEthernetHeader};
use crate::frames::Outbox;
use crate::network::{MTU, mac_for};

/// The time to live of our packets, which is Linux's default.
const TTL: u8 = 64;
const ICMP_HEADER_LEN: usize = 8;
/// How much of a packet an ICMP error quotes. RFC 792 asks for the IP header and at least eight more bytes.
const MAX_QUOTED: usize = 96;

/// The codes of ICMP's "destination unreachable" (RFC 792).
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unreachable {
    Network = 0,
    Host = 1,
    /// The guest's programs see this as a refused connection.
    Port = 3,
}

impl Unreachable {
    /// Returns the code that gives the guest's program the nearest thing to the host's `error`.
    pub fn from_error(error: &io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::ConnectionRefused => Self::Port,
            io::ErrorKind::NetworkUnreachable => Self::Network,
            _ => Self::Host,
        }
    }
}

/// Writes frames to one of the guest's interfaces, from one MAC address.
#[derive(Clone, Copy)]
pub struct FrameWriter {
    header: VlanEthernetHeader,
    /// The interface's gateway, which is the source of ICMP errors about routing.
    gateway: Ipv4Addr,
}

impl FrameWriter {
    /// Creates a writer of IPv4 frames that come from the MAC address `source`.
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
            gateway: interface.gateway,
        }
    }

    /// Creates a writer of IPv4 frames that come from the interface's gateway.
    pub fn from_gateway(interface: &Interface) -> Self {
        Self::new(interface, mac_for(interface.gateway))
    }

    /// Sends a frame with a payload of `length` bytes, which start as zeros and which `fill` writes.
    pub fn send<T>(self, nic: &mut Outbox, length: usize, fill: impl FnOnce(&mut [u8]) -> T) -> T {
        let header = self.header.as_bytes();
        nic.send(header.len() + length, |frame| {
            let (start, payload) = frame.split_at_mut(header.len());
            start.copy_from_slice(header);
            fill(payload)
        })
    }

    /// Sends an IPv4 packet, whose payload starts as zeros and is written by `fill`. One that exceeds the MTU is
    /// dropped.
    fn send_ip(self, nic: &mut Outbox, header: Ipv4Repr, fill: impl FnOnce(&mut [u8])) {
        let length = IPV4_HEADER_LEN + header.payload_len;
        if length > MTU.into() {
            debug!(
                length,
                "dropped a packet for the guest that exceeds the MTU"
            );
            return;
        }
        self.send(nic, length, |buffer| {
            header.emit(
                &mut Ipv4Packet::new_unchecked(&mut *buffer),
                &ChecksumCapabilities::default(),
            );
            fill(&mut buffer[IPV4_HEADER_LEN..]);
        });
    }

    /// Sends the guest what a datagram socket received for the flow `key`: UDP's payload, or a whole echo message.
    pub fn send_datagram(self, nic: &mut Outbox, key: FlowKey, data: &[u8]) {
        match key.protocol {
            Protocol::Udp => self.send_udp(nic, key, data),
            Protocol::Ping if data.len() >= ICMP_HEADER_LEN => self.send_echo_reply(nic, key, data),
            Protocol::Ping | Protocol::Tcp => {}
        }
    }

    fn send_udp(self, nic: &mut Outbox, key: FlowKey, data: &[u8]) {
        let Ok(length) = u16::try_from(UDP_HEADER_LEN + data.len()) else {
            return;
        };
        self.send_ip(
            nic,
            ip_header(key, IpProtocol::Udp, length.into()),
            |bytes| write_udp(bytes, key, length, data),
        );
    }

    /// Sends `echo`, a request or a reply, as a reply. The host's ping socket has an identifier of its own, so the
    /// guest's is put back.
    fn send_echo_reply(self, nic: &mut Outbox, key: FlowKey, echo: &[u8]) {
        self.send_ip(nic, ip_header(key, IpProtocol::Icmp, echo.len()), |bytes| {
            bytes.copy_from_slice(echo);
            let mut icmp = Icmpv4Packet::new_unchecked(bytes);
            icmp.set_msg_type(Icmpv4Message::EchoReply);
            icmp.set_msg_code(0);
            icmp.set_echo_ident(key.guest.port());
            icmp.fill_checksum();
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
        self.send_ip(nic, header, |bytes| {
            let mut segment = TcpPacket::new_unchecked(bytes);
            segment.set_src_port(key.remote.port());
            segment.set_dst_port(key.guest.port());
            segment.set_seq_number(sequence);
            segment.set_header_len(HEADER_LENGTH_FIELD);
            set_fields(&mut segment);
            segment.fill_checksum(&header.src_addr.into(), &header.dst_addr.into());
        });
    }

    /// Tells the guest that its `packet`, of which the start is enough, could not be delivered.
    pub fn send_unreachable(
        self,
        nic: &mut Outbox,
        key: FlowKey,
        code: Unreachable,
        packet: &[u8],
    ) {
        let quoted = quote(packet);
        let mut header = ip_header(key, IpProtocol::Icmp, ICMP_HEADER_LEN + quoted.len());
        // A closed port is reported by the destination, and anything else by the router on the way.
        if code != Unreachable::Port {
            header.src_addr = self.gateway;
        }
        self.send_ip(nic, header, |bytes| {
            bytes[ICMP_HEADER_LEN..].copy_from_slice(quoted);
            let mut icmp = Icmpv4Packet::new_unchecked(bytes);
            icmp.set_msg_type(Icmpv4Message::DstUnreachable);
            icmp.set_msg_code(code as u8);
            icmp.fill_checksum();
        });
    }
}

/// Writes a datagram of `length` bytes in all, from the remote end of a flow to the guest.
fn write_udp(bytes: &mut [u8], key: FlowKey, length: u16, data: &[u8]) {
    // The checksum stays zero, which over IPv4 means that there is none (RFC 768).
    let mut udp = UdpPacket::new_unchecked(bytes);
    udp.set_src_port(key.remote.port());
    udp.set_dst_port(key.guest.port());
    udp.set_len(length);
    udp.payload_mut().copy_from_slice(data);
}

/// Builds the IP packet of a datagram that seems to come from the guest, unless it would exceed the MTU.
pub fn udp_packet_from_guest(key: FlowKey, data: &[u8]) -> Option<Vec<u8>> {
    let length = u16::try_from(UDP_HEADER_LEN + data.len()).ok()?;
    let header = ip_header(key.reversed(), IpProtocol::Udp, length.into());
    let mut packet = vec![0; IPV4_HEADER_LEN + header.payload_len];
    if packet.len() > MTU.into() {
        return None;
    }
    header.emit(
        &mut Ipv4Packet::new_unchecked(&mut packet),
        &ChecksumCapabilities::default(),
    );
    write_udp(&mut packet[IPV4_HEADER_LEN..], key.reversed(), length, data);
    Some(packet)
}

/// Returns the header of a packet from the remote end of a flow to the guest.
fn ip_header(key: FlowKey, next_header: IpProtocol, payload_len: usize) -> Ipv4Repr {
    Ipv4Repr {
        src_addr: *key.remote.ip(),
        dst_addr: *key.guest.ip(),
        next_header,
        payload_len,
        hop_limit: TTL,
    }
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
