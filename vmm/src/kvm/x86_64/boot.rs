//! Loads Linux by the PVH boot protocol (Xen's "x86/HVM direct boot ABI"), which needs no firmware and no page tables.
//! The kernel gets one `hvm_start_info`, which points to its command line, its initramfs and the memory map.

use std::fs::File;
use std::io::{Seek, SeekFrom};

use anyhow::bail;
use linux_loader::loader::KernelLoader;
use linux_loader::loader::elf::start_info::{
    hvm_memmap_table_entry, hvm_modlist_entry, hvm_start_info,
};
use linux_loader::loader::elf::{Elf, PvhBootCapability};
use vm_memory::{Address, Bytes, GuestAddress, GuestMemory, GuestMemoryRegion};

use super::{CMDLINE, HIGH_MEMORY, MEMORY_MAP, MODULE_LIST, MP_TABLE, START_INFO, mp_table};
use crate::virtio::Memory;

const XEN_HVM_START_MAGIC_VALUE: u32 = 0x336e_c578;
/// The first version of `hvm_start_info` that has a memory map.
const START_INFO_VERSION: u32 = 1;
const XEN_HVM_MEMMAP_TYPE_RAM: u32 = 1;
/// The initramfs starts at the first multiple of this after the kernel, which rounds its own end up to a huge page.
const INITRAMFS_ALIGNMENT: u64 = 2 << 20;

/// Writes the kernel and all that it needs to the guest's fresh memory, and returns the kernel's 32-bit entry point.
/// The guest is told only of the memory below `boot_end`.
pub fn load_system(
    memory: &Memory,
    boot_end: u64,
    mut kernel: File,
    mut initramfs: File,
    cmdline: &str,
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
    memory.write_slice(cmdline.as_bytes(), CMDLINE)?;
    memory.write_slice(&mp_table::build(cpus), GuestAddress(MP_TABLE.into()))?;

    let memmap_entries = write_memory_map(memory, boot_end)?;
    let start_info = hvm_start_info {
        magic: XEN_HVM_START_MAGIC_VALUE,
        version: START_INFO_VERSION,
        nr_modules: 1,
        modlist_paddr: MODULE_LIST.0,
        cmdline_paddr: CMDLINE.0,
        memmap_paddr: MEMORY_MAP.0,
        memmap_entries,
        ..Default::default()
    };
    memory.write_obj(start_info, START_INFO)?;
    Ok(entry)
}

/// Writes the map of usable memory, and returns its number of entries. It leaves out the MP table and the legacy areas
/// between that and `HIGH_MEMORY`.
fn write_memory_map(memory: &Memory, boot_end: u64) -> anyhow::Result<u32> {
    let base_memory = 0..u64::from(MP_TABLE);
    let high_memory = memory
        .iter()
        .filter(|region| region.start_addr().0 < boot_end)
        .map(|region| region.start_addr().0.max(HIGH_MEMORY)..region.last_addr().0 + 1);
    let usable: Vec<_> = std::iter::once(base_memory).chain(high_memory).collect();
    for (index, range) in (0..).zip(&usable) {
        let entry = hvm_memmap_table_entry {
            addr: range.start,
            size: range.end - range.start,
            type_: XEN_HVM_MEMMAP_TYPE_RAM,
            reserved: 0,
        };
        memory.write_obj(
            entry,
            MEMORY_MAP.unchecked_add(index * size_of_val(&entry) as u64),
        )?;
    }
    Ok(usable.len().try_into()?)
}
