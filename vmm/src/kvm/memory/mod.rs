//! The guest's memory under KVM: fresh, written to a snapshot, or mapped copy-on-write from one.
//!
//! A snapshot has the memory regions one after another, from `SNAPSHOT_OFFSET`. Only the chunks that the guest has
//! touched are written and mapped. The rest stays anonymous, so that it costs no page cache and can have huge pages.

mod swap;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Context, ensure};
use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::VmFd;
use rustix::mm::{
    Advice, MapFlags, MprotectFlags, ProtFlags, madvise, mmap, mmap_anonymous, mprotect,
};
use serde::{Deserialize, Serialize};
use vm_memory::{
    GuestAddress, GuestMemory, GuestMemoryRegion, GuestRegionMmap, MmapRegion, VolatileSlice,
};

use self::swap::Swap;
use super::architecture;
use crate::lock;
use crate::sparse::{self, PAGE_SIZE};
use crate::virtio::Memory;

/// The unit in which a snapshot holds memory, which is one huge page. Every region is a whole number of chunks.
const CHUNK_SIZE: usize = 2 << 20;
/// Where memory starts in a snapshot file. The machine's state and the working set come before it.
const SNAPSHOT_OFFSET: u64 = 8 << 20;

/// The memory that a guest adds starts at a multiple of this, which is the largest block that Linux adds memory in.
const GROWTH_ALIGNMENT: u64 = 2 << 30;

/// How much memory a VM has. It is part of a snapshot's state.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Sizes {
    /// What the guest booted with.
    pub memory_mib: u32,
    /// What it can add.
    pub growth_mib: u32,
    /// The part of that which it has been granted. Neither the guest nor our devices can touch the rest.
    pub granted_mib: u32,
}

/// A set of chunks, numbered from zero through all the regions.
pub type Chunks = BTreeSet<usize>;

/// What the host has behind a page of the guest.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PageState {
    /// Nothing: the page has not been faulted in.
    Untouched,
    /// The snapshot file's page, in the page cache.
    Shared,
    /// An anonymous page, which in a snapshot's chunk means that the guest has written to it.
    Private,
}

/// The mapping of the guest's memory in this process.
pub struct Ram {
    pub memory: Arc<Memory>,
    /// The chunks that are mapped from a snapshot. The others are anonymous, or mapped from the swap file.
    snapshot_chunks: Chunks,
    swap: Mutex<Option<Swap>>,
    sizes: Mutex<Sizes>,
    /// How many of KVM's memory slots are in use.
    kvm_slots: AtomicU32,
    /// The guest address of the region that the guest can add, which is the last.
    pub growth_address: u64,
}

/// Returns where a snapshot file has this chunk.
fn offset_of(chunk: usize) -> u64 {
    SNAPSHOT_OFFSET + (chunk * CHUNK_SIZE) as u64
}

impl Ram {
    /// Maps anonymous memory, which takes room on the host only once it is touched.
    pub fn new(sizes: Sizes) -> anyhow::Result<Self> {
        ensure!(
            sizes.granted_mib <= sizes.growth_mib,
            "the memory's sizes make no sense"
        );
        let size = (sizes.memory_mib as usize) << 20;
        let growth_address = architecture::end_of_memory(size).next_multiple_of(GROWTH_ALIGNMENT);
        let mut regions = Vec::new();
        let mut add = |address, size, access| -> anyhow::Result<()> {
            let region = GuestRegionMmap::new(map_aligned(size, access)?, address);
            regions.push(region.context("the memory is too large")?);
            Ok(())
        };
        for (address, size) in architecture::memory_ranges(size) {
            add(address, size, ProtFlags::READ | ProtFlags::WRITE)?;
        }
        if sizes.growth_mib > 0 {
            let size = (sizes.growth_mib as usize) << 20;
            add(GuestAddress(growth_address), size, ProtFlags::empty())?;
        }
        let ram = Self {
            memory: Arc::new(Memory::from_regions(regions)?),
            snapshot_chunks: Chunks::new(),
            swap: Mutex::default(),
            sizes: Mutex::new(sizes),
            kvm_slots: 0.into(),
            growth_address,
        };
        ram.make_accessible(ram.growth_range(0..sizes.granted_mib))?;
        Ok(ram)
    }

    /// Returns the sizes as they are now.
    pub fn sizes(&self) -> Sizes {
        *lock(&self.sizes)
    }

    /// Returns the guest addresses of these mebibytes of the region that the guest can add.
    fn growth_range(&self, mebibytes: Range<u32>) -> Range<u64> {
        let address = |offset| self.growth_address + (u64::from(offset) << 20);
        address(mebibytes.start)..address(mebibytes.end)
    }

