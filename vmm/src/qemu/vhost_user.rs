//! The vhost-user transport: serves one of our devices to QEMU over an already connected socket.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use vhost::vhost_user::message::*;
use vhost::vhost_user::{
    BackendReqHandler, Error, GpuBackend, Result, VhostUserBackendReqHandlerMut,
};
use virtio_queue::{Queue, QueueState};
use vm_memory::{GuestAddress, GuestRegionMmap};

use crate::lock;
use crate::machine::Termination;
use crate::virtio::{Description, Device, DeviceError, MAX_QUEUE_SIZE, Memory, Virtqueue, Worker};

/// A handle on one device's back end.
#[derive(Clone)]
pub struct Transport(Arc<Mutex<Backend>>);

impl Transport {
    /// Presents `device` as `description` says. It gets the guest's memory but for the addresses `unused`.
    pub fn new(
        device: Arc<Mutex<dyn Device>>,
        description: Description,
        unused: Range<u64>,
        termination: Arc<Termination>,
    ) -> Self {
        let queues = description.queues + description.unused_queues;
        Self(Arc::new(Mutex::new(Backend {
            rings: (0..queues).map(|_| Vring::default()).collect(),
            unused,
            device,
            description,
            termination,
            features: 0,
            memory: Arc::default(),
            regions: Vec::new(),
            activation: None,
            is_held: false,
        })))
    }

    /// Answers QEMU's vhost-user requests, and returns when QEMU has gone.
    pub fn serve(self, socket: UnixStream) {
        let termination = lock(&self.0).termination.clone();
        let mut handler = BackendReqHandler::from_stream(socket, self.0);
        loop {
            match handler.handle_request() {
                Ok(()) | Err(Error::SocketRetry(_)) => {}
                Err(Error::Disconnected | Error::SocketBroken(_) | Error::PartialMessage) => return,
                Err(error) => {
                    return termination.report(format!("a virtio device failed: {error}"));
                }
            }
        }
    }

    /// Keeps the device from touching the guest's memory, whatever QEMU says, or lets it again.
    pub fn set_held(&self, is_held: bool) -> Result<()> {
        lock(&self.0).reconfigure(|backend| {
            backend.is_held = is_held;
            Ok(())
        })
    }
}

/// What QEMU has said of one virtqueue so far.
#[derive(Default)]
struct Vring {
    state: QueueState,
    /// The eventfd that signals new buffers. A ring runs from when it gets this until QEMU asks for its position.
    kick: Option<Arc<File>>,
    /// The eventfd that interrupts the guest.
    call: Option<Arc<File>>,
}

/// The vhost-user back end of one device.
struct Backend {
    device: Arc<Mutex<dyn Device>>,
    description: Description,
    termination: Arc<Termination>,
    /// The features that the guest's driver has accepted.
    features: u64,
    memory: Arc<Memory>,
    unused: Range<u64>,
    /// Where each part of the guest's memory is mapped in QEMU.
    regions: Vec<VhostUserMemoryRegion>,
    rings: Vec<Vring>,
    /// The device's thread, while it runs.
    activation: Option<Worker>,
    is_held: bool,
}

fn handler_error(error: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::ReqHandlerError(io::Error::other(error))
}

fn unsupported<T>() -> Result<T> {
    Err(Error::InvalidOperation("not supported"))
}

impl Backend {
    /// Changes the set-up while the device stands still, and lets it run if all its rings are ready.
    fn reconfigure<T>(&mut self, change: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if let Some(activation) = self.activation.take() {
            for (ring, queue) in self.rings.iter_mut().zip(activation.stop()) {
                ring.state.next_avail = queue.next_available();
            }
        }
        let outcome = change(self)?;
        if self.is_held {
            return Ok(outcome);
        }
        let queues: Option<Vec<_>> = self
            .rings
            .iter()
            .take(self.description.queues)
            .map(|ring| self.live_queue(ring))
            .collect();
        if let Some(queues) = queues {
            let queues = queues
                .into_iter()
                .collect::<std::result::Result<_, _>>()
                .map_err(handler_error)?;
            let activation = Worker::start(self.device.clone(), queues, self.termination.clone());
            self.activation = Some(activation.map_err(handler_error)?);
        }
        Ok(outcome)
    }

