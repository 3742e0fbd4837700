use std::fs::File;
use std::sync::Arc;

use virtio_queue::{DescriptorChain, Queue, QueueOwnedT, QueueT};

use super::{Fault, Memory};

/// QEMU's virtio-mmio offers this size for every queue, and Linux takes what is offered.
pub const MAX_QUEUE_SIZE: u16 = 1024;

pub type Interrupt = Arc<dyn Fn() + Send + Sync>;
pub type Chain = DescriptorChain<Arc<Memory>>;

/// A live queue, with its two notifications.
pub struct Virtqueue {
    pub(super) ring: Queue,
    /// An eventfd that the driver's notifications arrive on.
    pub(super) kick: Arc<File>,
    memory: Arc<Memory>,
    interrupt: Interrupt,
    has_news: bool,
}

impl Virtqueue {
    pub fn new(
        ring: Queue,
        memory: Arc<Memory>,
        kick: Arc<File>,
        interrupt: Interrupt,
    ) -> Result<Self, Fault> {
        if !ring.is_valid(&*memory) {
            return Err(Fault::Protocol("a queue lies outside guest memory"));
        }
        Ok(Self {
            ring,
            kick,
            memory,
            interrupt,
            has_news: false,
        })
    }

    pub fn next_available(&self) -> u16 {
        self.ring.next_avail()
    }

    /// The next chain. After `None`, the driver kicks when it adds one.
    pub fn pop(&mut self) -> Result<Option<Chain>, Fault> {
        if let Some(chain) = self.ring.iter(self.memory.clone())?.next() {
            return Ok(Some(chain));
        }
        // One may have arrived before the driver could see that we want a kick (2.7.10).
        self.ring.enable_notification(&*self.memory)?;
        Ok(self.ring.iter(self.memory.clone())?.next())
    }

    /// Makes the latest chain the next one again.
    pub fn put_back(&mut self) {
        self.ring.go_to_previous_position();
    }

    /// Returns a chain to the driver, with the number of bytes written to it.
    pub fn complete(&mut self, chain: &Chain, written: usize) -> Result<(), Fault> {
        self.has_news = true;
        Ok(self.ring.add_used(
            &*self.memory,
            chain.head_index(),
            written.try_into().unwrap_or(u32::MAX),
        )?)
    }

    /// Interrupts the driver if chains were completed and it wants to know.
    pub fn notify(&mut self) -> Result<(), Fault> {
        if std::mem::take(&mut self.has_news) && self.ring.needs_notification(&*self.memory)? {
            (self.interrupt)();
        }
        Ok(())
    }
}
