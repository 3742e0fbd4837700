//! The virtio-vsock device (5.10), over which the host talks to the guest's init.
//!
//! The host's end of every connection is a unix socket, so the host never opens `AF_VSOCK`. This file moves packets
//! between the queues and the [`VsockMuxer`], which owns the connections.

mod connection;
mod muxer;
mod packet;
#[cfg(test)]
mod tests;

use std::io::{Read, Write};
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;
use zerocopy::{FromBytes, IntoBytes};

pub use self::connection::Guard;
pub use self::muxer::VsockMuxer;
use self::packet::{GUEST_CID, Header, VIRTIO_VSOCK_OP_CREDIT_UPDATE};
use super::{COMMON_FEATURES, Description, Device, DeviceError, Virtqueue};
use crate::files::watch::barrier::ChangeBarrier;

/// The queue of packets to the guest (5.10.2).
const RX_QUEUE: usize = 0;
/// The queue of packets from the guest. The event queue follows it, and is never used.
const TX_QUEUE: usize = 1;
/// The most data in one packet, as in Linux's driver.
const VIRTIO_VSOCK_MAX_PKT_BUF_SIZE: usize = 64 << 10;

/// The vsock device.
pub struct Vsock {
    muxer: Arc<VsockMuxer>,
    barrier: Arc<ChangeBarrier>,
    /// Holds the data of one packet on its way in either direction.
    buffer: Vec<u8>,
}

impl Vsock {
    /// Creates a device that carries the connections of `muxer`, and passes `barrier` before it gives the guest input.
    pub fn new(muxer: Arc<VsockMuxer>, barrier: Arc<ChangeBarrier>) -> Self {
        Self {
            barrier,
            muxer,
            buffer: vec![0; VIRTIO_VSOCK_MAX_PKT_BUF_SIZE],
        }
    }

    /// Passes the guest's packets to the muxer.
    fn process_tx(&mut self, queue: &mut Virtqueue) -> Result<(), DeviceError> {
        while let Some(chain) = queue.pop()? {
            let mut packet = chain.clone().reader(chain.memory())?;
            let header = Header::read_from_io(&mut packet)?;
            let Some(data) = self.buffer.get_mut(..header.len.get() as usize) else {
                return Err(DeviceError::Protocol("a vsock packet is over 64 KiB"));
            };
            packet.read_exact(data)?;
            self.muxer.handle_packet(&header, data)?;
            queue.complete(&chain, 0)?;
        }
        Ok(())
    }

    /// Passes the muxer's packets to the guest, for as long as it has buffers.
    fn process_rx(&mut self, queue: &mut Virtqueue) -> Result<(), DeviceError> {
        while let Some(chain) = queue.pop()? {
            let mut packet = chain.clone().writer(chain.memory())?;
            let room = packet
                .available_bytes()
                .saturating_sub(size_of::<Header>())
                .min(self.buffer.len());
            if room == 0 {
                return Err(DeviceError::Protocol("a vsock buffer has no room for data"));
            }
            let Some(header) = self.muxer.next_packet(&mut self.buffer[..room]) else {
                queue.undo_pop();
                break;
            };
            if header.op != VIRTIO_VSOCK_OP_CREDIT_UPDATE {
                self.barrier.wait();
            }
            packet.write_all(header.as_bytes())?;
            packet.write_all(&self.buffer[..header.len.get() as usize])?;
            queue.complete(&chain, packet.bytes_written())?;
        }
        Ok(())
    }
}

impl Device for Vsock {
    fn describe(&self) -> Description {
        Description {
            kind: VIRTIO_ID_VSOCK,
            features: COMMON_FEATURES,
            queues: 2,
            unused_queues: 1,
            config: GUEST_CID.to_le_bytes().to_vec(),
        }
    }

    fn host_events(&self) -> Option<BorrowedFd<'_>> {
        Some(self.muxer.host_events())
    }

    fn process(&mut self, queues: &mut [Virtqueue]) -> Result<(), DeviceError> {
        self.muxer.poll_host_events()?;
        self.process_tx(&mut queues[TX_QUEUE])?;
        self.muxer.flush();
        self.process_rx(&mut queues[RX_QUEUE])?;
        self.muxer.remove_finished();
        Ok(())
    }

    fn save(&self) -> serde_json::Value {
        self.muxer.save()
    }

    fn restore(&mut self, saved: serde_json::Value) -> serde_json::Result<()> {
        self.muxer.restore(saved)
    }
}
