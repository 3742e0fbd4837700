//! The way to another container's runner. It carries bare IP packets, so a peer has no say in tags or hardware
//! addresses, and ARP never crosses it.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::os::fd::OwnedFd;

use socket2::Socket;

use super::packet::{Envelope, ip_from};
use super::sources::Next;
use crate::frames::Outbox;
use crate::network::Peer;

/// Room for one TCP window at Linux's largest. Beyond it packets are dropped, as by a switch, and TCP slows down: to
/// stop reading the guest instead would let one stalled peer cut it off from all others.
const MAX_QUEUE: usize = 6 << 20;
/// For all links together.
pub const MAX_QUEUED: usize = 24 << 20;

/// What a queued packet costs beyond its bytes, so that tiny ones count too.
const OVERHEAD: usize = 64;

pub struct Link {
    pub peer: Peer,
    pub socket: Socket,
    pub queued: usize,
    envelope: Envelope,
    queue: VecDeque<Vec<u8>>,
}

impl Link {
    pub fn new(peer: Peer, end: OwnedFd, envelope: Envelope) -> Self {
        let socket = Socket::from(end);
        let _ = socket.set_send_buffer_size(1 << 20);
        Self {
            peer,
            socket,
            queued: 0,
            envelope,
            queue: VecDeque::new(),
        }
    }

    /// Says whether the packet is off our hands.
    fn try_send(&self, packet: &[u8]) -> bool {
        !self
            .socket
            .send(packet)
            .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    pub fn send(&mut self, packet: &[u8], may_queue: bool) {
        let is_sent = self.queue.is_empty() && self.try_send(packet);
        if !is_sent && may_queue && self.queued < MAX_QUEUE {
            self.queued += packet.len() + OVERHEAD;
            self.queue.push_back(packet.to_vec());
        }
    }

    pub fn flush(&mut self) {
        while self
            .queue
            .front()
            .is_some_and(|packet| self.try_send(packet))
        {
            self.queued -= self
                .queue
                .pop_front()
                .map_or(0, |packet| packet.len() + OVERHEAD);
        }
    }

    pub fn serve(&mut self, wire: &mut Outbox, buffer: &mut [u8]) -> Next {
        self.flush();
        match self.socket.read(buffer) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Next::Wait(None),
            Ok(0) | Err(_) => Next::Close,
            Ok(count) => {
                if let Some(packet) =
                    ip_from(&buffer[..count], self.peer.address).map(|packet| packet.into_inner())
                {
                    self.envelope
                        .send(wire, packet.len(), |frame| frame.copy_from_slice(packet));
                }
                Next::Again
            }
        }
    }
}
