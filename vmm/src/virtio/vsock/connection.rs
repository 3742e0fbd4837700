//! One vsock connection: it relays a stream between a socket in the guest and a unix socket on the host, with
//! credit-based flow control in both directions (5.10.6.3).

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::num::Wrapping;
use std::os::unix::net::UnixStream;

use rustix::net::{RecvFlags, recv};
use tracing::{debug, warn};

use super::packet::*;

/// The size of our receive buffer: how much the guest may send before the host's end has taken any of it.
pub const BUF_ALLOC: u32 = 256 << 10;
/// The guest gets an unrequested credit update once this much of the buffer has been freed.
const CREDIT_UPDATE_THRESHOLD: u32 = BUF_ALLOC / 4;
const SHUTDOWN_BOTH: u32 = VIRTIO_VSOCK_SHUTDOWN_RCV | VIRTIO_VSOCK_SHUTDOWN_SEND;

/// The stage of a connection's life (5.10.6.5).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// The host is connecting, and its request has yet to be sent to the guest.
    RequestQueued,
    /// The host's request was sent, and the guest has yet to respond.
    RequestSent,
    /// The guest is connecting, and our response has yet to be sent.
    ResponseQueued,
    /// Data flows, in at least one direction.
    Established,
    /// The guest has closed or broken the protocol, and our reset has yet to be sent.
    ResetQueued,
    /// The guest has forgotten the connection. It remains only until the host has taken the guest's last bytes.
    Reset,
}

/// Any value that is to be dropped when a connection ends.
pub type Guard = Box<dyn Send>;

/// A connection and its flow control. The byte counters wrap, as the specification's do.
pub struct Connection {
    /// The host's end, which is non-blocking.
    stream: UnixStream,
    state: State,
    /// The guest's bytes that `stream` has yet to take. There are never more than `BUF_ALLOC`.
    backlog: VecDeque<u8>,
    /// The number of the guest's bytes that have left `backlog`.
    fwd_cnt: Wrapping<u32>,
    /// The value of `fwd_cnt` in our latest packet.
    last_sent_fwd_cnt: Wrapping<u32>,
    /// Whether the guest waits for a credit update.
    credit_requested: bool,
    /// The number of bytes sent to the guest.
    tx_cnt: Wrapping<u32>,
    /// The number of those that the guest has taken out of its buffer.
    peer_fwd_cnt: Wrapping<u32>,
    /// The size of the guest's receive buffer.
    peer_buf_alloc: u32,
    /// The `VIRTIO_VSOCK_SHUTDOWN_*` flags that the guest has sent so far.
    peer_shutdown: u32,
    /// Whether reading `stream` has reached its end, and the guest was told so.
    host_eof: bool,
    /// Whether reading `stream` might return something. It must be remembered, because the stream is watched by edge.
    pub readable: bool,
    /// Whether the host has closed `stream` in both directions.
    pub hung_up: bool,
    _guard: Option<Guard>,
}

impl Connection {
    /// Creates a connection in [`State::RequestQueued`] or [`State::ResponseQueued`], according to who began it.
    pub fn new(stream: UnixStream, state: State, guard: Option<Guard>) -> Self {
        Self {
            stream,
            state,
            backlog: VecDeque::new(),
            fwd_cnt: Wrapping(0),
            last_sent_fwd_cnt: Wrapping(0),
            credit_requested: false,
            tx_cnt: Wrapping(0),
            peer_fwd_cnt: Wrapping(0),
            peer_buf_alloc: 0,
            peer_shutdown: 0,
            host_eof: false,
            readable: true,
            hung_up: false,
            _guard: guard,
        }
    }

    /// Returns whether nothing is left to deliver to either side, so that the connection can be dropped.
    pub fn is_finished(&self) -> bool {
        self.state == State::Reset && self.backlog.is_empty()
    }

    /// Returns how many bytes the guest has room for.
    fn peer_free(&self) -> u32 {
        self.peer_buf_alloc
            .saturating_sub((self.tx_cnt - self.peer_fwd_cnt).0)
    }

    /// Returns whether the guest has yet to get the connection itself, or data that it has room for.
    pub fn has_input(&self) -> bool {
        let has_data =
            || recv(&self.stream, &mut [0], RecvFlags::PEEK).is_ok_and(|(count, _)| count > 0);
        match self.state {
            State::RequestQueued | State::RequestSent => true,
            State::Established => self.peer_free() > 0 && has_data(),
            State::ResponseQueued | State::ResetQueued | State::Reset => false,
        }
    }

    /// Records how much room the guest has, which each of its packets states.
    pub fn update_peer_credit(&mut self, header: &Header) {
        self.peer_buf_alloc = header.buf_alloc.get();
        self.peer_fwd_cnt = Wrapping(header.fwd_cnt.get());
    }

