//! Shares the VM's one network card between gateways. A container that joins a VM and has networks of its own gets a
//! gateway of its own, and the first container's gateway passes frames to and from that one by their VLAN tags.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use bulkhead_protocol::Slot;
use mio::{Registry, Token};
use tracing::debug;
use zerocopy::FromBytes;

use super::packet::{VLAN_VID_MASK, VlanEthernetHeader};
use super::sources::watch;
use crate::frames::{self, Inbox, Outbox};

/// How many frames are taken from one gateway in a round.
const FRAMES_PER_ROUND: usize = 64;

/// The sockets that stand for the network card in the gateways of further slots.
#[derive(Default)]
pub struct Switch {
    ports: BTreeMap<Slot, (Inbox, Outbox)>,
    /// Whether the last round left frames unread. The sockets are watched by edge, so no event will announce them.
    pub has_more_frames: bool,
}

fn tag_of(frame: &[u8]) -> Option<u16> {
    let (header, _) = VlanEthernetHeader::ref_from_prefix(frame).ok()?;
    Some(header.tci.get() & VLAN_VID_MASK)
}

fn send_with_tag(outbox: &mut Outbox, frame: &[u8], tag: u16) {
    outbox.send(frame.len(), |copy| {
        copy.copy_from_slice(frame);
        if let Ok((header, _)) = VlanEthernetHeader::mut_from_prefix(copy) {
            header.tci = tag.into();
        }
    });
}

impl Switch {
    /// Connects the gateway of `slot`, whose events come under `token`.
    pub fn attach(
        &mut self,
        slot: Slot,
        socket: UnixStream,
        registry: &Registry,
        token: Token,
    ) -> io::Result<()> {
        let port = frames::split(socket)?;
        watch(registry, port.0.socket.as_raw_fd(), token)?;
        self.ports.insert(slot, port);
        Ok(())
    }

    /// Disconnects the gateway of `slot`, which ends it.
    pub fn detach(&mut self, slot: Slot) {
        self.ports.remove(&slot);
    }

    /// Queues a frame of the guest's for another gateway, and returns whether it was for one.
    pub fn take(&mut self, frame: &[u8]) -> bool {
        let Some((slot, vlan)) = tag_of(frame).and_then(Slot::of_tag) else {
            return false;
        };
        let port = self.ports.get_mut(&slot);
        port.map(|(_, outbox)| send_with_tag(outbox, frame, vlan))
            .is_some()
    }

    /// Sends the other gateways what is queued for them, and passes their frames to the guest while it takes any.
    pub fn serve(&mut self, nic: &mut Outbox) {
        self.has_more_frames = false;
        self.ports.retain(|slot, (inbox, outbox)| {
            let served = outbox.flush().and_then(|()| pass_frames(*slot, inbox, nic));
            self.has_more_frames |= *served.as_ref().unwrap_or(&false);
            served
                .inspect_err(|error| debug!(%slot, %error, "a further gateway has ended"))
                .is_ok()
        });
    }
}

/// Returns whether `inbox` may have more.
fn pass_frames(slot: Slot, inbox: &mut Inbox, nic: &mut Outbox) -> io::Result<bool> {
    for _ in 0..FRAMES_PER_ROUND {
        if nic.is_congested() {
            break;
        }
        let Some(frame) = inbox.receive()? else {
            return Ok(false);
        };
        if let Some(tag) = tag_of(frame).and_then(|vlan| slot.tag_of(vlan)) {
            send_with_tag(nic, frame, tag);
        }
    }
    Ok(true)
}
