//! The devices that a vCPU reaches when it exits to us: a 16550A serial port on I/O ports, and a page of MMIO registers
//! for each virtio device.

use std::fs::File;
use std::io;
use std::os::fd::{FromRawFd, IntoRawFd};
use std::sync::{Arc, Mutex, MutexGuard};

use kvm_ioctls::{IoEventAddress, VmFd};
use serde::{Deserialize, Serialize};
use tracing::warn;
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_QUEUE_NOTIFY;
use vm_superio::serial::NoEvents;
use vm_superio::{Serial, Trigger};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::architecture::{SERIAL_IRQ, SERIAL_PORT, VIRTIO_IRQS, VIRTIO_MMIO_START};
use crate::lock;
use crate::machine::{Console, Termination};
use crate::virtio::mmio::{self, Transport};
use crate::virtio::{Device, DeviceError, Memory};

const MMIO_SLOT_SIZE: u64 = 4096;
/// The number of I/O ports that the serial port takes.
const SERIAL_REGISTERS: u8 = 8;
/// The serial port's interrupt enable, line control and modem control registers, as in `linux/serial_reg.h`.
const UART_IER: u8 = 1;
const UART_LCR: u8 = 3;
const UART_MCR: u8 = 4;
/// What is read from an address that has no device, as on a real bus.
const FLOATING_BUS: u8 = 0xff;

/// An eventfd that KVM turns into the serial port's interrupt.
struct Irqfd(EventFd);

impl Trigger for Irqfd {
    type E = io::Error;

    fn trigger(&self) -> io::Result<()> {
        self.0.write(1)
    }
}

/// Dispatches the vCPUs' port and MMIO accesses to the devices.
pub struct Bus {
    serial: Mutex<Serial<Irqfd, NoEvents, Console>>,
    /// The virtio devices, in the order of their slots.
    transports: Vec<Mutex<Transport>>,
}

/// The state of all devices, as a snapshot stores it.
#[derive(Serialize, Deserialize)]
pub struct BusState {
    /// The offset and the value of each serial register that Linux sets once and then relies on.
    serial: [(u8, u8); 3],
    transports: Vec<mmio::TransportState>,
}

/// Creates an eventfd, and has `register` hand it to KVM as an ioeventfd or an irqfd.
fn registered_eventfd(
    register: impl FnOnce(&EventFd) -> Result<(), kvm_ioctls::Error>,
) -> io::Result<EventFd> {
    let registered_eventfd = EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK)?;
    register(&registered_eventfd)?;
    Ok(registered_eventfd)
}

fn into_file(registered_eventfd: EventFd) -> Arc<File> {
    // SAFETY: the descriptor has just lost its only other owner.
    Arc::new(unsafe { File::from_raw_fd(registered_eventfd.into_raw_fd()) })
}

/// The guest's address and interrupt for one virtio device.
struct Slot {
    address: u64,
    irq: u32,
}

/// Returns the slots in order. There are as many as there are free interrupts.
fn slots() -> impl Iterator<Item = Slot> {
    (0..).zip(VIRTIO_IRQS).map(|(index, irq)| Slot {
        address: VIRTIO_MMIO_START + index * MMIO_SLOT_SIZE,
        irq,
    })
}

impl Bus {
    /// Puts each device in a slot, and registers its kicks and its interrupt with KVM.
    pub fn new(
        vm: &VmFd,
        memory: &Arc<Memory>,
        devices: Vec<Arc<Mutex<dyn Device>>>,
        termination: &Arc<Termination>,
    ) -> io::Result<Self> {
        let mut transports = Vec::new();
        for (device, Slot { address, irq }) in devices.into_iter().zip(slots()) {
            let queue_notify = IoEventAddress::Mmio(address + u64::from(VIRTIO_MMIO_QUEUE_NOTIFY));
            // The driver writes a queue's index to `QueueNotify`, and KVM signals the eventfd for that value.
            let kick = |queue: u32| {
                registered_eventfd(|kick| vm.register_ioevent(kick, &queue_notify, queue))
                    .map(into_file)
            };
            let kicks = (0..)
                .take(lock(&device).describe().queues)
                .map(kick)
                .collect::<io::Result<_>>()?;
            let irqfd = into_file(registered_eventfd(|irqfd| vm.register_irqfd(irqfd, irq))?);
            transports.push(Mutex::new(Transport::new(
                device,
                memory.clone(),
                kicks,
                irqfd,
                termination.clone(),
            )));
        }
        let irqfd = Irqfd(registered_eventfd(|irqfd| {
            vm.register_irqfd(irqfd, SERIAL_IRQ)
        })?);
        Ok(Self {
            serial: Mutex::new(Serial::new(irqfd, Console(termination.clone()))),
            transports,
        })
    }

