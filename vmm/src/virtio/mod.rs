//! The virtio devices that a guest has: block, vsock, file system, network and balloon.
//!
//! Each implements [`Device`] once, against queues and guest memory, and runs on a [`Worker`] thread. A transport
//! connects it to a CPU engine: [`mmio`] on KVM, and `qemu::vhost_user` on QEMU.
//!
//! Section numbers in this module refer to the virtio 1.2 specification. The driver is the guest's kernel, so nothing
//! that comes from a queue is trusted.

pub mod balloon;
pub mod block;
pub mod fs;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
pub mod mmio;
pub mod net;
mod queue;
#[cfg(test)]
mod test_driver;
pub mod vsock;
mod worker;

use std::os::fd::BorrowedFd;
use std::time::Duration;

use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

pub use queue::{Interrupt, MAX_QUEUE_SIZE, Virtqueue};
pub use worker::Worker;

/// The guest's physical memory, mapped into this process.
pub type Memory = vm_memory::GuestMemoryMmap;

/// The feature bits that every device offers (6).
pub const COMMON_FEATURES: u64 =
    1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_INDIRECT_DESC | 1 << VIRTIO_RING_F_EVENT_IDX;

/// An error that a device cannot recover from. It ends the VM.
#[derive(Debug, thiserror::Error)]
pub enum DeviceError {
    /// A queue's rings or descriptors are malformed.
    #[error("bad queue: {0}")]
    Queue(#[from] virtio_queue::Error),
    /// A ring lies outside the guest's memory.
    #[error("bad queue: {0}")]
    Memory(#[from] vm_memory::GuestMemoryError),
    /// The driver, the file server or a snapshot broke the device's protocol.
    #[error("{0}")]
    Protocol(&'static str),
    /// A system call failed, or a descriptor chain was too short for its request.
    #[error("{0}")]
    Io(#[from] std::io::Error),
}

/// What a transport needs to know to present a device to the guest. It is constant for the device's life.
#[derive(Clone, Debug)]
pub struct Description {
    /// The device id of section 5, such as `VIRTIO_ID_BLOCK`.
    pub kind: u32,
    /// The feature bits that the device offers (2.2).
    pub features: u64,
    /// The number of queues that the device serves.
    pub queues: usize,
    /// The number of further queues that the driver sets up but the device never uses.
    pub unused_queues: usize,
    /// The device's configuration space (2.5), which the driver can only read.
    pub config: Vec<u8>,
}

impl Description {
    /// Fills `buffer` from the configuration space, which reads as zeros past its end.
    pub fn read_config(&self, offset: usize, buffer: &mut [u8]) {
        let bytes = self.config.iter().skip(offset).chain(std::iter::repeat(&0));
        for (target, byte) in buffer.iter_mut().zip(bytes) {
            *target = *byte;
        }
    }
}

/// A virtio device, independent of its transport.
pub trait Device: Send {
    /// Returns the device's id, features, queues and configuration space.
    fn describe(&self) -> Description;

    /// Returns a descriptor that is readable while the host's side has work for the device. The worker watches it by
    /// level, so [`Self::process`] must clear the condition.
    fn host_events(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Returns how soon [`Self::process`] must be called again even if no event arrives.
    fn timeout(&self) -> Option<Duration> {
        None
    }

    /// Does all the work that is possible without waiting for the driver. The worker calls it after every event, and
    /// then notifies the driver. `queues` has [`Description::queues`] elements.
    fn process(&mut self, queues: &mut [Virtqueue]) -> Result<(), DeviceError>;

    /// Completes the requests that other threads are working on. The worker calls it before it stops.
    fn drain(&mut self, _queues: &mut [Virtqueue]) -> Result<(), DeviceError> {
        Ok(())
    }

    /// Returns the state that a snapshot must hold besides the queues. Checkpoints store it, so its format is fixed.
    fn save(&self) -> serde_json::Value {
        serde_json::Value::Null
    }

    /// Loads the state that [`Self::save`] returned, possibly in an earlier release.
    fn restore(&mut self, _saved: serde_json::Value) -> serde_json::Result<()> {
        Ok(())
    }
}
