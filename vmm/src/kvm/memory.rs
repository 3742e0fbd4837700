//! The guest's memory under KVM: fresh, written to a snapshot, or mapped copy-on-write from one.
//!
//! A snapshot has the memory regions one after another, from `SNAPSHOT_OFFSET`. Only the chunks that the guest has
//! touched are written and mapped. The rest stays anonymous, so that it costs no page cache and can have huge pages.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context, ensure};
use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::VmFd;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous};
use vm_memory::{
    GuestAddress, GuestMemory, GuestMemoryRegion, GuestRegionMmap, MmapRegion, VolatileSlice,
};

use super::architecture;
use crate::sparse::{self, PAGE_SIZE};
use crate::virtio::Memory;

/// The unit in which a snapshot holds memory, which is one huge page. Every region is a whole number of chunks.
const CHUNK_SIZE: usize = 2 << 20;
/// Where memory starts in a snapshot file. The machine's state and the working set come before it.
const SNAPSHOT_OFFSET: u64 = 8 << 20;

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
    /// The chunks that are mapped from a snapshot. The others are anonymous.
    snapshot_chunks: Chunks,
}

/// Returns where a snapshot file has this chunk.
fn offset_of(chunk: usize) -> u64 {
    SNAPSHOT_OFFSET + (chunk * CHUNK_SIZE) as u64
}

impl Ram {
    /// Maps anonymous memory, which takes room on the host only once it is touched.
    pub fn new(mebibytes: u32) -> anyhow::Result<Self> {
        let mut regions = Vec::new();
        for (address, size) in architecture::memory_ranges((mebibytes as usize) << 20) {
            let region = GuestRegionMmap::new(map_aligned(size)?, address);
            regions.push(region.context("the memory is too large")?);
        }
        Ok(Self {
            memory: Arc::new(Memory::from_regions(regions)?),
            snapshot_chunks: Chunks::new(),
        })
    }

    /// Maps `chunks` from a snapshot, and the rest anonymously. Each page is shared with the snapshot's other VMs until
    /// it is written.
    pub fn from_snapshot(mebibytes: u32, file: &File, chunks: Chunks) -> anyhow::Result<Self> {
        let ram = Self::new(mebibytes)?;
        let length = rustix::fs::seek(file, rustix::fs::SeekFrom::End(0))?;
        let all: Vec<_> = ram.chunks().collect();
        for &number in &chunks {
            let (_, chunk) = all
                .get(number)
                .context("the snapshot has memory that its machine lacks")?;
            ensure!(offset_of(number + 1) <= length, "the snapshot is cut short");
            let access = ProtFlags::READ | ProtFlags::WRITE;
            let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
            // SAFETY: this replaces a part of our own mapping, which nothing uses yet.
            unsafe {
                mmap(
                    chunk.ptr_guard_mut().as_ptr().cast(),
                    CHUNK_SIZE,
                    access,
                    flags,
                    file,
                    offset_of(number),
                )
            }?;
        }
        Ok(Self {
            memory: ram.memory.clone(),
            snapshot_chunks: chunks,
        })
    }

