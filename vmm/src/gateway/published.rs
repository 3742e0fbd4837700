//! Inbound traffic: the connections and datagrams that arrive at a container's published ports, or at those that it has
//! bound on the host's network, and the addresses and ports that the guest sees for each client.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use mio::Token;
use socket2::Socket;
use tracing::{debug, warn};

use super::frame_writer::FrameWriter;
use super::nat;
use super::packet::{FlowKey, Protocol};
use super::router::Router;
use super::sources::{MAX_TCP_FLOWS, Next, Source};
use super::tcp::{Origin, TcpFlow};
use super::udp_listener::{self, Addresses};
use crate::binder::Binding;
use crate::network::{Port, Transport};

const MAX_UDP_CLIENTS: usize = 4096;
/// The lowest source port that is made up for a client. Those below are privileged.
const FIRST_NAT_PORT: u16 = 1024;
/// The ports that Linux gives to a guest's own connections. On the host's network, a local client has the same address
/// as those, so it must not seem to have one of their ports.
const GUEST_EPHEMERAL_PORTS: RangeInclusive<u16> = 32768..=60999;
/// How long a listener is left alone after an error. That is most likely a lack of descriptors, and no event announces
/// its end.
const LISTENER_RETRY_DELAY: Duration = Duration::from_millis(100);

/// A client of a published UDP port. It has no socket of its own: replies leave through the listener's.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct UdpClient {
    listener: Token,
    addresses: Addresses,
}

/// Maps between the clients of published UDP ports and the flows that the guest sees for them.
#[derive(Default)]
pub struct UdpClients {
    /// The source port that was last made up for a client, of UDP or TCP, that appears as the gateway.
    last_nat_port: u16,
    keys: HashMap<UdpClient, FlowKey>,
    clients: HashMap<FlowKey, KnownClient>,
}

struct KnownClient {
    client: UdpClient,
    last_seen: Instant,
}

impl UdpClients {
    /// Returns the client that the guest's datagrams of the flow `key` are replies to, if there is one.
    pub fn client_of(&self, key: FlowKey) -> Option<UdpClient> {
        self.clients.get(&key).map(|known| known.client)
    }

    /// Returns the flow that `client` has, and the client as that knows it.
    fn find(&self, client: UdpClient) -> Option<(UdpClient, FlowKey)> {
        let mut spoken_to = client;
        spoken_to.addresses.local = None;
        [client, spoken_to]
            .into_iter()
            .find_map(|client| Some((client, *self.keys.get(&client)?)))
    }

    /// Forgets the clients of a listener that has been closed.
    pub fn forget_listener(&mut self, listener: Token) {
        self.keys.retain(|client, _| client.listener != listener);
        self.clients
            .retain(|_, known| known.client.listener != listener);
    }

    /// Records a datagram from `client`. If there are too many clients, the one that has been quiet for longest goes.
    fn record(&mut self, client: UdpClient, key: FlowKey) {
        self.keys.insert(client, key);
        self.clients.insert(
            key,
            KnownClient {
                client,
                last_seen: Instant::now(),
            },
        );
        if self.clients.len() > MAX_UDP_CLIENTS
            && let Some((&key, oldest)) =
                self.clients.iter().min_by_key(|(_, known)| known.last_seen)
        {
            self.keys.remove(&oldest.client);
            self.clients.remove(&key);
        }
    }
}

impl Router {
    /// Takes one connection or datagram from the listener `token`, for the guest's `port`.
    pub fn serve_listener(&mut self, token: Token, port: Port) -> Next {
        match self.accept(token, port) {
            Ok(next) => next,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Next::WaitForEvent,
            Err(error) => {
                warn!(port = port.number, %error, "could not take a client of a published port");
                Next::WaitUntil(Instant::now() + LISTENER_RETRY_DELAY)
            }
        }
    }

    fn accept(&mut self, listener: Token, port: Port) -> io::Result<Next> {
        let Some(Source::Listener { socket, .. }) = self.sources.get_mut(listener) else {
            return Ok(Next::Close);
        };
        match port.transport {
            Transport::Tcp => {
                let (connection, address) = socket.accept()?;
                if let Some(client) = address.as_socket() {
                    let local = connection
                        .local_addr()
                        .ok()
                        .and_then(|local| local.as_socket());
                    let local = local.map(|local| local.ip());
                    self.handle_connection(connection, Addresses { client, local }, port);
                }
            }
            Transport::Udp => {
                let (length, addresses) = udp_listener::receive(socket, &mut self.buffer)?;
                self.handle_datagram(
                    UdpClient {
                        listener,
                        addresses,
                    },
                    port,
                    length,
                );
            }
        }
        Ok(Next::Again)
    }

    /// Starts a flow to the guest for an accepted connection, or closes that.
    fn handle_connection(&mut self, socket: Socket, addresses: Addresses, port: Port) {
        let Some((key, writer)) = self.new_inbound_flow(Protocol::Tcp, addresses, port) else {
            debug!(client = %addresses.client, "closed an inbound connection: the guest has no address or port for it");
            return;
        };
        if self.sources.tcp_flows >= MAX_TCP_FLOWS {
            warn!("closed an inbound connection: the container has {MAX_TCP_FLOWS} open");
            return;
        }
        let origin = Origin::PublishedPort {
            _connection: self.gateway.monitor.record_inbound_connection(),
        };
        let flow = TcpFlow::new(key, socket, writer, &self.large_buffers, origin);
        if let Err(error) = self.sources.add(Source::Tcp(flow)) {
            warn!(%error, "closed an inbound connection");
        }
    }

