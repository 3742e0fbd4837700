//! The gateway's loop: decides where each of the guest's packets goes, and serves the host's sockets in turn.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use bulkhead_protocol::{Interface, RESOLVER};
use mio::{Events, Poll, Token, Waker};
use rustix::net::RecvFlags;
use smoltcp::wire::{Ipv4Packet, TcpPacket};
use socket2::{Socket, Type};

use super::datagram::{DatagramFlow, dial};
use super::dns::{self, Workers, Zone};
use super::link::{Link, MAX_QUEUED};
use super::packet::{self, Content, Envelope, FlowKey, Protocol, Unreachable};
use super::published::UdpClients;
use super::sources::{MAX_TCP_FLOWS, Next, Source, Sources, watch};
use super::tcp::{LargeBuffers, TcpFlow};
use super::{Change, Gateway, Message, policy};
use crate::frames::{self, Inbox, MAX_FRAME, Outbox};
use crate::network::{Port, Settings, Transport, mac_for};

const WAKER: Token = Token(0);
const WIRE: Token = Token(1);
/// How many of the guest's frames are taken before the host's sockets get their turn.
const BATCH: usize = 64;
const FIRST_CLIENT_PORT: u16 = 1024;

pub struct Router {
    poll: Poll,
    events: Events,
    messages: Receiver<Message>,
    inbox: Inbox,
    has_more_frames: bool,
    finishing: Option<Sender<()>>,
    switch: Switch,
}

struct Switch {
    gateway: Gateway,
    wire: Outbox,
    settings: Arc<Settings>,
    sources: Sources,
    udp_clients: UdpClients,
    last_client_port: u16,
    large_buffers: LargeBuffers,
    /// Made when it is first needed after a change.
    zone: Option<Arc<Zone>>,
    workers: Workers,
    buffer: Vec<u8>,
}

impl Router {
    pub fn new(wire: UnixStream) -> io::Result<(Gateway, Self)> {
        let (poll, (inbox, wire), (sender, messages)) =
            (Poll::new()?, frames::split(wire)?, mpsc::channel());
        watch(poll.registry(), inbox.socket.as_raw_fd(), WIRE)?;
        let gateway = Gateway {
            messages: sender,
            waker: Arc::new(Waker::new(poll.registry(), WAKER)?),
        };
        let switch = Switch {
            gateway: gateway.clone(),
            wire,
            settings: Arc::default(),
            sources: Sources::new(poll.registry().try_clone()?, WIRE),
            udp_clients: UdpClients::default(),
            last_client_port: 0,
            large_buffers: LargeBuffers::default(),
            zone: None,
            workers: Workers::default(),
            buffer: vec![0; MAX_FRAME],
        };
        let events = Events::with_capacity(256);
        Ok((
            gateway,
            Self {
                poll,
                events,
                messages,
                inbox,
                has_more_frames: false,
                finishing: None,
                switch,
            },
        ))
    }

    /// Waits for work, for at most `patience`, and does one round of it.
    pub fn turn(&mut self, patience: Option<Duration>) -> io::Result<()> {
        let (switch, now) = (&mut self.switch, Instant::now());
        let deadline = switch.sources.advance(now).map(|deadline| deadline - now);
        let has_work =
            self.has_more_frames || (!switch.sources.due.is_empty() && !switch.wire.is_congested());
        match self.poll.poll(
            &mut self.events,
            if has_work {
                Some(Duration::ZERO)
            } else {
                patience.or(deadline)
            },
        ) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
            _ => switch.sources.due.extend(
                self.events
                    .iter()
                    .map(|event| event.token())
                    .filter(|token| *token > WIRE),
            ),
        }
        for message in self.messages.try_iter() {
            match message {
                Message::Change(change, done) => drop(done.send(switch.apply(change))),
                Message::Answer(key, answer) => switch.send_answer(key, &answer),
                Message::Finish(done) => {
                    switch
                        .sources
                        .retain(|source| matches!(source, Source::Tcp(_)));
                    self.finishing = Some(done);
                }
            }
        }
        for _ in 0..BATCH {
            let frame = self.inbox.receive()?;
            self.has_more_frames = frame.is_some();
            let Some(frame) = frame else { break };
            switch.take_frame(frame);
        }
        switch.serve_due()?;
        let is_delivering =
            |source: &Source| matches!(source, Source::Tcp(flow) if flow.has_undelivered());
        self.finishing
            .take_if(|_| !self.has_more_frames && !switch.sources.iter().any(is_delivering));
        Ok(())
    }
}

impl Switch {
    fn interface(&self, wanted: impl Fn(&Interface) -> bool) -> Option<&Interface> {
        self.settings
            .endpoints
            .iter()
            .map(|endpoint| &endpoint.interface)
            .find(|interface| wanted(interface))
    }

