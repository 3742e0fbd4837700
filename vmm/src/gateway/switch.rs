//! Decides where each of the guest's packets goes.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use bulkhead_protocol::{Interface, RESOLVER};
use mio::Token;
use smoltcp::wire::{Ipv4Packet, TcpPacket};
use socket2::Type;

use super::datagram::{DatagramFlow, dial};
use super::dns::{self, Workers, Zone};
use super::link::{Link, MAX_QUEUED};
use super::packet::{self, Content, Envelope, FlowKey, Protocol, Unreachable};
use super::published::Clients;
use super::sources::{MAX_TCP_FLOWS, Next, Source, Sources};
use super::tcp::{LargeBuffers, TcpFlow};
use super::{Change, Gateway, Message, policy};
use crate::frames::{MAX_FRAME, Outbox};
use crate::network::{Settings, mac_for};

pub struct Switch {
    pub gateway: Gateway,
    pub wire: Outbox,
    pub settings: Arc<Settings>,
    pub sources: Sources,
    pub clients: Clients,
    pub large_buffers: LargeBuffers,
    /// Made when it is first needed after a change.
    zone: Option<Arc<Zone>>,
    workers: Workers,
    pub buffer: Vec<u8>,
}

fn port_of(key: FlowKey) -> Option<u16> {
    (key.protocol != Protocol::Ping).then_some(key.remote.port())
}

impl Switch {
    pub fn new(gateway: Gateway, wire: Outbox, sources: Sources) -> Self {
        let (settings, clients, large_buffers, zone, workers) = Default::default();
        Self {
            gateway,
            wire,
            settings,
            sources,
            clients,
            large_buffers,
            zone,
            workers,
            buffer: vec![0; MAX_FRAME],
        }
    }

    pub fn interface(&self, wanted: impl Fn(&Interface) -> bool) -> Option<&Interface> {
        self.settings
            .endpoints
            .iter()
            .map(|endpoint| &endpoint.interface)
            .find(|interface| wanted(interface))
    }

    pub fn apply(&mut self, change: Change) -> io::Result<()> {
        self.zone = None;
        match change {
            Change::Settings(settings) => {
                let is_kept = |interface: &Interface| {
                    settings
                        .endpoints
                        .iter()
                        .any(|endpoint| endpoint.interface == *interface)
                };
                let old = std::mem::replace(&mut self.settings, Arc::new(settings.clone()));
                for gone in old
                    .endpoints
                    .iter()
                    .map(|endpoint| &endpoint.interface)
                    .filter(|interface| !is_kept(interface))
                {
                    self.sources.retain(|source| match source {
                        Source::Tcp(TcpFlow { key, .. })
                        | Source::Datagram(DatagramFlow { key, .. }) => {
                            *key.guest.ip() != gone.address
                        }
                        Source::Link(link) => link.peer.vlan != gone.vlan,
                        Source::Listener(..) => true,
                    });
                    self.clients = Clients::default();
                }
                Ok(())
            }
            Change::Link(peer, end) => {
                let interface = self.interface(|interface| {
                    interface.vlan == peer.vlan && policy::subnet(interface).contains(&peer.address)
                });
                let envelope = Envelope::new(
                    interface
                        .ok_or_else(|| io::Error::other("the peer is on none of our networks"))?,
                    peer.mac,
                );
                self.sources
                    .add(Source::Link(Link::new(peer, end, envelope)))
                    .map(drop)
            }
            Change::RenamePeer(peer) => {
                let token = self.sources.links.get(&(peer.vlan, peer.address)).copied();
                if let Some(Source::Link(link)) = token.and_then(|token| self.sources.get(token)) {
                    link.peer.names = peer.names;
                }
                Ok(())
            }
            Change::Publish(sockets) => sockets.into_iter().try_for_each(|(port, socket)| {
                self.sources
                    .add(Source::Listener(port, socket.into()))
                    .map(drop)
            }),
        }
    }