    /// Returns the guest addresses of all that the guest may use, in order.
    fn usable_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        let all = self
            .memory
            .iter()
            .map(|region| region.start_addr().0..region.last_addr().0 + 1);
        let granted = self.growth_range(0..self.sizes().granted_mib);
        all.filter(|range| range.start < self.growth_address)
            .chain([granted])
            .filter(|range| !range.is_empty())
    }

    fn make_accessible(&self, range: Range<u64>) -> anyhow::Result<()> {
        if range.is_empty() {
            return Ok(());
        }
        let length = usize::try_from(range.end - range.start)?;
        let slice = self.memory.get_slice(GuestAddress(range.start), length)?;
        let access = MprotectFlags::READ | MprotectFlags::WRITE;
        // SAFETY: the range is whole pages of our own mapping, and only gains access.
        Ok(unsafe { mprotect(slice.ptr_guard_mut().as_ptr().cast(), length, access) }?)
    }

    /// Grants the guest `mebibytes` beyond what it booted with, or all that there is, and returns all that it has been
    /// granted. KVM keeps tables for each page that it knows, so it hears of the memory only now.
    pub fn grow(&self, vm: &VmFd, mebibytes: u32) -> anyhow::Result<Range<u64>> {
        let mut sizes = lock(&self.sizes);
        let granted = mebibytes.clamp(sizes.granted_mib, sizes.growth_mib);
        let added = self.growth_range(sizes.granted_mib..granted);
        if !added.is_empty() {
            self.make_accessible(added.clone())?;
            self.register(vm, added)?;
            sizes.granted_mib = granted;
        }
        Ok(self.growth_range(0..granted))
    }

    /// Maps `chunks` from a snapshot, and the rest anonymously. Each page is shared with the snapshot's other VMs until
    /// it is written.
    pub fn from_snapshot(sizes: Sizes, file: &File, chunks: Chunks) -> anyhow::Result<Self> {
        let mut ram = Self::new(sizes)?;
        let length = rustix::fs::seek(file, rustix::fs::SeekFrom::End(0))?;
        let all: Vec<_> = ram.chunks().collect();
        for &number in &chunks {
            let (_, chunk) = all
                .get(number)
                .context("the snapshot has memory that its machine lacks")?;
            ensure!(offset_of(number + 1) <= length, "the snapshot is cut short");
            // SAFETY: nothing uses the memory yet.
            unsafe { map_chunk(chunk, file, number) }?;
        }
        ram.snapshot_chunks = chunks;
        Ok(ram)
    }

    /// Returns every chunk in order, after its guest address.
    fn chunks(&self) -> impl Iterator<Item = (u64, VolatileSlice<'_>)> {
        let addresses = self
            .usable_ranges()
            .flat_map(|range| range.step_by(CHUNK_SIZE));
        addresses.filter_map(|address| {
            Some((
                address,
                self.memory
                    .get_slice(GuestAddress(address), CHUNK_SIZE)
                    .ok()?,
            ))
        })
    }

    /// Returns the guest address and the state of every page that is mapped from a snapshot.
    pub fn pages_from_snapshot(&self, pagemap: &File) -> io::Result<Vec<(u64, PageState)>> {
        let mut pages = Vec::new();
        for (number, (address, chunk)) in self.chunks().enumerate() {
            if self.snapshot_chunks.contains(&number) {
                let addresses = (address..).step_by(PAGE_SIZE);
                pages.extend(addresses.zip(page_states(pagemap, &chunk)?));
            }
        }
        Ok(pages)
    }

    /// Makes this the memory of `vm`. The caller must keep it for as long as the VM exists.
    pub fn register_with(&self, vm: &VmFd) -> anyhow::Result<()> {
        self.usable_ranges()
            .try_for_each(|range| self.register(vm, range))
    }

    /// Gives `range` the next of KVM's memory slots.
    fn register(&self, vm: &VmFd, range: Range<u64>) -> anyhow::Result<()> {
        let mapping = kvm_userspace_memory_region {
            slot: self.kvm_slots.fetch_add(1, Ordering::SeqCst),
            flags: 0,
            guest_phys_addr: range.start,
            memory_size: range.end - range.start,
            userspace_addr: self.memory.get_host_address(GuestAddress(range.start))? as u64,
        };
        // SAFETY: the range lies in one region and is registered once, and `Vm` keeps it mapped.
        Ok(unsafe { vm.set_user_memory_region(mapping) }?)
    }

    /// Writes the memory to an empty snapshot file, and returns the chunks that are not all zeros. `pagemap` is this
    /// process's `/proc/self/pagemap`. The VM must be halted.
    pub fn save(&self, pagemap: &File, file: &File) -> io::Result<Chunks> {
        let mut saved = Chunks::new();
        let swap = lock(&self.swap);
        for (number, (_, chunk)) in self.chunks().enumerate() {
            // Reading gigabytes of untouched memory to find zeros would take seconds.
            if self.snapshot_chunks.contains(&number)
                || swap
                    .as_ref()
                    .is_some_and(|swap| swap.mapped.contains(&number))
                || page_states(pagemap, &chunk)? != [PageState::Untouched; CHUNK_SIZE / PAGE_SIZE]
            {
                // SAFETY: the VM is halted.
                for (offset, pages) in sparse::nonzero_pages(unsafe { bytes_of(&chunk) }) {
                    file.write_all_at(pages, offset_of(number) + offset)?;
                    saved.insert(number);
                }
            }
        }
        // A mapping must not reach past the end of its file.
        file.write_all_at(&[0], offset_of(saved.last().map_or(0, |last| last + 1)))?;
        Ok(saved)
    }
}

