//! The virtio devices. Each is written once, against queues and guest memory; a transport connects it to an engine.
//!
//! Section numbers refer to the virtio 1.2 specification. Everything that comes from a queue is hostile.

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
mod vigil;
pub mod vsock;
mod worker;

use std::os::fd::BorrowedFd;
use std::time::Duration;

use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

pub use queue::{Interrupt, MAX_QUEUE_SIZE, Virtqueue};
pub use worker::Activation;

pub type Memory = vm_memory::GuestMemoryMmap;

pub const EVENT_INDEX: u64 = 1 << VIRTIO_RING_F_EVENT_IDX;
/// What every device offers.
pub const COMMON_FEATURES: u64 =
    1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_INDIRECT_DESC | EVENT_INDEX;

/// A driver's breach of the protocol, or a failure of the host. Either ends the VM.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("bad queue: {0}")]
    Queue(#[from] virtio_queue::Error),
    #[error("{0}")]
    Protocol(&'static str),
    #[error("{0}")]
    Io(#[from] std::io::Error),
}

/// What a transport needs to know of a device. It never changes.
#[derive(Clone, Debug)]
pub struct Description {
    /// The device id of section 5.
    pub kind: u32,
    pub features: u64,
    /// The queues that the device serves.
    pub queues: usize,
    /// Queues after those, which the driver sets up and the device never uses.
    pub idle_queues: usize,
    pub config: Vec<u8>,
}

impl Description {
    /// Fills `buffer` from the configuration space, which reads as zeros past its end.
    pub fn read_config(&self, offset: usize, buffer: &mut [u8]) {
        let bytes = self.config.iter().skip(offset).chain(std::iter::repeat(&0));
        buffer
            .iter_mut()
            .zip(bytes)
            .for_each(|(target, byte)| *target = *byte);
    }
}

pub trait Device: Send {
    fn describe(&self) -> Description;

    /// A descriptor that is readable when the host's side has work for the device.
    fn host_events(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// How soon it has work that no event will announce.
    fn patience(&self) -> Option<Duration> {
        None
    }

    /// For how long its thread may look out for more work before it sleeps.
    fn vigil(&self) -> Duration {
        Duration::ZERO
    }

    /// Does all that can be done without waiting for the driver. `queues` has the described length.
    fn process(&mut self, queues: &mut [Virtqueue]) -> Result<(), Fault>;

    /// What a snapshot must hold of it besides its queues.
    fn save(&self) -> serde_json::Value {
        serde_json::Value::Null
    }

    /// Takes up what an earlier device saved.
    fn restore(&mut self, _saved: serde_json::Value) -> serde_json::Result<()> {
        Ok(())
    }
}
