//! The virtio-net device (5.1) of the KVM engine. It carries plain Ethernet frames, without offloads, between the guest
//! and the gateway's socket. The QEMU engine uses QEMU's own device on the same socket.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use tracing::warn;
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::VIRTIO_NET_F_MTU;

use super::{COMMON_FEATURES, Description, Device, DeviceError, Virtqueue};
use crate::frames::{self, Inbox, MAX_FRAME, Outbox};
use crate::network::MTU;

const RX_QUEUE: usize = 0;
const TX_QUEUE: usize = 1;
/// The offset of `mtu` in `struct virtio_net_config` (5.1.4). The fields before it (`mac`, `status` and
/// `max_virtqueue_pairs`) belong to features that are not offered.
const CONFIG_MTU_OFFSET: usize = 10;

/// The `struct virtio_net_hdr` (5.1.6) of every received frame: no offloads, and `num_buffers` is 1.
const NET_HEADER: [u8; 12] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0];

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
            frame.read_exact(&mut [0; NET_HEADER.len()])?;
            if frame.available_bytes() <= MAX_FRAME {
                self.outbox
                    .send(frame.available_bytes(), |buffer| frame.read_exact(buffer))?;
            } else {
                warn!(
                    length = frame.available_bytes(),
                    "dropped a frame from the guest that exceeds the MTU"
                );
            }
            queue.complete(&chain, 0)?;
            self.outbox.flush()?;
        }
        Ok(())
    }

    /// Passes the gateway's frames to the guest, for as long as it has buffers.
    fn receive(&mut self, queue: &mut Virtqueue) -> Result<(), DeviceError> {
        while let Some(chain) = queue.pop()? {
            let Some(frame) = self.inbox.receive()? else {
                queue.undo_pop();
                break;
            };
            let mut buffer = chain.clone().writer(chain.memory())?;
            if buffer.available_bytes() >= NET_HEADER.len() + frame.len() {
                buffer.write_all(&NET_HEADER)?;
                buffer.write_all(frame)?;
            } else {
                warn!(
                    length = frame.len(),
                    "dropped a frame that exceeds the guest's receive buffer"
                );
            }
            queue.complete(&chain, buffer.bytes_written())?;
            queue.notify()?;
        }
        Ok(())
    }
}

impl Device for Net {
    fn describe(&self) -> Description {
        let config = [&[0; CONFIG_MTU_OFFSET][..], &MTU.to_le_bytes()].concat();
        Description {
            kind: VIRTIO_ID_NET,
            features: COMMON_FEATURES | 1 << VIRTIO_NET_F_MTU,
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::test_driver::{Driver, hostile_queue};
    use super::*;

    fn device_with_a_frame_waiting() -> (Net, UnixStream) {
        let (ours, mut gateway) = UnixStream::pair().unwrap();
        gateway.write_all(b"\0\0\0\x02in").unwrap();
        (Net::new(ours).unwrap(), gateway)
    }

    #[test]
    fn frames_cross_in_both_directions() {
        let (mut net, mut gateway) = device_with_a_frame_waiting();
        let mut driver = Driver::new(2);
        driver.offer(RX_QUEUE, &[], 100);
        driver.offer(TX_QUEUE, &[&NET_HEADER[..], b"out"].concat(), 0);
        driver.run(&mut net).unwrap();
        assert_eq!(
            driver.take(RX_QUEUE).unwrap(),
            [&NET_HEADER[..], b"in"].concat()
        );
        let mut sent = [0; 7];
        gateway.read_exact(&mut sent).unwrap();
        assert_eq!(&sent, b"\0\0\0\x03out");
    }

    proptest! {
        #![proptest_config(crate::seeded(300))]

        #[test]
        fn malformed_chains_do_no_harm(queues in [hostile_queue(), hostile_queue()]) {
            let (mut net, _gateway) = device_with_a_frame_waiting();
            Driver::new(2).attack(&mut net, &queues);
        }
    }
}
