//! The virtio-mmio transport (4.2) of the KVM engine: the registers through which a driver finds and sets up one
//! device.
//!
//! Kicks and interrupts do not pass through these registers. KVM connects them to eventfds (ioeventfd and irqfd).

use std::fs::File;
use std::io::Write;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use tracing::{debug, warn};
use virtio_bindings::virtio_config::{VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK};
use virtio_bindings::virtio_mmio::*;
use virtio_queue::{Queue, QueueState, QueueT};

use super::{Description, Device, DeviceError, Interrupt, Memory, Virtqueue, Worker};
use crate::console::Termination;
use crate::lock;

const MAGIC_VALUE: u32 = u32::from_le_bytes(*b"virt");
/// The version of the register layout in 4.2.2. Version 1 is the legacy interface.
const VERSION: u32 = 2;
const VENDOR_ID: u32 = u32::from_le_bytes(*b"BLKH");
/// The size offered for most queues. Linux fills a receive queue at boot, so a longer one costs time and memory.
const QUEUE_SIZE: u16 = 256;

/// One device and its registers.
pub struct Transport {
    device: Arc<Mutex<dyn Device>>,
    description: Description,
    memory: Arc<Memory>,
    termination: Arc<Termination>,
    /// The ioeventfd of each queue that the device serves.
    kicks: Vec<Arc<File>>,
    interrupt: Interrupt,
    /// The `InterruptStatus` register, which the worker sets and the driver acknowledges.
    interrupt_status: Arc<AtomicU32>,
    registers: Registers,
    /// The device's thread, which runs from `DRIVER_OK` until a reset or a pause.
    worker: Option<Worker>,
}

/// The registers that the driver writes and a reset clears. Checkpoints store them under the serialized names.
#[derive(Default, Serialize, Deserialize)]
struct Registers {
    /// The device status field (2.1).
    status: u32,
    /// Which 32 bits of the device's features the driver reads.
    #[serde(rename = "device_features_page")]
    device_features_sel: u32,
    /// Which 32 bits of its own features the driver writes.
    #[serde(rename = "driver_features_page")]
    driver_features_sel: u32,
    driver_features: u64,
    /// The queue that the queue registers refer to.
    #[serde(rename = "selected_queue")]
    queue_sel: usize,
    /// The queues as the driver configured them. A snapshot has them in [`TransportState::queues`].
    #[serde(skip)]
    queues: Vec<Queue>,
}

/// A paused transport and its device, as a snapshot stores them.
#[derive(Serialize, Deserialize)]
pub struct TransportState {
    /// The virtio device id.
    kind: u32,
    registers: Registers,
    queues: Vec<SavedQueue>,
    /// What [`Device::save`] returned.
    device: serde_json::Value,
}

