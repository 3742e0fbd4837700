//! The x86-64 part of the KVM engine. This file has the guest's physical address map and its interrupt controller.

mod boot;
mod cpu;
mod cpuid;
mod mp_table;
mod state;

use std::ops::Range;

use kvm_ioctls::VmFd;
use vm_memory::GuestAddress;

pub use boot::load_system;
pub use cpu::create_vcpus;
pub use cpuid::{HostTsc, has_hardware_virtualization};
pub use state::{Chipset, Processor, VcpuState};

/// The first I/O port of COM1, which is the guest's `ttyS0`.
pub const SERIAL_PORT: u16 = 0x3f8;
/// The interrupt of COM1.
pub const SERIAL_IRQ: u32 = 4;
/// The interrupts for virtio devices: the I/O APIC's pins above the serial port's.
pub const VIRTIO_IRQS: Range<u32> = 5..24;

// Where `boot` puts the structures of the PVH boot protocol and the kernel's command line.
const START_INFO: GuestAddress = GuestAddress(0x6000);
const MODULE_LIST: GuestAddress = GuestAddress(0x6100);
const MEMORY_MAP: GuestAddress = GuestAddress(0x7000);
const CMDLINE: GuestAddress = GuestAddress(0x2_0000);
/// The address of the MP table: the last KiB of base memory, which is one of the places where Linux looks for it.
const MP_TABLE: u32 = 0x9_fc00;
/// The end of the PC's legacy video and BIOS areas. The kernel is loaded above it.
const HIGH_MEMORY: u64 = 0x10_0000;

/// The addresses below 4 GiB that are kept for devices. Memory that would be here continues above the gap.
const MMIO_GAP: Range<usize> = 0xc000_0000..1 << 32;
/// The address of the first virtio device's registers.
pub const VIRTIO_MMIO_START: u64 = 0xd000_0000;
const IO_APIC_DEFAULT_PHYS_BASE: u32 = 0xfec0_0000;
const APIC_DEFAULT_PHYS_BASE: u32 = 0xfee0_0000;
/// The address of the three pages that KVM needs for itself on Intel CPUs (`KVM_SET_TSS_ADDR`).
const KVM_TSS_ADDRESS: usize = 0xfffb_d000;

/// Returns the start and the length of each region for `size` bytes of memory: one, or two if it reaches the gap.
pub fn memory_ranges(size: usize) -> Vec<(GuestAddress, usize)> {
    let low = size.min(MMIO_GAP.start);
    let ranges = [
        (GuestAddress(0), low),
        (GuestAddress(MMIO_GAP.end as u64), size - low),
    ];
    ranges
        .into_iter()
        .filter(|(_, length)| *length > 0)
        .collect()
}

/// Returns the address after `size` bytes of memory, or after the gap if that is higher.
pub fn end_of_memory(size: usize) -> u64 {
    (MMIO_GAP.end + size.saturating_sub(MMIO_GAP.start)) as u64
}

/// Creates KVM's in-kernel PIC, I/O APIC and local APICs. There is no PIT, because the guest has kvmclock and the TSC
/// deadline timer.
pub fn add_interrupt_controller(vm: &VmFd) -> Result<(), kvm_ioctls::Error> {
    vm.set_tss_address(KVM_TSS_ADDRESS)?;
    vm.create_irq_chip()
}
