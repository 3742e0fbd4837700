//! The TCP connections that a peer has open with the guest. A peer whose VM is ended cannot close them, so the gateway
//! resets them when its link closes, as the host's kernel would have closed a killed process's sockets.

use std::collections::HashMap;

use smoltcp::wire::{TcpPacket, TcpSeqNumber};

use super::frame_writer::FrameWriter;
use super::packet::{FlowKey, Protocol};
use crate::frames::Outbox;

/// The most connections that are followed for one peer. The guest learns of the end of others when it next writes.
const MAX_CONNECTIONS: usize = 16384;

/// For each connection, the number of the peer's next byte. The guest accepts a reset with no other number.
#[derive(Default)]
pub struct PeerConnections(HashMap<FlowKey, TcpSeqNumber>);

/// Parses the data of a packet that `IpPacket::classify` has found to be of the flow `key`, if it is TCP.
fn segment(key: FlowKey, data: &[u8]) -> Option<TcpPacket<&[u8]>> {
    (key.protocol == Protocol::Tcp).then(|| TcpPacket::new_unchecked(data))
}

impl PeerConnections {
    /// Notes a packet from the peer. After its FIN the guest knows that no more will come.
    pub fn note_inbound(&mut self, key: FlowKey, data: &[u8]) {
        let Some(segment) = segment(key, data) else {
            return;
        };
        let next = segment.seq_number() + segment.segment_len();
        if segment.fin() || segment.rst() {
            self.0.remove(&key);
        } else if segment.syn() && self.0.len() < MAX_CONNECTIONS {
            self.0.insert(key, next);
        } else if let Some(known) = self.0.get_mut(&key) {
            *known = next.max(*known);
        }
    }

    /// Notes a packet from the guest.
    pub fn note_outbound(&mut self, key: FlowKey, data: &[u8]) {
        if segment(key, data).is_some_and(|segment| segment.rst()) {
            self.0.remove(&key);
        }
    }

    /// Sends the guest a reset for each connection.
    pub fn reset_all(&mut self, nic: &mut Outbox, writer: FrameWriter) {
        for (key, next) in self.0.drain() {
            writer.send_reset_at(nic, key, next);
        }
    }
}
