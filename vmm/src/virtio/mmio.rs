//! The virtio-mmio transport (4.2), which the KVM engine uses. Kicks and interrupts go through eventfds.

use std::fs::File;
use std::io::Write;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::{VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK};
use virtio_bindings::virtio_mmio::*;
use virtio_queue::{Queue, QueueState, QueueT};

use super::{Activation, Description, Device, EVENT_INDEX, Fault, Interrupt, Memory, Virtqueue};
use crate::lock;
use crate::machine::Ending;

const MAGIC: u32 = u32::from_le_bytes(*b"virt");
const MODERN: u32 = 2;
const VENDOR: u32 = u32::from_le_bytes(*b"BLKH");
/// Linux fills a receive queue at boot, so a longer one costs time and memory.
const QUEUE_SIZE: u16 = 256;

pub struct Transport {
    device: Arc<Mutex<dyn Device>>,
    description: Description,
    memory: Arc<Memory>,
    ending: Arc<Ending>,
    kicks: Vec<Arc<File>>,
    interrupt: Interrupt,
    interrupt_status: Arc<AtomicU32>,
    registers: Registers,
    activation: Option<Activation>,
}

/// What a reset clears.
#[derive(Default, Serialize, Deserialize)]
struct Registers {
    status: u32,
    device_features_page: u32,
    driver_features_page: u32,
    driver_features: u64,
    selected_queue: usize,
    #[serde(skip)]
    queues: Vec<Queue>,
}

/// A halted transport and its device, in a snapshot.
#[derive(Serialize, Deserialize)]
pub struct Saved {
    kind: u32,
    registers: Registers,
    queues: Vec<SavedQueue>,
    device: serde_json::Value,
}

