//! UDP and ping from the guest to the outside. Each flow has a connected datagram socket on the host.

use std::io::{self, Read};
use std::time::{Duration, Instant};

use socket2::Socket;
use tracing::debug;

use super::frame_writer::{FrameWriter, Unreachable, quote};
use super::packet::FlowKey;
use super::sources::Next;
use crate::frames::Outbox;

/// How long a flow lasts without a datagram in either direction, as in Linux's own connection tracking.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

/// The datagrams between one port of the guest and one remote port, or the pings with one identifier.
pub struct DatagramFlow {
    pub key: FlowKey,
    /// The host's socket, which is connected to the destination.
    pub host: Socket,
    pub last_used: Instant,
    writer: FrameWriter,
    /// The start of the guest's latest packet, which an ICMP error must quote.
    last_packet: Vec<u8>,
}

impl DatagramFlow {
    /// Creates a flow on a socket that is already connected.
    pub fn new(key: FlowKey, host: Socket, writer: FrameWriter) -> Self {
        Self {
            key,
            host,
            last_used: Instant::now(),
            writer,
            last_packet: Vec::new(),
        }
    }

    /// Sends on `data`, the payload of the guest's `packet`. It is dropped if the host's socket is full.
    pub fn handle_packet(&mut self, nic: &mut Outbox, packet: &[u8], data: &[u8]) {
        self.last_used = Instant::now();
        self.last_packet = quote(packet).to_vec();
        if let Err(error) = self.host.send(data)
            && error.kind() != io::ErrorKind::WouldBlock
        {
            self.report_error(nic, &error);
        }
    }

    /// Passes an error of the host's socket on to the guest, as an ICMP error.
    fn report_error(&self, nic: &mut Outbox, error: &io::Error) {
        debug!(remote = %self.key.remote, %error, "a datagram could not be delivered");
        let code = Unreachable::from_error(error);
        self.writer
            .send_unreachable(nic, self.key, code, &self.last_packet);
    }

    /// Passes one datagram or error from the host's socket to the guest, or ends the flow if it has been idle too long.
    pub fn serve(&mut self, nic: &mut Outbox, buffer: &mut [u8]) -> Next {
        match self.host.read(buffer) {
            Ok(count) => {
                self.last_used = Instant::now();
                self.writer.send_datagram(nic, self.key, &buffer[..count]);
                Next::Again
            }
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => {
                self.report_error(nic, &error);
                Next::Again
            }
            Err(_) if self.last_used.elapsed() >= IDLE_TIMEOUT => Next::Close,
            Err(_) => Next::WaitUntil(self.last_used + IDLE_TIMEOUT),
        }
    }
}
