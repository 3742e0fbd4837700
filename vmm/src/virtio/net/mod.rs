//! The virtio-net device (5.1) of the KVM engine. It carries Ethernet frames between the guest and the gateway's socket.
//! The QEMU engine uses QEMU's own device on the same socket.

mod offload;
#[cfg(test)]
mod tests;

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use tracing::warn;
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::*;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use self::offload::NetHeader;
use super::queue::Chain;
use super::{COMMON_FEATURES, Description, Device, DeviceError, Virtqueue};
use crate::frames::{self, Inbox, MAX_FRAME, Outbox};
use crate::network::MTU;

const RX_QUEUE: usize = 0;
const TX_QUEUE: usize = 1;
/// The offset of `mtu` in `struct virtio_net_config` (5.1.4). The fields before it (`mac`, `status` and
/// `max_virtqueue_pairs`) belong to features that are not offered.
const CONFIG_MTU_OFFSET: usize = 10;

/// The longest frame that the guest may leave to be cut into segments: any IPv4 packet, after its Ethernet header.
const MAX_SEGMENTED_FRAME: usize = frames::VLAN_ETH_HLEN + u16::MAX as usize;

/// A network card whose cable leads to the gateway.
pub struct Net {
    inbox: Inbox,
    outbox: Outbox,
    /// An epoll instance that watches the gateway's socket by edge, because a frame that waits for the guest's buffers
    /// must not keep waking the worker.
    events: OwnedFd,
}

impl Net {
    /// Creates a device on a socket that carries length-prefixed frames.
    pub fn new(gateway: UnixStream) -> io::Result<Self> {
        let (inbox, outbox) = frames::split(gateway)?;
        let events = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(
            &events,
            &inbox.socket,
            EventData::new_u64(0),
            EventFlags::IN | EventFlags::OUT | EventFlags::ET,
        )?;
        Ok(Self {
            inbox,
            outbox,
            events,
        })
    }

    /// Passes the guest's frames to the gateway. While the gateway is congested they stay in the queue.
    fn transmit(&mut self, queue: &mut Virtqueue) -> Result<(), DeviceError> {
        self.outbox.flush()?;
        while !self.outbox.is_congested()
            && let Some(chain) = queue.pop()?
        {
            let mut frame = chain.clone().reader(chain.memory())?;
            let header = NetHeader::read_from_io(&mut frame)?;
            let length = frame.available_bytes();
            if header.is_segmented() && length <= MAX_SEGMENTED_FRAME {
                let mut whole = vec![0; length];
                frame.read_exact(&mut whole)?;
                if offload::send_segments(&header, &whole, &mut self.outbox).is_none() {
                    warn!(
                        length,
                        "dropped a frame from the guest that cannot be segmented"
                    );
                }
            } else if length <= MAX_FRAME {
                self.outbox.send(length, |buffer| {
                    frame
                        .read_exact(buffer)
                        .map(|()| header.complete_checksum(buffer))
                })?;
            } else {
                warn!(
                    length,
                    "dropped a frame from the guest that exceeds the MTU"
                );
            }
            queue.complete(&chain, 0)?;
            // Small frames share one write.
            if self.outbox.is_congested() {
                self.outbox.flush()?;
            }
        }
        Ok(self.outbox.flush()?)
    }

    /// Passes the gateway's frames to the guest, for as long as it has buffers.
    fn receive(&mut self, queue: &mut Virtqueue) -> Result<(), DeviceError> {
        while let Some(frame) = self.inbox.peek()? {
            let Some(chains) = take_buffers(queue, size_of::<NetHeader>() + frame.len())? else {
                break;
            };
            deliver(queue, &chains, frame)?;
            self.inbox.receive()?;
        }
        Ok(())
    }
}

/// Takes the buffers for `length` bytes, or none if the guest has yet to offer enough. Unless the driver can merge
/// buffers, it has made each large enough for any frame.
fn take_buffers(queue: &mut Virtqueue, length: usize) -> Result<Option<Vec<Chain>>, DeviceError> {
    let most = if queue.has_feature(VIRTIO_NET_F_MRG_RXBUF) {
        queue.size().into()
    } else {
        1
    };
    let (mut chains, mut room) = (Vec::new(), 0);
    while room < length && chains.len() < most {
        let Some(chain) = queue.pop()? else {
            chains.iter().for_each(|_| queue.undo_pop());
            return Ok(None);
        };
        room += chain
            .clone()
            .writable()
            .map(|buffer| buffer.len() as usize)
            .sum::<usize>();
        chains.push(chain);
    }
    Ok(Some(chains))
}

/// Writes a frame to the guest's buffers, after its header. The guest drops one that they cut short.
fn deliver(queue: &mut Virtqueue, chains: &[Chain], frame: &[u8]) -> Result<(), DeviceError> {
    let mut header = NetHeader::new_zeroed();
    header.num_buffers = u16::try_from(chains.len()).unwrap_or(u16::MAX).into();
    if queue.has_feature(VIRTIO_NET_F_GUEST_CSUM) {
        // The frame has only crossed memory, as it would on a veth.
        header.flags = VIRTIO_NET_HDR_F_DATA_VALID.to_le_bytes()[0];
    }
    let mut parts = [header.as_bytes(), frame];
    let mut used = Vec::with_capacity(chains.len());
    for chain in chains {
        let mut buffer = chain.clone().writer(chain.memory())?;
        for part in &mut parts {
            *part = &part[buffer.write(part)?..];
        }
        used.push((chain, buffer.bytes_written()));
    }
    queue.complete_together(&used)?;
    queue.notify()
}

impl Device for Net {
    fn describe(&self) -> Description {
        let config = [&[0; CONFIG_MTU_OFFSET][..], &MTU.to_le_bytes()].concat();
        Description {
            kind: VIRTIO_ID_NET,
            features: COMMON_FEATURES
                | 1 << VIRTIO_NET_F_MTU
                | 1 << VIRTIO_NET_F_CSUM
                | 1 << VIRTIO_NET_F_GUEST_CSUM
                | 1 << VIRTIO_NET_F_HOST_TSO4
                | 1 << VIRTIO_NET_F_MRG_RXBUF,
            queues: 2,
            unused_queues: 0,
            config,
        }
    }

    fn host_events(&self) -> Option<BorrowedFd<'_>> {
        Some(self.events.as_fd())
    }

    fn process(&mut self, queues: &mut [Virtqueue]) -> Result<(), DeviceError> {
        // Consume the pending edge, or `host_events` would stay readable.
        epoll::wait(
            &self.events,
            spare_capacity(&mut Vec::with_capacity(1)),
            Some(&Timespec::default()),
        )
        .map_err(io::Error::from)?;
        self.transmit(&mut queues[TX_QUEUE])?;
        self.receive(&mut queues[RX_QUEUE])
    }
}
