//! Reads the guest's frames, and writes ours.

use std::net::{Ipv4Addr, SocketAddrV4};

use bulkhead_protocol::Interface;
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, EthernetAddress, Icmpv4Message, Icmpv4Packet, IpProtocol,
    Ipv4Packet, Ipv4Repr, TcpPacket, UdpPacket,
};

use crate::frames::Outbox;
use crate::network::{MTU, mac_for};

const HEADER: usize = 18;
const TAGGED: [u8; 2] = [0x81, 0x00];
const IPV4: [u8; 2] = [0x08, 0x00];
const ARP: [u8; 2] = [0x08, 0x06];
const IP_HEADER: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Protocol {
    Tcp,
    Udp,
    /// The guest's "port" is the echo's identifier.
    Ping,
}

/// A conversation, as the guest sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FlowKey {
    pub protocol: Protocol,
    pub guest: SocketAddrV4,
    pub remote: SocketAddrV4,
}

pub enum Content<'a> {
    /// Who has this address?
    Arp(Ipv4Addr),
    Ip(Ipv4Packet<&'a [u8]>),
}

/// Why a packet went nowhere, as ICMP's codes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unreachable {
    Network = 0,
    Host = 1,
    Port = 3,
}

impl Unreachable {
    pub fn because(error: &std::io::Error) -> Self {
        match error.kind() {
            std::io::ErrorKind::ConnectionRefused => Self::Port,
            std::io::ErrorKind::NetworkUnreachable => Self::Network,
            _ => Self::Host,
        }
    }
}

/// A whole IPv4 packet from `source`, without what may follow it.
pub fn ip_from(bytes: &[u8], source: Ipv4Addr) -> Option<Ipv4Packet<&[u8]>> {
    let is_sound = |packet: &Ipv4Packet<_>| {
        packet.version() == 4
            && usize::from(packet.header_len()) >= IP_HEADER
            && packet.total_len() <= MTU
    };
    let packet = Ipv4Packet::new_checked(bytes)
        .ok()
        .filter(|packet| is_sound(packet) && packet.src_addr() == source)?;
    Some(Ipv4Packet::new_unchecked(
        &bytes[..packet.total_len().into()],
    ))
}

/// A frame counts only if its tag, its hardware address and its IP address all belong to one of the guest's interfaces.
pub fn parse<'a, 'b>(
    frame: &'a [u8],
    mut interfaces: impl Iterator<Item = &'b Interface>,
) -> Option<(&'b Interface, Content<'a>)> {
    let (header, payload) = frame.split_first_chunk::<HEADER>()?;
    let tag = u16::from_be_bytes([header[14], header[15]]) & 0xfff;
    let interface = interfaces.find(|interface| {
        header[12..14] == TAGGED && interface.vlan == tag && header[6..12] == interface.mac
    })?;
    let content = match [header[16], header[17]] {
        IPV4 => Content::Ip(ip_from(payload, interface.address)?),
        ARP => match ArpRepr::parse(&ArpPacket::new_checked(payload).ok()?).ok()? {
            ArpRepr::EthernetIpv4 {
                operation: ArpOperation::Request,
                target_protocol_addr,
                ..
            } => Content::Arp(target_protocol_addr),
            _ => return None,
        },
        _ => return None,
    };
    Some((interface, content))
}

/// The flow that a packet belongs to, and what a datagram socket would send for it. Fragments belong to none.
pub fn classify<'a>(packet: &Ipv4Packet<&'a [u8]>) -> Option<(FlowKey, &'a [u8])> {
    let payload = packet.payload();
    let (protocol, ports, data) = match packet.next_header() {
        _ if packet.more_frags() || packet.frag_offset() != 0 => return None,
        IpProtocol::Tcp => TcpPacket::new_checked(payload)
            .ok()
            .map(|tcp| (Protocol::Tcp, (tcp.src_port(), tcp.dst_port()), payload))?,
        IpProtocol::Udp => UdpPacket::new_checked(payload).ok().map(|udp| {
            (
                Protocol::Udp,
                (udp.src_port(), udp.dst_port()),
                udp.payload(),
            )
        })?,
        IpProtocol::Icmp => {
            let echo = Icmpv4Packet::new_checked(payload)
                .ok()
                .filter(|icmp| icmp.msg_type() == Icmpv4Message::EchoRequest)?;
            (Protocol::Ping, (echo.echo_ident(), 0), payload)
        }
        _ => return None,
    };
    let (guest, remote) = (
        SocketAddrV4::new(packet.src_addr(), ports.0),
        SocketAddrV4::new(packet.dst_addr(), ports.1),
    );
    Some((
        FlowKey {
            protocol,
            guest,
            remote,
        },
        data,
    ))
}

/// The Ethernet header of frames to one of the guest's interfaces.
#[derive(Clone, Copy)]
pub struct Envelope {
    header: [u8; HEADER],
    gateway: Ipv4Addr,
}

impl Envelope {
    pub fn new(interface: &Interface, from: [u8; 6]) -> Self {
        let mut header = [0; HEADER];
        header.copy_from_slice(
            &[
                &interface.mac[..],
                &from,
                &TAGGED,
                &interface.vlan.to_be_bytes(),
                &IPV4,
            ]
            .concat(),
        );
        Self {
            header,
            gateway: interface.gateway,
        }
    }