    fn change_ring<T>(&mut self, index: u32, change: impl FnOnce(&mut Vring) -> T) -> Result<T> {
        self.reconfigure(|backend| {
            backend
                .rings
                .get_mut(index as usize)
                .map(change)
                .ok_or(Error::InvalidParam)
        })
    }

    /// Makes the queue of a ring, or returns `None` if the ring still lacks one of its eventfds.
    fn live_queue(&self, ring: &Vring) -> Option<std::result::Result<Virtqueue, DeviceError>> {
        let kick = ring.kick.clone()?;
        let call = ring.call.clone()?;
        let state = QueueState {
            max_size: MAX_QUEUE_SIZE,
            ready: true,
            ..ring.state
        };
        // A write to an eventfd fails only if its counter is full, and then an interrupt is pending anyway.
        let interrupt = Arc::new(move || drop((&*call).write(&1_u64.to_ne_bytes())));
        let queue = Queue::try_from(state).map_err(DeviceError::from);
        let memory = self.memory.clone();
        Some(queue.and_then(|queue| Virtqueue::new(queue, self.features, memory, kick, interrupt)))
    }

    /// Translates an address in QEMU's own address space, which is how it names rings, to one in the guest's.
    fn guest_address(&self, in_qemu: u64) -> Result<u64> {
        let translate = |region: &VhostUserMemoryRegion| {
            let offset = in_qemu
                .checked_sub(region.user_addr)
                .filter(|offset| *offset < region.memory_size)?;
            offset.checked_add(region.guest_phys_addr)
        };
        self.regions
            .iter()
            .find_map(translate)
            .ok_or(Error::InvalidParam)
    }
}

impl VhostUserBackendReqHandlerMut for Backend {
    fn get_features(&mut self) -> Result<u64> {
        // QEMU saves no VM whose back ends cannot log the pages that they write. Ours is saved only while it is
        // stopped, so the log is never needed.
        let transport =
            VhostUserVirtioFeatures::PROTOCOL_FEATURES | VhostUserVirtioFeatures::LOG_ALL;
        Ok(self.description.features | transport.bits())
    }

    fn set_features(&mut self, features: u64) -> Result<()> {
        self.features = features;
        Ok(())
    }

    fn get_protocol_features(&mut self) -> Result<VhostUserProtocolFeatures> {
        Ok(VhostUserProtocolFeatures::CONFIG
            | VhostUserProtocolFeatures::MQ
            | VhostUserProtocolFeatures::LOG_SHMFD)
    }

    fn get_config(&mut self, offset: u32, size: u32, _: VhostUserConfigFlags) -> Result<Vec<u8>> {
        // The handler has checked the size against the protocol's limit.
        let mut config = vec![0; size as usize];
        self.description.read_config(offset as usize, &mut config);
        Ok(config)
    }

    fn set_mem_table(&mut self, regions: &[VhostUserMemoryRegion], files: Vec<File>) -> Result<()> {
        let map = |(region, file): (&VhostUserMemoryRegion, File)| {
            GuestRegionMmap::new(
                region.mmap_region(file)?,
                GuestAddress(region.guest_phys_addr),
            )
            .ok_or(Error::InvalidParam)
        };
        let for_devices = regions
            .iter()
            .zip(files)
            .filter(|(region, _)| !self.unused.contains(&{ region.guest_phys_addr }));
        let memory = Memory::from_regions(for_devices.map(map).collect::<Result<_>>()?)
            .map_err(handler_error)?;
        self.reconfigure(|backend| {
            backend.memory = Arc::new(memory);
            backend.regions = regions.to_vec();
            Ok(())
        })
    }

