//! Opens the flows that the guest starts to anything but its peers, if the egress policy allows them.

use std::io;
use std::net::{IpAddr, SocketAddr};

use bulkhead_protocol::Interface;
use mio::Token;
use smoltcp::wire::TcpPacket;
use socket2::{Domain, Socket, Type};
use tracing::{debug, warn};

use super::datagram::DatagramFlow;
use super::frame_writer::{self, FrameWriter, Unreachable};
use super::nat;
use super::packet::{FlowKey, IpPacket, Protocol};
use super::router::{Router, is_dns_server};
use super::sources::{MAX_TCP_FLOWS, Source};
use super::tcp::{Interception, Origin, TcpFlow};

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
    /// Handles a packet that is not for a peer. It goes to the flow that it belongs to, or opens one.
    pub fn route(&mut self, interface: &Interface, packet: &IpPacket) {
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
}
