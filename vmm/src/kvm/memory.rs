//! The guest's memory: fresh, written to a snapshot, or mapped privately from one.
//!
//! A snapshot has the regions one after another. Only the chunks that the guest has touched are written and mapped,
//! and the rest stays anonymous, so that it costs no page cache and can have large pages.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context, ensure};
use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::VmFd;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap};
use vm_memory::{GuestAddress, GuestMemory, GuestMemoryRegion, VolatileSlice};

use super::architecture;
use crate::virtio::Memory;

pub const PAGE: usize = 4096;
/// A large page. Every region is a whole number of them.
const CHUNK: usize = 2 << 20;
/// Where memory starts in a snapshot. The machine's state comes before it.
const START: u64 = 8 << 20;

/// Chunks by their number in a snapshot.
pub type Chunks = BTreeSet<usize>;

/// What the host has behind a page of the guest.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Page {
    Untouched,
    /// The snapshot's own.
    Shared,
    Private,
}

pub struct Ram {
    pub memory: Arc<Memory>,
    /// Those that come from a snapshot.
    mapped: Chunks,
}

fn offset_of(chunk: usize) -> u64 {
    START + (chunk * CHUNK) as u64
}

impl Ram {
    pub fn new(mebibytes: u32) -> anyhow::Result<Self> {
        let memory = Memory::from_ranges(&architecture::memory_ranges((mebibytes as usize) << 20))?;
        for region in memory.iter() {
            // Large pages save most of the faults of a boot. A host without them does as well as it can.
            // SAFETY: this advice changes no content.
            let _ =
                unsafe { madvise(region.as_ptr().cast(), region.size(), Advice::LinuxHugepage) };
        }
        Ok(Self {
            memory: Arc::new(memory),
            mapped: Chunks::new(),
        })
    }

    /// Pages are shared with every other VM of that snapshot until they are written.
    pub fn from_snapshot(mebibytes: u32, file: &File, chunks: Chunks) -> anyhow::Result<Self> {
        let (ram, length) = (
            Self::new(mebibytes)?,
            rustix::fs::seek(file, rustix::fs::SeekFrom::End(0))?,
        );
        let all: Vec<_> = ram.chunks().collect();
        for &number in &chunks {
            let (_, chunk) = all
                .get(number)
                .context("the snapshot has memory that its machine lacks")?;
            ensure!(offset_of(number + 1) <= length, "the snapshot is cut short");
            let (access, flags) = (
                ProtFlags::READ | ProtFlags::WRITE,
                MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE,
            );
            // SAFETY: this replaces a part of our own mapping, which nothing uses yet.
            unsafe {
                mmap(
                    chunk.ptr_guard_mut().as_ptr().cast(),
                    CHUNK,
                    access,
                    flags,
                    file,
                    offset_of(number),
                )
            }?;
        }
        Ok(Self {
            memory: ram.memory.clone(),
            mapped: chunks,
        })
    }

    /// Each with its address in the guest.
    fn chunks(&self) -> impl Iterator<Item = (u64, VolatileSlice<'_>)> {
        let addresses = self
            .memory
            .iter()
            .flat_map(|region| (region.start_addr().0..region.last_addr().0).step_by(CHUNK));
        addresses.filter_map(|address| {
            Some((
                address,
                self.memory.get_slice(GuestAddress(address), CHUNK).ok()?,
            ))
        })
    }

    /// Each with its address in the guest.
    pub fn pages_from_snapshot(&self, page_map: &File) -> io::Result<Vec<(u64, Page)>> {
        let mut found = Vec::new();
        for (_, (address, chunk)) in self
            .chunks()
            .enumerate()
            .filter(|(number, _)| self.mapped.contains(number))
        {
            found.extend((address..).step_by(PAGE).zip(pages(page_map, &chunk)?));
        }
        Ok(found)
    }

    /// The caller must keep this for as long as the VM exists.
    pub fn give_to(&self, vm: &VmFd) -> Result<(), kvm_ioctls::Error> {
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

    /// Writes to an empty file, and says which chunks it holds. `page_map` is our own `/proc/self/pagemap`.
    pub fn save(&self, page_map: &File, file: &File) -> io::Result<Chunks> {
        let (mut saved, mut bytes) = (Chunks::new(), vec![0; CHUNK]);
        for (number, (_, chunk)) in self.chunks().enumerate() {
            // Reading gigabytes of untouched memory to find zeros would take seconds.
            if self.mapped.contains(&number)
                || pages(page_map, &chunk)? != [Page::Untouched; CHUNK / PAGE]
            {
                chunk.copy_to(&mut bytes[..]);
                if write_sparsely(file, &bytes, offset_of(number))? {
                    saved.insert(number);
                }
            }
        }
        // A mapping must not reach past the end of its file.
        file.write_all_at(&[0], offset_of(saved.last().map_or(0, |last| last + 1)))?;
        Ok(saved)
    }
}

fn pages(page_map: &File, chunk: &VolatileSlice) -> io::Result<[Page; CHUNK / PAGE]> {
    const PRESENT_OR_SWAPPED: u8 = 0b1100_0000;
    const OF_A_FILE: u8 = 0b0010_0000;
    let mut entries = [[0; 8]; CHUNK / PAGE];
    page_map.read_exact_at(
        entries.as_flattened_mut(),
        (chunk.ptr_guard().as_ptr() as usize / PAGE * 8) as u64,
    )?;
    Ok(entries.map(
        |[.., flags]| match (flags & PRESENT_OR_SWAPPED, flags & OF_A_FILE) {
            (0, _) => Page::Untouched,
            (_, 0) => Page::Private,
            _ => Page::Shared,
        },
    ))
}

/// Leaves holes for pages of zeros, and says whether there was any other.
fn write_sparsely(file: &File, bytes: &[u8], mut offset: u64) -> io::Result<bool> {
    let is_zero = |page: &[u8; PAGE]| *page == [0; PAGE];
    let mut has_data = false;
    for run in bytes
        .as_chunks()
        .0
        .chunk_by(|one, next| is_zero(one) == is_zero(next))
    {
        if !is_zero(&run[0]) {
            file.write_all_at(run.as_flattened(), offset)?;
            has_data = true;
        }
        offset += size_of_val(run) as u64;
    }
    Ok(has_data)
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
        assert!(pages.contains(&(ABOVE_THE_GAP.0 & !0xfff, Page::Shared)));
        pages.retain(|(_, page)| *page == Page::Private);
        assert!(pages == [(0x1000, Page::Private)]);
    }

    #[test]
    fn a_snapshot_that_is_cut_short_is_refused() {
        let (file, chunks) = snapshot();
        file.set_len(START + 4096).unwrap();
        assert!(Ram::from_snapshot(MEBIBYTES, &file, chunks).is_err());
    }
}
