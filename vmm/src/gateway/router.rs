//! Decides where each of the guest's packets goes: to another container, to the built-in DNS server, to the client of a
//! published port, or to a socket of the host's. It is also where the egress policy is enforced.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use bulkhead_protocol::{Interface, RESOLVER, ROUTED_RESOLVER, is_link_local};
use mio::Token;
use smoltcp::wire::{IpProtocol, TcpPacket};
use socket2::{Domain, Socket, Type};
use tracing::{debug, warn};

use super::datagram::DatagramFlow;
use super::dns::{self, Workers, Zone};
use super::frame_writer::{self, FrameWriter, Unreachable};
use super::link::{Link, MAX_TOTAL_QUEUED, WhenFull};
use super::packet::{self, Content, FlowKey, IpPacket, Protocol};
use super::published::UdpClients;
use super::sources::{MAX_TCP_FLOWS, Next, Source, Sources};
use super::tcp::{Interception, LargeBufferBudget, Origin, TcpFlow};
use super::{Change, Gateway, Message, nat, udp_listener};
use crate::binder::Binding;
use crate::files::watch::barrier::ChangeBarrier;
use crate::frames::{MAX_FRAME, Outbox};
use crate::network::{Peer, Port, Settings, Transport};
use crate::secrets::Proxy;

/// Returns whether the guest reaches the built-in DNS server at `address`.
fn is_dns_server(address: SocketAddr) -> bool {
    address.port() == dns::PORT && (address.ip() == RESOLVER || address.ip() == ROUTED_RESOLVER)
}

/// The gateway's settings, flows and links. `published` has its methods for inbound traffic.
pub struct Router {
    /// The handle to our own thread, through which DNS threads send their responses.
    pub gateway: Gateway,
    /// The frames to the guest.
    pub nic: Outbox,
    /// What those frames must pass before the guest gets them.
    barrier: Arc<ChangeBarrier>,
    pub settings: Arc<Settings>,
    pub sources: Sources,
    pub udp_clients: UdpClients,
    pub large_buffers: LargeBufferBudget,
    /// The DNS server's names. They are collected when first needed after a change of settings or peers.
    zone: Option<Arc<Zone>>,
    dns_workers: Workers,
    secret_proxy: Option<Arc<Proxy>>,
    /// Holds one packet or datagram that was read from a socket of the host's.
    pub buffer: Vec<u8>,
}

