//! The driver's side of split virtqueues (2.7), for the devices' unit tests. It can offer well-formed requests, or fill
//! the queues with arbitrary descriptors.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::fs::File;
use std::sync::Arc;

use proptest::collection::vec;
use proptest::prelude::*;
use virtio_queue::desc::split::Descriptor;
use virtio_queue::{Queue, QueueT};
use vm_memory::{Bytes, GuestAddress};

use super::queue::{IDX_OFFSET, RING_OFFSET};
use super::{Device, DeviceError, Memory, Virtqueue};

pub const MEMORY_SIZE: usize = 4 << 20;
const QUEUE_SIZE: u16 = 256;
/// The guest address of the first buffer. The queues' rings lie below it.
const BUFFERS_START: u64 = 0x1_0000;
const VIRTQ_DESC_F_NEXT: u16 = 1;
const VIRTQ_DESC_F_WRITE: u16 = 2;

/// The tests' global allocator, which counts the bytes that each thread allocates.
struct CountingAllocator;

thread_local!(static ALLOCATED: Cell<usize> = const { Cell::new(0) });

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get().wrapping_add(layout.size()));
        // SAFETY: the caller upholds the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller upholds the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// Runs `work`, and fails the test if it allocates 4 MiB or more in total. The most that a device needs is for the
/// longest file request, of 1 MiB, in a buffer that has doubled once.
pub fn with_bounded_allocation(work: impl FnOnce()) {
    let before = ALLOCATED.get();
    work();
    let allocated = ALLOCATED.get().wrapping_sub(before);
    assert!(allocated < 4 << 20, "{allocated} bytes were allocated");
}

/// Returns zeroed guest memory.
pub fn memory() -> Arc<Memory> {
    Arc::new(Memory::from_ranges(&[(GuestAddress(0), MEMORY_SIZE)]).unwrap())
}

/// Returns an eventfd to use as a kick or an interrupt.
pub fn event() -> Arc<File> {
    Arc::new(
        rustix::event::eventfd(0, rustix::event::EventfdFlags::NONBLOCK)
            .unwrap()
            .into(),
    )
}

/// The content of a queue whose driver follows no rule.
#[derive(Clone, Debug)]
pub struct HostileQueue {
    descriptors: Vec<Descriptor>,
    /// The entries of the available ring.
    heads: Vec<u16>,
    /// Replaces the available ring's `idx`, which is otherwise the number of heads.
    available_index: Option<u16>,
    /// The bytes at `BUFFERS_START`.
    content: Vec<u8>,
}

/// Generates queues that are mostly near to valid, so that they get past a device's first checks.
pub fn hostile_queue() -> impl Strategy<Value = HostileQueue> {
    let end = MEMORY_SIZE as u64;
    let address = prop_oneof![
        8 => BUFFERS_START..BUFFERS_START + 64,
        4 => Just(BUFFERS_START),
        1 => 0..BUFFERS_START,
        1 => end - 64..end,
        1 => any::<u64>(),
    ];
    let length =
        prop_oneof![8 => 0..128_u32, 3 => Just(4096), 1 => Just(1 << 20), 1 => any::<u32>()];
    let flags = prop_oneof![8 => 0..4_u16, 1 => any::<u16>()];
    let index = || prop_oneof![12 => 0..8_u16, 1 => any::<u16>()];
    let content = vec(
        prop_oneof![6 => Just(0), 3 => 0..12_u8, 1 => any::<u8>()],
        192,
    );
    let descriptor = (address, length, flags, index())
        .prop_map(|(address, length, flags, next)| Descriptor::new(address, length, flags, next));
    (
        vec(descriptor, 8),
        vec(index(), 0..6),
        proptest::option::weighted(0.1, any::<u16>()),
        content,
    )
        .prop_map(
            |(descriptors, heads, available_index, content)| HostileQueue {
                descriptors,
                heads,
                available_index,
                content,
            },
        )
}

/// A guest's memory with queues in it.
pub struct Driver {
    pub memory: Arc<Memory>,
    queues: Vec<Virtqueue>,
    /// For each queue, the number of chains that were made available.
    offered: Vec<u16>,
    /// For each queue, the number of used chains that were read.
    taken: Vec<u16>,
    next_buffer: u64,
}

/// The guest addresses of one queue's three parts.
struct QueueLayout {
    table: u64,
    available: u64,
    used: u64,
}

impl QueueLayout {
    fn of(queue: usize) -> Self {
        let table = 0x4000 * queue as u64;
        Self {
            table,
            available: table + 0x1000,
            used: table + 0x2000,
        }
    }

    fn descriptor(&self, index: u64) -> GuestAddress {
        GuestAddress(self.table + size_of::<Descriptor>() as u64 * index)
    }
}

impl Driver {
    /// Creates `count` empty queues.
    pub fn new(count: usize) -> Self {
        Self::with_features(count, 0)
    }

