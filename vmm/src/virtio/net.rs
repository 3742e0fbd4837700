//! virtio-net (5.1) for the KVM engine: plain frames, to and from the gateway's socket.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::VIRTIO_NET_F_MTU;

use super::{COMMON_FEATURES, Description, Device, Fault, Virtqueue};
use crate::frames::{self, Inbox, MAX_FRAME, Outbox};
use crate::network::MTU;

/// No offload is asked for, and the frame takes one buffer (5.1.6).
const HEADER: [u8; 12] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0];

pub struct Net {
    inbox: Inbox,
    outbox: Outbox,
    /// Watches the socket by edge: a frame that waits for the guest's buffers must not keep waking us.
    events: OwnedFd,
}

impl Net {
    pub fn new(gateway: UnixStream) -> io::Result<Self> {
        let ((inbox, outbox), events) = (
            frames::split(gateway)?,
            epoll::create(epoll::CreateFlags::CLOEXEC)?,
        );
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

    fn transmit(&mut self, queue: &mut Virtqueue) -> Result<(), Fault> {
        self.outbox.flush()?;
        while !self.outbox.is_congested()
            && let Some(chain) = queue.pop()?
        {
            let mut frame = chain.clone().reader(chain.memory())?;
            frame.read_exact(&mut [0; HEADER.len()])?;
            if frame.available_bytes() <= MAX_FRAME {
                self.outbox
                    .send(frame.available_bytes(), |buffer| frame.read_exact(buffer))?;
            }
            queue.complete(&chain, 0)?;
            self.outbox.flush()?;
        }
        Ok(())
    }

    fn receive(&mut self, queue: &mut Virtqueue) -> Result<(), Fault> {
        while let Some(chain) = queue.pop()? {
            let Some(frame) = self.inbox.receive()? else {
                queue.put_back();
                break;
            };
            let mut buffer = chain.clone().writer(chain.memory())?;
            if buffer.available_bytes() >= HEADER.len() + frame.len() {
                buffer.write_all(&HEADER)?;
                buffer.write_all(frame)?;
            }
            queue.complete(&chain, buffer.bytes_written())?;
            queue.notify()?;
        }
        Ok(())
    }
}

impl Device for Net {
    fn describe(&self) -> Description {
        // After a hardware address, a status and a count of queues, none of which is offered.
        let config = [&[0; 10][..], &MTU.to_le_bytes()].concat();
        Description {
            kind: VIRTIO_ID_NET,
            features: COMMON_FEATURES | 1 << VIRTIO_NET_F_MTU,
            queues: 2,
            idle_queues: 0,
            config,
        }
    }

    fn host_events(&self) -> Option<BorrowedFd<'_>> {
        Some(self.events.as_fd())
    }

    fn process(&mut self, queues: &mut [Virtqueue]) -> Result<(), Fault> {
        epoll::wait(
            &self.events,
            spare_capacity(&mut Vec::with_capacity(1)),
            Some(&Timespec::default()),
        )
        .map_err(io::Error::from)?;
        self.transmit(&mut queues[1])?;
        self.receive(&mut queues[0])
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
        let ((mut net, mut gateway), mut driver) = (device_with_a_frame_waiting(), Driver::new(2));
        driver.offer(0, &[], 100);
        driver.offer(1, &[&HEADER[..], b"out"].concat(), 0);
        driver.run(&mut net).unwrap();
        assert_eq!(driver.take(0).unwrap(), [&HEADER[..], b"in"].concat());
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
