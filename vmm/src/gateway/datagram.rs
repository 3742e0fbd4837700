//! UDP and ping to the outside: one connected socket of the host's for each conversation.

use std::io::{self, Read};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};

use super::packet::{Envelope, FlowKey, Protocol, Unreachable, quote};
use super::sources::Next;
use crate::frames::Outbox;

/// As in Linux's own connection tracking.
const IDLE: Duration = Duration::from_secs(120);

/// A non-blocking socket of the host's, connected or on its way.
pub fn dial(protocol: Protocol, address: SocketAddr) -> io::Result<Socket> {
    let (kind, number) = match protocol {
        Protocol::Tcp => (Type::STREAM, None),
        Protocol::Udp => (Type::DGRAM, None),
        Protocol::Ping => (Type::DGRAM, Some(socket2::Protocol::ICMPV4)),
    };
    let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), number)?;
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

pub struct DatagramFlow {
    pub key: FlowKey,
    pub host: Socket,
    pub last_used: Instant,
    envelope: Envelope,
    /// The start of the guest's latest packet, for an ICMP error about it.
    latest: Vec<u8>,
}

impl DatagramFlow {
    pub fn new(key: FlowKey, host: Socket, envelope: Envelope) -> Self {
        Self {
            key,
            host,
            last_used: Instant::now(),
            envelope,
            latest: Vec::new(),
        }
    }

    pub fn take_packet(&mut self, wire: &mut Outbox, packet: &[u8], data: &[u8]) {
        (self.last_used, self.latest) = (Instant::now(), quote(packet).to_vec());
        if let Err(error) = self.host.send(data) {
            self.report(wire, &error);
        }
    }

    fn report(&self, wire: &mut Outbox, error: &io::Error) {
        if error.kind() != io::ErrorKind::WouldBlock {
            self.envelope.send_unreachable(
                wire,
                self.key,
                Unreachable::because(error),
                &self.latest,
            );
        }
    }

    pub fn serve(&mut self, wire: &mut Outbox, buffer: &mut [u8]) -> Next {
        match self.host.read(buffer) {
            Ok(count) => {
                self.last_used = Instant::now();
                self.envelope
                    .send_datagram(wire, self.key, &buffer[..count]);
            }
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => self.report(wire, &error),
            Err(_) if self.last_used.elapsed() >= IDLE => return Next::Close,
            Err(_) => return Next::Wait(Some(self.last_used + IDLE)),
        }
        Next::Again
    }
}
