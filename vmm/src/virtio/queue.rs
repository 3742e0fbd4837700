//! The device's side of a split virtqueue (2.7), as both transports hand it to a device.

use std::fs::File;
use std::sync::Arc;

use virtio_queue::{DescriptorChain, Queue, QueueOwnedT, QueueT};

use super::{DeviceError, Memory};

/// The largest queue that a device must handle. QEMU's virtio-mmio offers this size for every queue, and Linux takes
/// what is offered.
pub const MAX_QUEUE_SIZE: u16 = 1024;

/// Sends the driver a used buffer notification (2.3), in the transport's own way.
pub type Interrupt = Arc<dyn Fn() + Send + Sync>;
/// A descriptor chain: the buffers of one request, those to read and then those to write.
pub type Chain = DescriptorChain<Arc<Memory>>;

/// A queue that the driver has set up, with the notifications in both directions.
pub struct Virtqueue {
    pub(super) ring: Queue,
    /// The eventfd on which the driver's available buffer notifications ("kicks") arrive.
    pub(super) kick: Arc<File>,
    memory: Arc<Memory>,
    interrupt: Interrupt,
    /// Whether chains have been completed since the last call of [`Self::notify`].
    has_new_used: bool,
}

impl Virtqueue {
    /// Wraps `ring`, and fails unless it is ready and lies within guest memory.
    pub fn new(
        ring: Queue,
        memory: Arc<Memory>,
        kick: Arc<File>,
        interrupt: Interrupt,
    ) -> Result<Self, DeviceError> {
        if !ring.is_valid(&*memory) {
            return Err(DeviceError::Protocol("a queue lies outside guest memory"));
        }
        Ok(Self {
            ring,
            kick,
            memory,
            interrupt,
            has_new_used: false,
        })
    }

    /// Returns the index in the available ring at which a stopped device must resume.
    pub fn next_available(&self) -> u16 {
        self.ring.next_avail()
    }

    /// Takes the next available chain. After `None` is returned, the driver kicks when it adds one.
    pub fn pop(&mut self) -> Result<Option<Chain>, DeviceError> {
        if let Some(chain) = self.ring.iter(self.memory.clone())?.next() {
            return Ok(Some(chain));
        }
        // A chain may have arrived before the driver could see that we want a kick (2.7.10).
        self.ring.enable_notification(&*self.memory)?;
        Ok(self.ring.iter(self.memory.clone())?.next())
    }

    /// Puts back the chain that was popped last, so that the next pop returns it again.
    pub fn undo_pop(&mut self) {
        self.ring.go_to_previous_position();
    }

    /// Puts a chain in the used ring, with the number of bytes that were written to it.
    pub fn complete(&mut self, chain: &Chain, written: usize) -> Result<(), DeviceError> {
        self.has_new_used = true;
        let written = written.try_into().unwrap_or(u32::MAX);
        Ok(self
            .ring
            .add_used(&*self.memory, chain.head_index(), written)?)
    }

    /// Interrupts the driver if chains were completed and it has not suppressed notifications (2.7.7).
    pub fn notify(&mut self) -> Result<(), DeviceError> {
        if std::mem::take(&mut self.has_new_used) && self.ring.needs_notification(&*self.memory)? {
            (self.interrupt)();
        }
        Ok(())
    }
}