    /// Creates `count` empty queues, of a driver that has accepted these features.
    pub fn with_features(count: usize, features: u64) -> Self {
        let memory = memory();
        let queue = |index| {
            let layout = QueueLayout::of(index);
            let mut ring = Queue::new(QUEUE_SIZE).unwrap();
            ring.try_set_desc_table_address(GuestAddress(layout.table))
                .unwrap();
            ring.try_set_avail_ring_address(GuestAddress(layout.available))
                .unwrap();
            ring.try_set_used_ring_address(GuestAddress(layout.used))
                .unwrap();
            ring.set_ready(true);
            Virtqueue::new(ring, features, memory.clone(), event(), Arc::new(|| ())).unwrap()
        };
        let queues = (0..count).map(queue).collect();
        Self {
            memory,
            queues,
            offered: vec![0; count],
            taken: vec![0; count],
            next_buffer: BUFFERS_START,
        }
    }

    fn set_descriptor(&self, queue: usize, index: u16, descriptor: Descriptor) {
        let address = QueueLayout::of(queue).descriptor(index.into());
        self.memory.write_obj(descriptor, address).unwrap();
    }

    fn set_available_index(&self, queue: usize, index: u16) {
        let address = GuestAddress(QueueLayout::of(queue).available + IDX_OFFSET);
        self.memory.write_obj(index, address).unwrap();
    }

    /// Adds the chain that starts at `head` to the available ring.
    fn publish(&mut self, queue: usize, head: u16) {
        let ring = QueueLayout::of(queue).available + RING_OFFSET;
        let entry = GuestAddress(ring + 2 * u64::from(self.offered[queue]));
        self.memory.write_obj(head, entry).unwrap();
        self.offered[queue] += 1;
        self.set_available_index(queue, self.offered[queue]);
    }

    /// Offers a chain of `readable` and then `writable` bytes, and returns where the latter are.
    pub fn offer(&mut self, queue: usize, readable: &[u8], writable: u32) -> GuestAddress {
        let input = self.next_buffer;
        let output = (input + readable.len() as u64).next_multiple_of(4096);
        self.next_buffer = (output + u64::from(writable)).next_multiple_of(4096);
        self.memory
            .write_slice(readable, GuestAddress(input))
            .unwrap();
        let head = 2 * self.offered[queue];
        self.set_descriptor(
            queue,
            head,
            Descriptor::new(
                input,
                readable.len().try_into().unwrap(),
                VIRTQ_DESC_F_NEXT,
                head + 1,
            ),
        );
        self.set_descriptor(
            queue,
            head + 1,
            Descriptor::new(output, writable, VIRTQ_DESC_F_WRITE, 0),
        );
        self.publish(queue, head);
        GuestAddress(output)
    }

    /// Lets the device process the queues once.
    pub fn run(&mut self, device: &mut dyn Device) -> Result<(), DeviceError> {
        device.process(&mut self.queues)
    }

    /// Waits for the device to complete the requests that it has in flight.
    pub fn drain(&mut self, device: &mut dyn Device) {
        device.drain(&mut self.queues).unwrap();
    }

    /// Returns what the device wrote to the next chain that it completed, which [`Self::offer`] must have made.
    pub fn take(&mut self, queue: usize) -> Option<Vec<u8>> {
        let layout = QueueLayout::of(queue);
        let used_index: u16 = self
            .memory
            .read_obj(GuestAddress(layout.used + IDX_OFFSET))
            .unwrap();
        if used_index == self.taken[queue] {
            return None;
        }
        let entry = GuestAddress(layout.used + RING_OFFSET + 8 * u64::from(self.taken[queue]));
        let [head, length]: [u32; 2] = self.memory.read_obj(entry).unwrap();
        self.taken[queue] += 1;
        let output: Descriptor = self
            .memory
            .read_obj(layout.descriptor(u64::from(head + 1)))
            .unwrap();
        let mut written = vec![0; length as usize];
        self.memory.read_slice(&mut written, output.addr()).unwrap();
        Some(written)
    }

    /// Runs the device on malformed queues. It may serve or refuse them, but it must return, within a bound on memory.
    pub fn attack(&mut self, device: &mut dyn Device, queues: &[HostileQueue]) {
        for (queue, hostile) in queues.iter().enumerate() {
            self.memory
                .write_slice(&hostile.content, GuestAddress(BUFFERS_START))
                .unwrap();
            for (index, descriptor) in (0..).zip(&hostile.descriptors) {
                self.set_descriptor(queue, index, *descriptor);
            }
            for head in &hostile.heads {
                self.publish(queue, *head);
            }
            if let Some(index) = hostile.available_index {
                self.set_available_index(queue, index);
            }
        }
        with_bounded_allocation(|| drop(self.run(device)));
    }
}
