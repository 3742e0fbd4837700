//! The driver's side of split queues, for unit tests: a well-behaved one, and one that writes anything.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::fs::File;
use std::sync::Arc;

use proptest::collection::vec;
use proptest::prelude::*;
use virtio_queue::desc::split::Descriptor;
use virtio_queue::{Queue, QueueT};
use vm_memory::{Bytes, GuestAddress};

use super::{Device, Fault, Memory, Virtqueue};

pub const MEMORY_SIZE: usize = 4 << 20;
const SIZE: u16 = 256;
const HEAP: u64 = 0x1_0000;
const NEXT: u16 = 1;
const WRITE: u16 = 2;

/// Counts what each thread allocates.
struct Counting;

thread_local!(static ALLOCATED: Cell<usize> = const { Cell::new(0) });

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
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
static ALLOCATOR: Counting = Counting;

pub fn with_bounded_allocation(work: impl FnOnce()) {
    let before = ALLOCATED.get();
    work();
    let allocated = ALLOCATED.get().wrapping_sub(before);
    assert!(allocated < 2 << 20, "{allocated} bytes were allocated");
}

pub fn memory() -> Arc<Memory> {
    Arc::new(Memory::from_ranges(&[(GuestAddress(0), MEMORY_SIZE)]).unwrap())
}

pub fn event() -> Arc<File> {
    Arc::new(
        rustix::event::eventfd(0, rustix::event::EventfdFlags::NONBLOCK)
            .unwrap()
            .into(),
    )
}

/// Descriptors as address, length, flags and next; the heads on offer; and what the buffers hold.
#[derive(Clone, Debug)]
pub struct HostileQueue(Vec<(u64, u32, u16, u16)>, Vec<u16>, Option<u16>, Vec<u8>);

pub fn hostile_queue() -> impl Strategy<Value = HostileQueue> {
    let end = MEMORY_SIZE as u64;
    let address = prop_oneof![
        8 => HEAP..HEAP + 64,
        4 => Just(HEAP),
        1 => 0..HEAP,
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
    (
        vec((address, length, flags, index()), 8),
        vec(index(), 0..6),
        proptest::option::weighted(0.1, any::<u16>()),
        content,
    )
        .prop_map(|(descriptors, heads, index, content)| {
            HostileQueue(descriptors, heads, index, content)
        })
}

pub struct Driver {
    pub memory: Arc<Memory>,
    queues: Vec<Virtqueue>,
    offered: Vec<u16>,
    taken: Vec<u16>,
    heap: u64,
}

/// The descriptor table, available ring and used ring of a queue.
fn layout(queue: usize) -> [u64; 3] {
    [0, 0x1000, 0x2000].map(|offset| 0x4000 * queue as u64 + offset)
}

impl Driver {
    pub fn new(count: usize) -> Self {
        let memory = memory();
        let queue = |index| {
            let [table, available, used] = layout(index).map(GuestAddress);
            let mut ring = Queue::new(SIZE).unwrap();
            ring.try_set_desc_table_address(table).unwrap();
            ring.try_set_avail_ring_address(available).unwrap();
            ring.try_set_used_ring_address(used).unwrap();
            ring.set_ready(true);
            Virtqueue::new(ring, memory.clone(), event(), Arc::new(|| ())).unwrap()
        };
        let queues = (0..count).map(queue).collect();
        Self {
            memory,
            queues,
            offered: vec![0; count],
            taken: vec![0; count],
            heap: HEAP,
        }
    }

    fn describe(&self, queue: usize, index: u16, descriptor: Descriptor) {
        self.memory
            .write_obj(
                descriptor,
                GuestAddress(layout(queue)[0] + 16 * u64::from(index)),
            )
            .unwrap();
    }

    fn publish(&mut self, queue: usize, head: u16) {
        let available = layout(queue)[1];
        self.memory
            .write_obj(
                head,
                GuestAddress(available + 4 + 2 * u64::from(self.offered[queue])),
            )
            .unwrap();
        self.offered[queue] += 1;
        self.memory
            .write_obj(self.offered[queue], GuestAddress(available + 2))
            .unwrap();
    }

    /// Offers a chain of `readable` and then `writable` bytes, and returns where the latter are.
    pub fn offer(&mut self, queue: usize, readable: &[u8], writable: u32) -> GuestAddress {
        let (input, output) = (
            self.heap,
            (self.heap + readable.len() as u64).next_multiple_of(4096),
        );
        self.heap = (output + u64::from(writable)).next_multiple_of(4096);
        self.memory
            .write_slice(readable, GuestAddress(input))
            .unwrap();
        let head = 2 * self.offered[queue];
        self.describe(
            queue,
            head,
            Descriptor::new(input, readable.len().try_into().unwrap(), NEXT, head + 1),
        );
        self.describe(queue, head + 1, Descriptor::new(output, writable, WRITE, 0));
        self.publish(queue, head);
        GuestAddress(output)
    }

    pub fn run(&mut self, device: &mut dyn Device) -> Result<(), Fault> {
        device.process(&mut self.queues)
    }

    /// What the device wrote to the next chain that it completed.
    pub fn take(&mut self, queue: usize) -> Option<Vec<u8>> {
        let [table, _, used] = layout(queue);
        if self.memory.read_obj::<u16>(GuestAddress(used + 2)).unwrap() == self.taken[queue] {
            return None;
        }
        let [head, length]: [u32; 2] = self
            .memory
            .read_obj(GuestAddress(used + 4 + 8 * u64::from(self.taken[queue])))
            .unwrap();
        self.taken[queue] += 1;
        let output: Descriptor = self
            .memory
            .read_obj(GuestAddress(table + 16 * u64::from(head + 1)))
            .unwrap();
        let mut written = vec![0; length as usize];
        self.memory.read_slice(&mut written, output.addr()).unwrap();
        Some(written)
    }

    /// The device may serve or refuse these queues, but it must return, within a bound on memory.
    pub fn attack(&mut self, device: &mut dyn Device, queues: &[HostileQueue]) {
        for (queue, HostileQueue(descriptors, heads, index, content)) in queues.iter().enumerate() {
            self.memory
                .write_slice(content, GuestAddress(HEAP))
                .unwrap();
            for (slot, &(address, length, flags, next)) in (0..).zip(descriptors) {
                self.describe(queue, slot, Descriptor::new(address, length, flags, next));
            }
            heads.iter().for_each(|head| self.publish(queue, *head));
            if let Some(index) = index {
                self.memory
                    .write_obj(*index, GuestAddress(layout(queue)[1] + 2))
                    .unwrap();
            }
        }
        with_bounded_allocation(|| drop(self.run(device)));
    }
}