    /// While the guest is not taking what we send, the host's sockets are left unread.
    pub fn serve_due(&mut self) -> io::Result<()> {
        self.wire.flush()?;
        let mut round = std::mem::take(&mut self.sources.due);
        while let Some(token) = round.pop_first() {
            let next = match self.sources.get(token) {
                Some(Source::Tcp(flow)) => flow.serve(&mut self.wire),
                Some(Source::Link(link)) if self.wire.is_congested() => {
                    link.flush();
                    Next::Again
                }
                Some(_) if self.wire.is_congested() => Next::Again,
                Some(Source::Datagram(flow)) => flow.serve(&mut self.wire, &mut self.buffer),
                Some(Source::Link(link)) => {
                    let next = link.serve(&mut self.wire, &mut self.buffer);
                    if matches!(next, Next::Again) {
                        self.gateway.monitor.note_packet();
                    }
                    self.zone.take_if(|_| matches!(next, Next::Close));
                    next
                }
                Some(&mut Source::Listener(port, _)) => self.serve_listener(token, port),
                None => Next::Close,
            };
            self.sources.schedule(token, next);
        }
        self.wire.flush()
    }

    pub fn take_frame(&mut self, frame: &[u8]) {
        let settings = self.settings.clone();
        match packet::parse(
            frame,
            settings
                .endpoints
                .iter()
                .map(|endpoint| &endpoint.interface),
        ) {
            Some((interface, Content::Arp(address))) => {
                let peer = self
                    .sources
                    .links
                    .get(&(interface.vlan, address))
                    .and_then(|token| self.sources.link(*token));
                let mac = if address == interface.gateway {
                    Some(mac_for(address))
                } else {
                    peer.map(|link| link.peer.mac)
                };
                mac.into_iter()
                    .for_each(|mac| packet::answer_arp(&mut self.wire, interface, address, mac));
            }
            Some((interface, Content::Ip(packet))) if !self.pass_to_peers(interface, &packet) => {
                self.route(interface, &packet)
            }
            _ => {}
        }
    }

    /// Says whether the packet was for other containers.
    fn pass_to_peers(&mut self, interface: &Interface, packet: &Ipv4Packet<&[u8]>) -> bool {
        let (destination, links) = (packet.dst_addr(), &self.sources.links);
        let is_for_all = destination.is_multicast()
            || destination.is_broadcast()
            || destination == policy::subnet(interface).broadcast();
        let targets: Vec<Token> = match links.get(&(interface.vlan, destination)) {
            Some(token) => vec![*token],
            None if is_for_all => links
                .iter()
                .filter(|((vlan, _), _)| *vlan == interface.vlan)
                .map(|(_, token)| *token)
                .collect(),
            None => return false,
        };
        if self.settings.common_vlan == Some(interface.vlan) && !self.settings.egress.is_open() {
            let port = packet::classify(packet).and_then(|(key, _)| port_of(key));
            // Routing refuses it aloud.
            if is_for_all || !self.settings.egress.allows_address(destination, port) {
                return is_for_all;
            }
        }
        let queued: usize = links
            .values()
            .filter_map(|token| self.sources.link(*token))
            .map(|link| link.queued)
            .sum();
        for token in targets {
            if let Some(Source::Link(link)) = self.sources.get(token) {
                link.send(packet.as_ref(), !is_for_all && queued < MAX_QUEUED);
            }
        }
        true
    }