    /// Handles a packet from the guest. One that is out of order or exceeds its credit resets the connection.
    pub fn handle_packet(&mut self, header: &Header, data: &[u8]) {
        self.update_peer_credit(header);
        match (self.state, header.op.get()) {
            (State::Reset, _) | (_, VIRTIO_VSOCK_OP_RST) => self.state = State::Reset,
            (State::RequestSent, VIRTIO_VSOCK_OP_RESPONSE) => self.state = State::Established,
            (State::Established, VIRTIO_VSOCK_OP_RW) => {
                if self.backlog.len() + data.len() <= BUF_ALLOC as usize {
                    self.backlog.extend(data);
                } else {
                    warn!(
                        port = header.dst_port.get(),
                        "reset a vsock connection on which the guest exceeded its credit"
                    );
                    self.state = State::ResetQueued;
                }
            }
            (State::Established, VIRTIO_VSOCK_OP_CREDIT_UPDATE) => {}
            (State::Established, VIRTIO_VSOCK_OP_CREDIT_REQUEST) => self.credit_requested = true,
            (State::Established, VIRTIO_VSOCK_OP_SHUTDOWN) => {
                self.peer_shutdown |= header.flags.get() & SHUTDOWN_BOTH;
                if self.peer_shutdown == SHUTDOWN_BOTH {
                    self.state = State::ResetQueued;
                }
            }
            (state, op) => {
                debug!(
                    ?state,
                    op, "reset a vsock connection after an unexpected packet"
                );
                self.state = State::ResetQueued;
            }
        }
        // A host that stayed blocked in a write would never get round to reading the backlog.
        if matches!(self.state, State::ResetQueued | State::Reset)
            || self.peer_shutdown & VIRTIO_VSOCK_SHUTDOWN_RCV != 0
        {
            self.stop_reading();
        }
    }

    /// Makes the host's writes fail, including one that is blocked, and discards what it has already written.
    fn stop_reading(&mut self) {
        // Either call fails only if the host's end has gone or has nothing more, and then it is not blocked.
        let _ = self.stream.shutdown(Shutdown::Read);
        let _ = io::copy(&mut self.stream, &mut io::sink());
    }

    /// Writes as much of the backlog as the host's end takes, and then passes on the guest's end of file.
    pub fn flush(&mut self) {
        while !self.backlog.is_empty() {
            let count = match self.stream.write(self.backlog.as_slices().0) {
                Ok(count) => count,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) => {
                    debug!(%error, "discarded vsock data that the host's end no longer reads");
                    self.backlog.len()
                }
            };
            self.backlog.drain(..count);
            self.fwd_cnt += u32::try_from(count).unwrap_or(BUF_ALLOC);
        }
        if self.peer_shutdown & VIRTIO_VSOCK_SHUTDOWN_SEND != 0 {
            // If the host's end has gone, nobody waits for the end of file.
            let _ = self.stream.shutdown(Shutdown::Write);
        }
    }

    /// Returns the next packet for the guest, if there is one. Its data is put in `buffer`, which must not be empty.
    pub fn next_packet(&mut self, ports: Ports, buffer: &mut [u8]) -> Option<Header> {
        let mut header = self.advance(ports, buffer)?;
        self.tx_cnt += header.len.get();
        // Every packet doubles as a credit update.
        header.buf_alloc = BUF_ALLOC.into();
        header.fwd_cnt = self.fwd_cnt.0.into();
        self.last_sent_fwd_cnt = self.fwd_cnt;
        self.credit_requested = false;
        Some(header)
    }

    /// Chooses the next packet, without its credit fields, and moves to the state that follows sending it.
    fn advance(&mut self, ports: Ports, buffer: &mut [u8]) -> Option<Header> {
        let (next_state, op) = match self.state {
            State::RequestQueued => (State::RequestSent, VIRTIO_VSOCK_OP_REQUEST),
            State::ResponseQueued => (State::Established, VIRTIO_VSOCK_OP_RESPONSE),
            State::ResetQueued => (State::Reset, VIRTIO_VSOCK_OP_RST),
            State::Established if self.hung_up && self.host_eof => {
                (State::Reset, VIRTIO_VSOCK_OP_RST)
            }
            State::Established => return self.next_while_established(ports, buffer),
            State::RequestSent | State::Reset => return None,
        };
        self.state = next_state;
        Some(Header::to_guest(ports, op))
    }

    /// Returns the host's data or its end of file, as far as the guest has room, or else a credit update that is due.
    fn next_while_established(&mut self, ports: Ports, buffer: &mut [u8]) -> Option<Header> {
        let peer_free = self.peer_free();
        if self.readable && !self.host_eof && peer_free > 0 {
            let room = buffer.len().min(peer_free as usize);
            match self.stream.read(&mut buffer[..room]) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.readable = false,
                // A reset by the host's end is its end of file too.
                Ok(0) | Err(_) => {
                    self.host_eof = true;
                    return Some(Header {
                        flags: VIRTIO_VSOCK_SHUTDOWN_SEND.into(),
                        ..Header::to_guest(ports, VIRTIO_VSOCK_OP_SHUTDOWN)
                    });
                }
                Ok(count) => {
                    return Some(Header {
                        len: u32::try_from(count).ok()?.into(),
                        ..Header::to_guest(ports, VIRTIO_VSOCK_OP_RW)
                    });
                }
            }
        }
        let freed = (self.fwd_cnt - self.last_sent_fwd_cnt).0;
        let is_update_due = self.credit_requested || freed >= CREDIT_UPDATE_THRESHOLD;
        is_update_due.then(|| Header::to_guest(ports, VIRTIO_VSOCK_OP_CREDIT_UPDATE))
    }
}
