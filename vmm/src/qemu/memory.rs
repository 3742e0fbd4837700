//! The guest's memory under QEMU, which is in files because our devices map it too.
//!
//! A clone therefore needs its own copy of each page that its template has touched. Most of those are the kernel's
//! array of `struct page`, which no device uses. So that array has a range of its own at the top of memory
//! (`scripts/guest-kernel/clones/page_array.c`), which the clones of one template share until they write to it.
//!
//! Above that lies the memory that the guest can add, which its kernel is told to leave alone at boot.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, memfd_create};

use super::extents;
use super::front_end::FrontEnd;
use crate::machine::{MachineConfig, SECTION_MIB};
use crate::sparse;

/// A microvm has this much memory below 4 GiB, and the rest from that address on.
const LOW_MEMORY_MIB: u32 = 3072;
const HIGH_MEMORY_START_MIB: u32 = 4096;
/// The room that a section's `struct page` take.
const PAGE_ARRAY_MIB_PER_SECTION: u32 = 2;
/// How much memory is read at a time while it is saved.
const CHUNK_SIZE: usize = 1 << 20;

/// How a VM's memory is divided.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// What the guest boots with.
    pub total_mib: u32,
    /// The part at the top of that which holds the page array.
    pub page_array_mib: u32,
    /// What the guest can add.
    pub growth_mib: u32,
}

impl Layout {
    /// Gives the page array all the room that it needs, except that its range must not span the hole below 4 GiB.
    pub fn with_page_array(total_mib: u32, growth_mib: u32) -> Self {
        let wanted = total_mib.div_ceil(SECTION_MIB) * PAGE_ARRAY_MIB_PER_SECTION;
        let page_array_mib = match total_mib.saturating_sub(LOW_MEMORY_MIB) {
            0 => wanted.min(total_mib),
            high => wanted.min(high),
        };
        Self {
            total_mib,
            page_array_mib,
            growth_mib,
        }
    }

    pub fn main_mib(self) -> u32 {
        self.total_mib - self.page_array_mib
    }

    /// Returns the guest addresses of these mebibytes of all memory. They are two ranges if they span the hole.
    fn addresses(mebibytes: Range<u32>) -> impl Iterator<Item = Range<u64>> {
        let Range { start, end } = mebibytes;
        let hole = u64::from(HIGH_MEMORY_START_MIB - LOW_MEMORY_MIB);
        let low = (start..end.min(LOW_MEMORY_MIB), 0);
        let high = (start.max(LOW_MEMORY_MIB)..end, hole);
        let parts = [low, high].into_iter().filter(|(part, _)| !part.is_empty());
        parts.map(|(part, skipped)| {
            (u64::from(part.start) + skipped) << 20..(u64::from(part.end) + skipped) << 20
        })
    }

    /// Returns the guest addresses of the page array, which devices never use.
    pub fn page_array_range(self) -> Range<u64> {
        let mut ranges = Self::addresses(self.main_mib()..self.total_mib);
        ranges.next().unwrap_or_default()
    }

    /// Returns the guest addresses of the first `mebibytes` that the guest can add.
    pub fn growth_ranges(self, mebibytes: u32) -> impl Iterator<Item = Range<u64>> {
        // What comes before the first whole section is of no use.
        let start = self.total_mib.next_multiple_of(SECTION_MIB);
        let end = self.total_mib.saturating_add(self.growth_mib);
        Self::addresses(start..start.saturating_add(mebibytes).min(end))
    }

    /// Returns the kernel parameters that put the page array in its range and end the memory after it, each after a space.
    pub fn kernel_arguments(self) -> String {
        let (size, Range { start, end }) = (self.page_array_mib, self.page_array_range());
        if size == 0 {
            return String::new();
        }
        format!(" mem={end:#x} memmap={size}M${start:#x} page_array={size}M@{start:#x}")
    }
}

/// What is behind the page array's range.
pub enum PageArray {
    /// The kernel has no such range.
    Absent,
    /// A file of this VM's own, which we can read and write.
    Own(File),
    /// A sealed file that the template's other clones map too. Only QEMU can see what this VM has changed in it.
    CopyOnWrite(File),
    /// QEMU's own memory, which it fills from a saved state.
    Anonymous,
}

/// The files behind a VM's memory.
pub struct Ram {
    pub layout: Layout,
    /// What the guest boots with, but for the page array.
    pub main: File,
    /// What it can add, if anything.
    pub growth: Option<File>,
    pub page_array: PageArray,
}

/// Creates a file in memory, which takes room only where it is written.
pub fn new_file(name: &str, mebibytes: u32) -> io::Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = File::from(memfd_create(name, flags)?);
    file.set_len(u64::from(mebibytes) << 20)?;
    Ok(file)
}

impl Ram {
    pub fn new(layout: Layout, page_array: PageArray) -> io::Result<Self> {
        Ok(Self {
            layout,
            main: new_file("guest-memory", layout.main_mib())?,
            growth: (layout.growth_mib > 0)
                .then(|| new_file("added-memory", layout.growth_mib))
                .transpose()?,
            page_array,
        })
    }

    /// Returns the page array's file, if it is one that we can read and write.
    pub fn own_page_array(&self) -> Option<&File> {
        match &self.page_array {
            PageArray::Own(file) => Some(file),
            PageArray::Absent | PageArray::CopyOnWrite(_) | PageArray::Anonymous => None,
        }
    }

