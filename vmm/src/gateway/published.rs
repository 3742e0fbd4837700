//! Inbound traffic: the connections and datagrams that arrive at a container's published ports, and the source address
//! and port that the guest sees for each client.

use std::collections::HashMap;
use std::io;
use std::net::{SocketAddr, SocketAddrV4};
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
use crate::network::{Port, Transport};

const MAX_UDP_CLIENTS: usize = 4096;
/// The lowest source port that is made up for a client. Those below are privileged.
const FIRST_NAT_PORT: u16 = 1024;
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
                if let Some(address) = address.as_socket() {
                    self.handle_connection(connection, address, port);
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
    fn handle_connection(&mut self, socket: Socket, client: SocketAddr, port: Port) {
        let Some((key, writer)) = self.new_inbound_flow(Protocol::Tcp, client, port) else {
            debug!(%client, "closed an inbound connection: the guest has no address or port for it");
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
        let key = if let Some(key) = self.udp_clients.keys.get(&client) {
            *key
        } else if let Some((key, _)) =
            self.new_inbound_flow(Protocol::Udp, client.addresses.client, port)
        {
            key
        } else {
            debug!(client = %client.addresses.client, "dropped an inbound datagram: the guest has no address or port for it");
            return;
        };
        self.udp_clients.record(client, key);
        self.gateway.monitor.record_inbound_packet();
        if let Some(interface) =
            self.find_interface(|interface| interface.address == *key.guest.ip())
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

    /// Chooses the flow that the guest sees for a new client, on its first network that is not internal. A client that
    /// keeps its address also keeps its port if that is free, and any other gets the next free one.
    fn new_inbound_flow(
        &mut self,
        protocol: Protocol,
        client: SocketAddr,
        port: Port,
    ) -> Option<(FlowKey, FrameWriter)> {
        let interface = self
            .find_interface(|interface| !interface.internal)?
            .clone();
        let source = nat::apparent_source(&self.settings, &interface, client.ip());
        let appears_as_gateway = source == interface.gateway;

        let real_port = (!appears_as_gateway).then_some(client.port());
        let next_port = self
            .udp_clients
            .last_nat_port
            .saturating_add(1)
            .max(FIRST_NAT_PORT);
        let source_ports = real_port
            .into_iter()
            .chain(next_port..u16::MAX)
            .chain(FIRST_NAT_PORT..u16::MAX);
        let key = source_ports
            .map(|source_port| FlowKey {
                protocol,
                guest: SocketAddrV4::new(interface.address, port.number),
                remote: SocketAddrV4::new(source, source_port),
            })
            .find(|key| {
                self.sources.flow_token(*key).is_none()
                    && self.udp_clients.client_of(*key).is_none()
            })?;
        if appears_as_gateway {
            self.udp_clients.last_nat_port = key.remote.port();
        }
        Some((key, FrameWriter::from_gateway(&interface)))
    }
}
