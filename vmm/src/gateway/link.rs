//! A link to another container's runner. It carries bare IP packets, so a peer has no say in VLAN tags or MAC
//! addresses, and ARP never crosses it.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::os::fd::OwnedFd;

use socket2::Socket;
use tracing::{debug, warn};

use super::frame_writer::FrameWriter;
use super::packet::IpPacket;
use super::peer_connections::PeerConnections;
use super::peer_dns::PendingQueries;
use super::sources::Next;
use crate::frames::Outbox;
use crate::network::Peer;

/// The most bytes queued for one peer: one TCP window at Linux's largest. Further packets are dropped, as by a switch,
/// and TCP slows down. To stop reading from the guest instead would let one stalled peer cut it off from all others.
const MAX_QUEUED: usize = 6 << 20;
/// The most bytes queued for all peers together.
pub const MAX_TOTAL_QUEUED: usize = 24 << 20;
/// What each queued packet counts for beyond its length, so that the limits also bound many tiny ones.
const PACKET_OVERHEAD: usize = 64;
const SEND_BUFFER_SIZE: usize = 1 << 20;

/// What to do with a packet that the link's socket has no room for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WhenFull {
    /// Keep it for later, within `MAX_QUEUED`.
    Queue,
    Drop,
}

/// Our end of the link to one peer.
pub struct Link {
    pub peer: Peer,
    /// A `SOCK_SEQPACKET` socket, on which each message is one packet.
    pub socket: Socket,
    /// The size of `queue` in bytes, with each packet's overhead.
    pub queued: usize,
    pub connections: PeerConnections,
    pub queries: PendingQueries,
    /// Frames the peer's packets for the guest, with the peer's MAC address as their source.
    writer: FrameWriter,
    /// The guest's packets that wait for room in the socket.
    queue: VecDeque<Vec<u8>>,
}

impl Link {
    /// Wraps one end of a [`crate::network::link`].
    pub fn new(peer: Peer, socket: OwnedFd, writer: FrameWriter) -> Self {
        let socket = Socket::from(socket);
        if let Err(error) = socket.set_send_buffer_size(SEND_BUFFER_SIZE) {
            debug!(%error, "could not enlarge a link's send buffer");
        }
        Self {
            peer,
            socket,
            queued: 0,
            connections: PeerConnections::default(),
            queries: PendingQueries::default(),
            writer,
            queue: VecDeque::new(),
        }
    }

    /// Writes a packet to the socket, and returns false if there is no room for it yet. Any other failure drops it.
    fn try_send(&self, packet: &[u8]) -> bool {
        match self.socket.send(packet) {
            Ok(_) => true,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => false,
            Err(error) => {
                debug!(peer = %self.peer.address, %error, "dropped a packet that a link did not take");
                true
            }
        }
    }

    /// Sends one of the guest's packets to the peer, after those that are queued.
    pub fn send(&mut self, packet: &[u8], when_full: WhenFull) {
        if self.queue.is_empty() && self.try_send(packet) {
            return;
        }
        if when_full == WhenFull::Queue && self.queued < MAX_QUEUED {
            self.queued += packet.len() + PACKET_OVERHEAD;
            self.queue.push_back(packet.to_vec());
        } else {
            debug!(peer = %self.peer.address, "dropped a packet for a peer whose link is full");
        }
    }

    /// Sends as many queued packets as the socket takes.
    pub fn flush(&mut self) {
        while let Some(packet) = self.queue.front()
            && self.try_send(packet)
        {
            self.queued -= packet.len() + PACKET_OVERHEAD;
            self.queue.pop_front();
        }
    }

    fn close(&mut self, nic: &mut Outbox) -> Next {
        self.connections.reset_all(nic, self.writer);
        Next::Close
    }

    /// Flushes the queue and passes one of the peer's packets to the guest. Returns [`Next::Again`] if more may follow.
    pub fn serve(&mut self, nic: &mut Outbox, buffer: &mut [u8]) -> Next {
        self.flush();
        let peer = self.peer.address;
        let count = match self.socket.read(buffer) {
            Ok(0) => return self.close(nic),
            Ok(count) => count,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Next::WaitForEvent,
            // The peer's runner has ended with packets of ours unread. Its own last packets can still be read.
            Err(error) if error.kind() == io::ErrorKind::ConnectionReset => return Next::Again,
            Err(error) => {
                warn!(%peer, %error, "the link to a peer failed");
                return self.close(nic);
            }
        };
        match IpPacket::parse(&buffer[..count])
            .filter(|packet| self.peer.has_address(packet.source))
        {
            Some(packet) => {
                if let Some((key, data)) = packet.classify() {
                    self.connections.note_inbound(key.reversed(), data);
                    if self.queries.take_response(key.reversed(), data) {
                        return Next::Again;
                    }
                }
                let packet = packet.bytes;
                self.writer
                    .send(nic, packet.len(), |frame| frame.copy_from_slice(packet));
            }
            None => {
                warn!(%peer, "dropped a peer's packet that is malformed or has another source address")
            }
        }
        Next::Again
    }
}