    fn apply(&mut self, change: Change) -> io::Result<()> {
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
                    self.udp_clients = UdpClients::default();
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
            Change::Publish(sockets) => sockets.into_iter().try_for_each(|(port, socket)| {
                self.sources
                    .add(Source::Listener(port, socket.into()))
                    .map(drop)
            }),
        }
    }

    /// While the guest is not taking what we send, the host's sockets are left unread.
    fn serve_due(&mut self) -> io::Result<()> {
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

    fn take_frame(&mut self, frame: &[u8]) {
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
        if let Some((listener, client)) = self.udp_clients.client_of(key) {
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
            let address = policy::destination(&self.settings, interface, *key.remote.ip())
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

    fn zone(&mut self) -> Arc<Zone> {
        let peers = || {
            self.sources
                .links
                .values()
                .filter_map(|token| Some(&self.sources.link(*token)?.peer))
                .collect::<Vec<_>>()
        };
        self.zone
            .get_or_insert_with(|| Arc::new(Zone::new(&self.settings, &peers())))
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

    fn send_answer(&mut self, key: FlowKey, answer: &[u8]) {
        if let Some(envelope) = self
            .interface(|interface| interface.address == *key.guest.ip())
            .map(Envelope::from_gateway)
        {
            envelope.send_datagram(&mut self.wire, key, answer);
        }
    }

    /// Takes one connection or datagram.
    fn serve_listener(&mut self, token: Token, port: Port) -> Next {
        let Some(Source::Listener(_, listener)) = self.sources.get(token) else {
            return Next::Close;
        };
        let taken = match port.transport {
            Transport::Tcp => listener
                .accept()
                .map(|(socket, client)| self.take_connection(socket, client.as_socket(), port)),
            Transport::Udp => {
                rustix::net::recvfrom(listener.as_fd(), &mut self.buffer[..], RecvFlags::empty())
                    .map(|(count, _, client)| {
                        self.take_datagram(
                            token,
                            client.and_then(|client| client.try_into().ok()),
                            port,
                            count,
                        )
                    })
                    .map_err(io::Error::from)
            }
        };
        match taken {
            Ok(_) => Next::Again,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Next::Wait(None),
            // Out of descriptors, most likely, and no event will say when that is over.
            Err(_) => Next::Wait(Some(Instant::now() + Duration::from_millis(100))),
        }
    }

    fn take_connection(
        &mut self,
        socket: Socket,
        client: Option<SocketAddr>,
        port: Port,
    ) -> Option<()> {
        let (key, envelope) = self
            .new_client(Protocol::Tcp, client?, port)
            .filter(|_| self.sources.tcp_flows < MAX_TCP_FLOWS)?;
        self.sources
            .add(Source::Tcp(TcpFlow::new(
                key,
                socket,
                envelope,
                &self.large_buffers,
                &[],
            )))
            .ok()
            .map(drop)
    }

    fn take_datagram(
        &mut self,
        listener: Token,
        client: Option<SocketAddr>,
        port: Port,
        length: usize,
    ) -> Option<()> {
        let client = client?;
        let key = self
            .udp_clients
            .key_of((listener, client))
            .or_else(|| Some(self.new_client(Protocol::Udp, client, port)?.0))?;
        self.udp_clients.note((listener, client), key);
        let envelope = Envelope::from_gateway(
            self.interface(|interface| interface.address == *key.guest.ip())?,
        );
        envelope.send_datagram(&mut self.wire, key, &self.buffer[..length]);
        Some(())
    }

    /// How the guest will see a client of a published port.
    fn new_client(
        &mut self,
        protocol: Protocol,
        client: SocketAddr,
        port: Port,
    ) -> Option<(FlowKey, Envelope)> {
        let interface = self.interface(|interface| !interface.internal)?.clone();
        let source: Ipv4Addr = policy::apparent_source(&self.settings, &interface, client.ip());
        let key = |from| FlowKey {
            protocol,
            guest: SocketAddrV4::new(interface.address, port.number),
            remote: SocketAddrV4::new(source, from),
        };
        let own = (source != interface.gateway).then_some(client.port());
        let others = (self
            .last_client_port
            .saturating_add(1)
            .max(FIRST_CLIENT_PORT)..u16::MAX)
            .chain(FIRST_CLIENT_PORT..u16::MAX);
        let key = own.into_iter().chain(others).map(key).find(|key| {
            self.sources.flow(*key).is_none() && self.udp_clients.client_of(*key).is_none()
        })?;
        if own.is_none() {
            self.last_client_port = key.remote.port();
        }
        Some((key, Envelope::from_gateway(&interface)))
    }
}
