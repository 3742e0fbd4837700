//! The device's side of a split virtqueue (2.7), as both transports hand it to a device.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::{DescriptorChain, Queue, QueueOwnedT, QueueT};
use vm_memory::{Bytes, GuestAddress};

use super::{DeviceError, Memory};

/// The offsets of `idx` and `ring` in both the available ring (2.7.6) and the used ring (2.7.8).
pub(super) const IDX_OFFSET: u64 = 2;
pub(super) const RING_OFFSET: u64 = 4;
const AVAILABLE_ELEMENT_SIZE: u64 = 2;
const USED_ELEMENT_SIZE: u64 = 8;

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
    /// The feature bits that the driver has accepted.
    features: u64,
    /// The index in the used ring at the last call of [`Self::notify`].
    notified_until: u16,
}

impl Virtqueue {
    /// Wraps `ring`, and fails unless it is ready and lies within guest memory. Its used ring goes on from where the
    /// guest's memory says.
    pub fn new(
        mut ring: Queue,
        features: u64,
        memory: Arc<Memory>,
        kick: Arc<File>,
        interrupt: Interrupt,
    ) -> Result<Self, DeviceError> {
        if !ring.is_valid(&*memory) {
            return Err(DeviceError::Protocol("a queue lies outside guest memory"));
        }
        ring.set_event_idx(features & 1 << VIRTIO_RING_F_EVENT_IDX != 0);
        ring.set_next_used(ring.used_idx(&*memory, Ordering::Acquire)?.0);
        Ok(Self {
            notified_until: ring.next_used(),
            ring,
            kick,
            memory,
            interrupt,
            features,
        })
    }

    /// Returns whether the driver has accepted the feature with this bit number.
    pub fn has_feature(&self, bit: u32) -> bool {
        self.features & 1 << bit != 0
    }

    /// Returns how many chains the queue can hold.
    pub fn size(&self) -> u16 {
        self.ring.size()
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
        self.complete_together(&[(chain, written)])
    }

    /// Completes several chains, so that the driver sees all of them or none. `Queue` can only add one at a time.
    pub fn complete_together(&mut self, chains: &[(&Chain, usize)]) -> Result<(), DeviceError> {
        // `new` has checked that the whole ring is in memory, so these sums cannot overflow.
        let used_ring = self.ring.used_ring();
        let mut index = self.ring.next_used();
        for (chain, written) in chains {
            let element = [
                chain.head_index().into(),
                u32::try_from(*written).unwrap_or(u32::MAX),
            ];
            let offset = RING_OFFSET + USED_ELEMENT_SIZE * u64::from(index % self.size());
            self.memory
                .write_obj(element.map(u32::to_le), GuestAddress(used_ring + offset))?;
            index = index.wrapping_add(1);
        }
        self.ring.set_next_used(index);
        let address = GuestAddress(used_ring + IDX_OFFSET);
        Ok(self
            .memory
            .store(index.to_le(), address, Ordering::Release)?)
    }

    /// Interrupts the driver if chains were completed and it has not suppressed notifications (2.7.7).
    pub fn notify(&mut self) -> Result<(), DeviceError> {
        let new = self.ring.next_used();
        let old = std::mem::replace(&mut self.notified_until, new);
        if new == old {
            return Ok(());
        }
        if self.ring.event_idx_enabled() {
            // The driver must be able to see the new index before we read which one it waits for.
            fence(Ordering::SeqCst);
            let offset = RING_OFFSET + AVAILABLE_ELEMENT_SIZE * u64::from(self.size());
            let address = GuestAddress(self.ring.avail_ring() + offset);
            let used_event = u16::from_le(self.memory.load(address, Ordering::Relaxed)?);
            if used_event.wrapping_sub(old) >= new.wrapping_sub(old) {
                return Ok(());
            }
        }
        (self.interrupt)();
        Ok(())
    }
}