    /// The files that we can read and write, in the order in which they are saved.
    fn files(&self) -> [Option<&File>; 3] {
        [
            self.own_page_array(),
            Some(&self.main),
            self.growth.as_ref(),
        ]
    }

    /// Appends a list of extents for each of the three parts to `file`.
    pub fn save(&self, file: &File) -> io::Result<()> {
        self.files()
            .into_iter()
            .try_for_each(|part| save(part, file))
    }

    /// Reads what [`save`](Self::save) has written.
    pub fn load(&self, file: &File) -> io::Result<()> {
        self.files()
            .into_iter()
            .try_for_each(|part| load(file, part))
    }

    /// Gives all that [`save`](Self::save) writes back to the host.
    pub fn discard(&self) -> io::Result<()> {
        for mut part in self.files().into_iter().flatten() {
            let size = part.seek(SeekFrom::End(0))?;
            fallocate(
                part,
                FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                0,
                size,
            )?;
        }
        Ok(())
    }

    /// Creates the empty memory of a VM that boots.
    pub fn for_boot(config: &MachineConfig, front_end: FrontEnd) -> io::Result<Self> {
        let total_mib = config.memory_mib;
        if front_end == FrontEnd::Native {
            let layout = Layout {
                total_mib,
                page_array_mib: 0,
                growth_mib: 0,
            };
            return Self::new(layout, PageArray::Absent);
        }
        let layout = Layout::with_page_array(total_mib, config.growth_mib());
        let file = new_file("page-array", layout.page_array_mib)?;
        Self::new(layout, PageArray::Own(file))
    }
}

/// Writes the pages of `memory` that are not all zeros to `snapshot`, as a list of extents.
fn save(memory: Option<&File>, snapshot: &File) -> io::Result<()> {
    let mut sink = extents::Writer::new(snapshot);
    if let Some(memory) = memory {
        let mut buffer = vec![0; CHUNK_SIZE];
        for range in sparse::data_ranges(memory) {
            let range = range?;
            for start in range.clone().step_by(CHUNK_SIZE) {
                let left = usize::try_from(range.end - start).unwrap_or(usize::MAX);
                let chunk = &mut buffer[..left.min(CHUNK_SIZE)];
                memory.read_exact_at(chunk, start)?;
                for (offset, pages) in sparse::nonzero_pages(chunk) {
                    sink.add(start + offset, pages)?;
                }
            }
        }
    }
    sink.finish()
}

/// Copies the next list of extents in `snapshot` into `memory`, or skips it if there is no such file.
pub fn load(snapshot: &File, memory: Option<&File>) -> io::Result<()> {
    let Some(mut memory) = memory else {
        return extents::read(snapshot, |_, _| Ok(()));
    };
    let size = memory.seek(SeekFrom::End(0))?;
    extents::read(snapshot, |offset, pages| {
        if offset
            .checked_add(pages.len() as u64)
            .is_none_or(|end| end > size)
        {
            return Err(io::Error::other("it has memory that its machine lacks"));
        }
        memory.write_all_at(pages, offset)
    })
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    fn arguments(total_mib: u32) -> String {
        Layout::with_page_array(total_mib, 0).kernel_arguments()
    }

    #[test]
    fn the_page_array_is_at_the_top_and_never_spans_the_hole() {
        assert!(arguments(1024).ends_with(" page_array=16M@0x3f000000"));
        assert!(arguments(3072).ends_with(" page_array=48M@0xbd000000"));
        assert!(arguments(3080).ends_with(" page_array=8M@0x100000000"));
        assert_eq!(
            arguments(4096),
            " mem=0x140000000 memmap=64M$0x13c000000 page_array=64M@0x13c000000"
        );
    }

    #[test]
    fn added_memory_starts_at_a_whole_section_and_skips_the_hole() {
        let granted = |total_mib, mebibytes| -> Vec<_> {
            let ranges = Layout::with_page_array(total_mib, 4096).growth_ranges(mebibytes);
            ranges
                .map(|range| (range.start >> 20, range.end >> 20))
                .collect()
        };
        assert_eq!(granted(4096, 256), [(5120, 5376)]);
        assert_eq!(granted(1000, u32::MAX), [(1024, 3072), (4096, 6120)]);
        assert_eq!(granted(4096, 0), []);
    }

    fn saved() -> File {
        let memory = new_file("test", 8).unwrap();
        memory.write_all_at(&[0; 3 << 20], 0).unwrap();
        memory.write_all_at(b"across", (1 << 20) - 3).unwrap();
        memory.write_all_at(b"last", (8 << 20) - 4).unwrap();
        let mut snapshot = tempfile::tempfile().unwrap();
        save(Some(&memory), &snapshot).unwrap();
        snapshot.rewind().unwrap();
        snapshot
    }

    #[test]
    fn a_copy_has_the_same_bytes_and_no_room_for_pages_of_zeros() {
        let copy = new_file("test", 8).unwrap();
        load(&saved(), Some(&copy)).unwrap();
        assert_eq!(copy.metadata().unwrap().blocks() * 512, 3 * 4096);
        let mut found = [0; 6];
        copy.read_exact_at(&mut found, (1 << 20) - 3).unwrap();
        assert_eq!(&found, b"across");
    }

    #[test]
    fn a_snapshot_that_is_cut_short_or_too_large_is_refused() {
        assert!(load(&saved(), Some(&new_file("test", 4).unwrap())).is_err());
        let snapshot = saved();
        snapshot.set_len(5000).unwrap();
        assert!(load(&snapshot, Some(&new_file("test", 8).unwrap())).is_err());
    }
}
