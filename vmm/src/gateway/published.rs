//! What arrives at published ports, and how its senders appear to the guest.

use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use mio::Token;
use rustix::net::RecvFlags;
use socket2::Socket;

use super::packet::{Envelope, FlowKey, Protocol};
use super::policy;
use super::sources::{MAX_TCP_FLOWS, Next, Source};
use super::switch::Switch;
use super::tcp::TcpFlow;
use crate::network::{Port, Transport};

const MAX_CLIENTS: usize = 4096;
const FIRST_CLIENT_PORT: u16 = 1024;

/// The listener, and the client's real address.
pub type Client = (Token, SocketAddr);

/// Those of UDP ports, which share their listener's socket.
#[derive(Default)]
pub struct Clients {
    /// The latest that was given to a client that appears as the gateway.
    last_port: u16,
    keys: HashMap<Client, FlowKey>,
    clients: HashMap<FlowKey, (Client, Instant)>,
}

impl Clients {
    fn key_of(&self, client: Client) -> Option<FlowKey> {
        self.keys.get(&client).copied()
    }

    pub fn client_of(&self, key: FlowKey) -> Option<Client> {
        self.clients.get(&key).map(|(client, _)| *client)
    }

    /// The client that has been quiet for longest makes room.
    fn note(&mut self, client: Client, key: FlowKey) {
        self.keys.insert(client, key);
        self.clients.insert(key, (client, Instant::now()));
        if self.clients.len() > MAX_CLIENTS
            && let Some((&key, &(client, _))) =
                self.clients.iter().min_by_key(|(_, (_, heard))| *heard)
        {
            self.keys.remove(&client);
            self.clients.remove(&key);
        }
    }
}

impl Switch {
    /// Takes one connection or datagram.
    pub fn serve_listener(&mut self, token: Token, port: Port) -> Next {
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
        let mut flow = TcpFlow::new(key, socket, envelope, &self.large_buffers, &[]);
        flow.visit = Some(self.gateway.monitor.visit());
        self.sources.add(Source::Tcp(flow)).ok().map(drop)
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
            .clients
            .key_of((listener, client))
            .or_else(|| Some(self.new_client(Protocol::Udp, client, port)?.0))?;
        self.clients.note((listener, client), key);
        self.gateway.monitor.note_packet();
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
            .clients
            .last_port
            .saturating_add(1)
            .max(FIRST_CLIENT_PORT)..u16::MAX)
            .chain(FIRST_CLIENT_PORT..u16::MAX);
        let key = own.into_iter().chain(others).map(key).find(|key| {
            self.sources.flow(*key).is_none() && self.clients.client_of(*key).is_none()
        })?;
        if own.is_none() {
            self.clients.last_port = key.remote.port();
        }
        Some((key, Envelope::from_gateway(&interface)))
    }
}
