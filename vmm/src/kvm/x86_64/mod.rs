//! The x86-64 machine: its address map, its interrupt controller, and how Linux is started on it.

mod boot;
mod cpu;
mod mp_table;
mod state;

use std::ops::Range;

use kvm_ioctls::VmFd;
use vm_memory::GuestAddress;

pub use boot::load_system;
pub use cpu::{create_vcpus, has_hardware_virtualization};
pub use state::{Chipset, Processor, VcpuState};

pub const SERIAL_PORT: u16 = 0x3f8;
pub const SERIAL_INTERRUPT: u32 = 4;
/// The I/O APIC's pins above the serial port's.
pub const VIRTIO_INTERRUPTS: Range<u32> = 5..24;

// Low memory.
const START_INFO: GuestAddress = GuestAddress(0x6000);
const MODULE_LIST: GuestAddress = GuestAddress(0x6100);
const MEMORY_MAP: GuestAddress = GuestAddress(0x7000);
const KERNEL_ARGUMENTS: GuestAddress = GuestAddress(0x2_0000);
/// The last KiB of base memory, one of the places where Linux looks for the MP table.
const MP_TABLE: u32 = 0x9_fc00;
const HIGH_MEMORY: u64 = 0x10_0000;

/// Addresses below 4 GiB that hold devices. Memory that would be here continues after it.
const DEVICE_GAP: Range<usize> = 0xc000_0000..1 << 32;
pub const VIRTIO_REGISTERS: u64 = 0xd000_0000;
const IO_APIC: u32 = 0xfec0_0000;
const LOCAL_APIC: u32 = 0xfee0_0000;
/// Three pages that Intel's KVM needs for itself.
const TASK_STATE: usize = 0xfffb_d000;

pub fn memory_ranges(size: usize) -> Vec<(GuestAddress, usize)> {
    let low = size.min(DEVICE_GAP.start);
    let ranges = [
        (GuestAddress(0), low),
        (GuestAddress(DEVICE_GAP.end as u64), size - low),
    ];
    ranges
        .into_iter()
        .filter(|(_, length)| *length > 0)
        .collect()
}

/// There is no PIT: the guest has kvmclock and the TSC deadline timer.
pub fn add_interrupt_controller(vm: &VmFd) -> Result<(), kvm_ioctls::Error> {
    vm.set_tss_address(TASK_STATE)?;
    vm.create_irq_chip()
}