    fn set_vring_num(&mut self, index: u32, size: u32) -> Result<()> {
        let size = size.try_into().map_err(handler_error)?;
        self.change_ring(index, |ring| ring.state.size = size)
    }

    fn set_vring_addr(
        &mut self,
        index: u32,
        _: VhostUserVringAddrFlags,
        table: u64,
        used: u64,
        available: u64,
        _: u64,
    ) -> Result<()> {
        let table = self.guest_address(table)?;
        let used = self.guest_address(used)?;
        let available = self.guest_address(available)?;
        self.change_ring(index, |ring| {
            ring.state.desc_table = table;
            ring.state.used_ring = used;
            ring.state.avail_ring = available;
        })
    }

    fn set_vring_base(&mut self, index: u32, base: u32) -> Result<()> {
        let base = base.try_into().map_err(handler_error)?;
        self.change_ring(index, |ring| ring.state.next_avail = base)
    }

    fn get_vring_base(&mut self, index: u32) -> Result<VhostUserVringState> {
        self.change_ring(index, |ring| {
            ring.kick = None;
            VhostUserVringState::new(index, ring.state.next_avail.into())
        })
    }

    fn set_vring_kick(&mut self, index: u8, event: Option<File>) -> Result<()> {
        self.change_ring(index.into(), |ring| ring.kick = event.map(Arc::new))
    }

    fn set_vring_call(&mut self, index: u8, event: Option<File>) -> Result<()> {
        self.change_ring(index.into(), |ring| ring.call = event.map(Arc::new))
    }

    fn get_queue_num(&mut self) -> Result<u64> {
        Ok(self.rings.len() as u64)
    }

    // These ask for nothing that the device has to act on.

    fn set_log_base(&mut self, _: &VhostUserLog, _: File) -> Result<()> {
        Ok(())
    }
    fn set_owner(&mut self) -> Result<()> {
        Ok(())
    }
    fn reset_owner(&mut self) -> Result<()> {
        Ok(())
    }
    fn set_protocol_features(&mut self, _: u64) -> Result<()> {
        Ok(())
    }
    fn set_vring_err(&mut self, _: u8, _: Option<File>) -> Result<()> {
        Ok(())
    }
    fn set_vring_enable(&mut self, _: u32, _: bool) -> Result<()> {
        Ok(())
    }
    fn set_config(&mut self, _: u32, _: &[u8], _: VhostUserConfigFlags) -> Result<()> {
        Ok(())
    }

    // These belong to protocol features that we do not offer.

    fn reset_device(&mut self) -> Result<()> {
        unsupported()
    }
    fn set_gpu_socket(&mut self, _: GpuBackend) -> Result<()> {
        unsupported()
    }
    fn get_shared_object(&mut self, _: VhostUserSharedMsg) -> Result<File> {
        unsupported()
    }
    fn get_inflight_fd(&mut self, _: &VhostUserInflight) -> Result<(VhostUserInflight, File)> {
        unsupported()
    }
    fn set_inflight_fd(&mut self, _: &VhostUserInflight, _: File) -> Result<()> {
        unsupported()
    }
    fn get_max_mem_slots(&mut self) -> Result<u64> {
        unsupported()
    }
    fn add_mem_region(&mut self, _: &VhostUserSingleMemoryRegion, _: File) -> Result<()> {
        unsupported()
    }
    fn remove_mem_region(&mut self, _: &VhostUserSingleMemoryRegion) -> Result<()> {
        unsupported()
    }
    fn set_device_state_fd(
        &mut self,
        _: VhostTransferStateDirection,
        _: VhostTransferStatePhase,
        _: File,
    ) -> Result<Option<File>> {
        unsupported()
    }
    fn check_device_state(&mut self) -> Result<()> {
        unsupported()
    }
    fn get_shmem_config(&mut self) -> Result<VhostUserShMemConfig> {
        unsupported()
    }
}