    fn route(&mut self, interface: &Interface, packet: &Ipv4Packet<&[u8]>) {
        let Some((key, data)) = packet::classify(packet) else {
            return;
        };
        let (envelope, bytes) = (Envelope::from_gateway(interface), packet.as_ref());
        if let Some((listener, client)) = self.clients.client_of(key) {
            if let Some(Source::Listener(_, socket)) = self.sources.get(listener) {
                let _ = socket.send_to(data, &client.into());
            }
            return;
        }
        let opened = match (self.sources.flow(key), key.protocol) {
            (Some(token), _) => Ok(token),
            (None, Protocol::Udp) if key.remote == SocketAddrV4::new(RESOLVER, dns::PORT) => {
                return self.resolve(key, data);
            }
            (None, Protocol::Ping) if *key.remote.ip() == interface.gateway => {
                return envelope.send_datagram(&mut self.wire, key, data);
            }
            (None, Protocol::Tcp) => match TcpPacket::new_unchecked(data) {
                segment if segment.syn() && !segment.ack() && !segment.rst() => {
                    self.open(interface, key, bytes)
                }
                segment => return envelope.send_reset(&mut self.wire, key, &segment),
            },
            (None, _) => self.open(interface, key, bytes),
        };
        match opened.map(|token| (self.sources.due.insert(token), self.sources.get(token)).1) {
            Ok(Some(Source::Tcp(flow))) => flow.take_packet(&mut self.wire, bytes),
            Ok(Some(Source::Datagram(flow))) => flow.take_packet(&mut self.wire, bytes, data),
            Ok(_) => {}
            Err(error) => {
                envelope.send_unreachable(&mut self.wire, key, Unreachable::because(&error), bytes)
            }
        }
    }

    fn open(&mut self, interface: &Interface, key: FlowKey, packet: &[u8]) -> io::Result<Token> {
        if key.protocol == Protocol::Tcp && self.sources.tcp_flows >= MAX_TCP_FLOWS {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        let host = if key.remote == SocketAddrV4::new(RESOLVER, dns::PORT) {
            let ((ours, theirs), zone) = (UnixStream::pair()?, self.zone());
            self.workers.spawn(move || drop(zone.converse(theirs)));
            ours.into()
        } else {
            let address = self
                .admit(interface, key)
                .ok_or(io::ErrorKind::HostUnreachable)?;
            dial(key.protocol, (address, key.remote.port()).into())?
        };
        let envelope = Envelope::from_gateway(interface);
        self.sources.add(match key.protocol {
            Protocol::Tcp => Source::Tcp(TcpFlow::new(
                key,
                host,
                envelope,
                &self.large_buffers,
                packet::quote(packet),
            )),
            Protocol::Udp | Protocol::Ping => {
                Source::Datagram(DatagramFlow::new(key, host, envelope))
            }
        })
    }

    /// The address that the host dials for a new flow, if it may.
    fn admit(&self, interface: &Interface, key: FlowKey) -> Option<Ipv4Addr> {
        let (egress, monitor, wanted, port) = (
            &self.settings.egress,
            &self.gateway.monitor,
            *key.remote.ip(),
            port_of(key),
        );
        let address = policy::destination(&self.settings, interface, wanted);
        if egress.allows_address(wanted, port) || monitor.is_granted(wanted, port) {
            return address;
        }
        monitor.note_refusal(
            port.map_or_else(|| wanted.to_string(), |port| format!("{wanted}:{port}")),
        );
        None
    }

    fn zone(&mut self) -> Arc<Zone> {
        let peers = || {
            self.sources
                .links
                .values()
                .filter_map(|token| Some(&self.sources.link(*token)?.peer))
                .collect::<Vec<_>>()
        };
        self.zone
            .get_or_insert_with(|| {
                let mut zone = Zone::new(&self.settings, &peers());
                zone.monitor = self.gateway.monitor.clone();
                Arc::new(zone)
            })
            .clone()
    }

    fn resolve(&mut self, key: FlowKey, bytes: &[u8]) {
        let (Some(question), zone) = (dns::parse(bytes), self.zone()) else {
            return;
        };
        if let Some(answer) = zone.answer(&question) {
            return self.send_answer(key, &answer);
        }
        let (gateway, bytes) = (self.gateway.clone(), bytes.to_vec());
        self.workers.spawn(move || {
            gateway.send(Message::Answer(
                key,
                zone.forward(&question, &bytes, Type::DGRAM),
            ))
        });
    }

    pub fn send_answer(&mut self, key: FlowKey, answer: &[u8]) {
        if let Some(envelope) = self
            .interface(|interface| interface.address == *key.guest.ip())
            .map(Envelope::from_gateway)
        {
            envelope.send_datagram(&mut self.wire, key, answer);
        }
    }
}
