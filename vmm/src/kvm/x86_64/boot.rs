//! Lays out memory for the PVH boot protocol, which needs no firmware and no page tables.

use std::fs::File;
use std::io::{Seek, SeekFrom};

use anyhow::bail;
use linux_loader::loader::KernelLoader;
use linux_loader::loader::elf::start_info::{
    hvm_memmap_table_entry, hvm_modlist_entry, hvm_start_info,
};
use linux_loader::loader::elf::{Elf, PvhBootCapability};
use vm_memory::{Address, ByteValued, Bytes, GuestAddress, GuestMemory, GuestMemoryRegion};

use super::{
    HIGH_MEMORY, KERNEL_ARGUMENTS, MEMORY_MAP, MODULE_LIST, MP_TABLE, START_INFO, mp_table,
};
use crate::virtio::Memory;

const START_INFO_MAGIC: u32 = 0x336e_c578;
const RAM: u32 = 1;
/// The kernel rounds its own end up to a large page.
const INITRAMFS_ALIGNMENT: u64 = 2 << 20;

/// Returns the kernel's entry point.
pub fn load_system(
    memory: &Memory,
    mut kernel: File,
    mut initramfs: File,
    arguments: &str,
    cpus: u8,
) -> anyhow::Result<GuestAddress> {
    let loaded = Elf::load(memory, None, &mut kernel, Some(GuestAddress(HIGH_MEMORY)))?;
    let PvhBootCapability::PvhEntryPresent(entry) = loaded.pvh_boot_cap else {
        bail!("it has no PVH entry point");
    };

    let module = hvm_modlist_entry {
        paddr: loaded.kernel_end.next_multiple_of(INITRAMFS_ALIGNMENT),
        size: initramfs.seek(SeekFrom::End(0))?,
        ..Default::default()
    };
    initramfs.rewind()?;
    memory.read_exact_volatile_from(
        GuestAddress(module.paddr),
        &mut initramfs,
        module.size.try_into()?,
    )?;
    memory.write_obj(module, MODULE_LIST)?;
    // Memory starts as zeros, so the string is terminated.
    memory.write_slice(arguments.as_bytes(), KERNEL_ARGUMENTS)?;
    memory.write_slice(&mp_table::build(cpus), GuestAddress(MP_TABLE.into()))?;

    let above = memory
        .iter()
        .map(|region| region.start_addr().0.max(HIGH_MEMORY)..region.last_addr().0 + 1);
    let usable: Vec<_> = std::iter::once(0..u64::from(MP_TABLE))
        .chain(above)
        .collect();
    for (index, range) in (0..).zip(&usable) {
        let entry = hvm_memmap_table_entry {
            addr: range.start,
            size: range.end - range.start,
            type_: RAM,
            reserved: 0,
        };
        memory.write_obj(
            entry,
            MEMORY_MAP.unchecked_add(index * entry.as_slice().len() as u64),
        )?;
    }
    let start_info = hvm_start_info {
        magic: START_INFO_MAGIC,
        version: 1,
        nr_modules: 1,
        modlist_paddr: MODULE_LIST.0,
        cmdline_paddr: KERNEL_ARGUMENTS.0,
        memmap_paddr: MEMORY_MAP.0,
        memmap_entries: usable.len().try_into()?,
        ..Default::default()
    };
    memory.write_obj(start_info, START_INFO)?;
    Ok(entry)
}