/// Creates a non-blocking socket on the host, and connects it. A TCP handshake is still under way when this returns.
fn dial(protocol: Protocol, address: SocketAddr) -> io::Result<Socket> {
    let (socket_type, socket_protocol) = match protocol {
        Protocol::Tcp => (Type::STREAM, None),
        Protocol::Udp => (Type::DGRAM, None),
        // This is a ping socket, which needs no privilege if `net.ipv4.ping_group_range` allows it.
        Protocol::Ping if address.is_ipv4() => (Type::DGRAM, Some(socket2::Protocol::ICMPV4)),
        Protocol::Ping => (Type::DGRAM, Some(socket2::Protocol::ICMPV6)),
    };
    let socket = Socket::new(
        Domain::for_address(address),
        socket_type.nonblocking(),
        socket_protocol,
    )
    .inspect_err(|error| warn!(?protocol, %error, "could not create a socket for the guest"))?;
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

impl Router {
    /// Creates a router with no networks, which drops every frame.
    pub fn new(
        gateway: Gateway,
        nic: Outbox,
        barrier: Arc<ChangeBarrier>,
        sources: Sources,
    ) -> Self {
        Self {
            barrier,
            gateway,
            nic,
            settings: Arc::default(),
            sources,
            udp_clients: UdpClients::default(),
            large_buffers: LargeBufferBudget::default(),
            zone: None,
            dns_workers: Workers::default(),
            secret_proxy: None,
            buffer: vec![0; MAX_FRAME],
        }
    }

    /// Returns the first of the guest's interfaces that `predicate` accepts.
    pub fn find_interface(&self, predicate: impl Fn(&Interface) -> bool) -> Option<&Interface> {
        self.settings
            .interfaces()
            .find(|interface| predicate(interface))
    }

    /// Applies a change of configuration.
    pub fn apply(&mut self, change: Change) -> io::Result<()> {
        self.zone = None;
        match change {
            Change::Settings(settings) => self.replace_settings(settings),
            Change::SecretProxy(proxy) => self.secret_proxy = Some(proxy),
            Change::Link(peer, socket) => self.add_link(peer, socket)?,
            Change::RenamePeer(peer) => {
                if let Some(token) = self.sources.link_token(peer.vlan, peer.address.into())
                    && let Some(Source::Link(link)) = self.sources.get_mut(token)
                {
                    link.peer.names = peer.names;
                }
            }
            Change::Publish(sockets) => {
                for (port, socket) in sockets {
                    self.add_listener(port, socket.into(), None)?;
                }
            }
            Change::OpenHostPort(binding, socket) => {
                let port = Port {
                    number: binding.address.port(),
                    transport: binding.transport,
                };
                self.add_listener(port, socket, Some(binding))?;
            }
            Change::CloseHostPort(binding) => {
                let found = (self
                    .sources
                    .host_ports(binding.transport, binding.address.port()))
                .find(|(_, other)| *other == binding);
                if let Some((token, _)) = found {
                    self.sources.remove(token);
                    self.udp_clients.forget_listener(token);
                }
            }
        }
        Ok(())
    }

    fn add_listener(
        &mut self,
        port: Port,
        socket: Socket,
        binding: Option<Binding>,
    ) -> io::Result<()> {
        if port.transport == Transport::Udp {
            udp_listener::prepare(&socket)?;
        }
        let listener = Source::Listener {
            port,
            socket,
            binding,
        };
        self.sources.add(listener).map(drop)
    }

    /// Replaces the settings, and closes the flows and links of each interface that has gone or changed.
    fn replace_settings(&mut self, settings: Settings) {
        let old_settings = std::mem::replace(&mut self.settings, Arc::new(settings));
        if old_settings.egress != self.settings.egress {
            let (monitor, egress) = (&self.gateway.monitor, &self.settings.egress);
            self.sources.end_outbound_flows(|key| {
                !is_dns_server(key.remote)
                    && !monitor.allows(egress, key.remote.ip(), key.remote_port())
            });
        }
        for old in old_settings.interfaces() {
            if self.settings.interfaces().any(|new| new == old) {
                continue;
            }
            self.sources.retain(|source| match source {
                Source::Tcp(TcpFlow { key, .. }) | Source::Datagram(DatagramFlow { key, .. }) => {
                    !old.has_address(key.guest.ip())
                }
                Source::Link(link) => link.peer.vlan != old.vlan,
                Source::Listener { .. } => true,
            });
            self.udp_clients = UdpClients::default();
        }
    }

    fn add_link(&mut self, peer: Peer, socket: OwnedFd) -> io::Result<()> {
        let interface = self
            .find_interface(|interface| {
                interface.vlan == peer.vlan && nat::subnet(interface).contains(&peer.address)
            })
            .ok_or_else(|| io::Error::other("the peer is on none of our networks"))?;
        let writer = FrameWriter::new(interface, peer.mac);
        self.sources
            .add(Source::Link(Link::new(peer, socket, writer)))?;
        Ok(())
    }

    /// Serves each ready source once. While the guest is not taking our frames, the host's sockets are left unread, so
    /// that the backlog stays in the host's kernel.
    pub fn serve_ready(&mut self) -> io::Result<()> {
        self.flush_nic()?;
        for token in std::mem::take(&mut self.sources.ready) {
            let is_tcp_flow = matches!(self.sources.get_mut(token), Some(Source::Tcp(_)));
            let queued = self.nic.queued();
            let next = match self.sources.get_mut(token) {
                // A TCP flow is served all the same, since it also has data for the host.
                Some(Source::Tcp(flow)) => flow.serve(&mut self.nic),
                Some(Source::Link(link)) if self.nic.is_congested() => {
                    link.flush();
                    Next::Again
                }
                Some(_) if self.nic.is_congested() => Next::Again,
                Some(Source::Datagram(flow)) => flow.serve(&mut self.nic, &mut self.buffer),
                Some(Source::Link(link)) => {
                    let next = link.serve(&mut self.nic, &mut self.buffer);
                    match next {
                        Next::Again => self.gateway.monitor.record_inbound_packet(),
                        // The peer's names go with its link.
                        Next::Close => self.zone = None,
                        Next::WaitForEvent | Next::WaitUntil(_) => {}
                    }
                    next
                }
                Some(&mut Source::Listener { port, .. }) => self.serve_listener(token, port),
                None => Next::Close,
            };
            // Our own acknowledgement of what the guest sent just before its suspension is no news.
            let is_news = |frame| !is_tcp_flow || !packet::is_bare_acknowledgement(frame);
            (self.gateway.monitor).wake_if(|| self.nic.frames_after(queued).any(is_news));
            self.sources.intercept_if_due(token);
            self.sources.schedule(token, next);
        }
        self.flush_nic()
    }

    fn flush_nic(&mut self) -> io::Result<()> {
        if !self.nic.is_empty() {
            self.barrier.wait();
        }
        self.nic.flush()
    }

    /// Handles one Ethernet frame from the guest.
    pub fn handle_frame(&mut self, frame: &[u8]) {
        let settings = self.settings.clone();
        let Some((interface, content)) = packet::parse(frame, settings.interfaces()) else {
            debug!(
                length = frame.len(),
                "dropped a frame that is not IP or an ARP request from one of the guest's interfaces"
            );
            return;
        };
        match content {
            Content::ArpRequest(address) => {
                if let Some(mac) = self.mac_of(interface, address.into()) {
                    frame_writer::send_arp_reply(&mut self.nic, interface, address, mac);
                }
            }
            Content::NeighborSolicitation { target, source } => {
                if let Some(mac) = self.mac_of(interface, target.into()) {
                    let nic = &mut self.nic;
                    frame_writer::send_neighbor_advertisement(nic, interface, source, target, mac);
                }
            }
            Content::Ip(packet) => {
                let is_handled = self.forward_to_peers(interface, &packet);
                if !is_handled {
                    self.route(interface, &packet);
                }
            }
        }
    }

    /// Returns the MAC address of the gateway or the peer that has `address`.
    fn mac_of(&self, interface: &Interface, address: IpAddr) -> Option<[u8; 6]> {
        if nat::is_gateway(interface, address) {
            return Some(Interface::mac_for(interface.gateway));
        }
        let token = self.sources.link_token(interface.vlan, address)?;
        Some(self.sources.link(token)?.peer.mac)
    }

    /// Sends a packet to the peer that it is for, or a broadcast or multicast to all on its network. Returns false if
    /// the packet is left for [`Self::route`].
    fn forward_to_peers(&mut self, interface: &Interface, packet: &IpPacket) -> bool {
        let destination = packet.destination;
        let is_for_all = match destination {
            IpAddr::V4(address) => {
                address.is_multicast()
                    || address.is_broadcast()
                    || address == nat::subnet(interface).broadcast()
            }
            IpAddr::V6(address) => address.is_multicast(),
        };
        let targets: Vec<Token> = match self.sources.link_token(interface.vlan, destination) {
            // A peer with `--link-local-ip` must not pass for a cloud's metadata service with those who have none.
            Some(_) if is_link_local(destination) && !is_link_local(packet.source) => return false,
            Some(token) => vec![token],
            // These are reports of IPv6 multicast groups, which no peer needs and which would count as traffic there.
            None if is_for_all && packet.protocol == IpProtocol::HopByHop => return true,
            None if is_for_all => self.sources.link_tokens_on(interface.vlan).collect(),
            None => return false,
        };
        // On the default network the egress policy applies to peers too.
        if self.settings.common_vlan == Some(interface.vlan) && !self.settings.egress.is_open() {
            if is_for_all {
                // It is dropped, since it would reach peers that the policy does not allow.
                return true;
            }
            let port = packet.classify().and_then(|(key, _)| key.remote_port());
            if !self.settings.egress.allows_address(destination, port) {
                // Routing reports the refusal, and sends the guest an ICMP error.
                return false;
            }
        }
        let total_queued: usize = self.sources.links().map(|link| link.queued).sum();
        let when_full = if is_for_all || total_queued >= MAX_TOTAL_QUEUED {
            WhenFull::Drop
        } else {
            WhenFull::Queue
        };
        for token in targets {
            if let Some(Source::Link(link)) = self.sources.get_mut(token) {
                if let Some((key, data)) = packet.classify() {
                    link.connections.note_outbound(key, data);
                }
                link.send(packet.bytes, when_full);
            }
        }
        true
    }

    /// Handles a packet that is not for a peer. It goes to the flow that it belongs to, or opens one.
    fn route(&mut self, interface: &Interface, packet: &IpPacket) {
        let Some((key, data)) = packet.classify() else {
            debug!(destination = %packet.destination, "dropped a packet that is a fragment, or not TCP, UDP or ping");
            return;
        };
        if let Some(client) = self.udp_clients.client_of(key) {
            return self.send_to_udp_client(client, data);
        }
        let writer = FrameWriter::from_gateway(interface);
        let bytes = packet.bytes;
        let flow = match (self.sources.flow_token(key), key.protocol) {
            (Some(token), _) => Ok(token),
            (None, Protocol::Udp) if is_dns_server(key.remote) => {
                return self.handle_dns_query(key, data);
            }
            (None, Protocol::Ping) if nat::is_gateway(interface, key.remote.ip()) => {
                // The gateway answers pings to its own address.
                return writer.send_datagram(&mut self.nic, key, data);
            }
            (None, Protocol::Tcp) => {
                // `classify` has checked the segment's length.
                let segment = TcpPacket::new_unchecked(data);
                let is_initial_syn = segment.syn() && !segment.ack() && !segment.rst();
                if !is_initial_syn {
                    return writer.send_reset(&mut self.nic, key, &segment);
                }
                self.open_flow(interface, key, bytes)
            }
            (None, Protocol::Udp | Protocol::Ping) => match self.bound_socket_of(key) {
                Some(socket) if self.admit(interface, key).is_some() => {
                    return self.send_from_bound_socket(socket, key, data);
                }
                _ => self.open_flow(interface, key, bytes),
            },
        };
        let token = match flow {
            Ok(token) => token,
            Err(error) => {
                debug!(protocol = ?key.protocol, remote = %key.remote, %error, "could not open a flow");
                return writer.send_unreachable(
                    &mut self.nic,
                    key,
                    Unreachable::from_error(&error),
                    bytes,
                );
            }
        };
        self.sources.ready.insert(token);
        match self.sources.get_mut(token) {
            Some(Source::Tcp(flow)) => flow.handle_packet(&mut self.nic, bytes),
            Some(Source::Datagram(flow)) => flow.handle_packet(&mut self.nic, bytes, data),
            _ => {}
        }
    }

    /// Creates the flow whose first packet from the guest is `packet`, with its socket on the host.
    fn open_flow(
        &mut self,
        interface: &Interface,
        key: FlowKey,
        packet: &[u8],
    ) -> io::Result<Token> {
        if key.protocol == Protocol::Tcp && self.sources.tcp_flows >= MAX_TCP_FLOWS {
            warn!("refused an outbound connection: the container has {MAX_TCP_FLOWS} open");
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        let host = if key.protocol == Protocol::Tcp && is_dns_server(key.remote) {
            self.connect_to_dns_server()?
        } else {
            let address = self
                .admit(interface, key)
                .ok_or(io::ErrorKind::HostUnreachable)?;
            dial(key.protocol, SocketAddr::new(address, key.remote.port()))?
        };
        let writer = FrameWriter::from_gateway(interface);
        self.sources.add(match key.protocol {
            Protocol::Tcp => {
                let origin = Origin::Guest {
                    syn: frame_writer::quote(packet).to_vec(),
                };
                let mut flow = TcpFlow::new(key, host, writer, &self.large_buffers, origin);
                if let Some(proxy) = self
                    .secret_proxy
                    .clone()
                    .filter(|_| !is_dns_server(key.remote))
                {
                    flow.interception = Interception::Undecided(proxy);
                }
                Source::Tcp(flow)
            }
            Protocol::Udp | Protocol::Ping => {
                Source::Datagram(DatagramFlow::new(key, host, writer))
            }
        })
    }

    /// Returns the address that the host dials for a new flow, or `None` if the guest may not go there. A refusal by
    /// the egress policy is reported to the monitor.
    fn admit(&self, interface: &Interface, key: FlowKey) -> Option<IpAddr> {
        let monitor = &self.gateway.monitor;
        let wanted = key.remote.ip();
        let port = key.remote_port();
        if monitor.allows(&self.settings.egress, wanted, port) {
            return nat::destination(&self.settings, interface, wanted);
        }
        monitor.report_refusal(match port {
            Some(_) => key.remote.to_string(),
            None => wanted.to_string(),
        });
        None
    }

    /// Returns the DNS server's current names.
    fn zone(&mut self) -> Arc<Zone> {
        let zone = self.zone.get_or_insert_with(|| {
            let peers: Vec<_> = self.sources.links().map(|link| &link.peer).collect();
            let mut zone = Zone::new(&self.settings, &peers);
            zone.monitor = self.gateway.monitor.clone();
            zone.gateway = Some(self.gateway.clone());
            Arc::new(zone)
        });
        zone.clone()
    }

    /// Starts a thread that serves DNS over TCP, and returns a socket to it that a flow can use as the host's.
    fn connect_to_dns_server(&mut self) -> io::Result<Socket> {
        let (ours, theirs) = UnixStream::pair()?;
        let zone = self.zone();
        self.dns_workers.spawn(move || {
            if let Err(error) = zone.serve_tcp(theirs)
                && error.kind() != io::ErrorKind::UnexpectedEof
            {
                debug!(%error, "closed a connection to the DNS server");
            }
        });
        Ok(ours.into())
    }

    /// Answers a query that came by UDP: at once for a container's name, and otherwise from a thread.
    fn handle_dns_query(&mut self, key: FlowKey, bytes: &[u8]) {
        let Some(query) = dns::parse(bytes) else {
            debug!("dropped a malformed DNS query");
            return;
        };
        let zone = self.zone();
        if let Some(response) = zone.answer(&query) {
            return self.send_to_guest(key, &response);
        }
        let gateway = self.gateway.clone();
        let bytes = bytes.to_vec();
        self.dns_workers.spawn(move || {
            let response = zone.forward(&query, &bytes, Type::DGRAM);
            gateway.send(Message::DnsResponse { key, response });
        });
    }

    /// Sends the guest a datagram of the flow `key`, unless the guest has left that network meanwhile.
    pub fn send_to_guest(&mut self, key: FlowKey, data: &[u8]) {
        if let Some(interface) =
            self.find_interface(|interface| interface.has_address(key.guest.ip()))
        {
            FrameWriter::from_gateway(interface).send_datagram(&mut self.nic, key, data);
        }
    }
}