    /// Returns the kernel parameters that tell Linux where the virtio devices are, each after a space.
    pub fn kernel_cmdline(&self) -> String {
        let argument = |Slot { address, irq }| format!(" virtio_mmio.device=4K@{address:#x}:{irq}");
        slots().take(self.transports.len()).map(argument).collect()
    }

    /// Stops the devices and returns their state. None touches the guest's memory or its disks until [`Self::resume`].
    pub fn pause(&self) -> BusState {
        let pause = |transport: &Mutex<Transport>| {
            let mut transport = lock(transport);
            transport.pause();
            transport.save()
        };
        let serial = lock(&self.serial).state();
        BusState {
            serial: [
                (UART_IER, serial.interrupt_enable),
                (UART_LCR, serial.line_control),
                (UART_MCR, serial.modem_control),
            ],
            transports: self.transports.iter().map(pause).collect(),
        }
    }

    /// Restarts the devices after [`Self::pause`] or [`Self::restore`].
    pub fn resume(&self) -> Result<(), DeviceError> {
        self.transports
            .iter()
            .try_for_each(|transport| lock(transport).resume())
    }

    /// Loads the devices' state from a snapshot, and leaves them paused.
    pub fn restore(&self, saved: BusState) -> Result<(), DeviceError> {
        if saved.transports.len() != self.transports.len() {
            return Err(DeviceError::Protocol(
                "the snapshot has another set of devices",
            ));
        }
        for (register, value) in saved.serial {
            self.write_serial(register, value);
        }
        for (transport, saved) in self.transports.iter().zip(saved.transports) {
            lock(transport).restore(saved)?;
        }
        Ok(())
    }

    /// Returns the transport whose page has `address`, and the offset in that page.
    fn transport(&self, address: u64) -> Option<(MutexGuard<'_, Transport>, u32)> {
        let offset = address.checked_sub(VIRTIO_MMIO_START)?;
        let transport = self
            .transports
            .get(usize::try_from(offset / MMIO_SLOT_SIZE).ok()?)?;
        Some((lock(transport), (offset % MMIO_SLOT_SIZE).try_into().ok()?))
    }

    /// Returns the serial port's register at `port`, if there is one.
    fn serial_register(port: u16) -> Option<u8> {
        u8::try_from(port.checked_sub(SERIAL_PORT)?)
            .ok()
            .filter(|register| *register < SERIAL_REGISTERS)
    }

    /// Handles `KVM_EXIT_MMIO` for a read.
    pub fn read_mmio(&self, address: u64, data: &mut [u8]) {
        match self.transport(address) {
            Some((transport, offset)) => transport.read(offset, data),
            None => data.fill(FLOATING_BUS),
        }
    }

    /// Handles `KVM_EXIT_MMIO` for a write. One that reaches no device is ignored.
    pub fn write_mmio(&self, address: u64, data: &[u8]) {
        if let Some((mut transport, offset)) = self.transport(address) {
            transport.write(offset, data);
        }
    }

    /// Handles `KVM_EXIT_IO` for a read.
    pub fn read_port(&self, port: u16, data: &mut [u8]) {
        match Self::serial_register(port) {
            Some(register) => data.fill(lock(&self.serial).read(register)),
            None => data.fill(FLOATING_BUS),
        }
    }

    /// Handles `KVM_EXIT_IO` for a write. Only single bytes to the serial port have an effect.
    pub fn write_port(&self, port: u16, data: &[u8]) {
        if let (Some(register), &[byte]) = (Self::serial_register(port), data) {
            self.write_serial(register, byte);
        }
    }

    fn write_serial(&self, register: u8, value: u8) {
        // This fails only if the interrupt's eventfd overflows, after 2^64 interrupts that nobody took.
        if let Err(error) = lock(&self.serial).write(register, value) {
            warn!(register, %error, "a write to the serial port failed");
        }
    }
}