    pub fn from_gateway(interface: &Interface) -> Self {
        Self::new(interface, mac_for(interface.gateway))
    }

    pub fn send<T>(self, wire: &mut Outbox, length: usize, fill: impl FnOnce(&mut [u8]) -> T) -> T {
        wire.send(HEADER + length, |frame| {
            frame[..HEADER].copy_from_slice(&self.header);
            fill(&mut frame[HEADER..])
        })
    }

    /// What would not fit in one packet is dropped.
    fn send_ip(
        self,
        wire: &mut Outbox,
        (src_addr, dst_addr): (Ipv4Addr, Ipv4Addr),
        next_header: IpProtocol,
        parts: [&[u8]; 2],
        finish: impl FnOnce(&mut [u8]),
    ) {
        let payload_len = parts[0].len() + parts[1].len();
        if IP_HEADER + payload_len <= MTU.into() {
            self.send(wire, IP_HEADER + payload_len, |buffer| {
                let header = Ipv4Repr {
                    src_addr,
                    dst_addr,
                    next_header,
                    payload_len,
                    hop_limit: 64,
                };
                header.emit(
                    &mut Ipv4Packet::new_unchecked(&mut *buffer),
                    &ChecksumCapabilities::default(),
                );
                let (first, second) = buffer[IP_HEADER..].split_at_mut(parts[0].len());
                first.copy_from_slice(parts[0]);
                second.copy_from_slice(parts[1]);
                finish(&mut buffer[IP_HEADER..]);
            });
        }
    }

    fn send_icmp(self, wire: &mut Outbox, addresses: (Ipv4Addr, Ipv4Addr), parts: [&[u8]; 2]) {
        self.send_ip(wire, addresses, IpProtocol::Icmp, parts, |icmp| {
            Icmpv4Packet::new_unchecked(icmp).fill_checksum()
        });
    }

    /// Sends what a datagram socket received for this flow: UDP's payload, or a whole echo message.
    pub fn send_datagram(self, wire: &mut Outbox, key: FlowKey, data: &[u8]) {
        let (addresses, guest_port) = (
            (*key.remote.ip(), *key.guest.ip()),
            key.guest.port().to_be_bytes(),
        );
        match (key.protocol, data.get(6..), u16::try_from(8 + data.len())) {
            (Protocol::Ping, Some(rest @ [_, _, ..]), _) => self.send_icmp(
                wire,
                addresses,
                [&[[0; 2], [0; 2], guest_port].concat(), rest],
            ),
            // Over IPv4 the checksum is optional.
            (Protocol::Udp, _, Ok(length)) => {
                let header = [
                    key.remote.port().to_be_bytes(),
                    guest_port,
                    length.to_be_bytes(),
                    [0; 2],
                ]
                .concat();
                self.send_ip(wire, addresses, IpProtocol::Udp, [&header, data], |_| ());
            }
            _ => {}
        }
    }

    /// Tells the guest that the connection which `segment` belongs to is no more.
    pub fn send_reset(self, wire: &mut Outbox, key: FlowKey, segment: &TcpPacket<&[u8]>) {
        if segment.rst() || !segment.ack() {
            return;
        }
        let (from, to) = (*key.remote.ip(), *key.guest.ip());
        self.send_ip(
            wire,
            (from, to),
            IpProtocol::Tcp,
            [&[0; 20], &[]],
            |bytes| {
                let mut reset = TcpPacket::new_unchecked(bytes);
                reset.set_src_port(key.remote.port());
                reset.set_dst_port(key.guest.port());
                reset.set_seq_number(segment.ack_number());
                reset.set_header_len(20);
                reset.set_rst(true);
                reset.fill_checksum(&from.into(), &to.into());
            },
        );
    }

    /// `quoted` is the start of the packet that went nowhere. The guest reads "port" as a refused connection.
    pub fn send_unreachable(
        self,
        wire: &mut Outbox,
        key: FlowKey,
        why: Unreachable,
        quoted: &[u8],
    ) {
        const DESTINATION_UNREACHABLE: u8 = 3;
        let header = [DESTINATION_UNREACHABLE, why as u8, 0, 0, 0, 0, 0, 0];
        let sender = if why == Unreachable::Port {
            *key.remote.ip()
        } else {
            self.gateway
        };
        self.send_icmp(wire, (sender, *key.guest.ip()), [&header, quote(quoted)]);
    }
}

/// As much of a packet as an ICMP error needs.
pub fn quote(packet: &[u8]) -> &[u8] {
    &packet[..packet.len().min(96)]
}

pub fn answer_arp(wire: &mut Outbox, interface: &Interface, address: Ipv4Addr, mac: [u8; 6]) {
    let reply = ArpRepr::EthernetIpv4 {
        operation: ArpOperation::Reply,
        source_hardware_addr: EthernetAddress(mac),
        source_protocol_addr: address,
        target_hardware_addr: EthernetAddress(interface.mac),
        target_protocol_addr: interface.address,
    };
    let mut envelope = Envelope::new(interface, mac);
    envelope.header[HEADER - 2..].copy_from_slice(&ARP);
    envelope.send(wire, reply.buffer_len(), |buffer| {
        reply.emit(&mut ArpPacket::new_unchecked(buffer))
    });
}
