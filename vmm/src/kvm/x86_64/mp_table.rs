//! The table of Intel's MultiProcessor Specification 1.4, from which a kernel without ACPI learns its CPUs and pins.

use super::{IO_APIC, LOCAL_APIC, MP_TABLE};

const REVISION: u8 = 4;
const APIC_VERSION: u8 = 0x14;
const POINTER_LENGTH: u32 = 16;
const HEADER_LENGTH: usize = 44;
const PINS: u8 = 24;

const PROCESSOR: u8 = 0;
const BUS: u8 = 1;
const IO_CONTROLLER: u8 = 2;
const IO_INTERRUPT: u8 = 3;
const LOCAL_INTERRUPT: u8 = 4;

const ENABLED: u8 = 1;
const BOOTS: u8 = 2;
const VECTORED: u8 = 0;
const NMI: u8 = 1;
const EXTERNAL: u8 = 3;

/// The floating pointer and, after it, the table.
pub fn build(cpus: u8) -> Vec<u8> {
    let io_apic_id = cpus;
    let mut entries: Vec<Vec<u8>> = Vec::new();
    for id in 0..cpus {
        let flags = if id == 0 { ENABLED | BOOTS } else { ENABLED };
        entries.push([&[PROCESSOR, id, APIC_VERSION, flags][..], &[0; 16]].concat());
    }
    entries.push([&[BUS, 0][..], b"ISA   "].concat());
    entries.push(
        [
            [IO_CONTROLLER, io_apic_id, APIC_VERSION, ENABLED],
            IO_APIC.to_le_bytes(),
        ]
        .concat(),
    );
    entries
        .extend((0..PINS).map(|pin| vec![IO_INTERRUPT, VECTORED, 0, 0, 0, pin, io_apic_id, pin]));
    entries.push(vec![LOCAL_INTERRUPT, EXTERNAL, 0, 0, 0, 0, 0, 0]);
    entries.push(vec![LOCAL_INTERRUPT, NMI, 0, 0, 0, 0, 0xff, 1]);

    let body = entries.concat();
    // 255 CPUs would make about 5 KiB.
    let short = |number: usize| u16::try_from(number).unwrap_or(u16::MAX).to_le_bytes();
    let (length, count) = (short(HEADER_LENGTH + body.len()), short(entries.len()));
    let names = b"BULKHEADMICROVM     ";
    let table = [
        &b"PCMP"[..],
        &length,
        &[REVISION, 0],
        names,
        &[0; 6],
        &count,
        &LOCAL_APIC.to_le_bytes(),
        &[0; 4],
        &body,
    ];
    let pointer = [
        &b"_MP_"[..],
        &(MP_TABLE + POINTER_LENGTH).to_le_bytes(),
        &[1, REVISION],
        &[0; 6],
    ];
    [
        with_checksum(pointer.concat(), 10),
        with_checksum(table.concat(), 7),
    ]
    .concat()
}

/// Sets the byte at `position` so that all add up to zero.
fn with_checksum(mut bytes: Vec<u8>, position: usize) -> Vec<u8> {
    bytes[position] = bytes
        .iter()
        .fold(0, |sum, byte| u8::wrapping_sub(sum, *byte));
    bytes
}
