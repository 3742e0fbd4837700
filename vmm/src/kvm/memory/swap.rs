//! Where a suspended VM's memory goes under KVM.
//!
//! A VM has one swap file, from its first suspension on, which is laid out as a snapshot is. Most chunks are then mapped
//! from it, so a wake reads nothing in advance, and a later suspension writes only what has changed. A chunk that is
//! mapped from a snapshot keeps that mapping, which it shares with other VMs: its private pages are read back.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::mm::{Advice, madvise};
use vm_memory::{GuestAddress, GuestMemory, ReadVolatile};

use super::{CHUNK_SIZE, Chunks, PageState, Ram, bytes_of, map_chunk, offset_of, page_states};
use crate::lock;
use crate::sparse::{self, PAGE_SIZE};

/// A VM's swap file, and what it holds.
pub struct Swap {
    file: File,
    /// The chunks that are mapped from the file.
    pub mapped: Chunks,
    /// The anonymous chunks that the last suspension has written, and that are still to be mapped.
    written: Chunks,
    /// What the next wake has to read back.
    private_runs: Vec<Run>,
}

/// Consecutive pages of the guest, and their place in the file.
struct Run {
    address: u64,
    offset: u64,
    length: usize,
}

impl Ram {
    /// Writes the pages that [`discard`](Self::discard) would lose to the swap file, and syncs it. `offered` becomes that
    /// file if the VM has none yet. Returns how many bytes of memory the guest will want back. The VM must be halted.
    pub fn swap_out(&self, pagemap: &File, offered: &File) -> io::Result<u64> {
        let mut kept = lock(&self.swap);
        let swap = match &mut *kept {
            Some(swap) => swap,
            none => none.insert(Swap {
                file: offered.try_clone()?,
                mapped: Chunks::new(),
                written: Chunks::new(),
                private_runs: Vec::new(),
            }),
        };
        let outcome = self.write_changes(pagemap, swap);
        if outcome.is_err() {
            // The disk is probably full, so the room that was taken is given back.
            swap.private_runs.clear();
            if swap.mapped.is_empty() {
                *kept = None;
            } else {
                let numbers = 0..self.chunks().count();
                (numbers.filter(|number| !swap.mapped.contains(number)))
                    .try_for_each(|number| swap.punch_chunk(number))?;
            }
        }
        outcome
    }

    fn write_changes(&self, pagemap: &File, swap: &mut Swap) -> io::Result<u64> {
        swap.written.clear();
        swap.private_runs.clear();
        let (mut end_of_file, mut used_of_mapped) = (0, 0);
        for (number, (address, chunk)) in self.chunks().enumerate() {
            end_of_file = offset_of(number + 1);
            let states = page_states(pagemap, &chunk)?;
            if swap.mapped.contains(&number) {
                let used = states
                    .iter()
                    .filter(|state| **state != PageState::Untouched);
                used_of_mapped += used.count() * PAGE_SIZE;
            }
            if !states.contains(&PageState::Private) {
                continue;
            }
            // SAFETY: the VM is halted.
            let bytes = unsafe { bytes_of(&chunk) };
            let is_from_snapshot = self.snapshot_chunks.contains(&number);
            if !is_from_snapshot && !swap.mapped.contains(&number) {
                swap.write_anonymous_chunk(number, bytes)?;
                continue;
            }
            let mut end = 0;
            for run in states.chunk_by(PageState::eq) {
                let (start, length) = (end, run.len() * PAGE_SIZE);
                end += length;
                if run[0] == PageState::Private {
                    let offset = offset_of(number) + start as u64;
                    swap.file.write_all_at(&bytes[start..end], offset)?;
                    swap.private_runs.extend(is_from_snapshot.then_some(Run {
                        address: address + start as u64,
                        offset,
                        length,
                    }));
                }
            }
        }
        // A mapping must not reach past the end of its file.
        swap.file.write_all_at(&[0], end_of_file)?;
        swap.file.sync_data()?;
        let in_runs: usize = swap.private_runs.iter().map(|run| run.length).sum();
        Ok((swap.written.len() * CHUNK_SIZE + used_of_mapped + in_runs) as u64)
    }

    /// Gives every page back to the host, after [`swap_out`](Self::swap_out) has succeeded.
    pub fn discard(&self) -> io::Result<()> {
        if let Some(swap) = &mut *lock(&self.swap) {
            for (number, (_, chunk)) in self.chunks().enumerate() {
                if swap.written.remove(&number) {
                    // SAFETY: the file has the same bytes as the chunk, and the VM is halted.
                    unsafe { map_chunk(&chunk, &swap.file, number) }?;
                    swap.mapped.insert(number);
                }
            }
        }
        for region in self.memory.iter() {
            // SAFETY: the region is guest memory, whose content may change at any time.
            unsafe { madvise(region.as_ptr().cast(), region.size(), Advice::LinuxDontNeed) }?;
        }
        Ok(())
    }

    /// Puts back the pages that do not come back by themselves when the guest touches them.
    pub fn swap_in(&self) -> io::Result<()> {
        let Some(swap) = &mut *lock(&self.swap) else {
            return Ok(());
        };
        for run in std::mem::take(&mut swap.private_runs) {
            let mut pages = (self.memory)
                .get_slice(GuestAddress(run.address), run.length)
                .map_err(io::Error::other)?;
            swap.file.seek(SeekFrom::Start(run.offset))?;
            (swap.file.read_exact_volatile(&mut pages)).map_err(io::Error::other)?;
        }
        Ok(())
    }
}

impl Swap {
    fn punch_chunk(&self, number: usize) -> io::Result<()> {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        Ok(fallocate(
            &self.file,
            flags,
            offset_of(number),
            CHUNK_SIZE as u64,
        )?)
    }

    fn write_anonymous_chunk(&mut self, number: usize, bytes: &[u8]) -> io::Result<()> {
        // A suspension that was given up may have left pages where there are zeros now.
        self.punch_chunk(number)?;
        for (offset, pages) in sparse::nonzero_pages(bytes) {
            self.file.write_all_at(pages, offset_of(number) + offset)?;
            self.written.insert(number);
        }
        Ok(())
    }
}