    /// Returns every chunk in order, after its guest address.
    fn chunks(&self) -> impl Iterator<Item = (u64, VolatileSlice<'_>)> {
        let addresses = self
            .memory
            .iter()
            .flat_map(|region| (region.start_addr().0..region.last_addr().0).step_by(CHUNK_SIZE));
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
    pub fn register_with(&self, vm: &VmFd) -> Result<(), kvm_ioctls::Error> {
        for (slot, region) in (0..).zip(self.memory.iter()) {
            let mapping = kvm_userspace_memory_region {
                slot,
                flags: 0,
                guest_phys_addr: region.start_addr().0,
                memory_size: region.len(),
                userspace_addr: region.as_ptr() as u64,
            };
            // SAFETY: the regions do not overlap, and `Vm` keeps them mapped.
            unsafe { vm.set_user_memory_region(mapping) }?;
        }
        Ok(())
    }

    /// Writes the memory to an empty snapshot file, and returns the chunks that are not all zeros. `pagemap` is this
    /// process's `/proc/self/pagemap`.
    pub fn save(&self, pagemap: &File, file: &File) -> io::Result<Chunks> {
        let mut saved = Chunks::new();
        let mut bytes = vec![0; CHUNK_SIZE];
        for (number, (_, chunk)) in self.chunks().enumerate() {
            // Reading gigabytes of untouched memory to find zeros would take seconds.
            if self.snapshot_chunks.contains(&number)
                || page_states(pagemap, &chunk)? != [PageState::Untouched; CHUNK_SIZE / PAGE_SIZE]
            {
                chunk.copy_to(&mut bytes[..]);
                for (offset, pages) in sparse::nonzero_pages(&bytes) {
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
fn map_aligned(size: usize) -> anyhow::Result<MmapRegion> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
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

#[cfg(test)]
mod tests {
    use vm_memory::Bytes;

    use super::*;

    const MEBIBYTES: u32 = 4096;
    const LOW: GuestAddress = GuestAddress(0x1234);
    const ABOVE_THE_GAP: GuestAddress = GuestAddress((1 << 32) + 0x5f_fff8);

    fn save(ram: &Ram) -> (File, Chunks) {
        let file = tempfile::tempfile().unwrap();
        let chunks = ram
            .save(&File::open("/proc/self/pagemap").unwrap(), &file)
            .unwrap();
        (file, chunks)
    }

    fn restore((file, chunks): &(File, Chunks)) -> Ram {
        Ram::from_snapshot(MEBIBYTES, file, chunks.clone()).unwrap()
    }

    fn words(ram: &Ram) -> [u64; 2] {
        [LOW, ABOVE_THE_GAP].map(|address| ram.memory.read_obj(address).unwrap())
    }

    fn snapshot() -> (File, Chunks) {
        let ram = Ram::new(MEBIBYTES).unwrap();
        ram.memory.write_obj(1_u64, LOW).unwrap();
        ram.memory.write_obj(2_u64, ABOVE_THE_GAP).unwrap();
        save(&ram)
    }

    #[test]
    fn a_clones_writes_reach_neither_the_snapshot_nor_another_clone() {
        let snapshot = snapshot();
        assert_eq!(snapshot.1.len(), 2);
        let (first, second) = (restore(&snapshot), restore(&snapshot));
        first.memory.write_obj(3_u64, LOW).unwrap();
        assert_eq!(
            [words(&first), words(&second), words(&restore(&snapshot))],
            [[3, 2], [1, 2], [1, 2]]
        );
    }

    #[test]
    fn a_clones_snapshot_has_the_pages_that_it_never_touched() {
        let clone = restore(&snapshot());
        clone.memory.write_obj(3_u64, LOW).unwrap();
        assert_eq!(words(&restore(&save(&clone))), [3, 2]);
    }

    #[test]
    fn only_a_page_that_a_clone_has_written_is_private() {
        let clone = restore(&snapshot());
        words(&clone);
        clone.memory.write_obj(3_u64, LOW).unwrap();
        let mut pages = clone
            .pages_from_snapshot(&File::open("/proc/self/pagemap").unwrap())
            .unwrap();
        assert!(pages.contains(&(ABOVE_THE_GAP.0 & !0xfff, PageState::Shared)));
        pages.retain(|(_, page)| *page == PageState::Private);
        assert!(pages == [(0x1000, PageState::Private)]);
    }

    #[test]
    fn each_region_is_aligned_for_huge_pages() {
        for mebibytes in [258, MEBIBYTES] {
            for region in Ram::new(mebibytes).unwrap().memory.iter() {
                assert_eq!(region.as_ptr().addr() % CHUNK_SIZE, 0);
                assert_eq!(region.start_addr().0 % CHUNK_SIZE as u64, 0);
            }
        }
    }

    #[test]
    fn a_snapshot_that_is_cut_short_is_refused() {
        let (file, chunks) = snapshot();
        file.set_len(SNAPSHOT_OFFSET + 4096).unwrap();
        assert!(Ram::from_snapshot(MEBIBYTES, &file, chunks).is_err());
    }
}
