//! The devices that a vCPU can reach: a serial port, and a page of registers for each virtio device.

use std::fs::File;
use std::io;
use std::os::fd::{FromRawFd, IntoRawFd};
use std::sync::{Arc, Mutex, MutexGuard};

use kvm_ioctls::{IoEventAddress, VmFd};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_QUEUE_NOTIFY;
use vm_superio::serial::NoEvents;
use vm_superio::{Serial, Trigger};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::architecture::{SERIAL_INTERRUPT, SERIAL_PORT, VIRTIO_INTERRUPTS, VIRTIO_REGISTERS};
use crate::lock;
use crate::machine::{Console, Ending};
use crate::virtio::mmio::{self, Transport};
use crate::virtio::{Device, Fault, Memory};

const PAGE: u64 = 4096;
const SERIAL_REGISTERS: u8 = 8;

struct Line(EventFd);

impl Trigger for Line {
    type E = io::Error;

    fn trigger(&self) -> io::Result<()> {
        self.0.write(1)
    }
}

pub struct Bus {
    serial: Mutex<Serial<Line, NoEvents, Console>>,
    transports: Vec<Mutex<Transport>>,
}

/// The devices, in a snapshot.
#[derive(Serialize, Deserialize)]
pub struct Saved {
    /// The registers that Linux sets once and relies on, each with its value.
    serial: [(u8, u8); 3],
    transports: Vec<mmio::Saved>,
}

/// A new eventfd, which `register` hands to KVM.
fn event(register: impl FnOnce(&EventFd) -> Result<(), kvm_ioctls::Error>) -> io::Result<EventFd> {
    let event = EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK)?;
    register(&event)?;
    Ok(event)
}

fn into_file(event: EventFd) -> Arc<File> {
    // SAFETY: the descriptor has just lost its only other owner.
    Arc::new(unsafe { File::from_raw_fd(event.into_raw_fd()) })
}

/// The address and interrupt of each virtio slot.
fn slots() -> impl Iterator<Item = (u64, u32)> {
    (0..)
        .map(|index| VIRTIO_REGISTERS + index * PAGE)
        .zip(VIRTIO_INTERRUPTS)
}

impl Bus {
    pub fn new(
        vm: &VmFd,
        memory: &Arc<Memory>,
        devices: Vec<Arc<Mutex<dyn Device>>>,
        ending: &Arc<Ending>,
    ) -> io::Result<Self> {
        let mut transports = Vec::new();
        for (device, (address, interrupt)) in devices.into_iter().zip(slots()) {
            let doorbell = IoEventAddress::Mmio(address + u64::from(VIRTIO_MMIO_QUEUE_NOTIFY));
            let kick = |queue: u32| {
                event(|kick| vm.register_ioevent(kick, &doorbell, queue)).map(into_file)
            };
            let kicks = (0..)
                .take(lock(&device).describe().queues)
                .map(kick)
                .collect::<io::Result<_>>()?;
            let line = into_file(event(|line| vm.register_irqfd(line, interrupt))?);
            transports.push(Mutex::new(Transport::new(
                device,
                memory.clone(),
                kicks,
                line,
                ending.clone(),
            )));
        }
        let line = Line(event(|line| vm.register_irqfd(line, SERIAL_INTERRUPT))?);
        Ok(Self {
            serial: Mutex::new(Serial::new(line, Console(ending.clone()))),
            transports,
        })
    }

    /// Tells the kernel where the virtio devices are.
    pub fn kernel_arguments(&self) -> String {
        let argument =
            |(address, interrupt)| format!(" virtio_mmio.device=4K@{address:#x}:{interrupt}");
        slots().take(self.transports.len()).map(argument).collect()
    }

    /// Once this returns, no device touches the guest's memory or its disks until [`Self::proceed`].
    pub fn halt(&self) -> Saved {
        const INTERRUPT_ENABLE: u8 = 1;
        const LINE_CONTROL: u8 = 3;
        const MODEM_CONTROL: u8 = 4;
        let halt = |transport: &Mutex<Transport>| {
            let mut transport = lock(transport);
            transport.halt();
            transport.save()
        };
        let serial = lock(&self.serial).state();
        Saved {
            serial: [
                (INTERRUPT_ENABLE, serial.interrupt_enable),
                (LINE_CONTROL, serial.line_control),
                (MODEM_CONTROL, serial.modem_control),
            ],
            transports: self.transports.iter().map(halt).collect(),
        }
    }

    pub fn proceed(&self) -> Result<(), Fault> {
        self.transports
            .iter()
            .try_for_each(|transport| lock(transport).proceed())
    }

    pub fn restore(&self, saved: Saved) -> Result<(), Fault> {
        if saved.transports.len() != self.transports.len() {
            return Err(Fault::Protocol("the snapshot has another set of devices"));
        }
        for (register, value) in saved.serial {
            let _ = lock(&self.serial).write(register, value);
        }
        let mut pairs = self.transports.iter().zip(saved.transports);
        pairs.try_for_each(|(transport, saved)| lock(transport).restore(saved))
    }

    fn transport(&self, address: u64) -> Option<(MutexGuard<'_, Transport>, u32)> {
        let offset = address.checked_sub(VIRTIO_REGISTERS)?;
        let transport = self.transports.get(usize::try_from(offset / PAGE).ok()?)?;
        Some((lock(transport), (offset % PAGE).try_into().ok()?))
    }

    fn serial_register(port: u16) -> Option<u8> {
        u8::try_from(port.checked_sub(SERIAL_PORT)?)
            .ok()
            .filter(|register| *register < SERIAL_REGISTERS)
    }

    /// As on a real bus, where nothing answers the lines read high.
    pub fn read_memory(&self, address: u64, data: &mut [u8]) {
        match self.transport(address) {
            Some((transport, offset)) => transport.read(offset, data),
            None => data.fill(0xff),
        }
    }

    pub fn write_memory(&self, address: u64, data: &[u8]) {
        if let Some((mut transport, offset)) = self.transport(address) {
            transport.write(offset, data);
        }
    }

    pub fn read_port(&self, port: u16, data: &mut [u8]) {
        data.fill(
            Self::serial_register(port).map_or(0xff, |register| lock(&self.serial).read(register)),
        );
    }

    pub fn write_port(&self, port: u16, data: &[u8]) {
        if let (Some(register), &[byte]) = (Self::serial_register(port), data) {
            // It fails only if the guest has let 2^64 interrupts pile up.
            let _ = lock(&self.serial).write(register, byte);
        }
    }
}