#[derive(Serialize, Deserialize)]
struct SavedQueue(#[serde(with = "QueueFields")] QueueState);

/// Tells serde the fields of `QueueState`, which has no serialization of its own.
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
    /// Creates a transport in its reset state. `kicks` has an eventfd for each queue that the device serves, and
    /// writing to `irqfd` raises the device's interrupt.
    pub fn new(
        device: Arc<Mutex<dyn Device>>,
        memory: Arc<Memory>,
        kicks: Vec<Arc<File>>,
        irqfd: Arc<File>,
        termination: Arc<Termination>,
    ) -> Self {
        let interrupt_status = Arc::new(AtomicU32::new(0));
        let status = interrupt_status.clone();
        let interrupt = Arc::new(move || {
            status.fetch_or(VIRTIO_MMIO_INT_VRING, Ordering::SeqCst);
            if let Err(error) = (&*irqfd).write(&1_u64.to_ne_bytes()) {
                warn!(%error, "could not raise a virtio interrupt");
            }
        });
        let description = lock(&device).describe();
        let registers = Registers::default();
        let mut transport = Self {
            device,
            description,
            memory,
            termination,
            kicks,
            interrupt,
            interrupt_status,
            registers,
            worker: None,
        };
        transport.reset();
        transport
    }

    /// Handles the guest's read at `offset` in the register page (4.2.2). Unknown registers read as zero.
    pub fn read(&self, offset: u32, data: &mut [u8]) {
        if let Some(offset) = offset.checked_sub(VIRTIO_MMIO_CONFIG) {
            return self.description.read_config(offset as usize, data);
        }
        let queue = self.registers.queues.get(self.registers.queue_sel);
        let value = match offset {
            VIRTIO_MMIO_MAGIC_VALUE => MAGIC_VALUE,
            VIRTIO_MMIO_VERSION => VERSION,
            VIRTIO_MMIO_DEVICE_ID => self.description.kind,
            VIRTIO_MMIO_VENDOR_ID => VENDOR_ID,
            VIRTIO_MMIO_DEVICE_FEATURES => {
                let shift = self.registers.device_features_sel.saturating_mul(u32::BITS);
                let features = self.description.features.checked_shr(shift).unwrap_or(0);
                u32::try_from(features & u64::from(u32::MAX)).unwrap_or(0)
            }
            VIRTIO_MMIO_QUEUE_NUM_MAX => queue.map_or(0, |queue| queue.max_size().into()),
            VIRTIO_MMIO_QUEUE_READY => queue.is_some_and(Queue::ready).into(),
            VIRTIO_MMIO_INTERRUPT_STATUS => self.interrupt_status.load(Ordering::SeqCst),
            VIRTIO_MMIO_STATUS => self.registers.status,
            // No device has a shared memory region, and one that does not exist reads as all ones.
            VIRTIO_MMIO_SHM_LEN_LOW
            | VIRTIO_MMIO_SHM_LEN_HIGH
            | VIRTIO_MMIO_SHM_BASE_LOW
            | VIRTIO_MMIO_SHM_BASE_HIGH => u32::MAX,
            _ => 0,
        };
        data.fill(0);
        for (target, byte) in data.iter_mut().zip(value.to_le_bytes()) {
            *target = byte;
        }
    }

    /// Handles the guest's write at `offset` in the register page. Any width but 32 bits is ignored: registers take
    /// only those (4.2.2.2), and no device here has a writable configuration space.
    pub fn write(&mut self, offset: u32, data: &[u8]) {
        let Ok(value) = data.try_into().map(u32::from_le_bytes) else {
            debug!(
                offset,
                width = data.len(),
                "ignored a write to a virtio register that is not 32 bits wide"
            );
            return;
        };
        let registers = &mut self.registers;
        match offset {
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => registers.device_features_sel = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => registers.driver_features_sel = value,
            VIRTIO_MMIO_DRIVER_FEATURES => {
                let shift = registers.driver_features_sel.saturating_mul(u32::BITS);
                registers.driver_features |= u64::from(value).checked_shl(shift).unwrap_or(0);
            }
            VIRTIO_MMIO_QUEUE_SEL => registers.queue_sel = value as usize,
            VIRTIO_MMIO_INTERRUPT_ACK => {
                self.interrupt_status.fetch_and(!value, Ordering::SeqCst);
            }
            VIRTIO_MMIO_STATUS => {
                if let Err(error) = self.set_status(value) {
                    self.termination
                        .report(format!("a virtio device failed: {error}"));
                }
            }
            _ => {
                if let Some(queue) = registers.queues.get_mut(registers.queue_sel) {
                    configure_queue(queue, offset, value);
                }
            }
        }
    }

    /// Stops the device between two requests, and records how far it got in each queue.
    pub fn pause(&mut self) {
        let Some(worker) = self.worker.take() else {
            return;
        };
        for (queue, live) in self.registers.queues.iter_mut().zip(worker.stop()) {
            queue.set_next_avail(live.ring.next_avail());
            queue.set_next_used(live.ring.next_used());
        }
    }

    /// Restarts a paused or restored device. It also raises the interrupt, because one that was in flight is in no
    /// snapshot, and a spurious one is harmless.
    pub fn resume(&mut self) -> Result<(), DeviceError> {
        if self.registers.status != 0 {
            self.set_status(self.registers.status)?;
            (self.interrupt)();
        }
        Ok(())
    }

    /// Returns the state for a snapshot. The device must be paused.
    pub fn save(&self) -> TransportState {
        TransportState {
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

    /// Loads the state from a snapshot, and leaves the device paused.
    pub fn restore(&mut self, saved: TransportState) -> Result<(), DeviceError> {
        if saved.kind != self.description.kind || saved.queues.len() != self.registers.queues.len()
        {
            return Err(DeviceError::Protocol(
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
            .map_err(|error| DeviceError::Io(error.into()))
    }

    /// Stops the device and returns the registers to their initial values (2.4).
    fn reset(&mut self) {
        if let Some(worker) = self.worker.take() {
            worker.stop();
        }
        self.interrupt_status.store(0, Ordering::SeqCst);
        let count = self.description.queues + self.description.unused_queues;
        // Each request that waits for a file lock keeps its place in the queue, which needs room for others too.
        let is_file_system = self.description.kind == virtio_bindings::virtio_ids::VIRTIO_ID_FS;
        let size = if is_file_system {
            super::MAX_QUEUE_SIZE
        } else {
            QUEUE_SIZE
        };
        let queues = (0..count).filter_map(|_| Queue::new(size).ok()).collect();
        self.registers = Registers {
            queues,
            ..Registers::default()
        };
    }

    /// Handles a write of the device status, which drives initialization (3.1.1). Zero resets the device.
    fn set_status(&mut self, mut status: u32) -> Result<(), DeviceError> {
        if status == 0 {
            self.reset();
            return Ok(());
        }
        if self.registers.driver_features & !self.description.features != 0 {
            // The driver asked for a feature that was not offered, and learns of it from this bit (2.2.2).
            status &= !VIRTIO_CONFIG_S_FEATURES_OK;
        }
        self.registers.status = status;
        let running = VIRTIO_CONFIG_S_FEATURES_OK | VIRTIO_CONFIG_S_DRIVER_OK;
        if status & running == running && self.worker.is_none() {
            self.activate()?;
        }
        Ok(())
    }

    /// Starts the worker. It gets copies of the queues, so later writes to their registers cannot move them.
    fn activate(&mut self) -> Result<(), DeviceError> {
        let live = |(queue, kick): (&Queue, &Arc<File>)| {
            Virtqueue::new(
                Queue::try_from(queue.state())?,
                self.registers.driver_features,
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
        self.worker = Some(Worker::start(
            self.device.clone(),
            queues,
            self.termination.clone(),
        )?);
        Ok(())
    }
}

/// Handles a write to one of the selected queue's registers. `Queue` ignores an invalid size or alignment.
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
    use super::super::vsock::{Vsock, VsockMuxer};
    use super::*;

    fn transport(which: u8) -> Transport {
        let device: Arc<Mutex<dyn Device>> = match which {
            0 => Arc::new(Mutex::new(Block::new(Default::default()).unwrap())),
            1 => Arc::new(Mutex::new(Vsock::new(
                VsockMuxer::new().unwrap(),
                Default::default(),
            ))),
            _ => Arc::new(Mutex::new(Balloon)),
        };
        let kicks = (0..lock(&device).describe().queues)
            .map(|_| event())
            .collect();
        Transport::new(device, memory(), kicks, event(), Arc::default())
    }

    fn set(transport: &mut Transport, writes: &[(u32, u32)]) {
        for (offset, value) in writes {
            transport.write(*offset, &value.to_le_bytes());
        }
    }

    fn get(transport: &Transport, offset: u32) -> u32 {
        let mut data = [0; 4];
        transport.read(offset, &mut data);
        u32::from_le_bytes(data)
    }

    #[test]
    fn an_absent_shared_memory_region_has_a_length_of_all_ones() {
        let block = transport(0);
        let halves = [VIRTIO_MMIO_SHM_LEN_LOW, VIRTIO_MMIO_SHM_LEN_HIGH];
        assert_eq!(halves.map(|half| get(&block, half)), [u32::MAX; 2]);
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
        assert!(block.termination.wait().contains("outside guest memory"));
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
            prop_assert!(transport.worker.is_none());
            prop_assert_eq!(get(&transport, VIRTIO_MMIO_QUEUE_READY), 0);
        }
    }
}
