//! Decides where each of the guest's packets goes: to another container, to the built-in DNS server, to the client of a
//! published port, or to a socket of the host's.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use bulkhead_protocol::{Interface, RESOLVER, ROUTED_RESOLVER, is_link_local};
use mio::Token;
use smoltcp::wire::IpProtocol;
use socket2::{Socket, Type};
use tracing::debug;

use super::datagram::DatagramFlow;
use super::dns::{self, Workers, Zone};
use super::frame_writer::{self, FrameWriter};
use super::link::{Link, MAX_TOTAL_QUEUED, WhenFull};
use super::packet::{self, Content, FlowKey, IpPacket};
use super::published::UdpClients;
use super::sources::{Next, Source, Sources};
use super::tcp::{LargeBufferBudget, TcpFlow};
use super::{Change, Gateway, Message, nat, udp_listener};
use crate::binder::Binding;
use crate::files::watch::barrier::ChangeBarrier;
use crate::frames::{MAX_FRAME, Outbox};
use crate::network::{Peer, Port, Settings, Transport};
use crate::secrets::Proxy;

/// Returns whether the guest reaches the built-in DNS server at `address`.
pub fn is_dns_server(address: SocketAddr) -> bool {
    address.port() == dns::PORT && (address.ip() == RESOLVER || address.ip() == ROUTED_RESOLVER)
}

/// The gateway's settings, flows and links. `published` has its methods for inbound traffic, and `outbound` for the way out.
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
    pub secret_proxy: Option<Arc<Proxy>>,
    /// Holds one packet or datagram that was read from a socket of the host's.
    pub buffer: Vec<u8>,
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
    pub fn connect_to_dns_server(&mut self) -> io::Result<Socket> {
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
    pub fn handle_dns_query(&mut self, key: FlowKey, bytes: &[u8]) {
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
