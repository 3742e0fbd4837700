//! The MP table, from which a kernel without ACPI learns its CPUs and how interrupts are wired.
//!
//! Section numbers refer to Intel's MultiProcessor Specification 1.4, and names follow Linux's `mpspec_def.h`.

use zerocopy::little_endian::{U16, U32};
use zerocopy::{Immutable, IntoBytes};

use super::{APIC_DEFAULT_PHYS_BASE, IO_APIC_DEFAULT_PHYS_BASE, MP_TABLE};

/// Stands for version 1.4 of the specification.
const SPEC_REV: u8 = 4;
const APIC_VERSION: u8 = 0x14;
const IO_APIC_PINS: u8 = 24;
/// The id of the only bus.
const ISA_BUS_ID: u8 = 0;

// The types of entries (4.3).
const MP_PROCESSOR: u8 = 0;
const MP_BUS: u8 = 1;
const MP_IOAPIC: u8 = 2;
const MP_INTSRC: u8 = 3;
const MP_LINTSRC: u8 = 4;

// The flags of a processor (4.3.1) and of an I/O APIC (4.3.3).
const CPU_ENABLED: u8 = 1;
const CPU_BOOTPROCESSOR: u8 = 2;
const MPC_APIC_USABLE: u8 = 1;

// The types of interrupts (4.3.4).
const MP_INT: u8 = 0;
const MP_NMI: u8 = 1;
const MP_EXTINT: u8 = 3;
/// The destination that stands for every local APIC.
const MP_APIC_ALL: u8 = 0xff;

/// The MP floating pointer structure (4.1), which the kernel finds by its signature.
#[repr(C)]
#[derive(Default, IntoBytes, Immutable)]
struct FloatingPointer {
    signature: [u8; 4],
    table_address: U32,
    /// The size of this structure, in units of 16 bytes.
    length: u8,
    spec_rev: u8,
    checksum: u8,
    features: [u8; 5],
}

/// The header of the MP configuration table (4.2), which the entries follow.
#[repr(C)]
#[derive(Default, IntoBytes, Immutable)]
struct TableHeader {
    signature: [u8; 4],
    base_table_length: U16,
    spec_rev: u8,
    checksum: u8,
    oem_id: [u8; 8],
    product_id: [u8; 12],
    oem_table_address: U32,
    oem_table_size: U16,
    entry_count: U16,
    local_apic_address: U32,
    extended_table_length: U16,
    extended_table_checksum: u8,
    reserved: u8,
}

/// An I/O interrupt assignment (4.3.4) or a local one (4.3.5). Its defaults mean the ISA bus and that bus's polarity
/// and trigger mode.
#[repr(C)]
#[derive(Default, IntoBytes, Immutable)]
struct InterruptEntry {
    entry_type: u8,
    interrupt_type: u8,
    flags: U16,
    source_bus_id: u8,
    source_bus_irq: u8,
    destination_apic_id: u8,
    destination_pin: u8,
}

/// Returns the bytes to put at `MP_TABLE`: the floating pointer, and then the configuration table.
pub fn build(cpus: u8) -> Vec<u8> {
    const FLOATING_POINTER_SIZE: u32 = 16;
    let mut pointer = FloatingPointer {
        signature: *b"_MP_",
        table_address: (MP_TABLE + FLOATING_POINTER_SIZE).into(),
        length: 1,
        spec_rev: SPEC_REV,
        ..Default::default()
    };
    pointer.checksum = checksum(pointer.as_bytes());

    let entries = entries(cpus);
    let body = entries.concat();
    // Even 255 CPUs would make only about 5 KiB, so both numbers fit.
    let to_u16 = |number: usize| U16::new(number.try_into().unwrap_or(u16::MAX));
    let mut header = TableHeader {
        signature: *b"PCMP",
        base_table_length: to_u16(size_of::<TableHeader>() + body.len()),
        spec_rev: SPEC_REV,
        oem_id: *b"BULKHEAD",
        product_id: *b"MICROVM     ",
        entry_count: to_u16(entries.len()),
        local_apic_address: APIC_DEFAULT_PHYS_BASE.into(),
        ..Default::default()
    };
    header.checksum = checksum(&[header.as_bytes(), &body].concat());
    [pointer.as_bytes(), header.as_bytes(), &body].concat()
}

/// Returns the table's entries, in the ascending order of types that 4.3 requires.
fn entries(cpus: u8) -> Vec<Vec<u8>> {
    let mut entries = Vec::new();
    for apic_id in 0..cpus {
        let flags = if apic_id == 0 {
            CPU_ENABLED | CPU_BOOTPROCESSOR
        } else {
            CPU_ENABLED
        };
        // The CPU's signature and features follow, which Linux takes from CPUID instead, and then reserved bytes.
        entries.push([&[MP_PROCESSOR, apic_id, APIC_VERSION, flags][..], &[0; 16]].concat());
    }
    entries.push([&[MP_BUS, ISA_BUS_ID][..], b"ISA   "].concat());

    let io_apic_id = cpus;
    let io_apic = [MP_IOAPIC, io_apic_id, APIC_VERSION, MPC_APIC_USABLE];
    entries.push([io_apic, IO_APIC_DEFAULT_PHYS_BASE.to_le_bytes()].concat());

    // Each IRQ goes to the I/O APIC's pin of the same number.
    let io_interrupts = (0..IO_APIC_PINS).map(|pin| InterruptEntry {
        entry_type: MP_INTSRC,
        interrupt_type: MP_INT,
        source_bus_irq: pin,
        destination_apic_id: io_apic_id,
        destination_pin: pin,
        ..Default::default()
    });
    // As on a PC, the PIC goes to the first CPU's LINT0, and NMIs go to every CPU's LINT1.
    let lint0 = InterruptEntry {
        entry_type: MP_LINTSRC,
        interrupt_type: MP_EXTINT,
        ..Default::default()
    };
    let lint1 = InterruptEntry {
        entry_type: MP_LINTSRC,
        interrupt_type: MP_NMI,
        destination_apic_id: MP_APIC_ALL,
        destination_pin: 1,
        ..Default::default()
    };
    for entry in io_interrupts.chain([lint0, lint1]) {
        entries.push(entry.as_bytes().to_vec());
    }
    entries
}

/// Returns the byte that makes `bytes`, whose checksum field is still zero, add up to zero.
fn checksum(bytes: &[u8]) -> u8 {
    bytes.iter().fold(0, |sum, byte| sum.wrapping_sub(*byte))
}