    /// Passes to the guest the datagram that is in the first `length` bytes of the buffer.
    fn handle_datagram(&mut self, client: UdpClient, port: Port, length: usize) {
        let (client, key) = if let Some(known) = self.udp_clients.find(client) {
            known
        } else if let Some((key, _)) = self.new_inbound_flow(Protocol::Udp, client.addresses, port)
        {
            (client, key)
        } else {
            debug!(client = %client.addresses.client, "dropped an inbound datagram: the guest has no address or port for it");
            return;
        };
        self.udp_clients.record(client, key);
        self.gateway.monitor.record_inbound_packet();
        if let Some(interface) =
            self.find_interface(|interface| interface.has_address(key.guest.ip()))
        {
            FrameWriter::from_gateway(interface).send_datagram(
                &mut self.nic,
                key,
                &self.buffer[..length],
            );
        }
    }

    /// Sends the guest's reply to a client, from the published port.
    pub fn send_to_udp_client(&mut self, client: UdpClient, data: &[u8]) {
        if let Some(Source::Listener { socket, .. }) = self.sources.get_mut(client.listener)
            && let Err(error) = udp_listener::reply(socket, client.addresses, data)
        {
            debug!(client = %client.addresses.client, %error, "dropped a reply to a client of a published port");
        }
    }

    /// Returns the socket that a guest on the host's network has bound for the source of the datagram `key`.
    pub fn bound_socket_of(&self, key: FlowKey) -> Option<(Token, Binding)> {
        let source = key.guest.ip();
        let is_source = |binding: &Binding| match binding.address.ip() {
            IpAddr::V4(any) if any.is_unspecified() => source.is_ipv4(),
            IpAddr::V6(any) if any.is_unspecified() => source.is_ipv6() || !binding.is_ipv6_only,
            bound => bound.to_canonical() == source,
        };
        (self.sources.host_ports(Transport::Udp, key.guest.port()))
            .find(|(_, binding)| key.protocol == Protocol::Udp && is_source(binding))
    }

    /// Sends the first datagram of the flow `key` from the host's socket that the guest has bound, where the answer is
    /// to come too.
    pub fn send_from_bound_socket(
        &mut self,
        (listener, binding): (Token, Binding),
        key: FlowKey,
        data: &[u8],
    ) {
        let mut client = key.remote;
        if let (IpAddr::V4(address), true) = (client.ip(), binding.address.is_ipv6()) {
            client.set_ip(address.to_ipv6_mapped().into());
        }
        let addresses = Addresses {
            client,
            local: None,
        };
        let client = UdpClient {
            listener,
            addresses,
        };
        self.udp_clients.record(client, key);
        self.send_to_udp_client(client, data);
    }

    /// Chooses the flow that the guest sees for a new client, on its first network that is not internal. A client that
    /// keeps its address also keeps its port if that is free, and any other gets the next free one.
    fn new_inbound_flow(
        &mut self,
        protocol: Protocol,
        Addresses { client, local }: Addresses,
        port: Port,
    ) -> Option<(FlowKey, FrameWriter)> {
        let settings = self.settings.clone();
        let interface = settings
            .interfaces()
            .find(|interface| !interface.internal)?;
        let is_on_host = interface.is_on_host_network();
        let (own, source, keeps_port) = if is_on_host {
            let source = client.ip().to_canonical();
            let local = local.map(|local| local.to_canonical());
            let own = nat::host_network_address(interface, source, local)?;
            (
                own,
                source,
                protocol == Protocol::Udp || !nat::is_local(interface, source),
            )
        } else {
            let (own, source) = nat::published_addresses(&settings, interface, client.ip());
            (own, source, !nat::is_gateway(interface, source))
        };

        let next_port = self.udp_clients.last_nat_port.saturating_add(1);
        let is_guests_own = |number: &u16| {
            GUEST_EPHEMERAL_PORTS.contains(number)
                || self
                    .sources
                    .host_ports(port.transport, *number)
                    .next()
                    .is_some()
        };
        let nat_ports = (next_port.max(FIRST_NAT_PORT)..u16::MAX)
            .chain(FIRST_NAT_PORT..u16::MAX)
            .filter(|number| !is_on_host || !is_guests_own(number));
        let key = (keeps_port.then_some(client.port()).into_iter())
            .chain(nat_ports)
            .map(|source_port| FlowKey {
                protocol,
                guest: SocketAddr::new(own, port.number),
                remote: SocketAddr::new(source, source_port),
            })
            .find(|key| {
                self.sources.flow_token(*key).is_none()
                    && self.udp_clients.client_of(*key).is_none()
            })?;
        if !keeps_port {
            self.udp_clients.last_nat_port = key.remote.port();
        }
        Some((key, FrameWriter::from_gateway(interface)))
    }
}