/// Returns a chunk's bytes without a copy.
///
/// # Safety
/// No vCPU or device may write to the chunk while the result is in use.
unsafe fn bytes_of<'a>(chunk: &'a VolatileSlice) -> &'a [u8] {
    // SAFETY: the chunk stays mapped as long as the process, and the caller rules out writes.
    unsafe { std::slice::from_raw_parts(chunk.ptr_guard().as_ptr(), chunk.len()) }
}

/// Maps the chunk with this `number` copy-on-write from `file`.
///
/// # Safety
/// Nothing may rely on the chunk's content, unless the file has the same.
unsafe fn map_chunk(chunk: &VolatileSlice, file: &File, number: usize) -> io::Result<()> {
    let address = chunk.ptr_guard_mut().as_ptr().cast();
    let access = ProtFlags::READ | ProtFlags::WRITE;
    let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
    // SAFETY: this replaces a part of our own mapping.
    unsafe { mmap(address, CHUNK_SIZE, access, flags, file, offset_of(number)) }?;
    Ok(())
}

/// Reads the state of a chunk's pages from `/proc/self/pagemap`, which has 64 bits for each (proc_pid_pagemap(5)).
fn page_states(
    pagemap: &File,
    chunk: &VolatileSlice,
) -> io::Result<[PageState; CHUNK_SIZE / PAGE_SIZE]> {
    const PM_PRESENT: u64 = 1 << 63;
    const PM_SWAP: u64 = 1 << 62;
    const PM_FILE: u64 = 1 << 61;
    let first_page = chunk.ptr_guard().as_ptr() as usize / PAGE_SIZE;
    let mut entries = [[0; size_of::<u64>()]; CHUNK_SIZE / PAGE_SIZE];
    pagemap.read_exact_at(
        entries.as_flattened_mut(),
        (first_page * size_of::<u64>()) as u64,
    )?;
    Ok(entries.map(u64::from_ne_bytes).map(|entry| {
        if entry & (PM_PRESENT | PM_SWAP) == 0 {
            PageState::Untouched
        } else if entry & PM_FILE == 0 {
            PageState::Private
        } else {
            PageState::Shared
        }
    }))
}

/// Maps `size` bytes of anonymous memory at a multiple of the huge page size. KVM can give the guest a huge page only
/// where its address and ours are aligned alike, and Linux aligns a mapping by itself only since 6.7. The mapping lasts
/// as long as the process.
fn map_aligned(size: usize, access: ProtFlags) -> anyhow::Result<MmapRegion> {
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
    // SAFETY: a new mapping at an address of the kernel's choice replaces nothing.
    let start = unsafe { mmap_anonymous(std::ptr::null_mut(), size + CHUNK_SIZE, access, flags) }?;
    let aligned = start.map_addr(|address| address.next_multiple_of(CHUNK_SIZE));
    // Huge pages save most of the faults of a boot, but the VM works without them.
    // SAFETY: this advice changes no content.
    if let Err(error) = unsafe { madvise(aligned, size, Advice::LinuxHugepage) } {
        tracing::debug!(%error, "the guest's memory gets no transparent huge pages");
    }
    let (access, flags) = (access.bits().cast_signed(), flags.bits().cast_signed());
    // SAFETY: the range lies within the mapping, which is never unmapped.
    Ok(
        unsafe {
            MmapRegion::build_raw(aligned.cast(), size, access, flags | libc::MAP_ANONYMOUS)
        }?,
    )
}