#[derive(Serialize, Deserialize)]
struct SavedQueue(#[serde(with = "QueueFields")] QueueState);

#[derive(Serialize, Deserialize)]
#[serde(remote = "QueueState")]
struct QueueFields {
    max_size: u16,
    next_avail: u16,
    next_used: u16,
    event_idx_enabled: bool,
    size: u16,
    ready: bool,
    desc_table: u64,
    avail_ring: u64,
    used_ring: u64,
}

impl Transport {
    /// `kicks` has an eventfd for each queue that the device serves, and `line` is its interrupt's.
    pub fn new(
        device: Arc<Mutex<dyn Device>>,
        memory: Arc<Memory>,
        kicks: Vec<Arc<File>>,
        line: Arc<File>,
        ending: Arc<Ending>,
    ) -> Self {
        let interrupt_status = Arc::new(AtomicU32::new(0));
        let status = interrupt_status.clone();
        let interrupt = Arc::new(move || {
            status.fetch_or(VIRTIO_MMIO_INT_VRING, Ordering::SeqCst);
            let _ = (&*line).write(&1_u64.to_ne_bytes());
        });
        let description = lock(&device).describe();
        let registers = Registers::default();
        let mut transport = Self {
            device,
            description,
            memory,
            ending,
            kicks,
            interrupt,
            interrupt_status,
            registers,
            activation: None,
        };
        transport.reset();
        transport
    }

    pub fn read(&self, offset: u32, data: &mut [u8]) {
        if let Some(offset) = offset.checked_sub(VIRTIO_MMIO_CONFIG) {
            return self.description.read_config(offset as usize, data);
        }
        let queue = self.registers.queues.get(self.registers.selected_queue);
        let value = match offset {
            VIRTIO_MMIO_MAGIC_VALUE => MAGIC,
            VIRTIO_MMIO_VERSION => MODERN,
            VIRTIO_MMIO_DEVICE_ID => self.description.kind,
            VIRTIO_MMIO_VENDOR_ID => VENDOR,
            VIRTIO_MMIO_DEVICE_FEATURES => {
                let page = self
                    .description
                    .features
                    .checked_shr(self.registers.device_features_page.saturating_mul(32));
                u32::try_from(page.unwrap_or(0) & 0xffff_ffff).unwrap_or(0)
            }
            VIRTIO_MMIO_QUEUE_NUM_MAX => queue.map_or(0, |queue| queue.max_size().into()),
            VIRTIO_MMIO_QUEUE_READY => queue.is_some_and(Queue::ready).into(),
            VIRTIO_MMIO_INTERRUPT_STATUS => self.interrupt_status.load(Ordering::SeqCst),
            VIRTIO_MMIO_STATUS => self.registers.status,
            _ => 0,
        };
        data.fill(0);
        data.iter_mut()
            .zip(value.to_le_bytes())
            .for_each(|(target, byte)| *target = byte);
    }

    /// Registers take whole 32-bit writes (4.2.2.2), and no device here has a writable configuration.
    pub fn write(&mut self, offset: u32, data: &[u8]) {
        let Ok(value) = data.try_into().map(u32::from_le_bytes) else {
            return;
        };
        let registers = &mut self.registers;
        match offset {
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => registers.device_features_page = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => registers.driver_features_page = value,
            VIRTIO_MMIO_DRIVER_FEATURES => {
                let shift = registers.driver_features_page.saturating_mul(32);
                registers.driver_features |= u64::from(value).checked_shl(shift).unwrap_or(0);
            }
            VIRTIO_MMIO_QUEUE_SEL => registers.selected_queue = value as usize,
            VIRTIO_MMIO_INTERRUPT_ACK => {
                self.interrupt_status.fetch_and(!value, Ordering::SeqCst);
            }
            VIRTIO_MMIO_STATUS => {
                if let Err(fault) = self.set_status(value) {
                    self.ending
                        .report(format!("a virtio device failed: {fault}"));
                }
            }
            _ => {
                if let Some(queue) = registers.queues.get_mut(registers.selected_queue) {
                    configure_queue(queue, offset, value);
                }
            }
        }
    }

    /// Stops the device between two requests.
    pub fn halt(&mut self) {
        let stopped = self
            .activation
            .take()
            .map(Activation::stop)
            .unwrap_or_default();
        for (queue, live) in self.registers.queues.iter_mut().zip(stopped) {
            queue.set_next_avail(live.ring.next_avail());
            queue.set_next_used(live.ring.next_used());
        }
    }

    /// Lets a halted or restored device go on. An interrupt on its way is in no snapshot, and one too many is harmless.
    pub fn proceed(&mut self) -> Result<(), Fault> {
        if self.registers.status != 0 {
            self.set_status(self.registers.status)?;
            (self.interrupt)();
        }
        Ok(())
    }

    /// The device must be halted.
    pub fn save(&self) -> Saved {
        Saved {
            kind: self.description.kind,
            registers: Registers {
                queues: Vec::new(),
                ..self.registers
            },
            queues: self
                .registers
                .queues
                .iter()
                .map(|queue| SavedQueue(queue.state()))
                .collect(),
            device: lock(&self.device).save(),
        }
    }

    /// Leaves the device halted.
    pub fn restore(&mut self, saved: Saved) -> Result<(), Fault> {
        if (saved.kind, saved.queues.len()) != (self.description.kind, self.registers.queues.len())
        {
            return Err(Fault::Protocol(
                "the snapshot has another device in this slot",
            ));
        }
        let queues = saved
            .queues
            .into_iter()
            .map(|queue| Queue::try_from(queue.0))
            .collect::<Result<_, _>>()?;
        self.registers = Registers {
            queues,
            ..saved.registers
        };
        lock(&self.device)
            .restore(saved.device)
            .map_err(|error| Fault::Io(error.into()))
    }

    fn reset(&mut self) {
        if let Some(activation) = self.activation.take() {
            activation.stop();
        }
        self.interrupt_status.store(0, Ordering::SeqCst);
        let count = self.description.queues + self.description.idle_queues;
        let queues = (0..count)
            .filter_map(|_| Queue::new(QUEUE_SIZE).ok())
            .collect();
        self.registers = Registers {
            queues,
            ..Registers::default()
        };
    }

    fn set_status(&mut self, mut status: u32) -> Result<(), Fault> {
        if status == 0 {
            self.reset();
            return Ok(());
        }
        if self.registers.driver_features & !self.description.features != 0 {
            status &= !VIRTIO_CONFIG_S_FEATURES_OK;
        }
        self.registers.status = status;
        let running = VIRTIO_CONFIG_S_FEATURES_OK | VIRTIO_CONFIG_S_DRIVER_OK;
        if status & running == running && self.activation.is_none() {
            self.activate()?;
        }
        Ok(())
    }

    /// The device works on copies of the queues, so later writes to their registers cannot move them.
    fn activate(&mut self) -> Result<(), Fault> {
        let live = |(queue, kick): (&Queue, &Arc<File>)| {
            let mut ring = Queue::try_from(queue.state())?;
            ring.set_event_idx(self.registers.driver_features & EVENT_INDEX != 0);
            Virtqueue::new(
                ring,
                self.memory.clone(),
                kick.clone(),
                self.interrupt.clone(),
            )
        };
        let queues = self
            .registers
            .queues
            .iter()
            .zip(&self.kicks)
            .map(live)
            .collect::<Result<_, _>>()?;
        self.activation = Some(Activation::start(
            self.device.clone(),
            queues,
            self.ending.clone(),
        )?);
        Ok(())
    }
}

/// `Queue` ignores a size or an alignment that is not valid.
fn configure_queue(queue: &mut Queue, offset: u32, value: u32) {
    match offset {
        VIRTIO_MMIO_QUEUE_NUM => queue.set_size(value.try_into().unwrap_or(0)),
        VIRTIO_MMIO_QUEUE_READY => queue.set_ready(value == 1),
        VIRTIO_MMIO_QUEUE_DESC_LOW => queue.set_desc_table_address(Some(value), None),
        VIRTIO_MMIO_QUEUE_DESC_HIGH => queue.set_desc_table_address(None, Some(value)),
        VIRTIO_MMIO_QUEUE_AVAIL_LOW => queue.set_avail_ring_address(Some(value), None),
        VIRTIO_MMIO_QUEUE_AVAIL_HIGH => queue.set_avail_ring_address(None, Some(value)),
        VIRTIO_MMIO_QUEUE_USED_LOW => queue.set_used_ring_address(Some(value), None),
        VIRTIO_MMIO_QUEUE_USED_HIGH => queue.set_used_ring_address(None, Some(value)),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::super::balloon::Balloon;
    use super::super::block::Block;
    use super::super::test_driver::{event, memory, with_bounded_allocation};
    use super::super::vsock::{Switchboard, Vsock};
    use super::*;

    fn transport(which: u8) -> Transport {
        let device: Arc<Mutex<dyn Device>> = match which {
            0 => Arc::new(Mutex::new(Block::new(Arc::default()))),
            1 => Arc::new(Mutex::new(Vsock::new(Switchboard::new().unwrap()))),
            _ => Arc::new(Mutex::new(Balloon)),
        };
        let kicks = (0..lock(&device).describe().queues)
            .map(|_| event())
            .collect();
        Transport::new(device, memory(), kicks, event(), Arc::default())
    }

    fn set(transport: &mut Transport, writes: &[(u32, u32)]) {
        writes
            .iter()
            .for_each(|(offset, value)| transport.write(*offset, &value.to_le_bytes()));
    }

    fn get(transport: &Transport, offset: u32) -> u32 {
        let mut data = [0; 4];
        transport.read(offset, &mut data);
        u32::from_le_bytes(data)
    }

    #[test]
    fn a_feature_that_was_not_offered_is_not_accepted() {
        let mut block = transport(0);
        set(
            &mut block,
            &[
                (VIRTIO_MMIO_DRIVER_FEATURES, u32::MAX),
                (VIRTIO_MMIO_STATUS, 0xb),
            ],
        );
        assert_eq!(get(&block, VIRTIO_MMIO_STATUS), 0x3);
    }

    #[test]
    fn a_queue_outside_memory_ends_the_vm() {
        let mut block = transport(0);
        set(
            &mut block,
            &[
                (VIRTIO_MMIO_QUEUE_DESC_HIGH, 1),
                (VIRTIO_MMIO_QUEUE_READY, 1),
                (VIRTIO_MMIO_STATUS, 0xf),
            ],
        );
        assert!(block.ending.wait().contains("outside guest memory"));
    }

    proptest! {
        #![proptest_config(crate::seeded(400))]

        #[test]
        fn any_register_sequence_can_be_reset(
            which in 0..3_u8,
            start_ready in any::<bool>(),
            accesses in vec((
                prop_oneof![
                    6 => (0..0x48_u32).prop_map(|word| word * 4),
                    2 => Just(VIRTIO_MMIO_STATUS),
                    1 => 0..0x1000_u32,
                ],
                prop_oneof![0..4_u64, Just(0xf), (0..0x500_u64).prop_map(|page| page << 12), any::<u64>()],
                prop_oneof![8 => Just(4), 1 => 0..=8_usize],
            ), 0..80),
        ) {
            let mut transport = transport(which);
            for queue in (0..3).filter(|_| start_ready) {
                let ring = (VIRTIO_MMIO_QUEUE_AVAIL_LOW, 0x1000 * (queue + 1));
                set(&mut transport, &[(VIRTIO_MMIO_QUEUE_SEL, queue), ring, (VIRTIO_MMIO_QUEUE_READY, 1)]);
            }
            with_bounded_allocation(|| for (offset, value, width) in accesses {
                transport.write(offset, &value.to_le_bytes()[..width]);
                transport.read(offset, &mut [0; 8][..width]);
            });
            set(&mut transport, &[(VIRTIO_MMIO_STATUS, 0)]);
            prop_assert!(transport.activation.is_none());
            prop_assert_eq!(get(&transport, VIRTIO_MMIO_QUEUE_READY), 0);
        }
    }
}
