//! The writable disk of a container that has been forked, or is a fork. It is a stack of files, of which only the top
//! one is written, so that the others can be shared.
//!
//! The bottom file is a raw image. Each one above it is an *overlay*: a raw image that has only some of the blocks,
//! followed by a bitmap of those, with the first block in the lowest bit of the first byte.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use super::{Buffers, Disk, FlatDisk, Wait, range_within};
use crate::lock;
use crate::sparse::{self, PAGE_SIZE};

/// The guest's disks have blocks of this size, and it writes no less.
const BLOCK_SIZE: u64 = 4096;

/// A file above the bottom one, with the disk that lies below it.
struct OverlayDisk {
    below: Arc<dyn Disk>,
    file: File,
    /// The same file, for its blocks.
    blocks: FlatDisk,
    size: u64,
    bitmap: Mutex<Bitmap>,
    /// Is held throughout a flush, so that none returns while another still has its part of the bitmap to write.
    flushing: Mutex<()>,
}

struct Bitmap {
    bits: Vec<u8>,
    /// The offsets of the pages of `bits` that have changed since they were last written to the file.
    unsaved: BTreeSet<usize>,
}

fn bitmap_length(size: u64) -> u64 {
    (size / BLOCK_SIZE)
        .div_ceil(8)
        .next_multiple_of(PAGE_SIZE as u64)
}

fn to_index(offset: u64) -> usize {
    offset.try_into().unwrap_or(usize::MAX)
}

/// Makes an empty file an overlay with no blocks, for a disk of `size` bytes.
pub fn format_overlay(file: &File, size: u64) -> io::Result<()> {
    file.set_len(size + bitmap_length(size))
}

impl Bitmap {
    /// Reads that of an overlay. Memory is taken only for the parts that have been written.
    fn read(file: &File, size: u64) -> io::Result<Self> {
        let mut bits = vec![0; to_index(bitmap_length(size))];
        let end = size + bitmap_length(size);
        for range in sparse::data_ranges_from(file, size) {
            let range = range?;
            let part = to_index(range.start.min(end) - size)..to_index(range.end.min(end) - size);
            file.read_exact_at(&mut bits[part], range.start)?;
        }
        Ok(Self {
            bits,
            unsaved: BTreeSet::new(),
        })
    }

    fn has(&self, offset: u64) -> bool {
        let block = to_index(offset / BLOCK_SIZE);
        self.bits[block / 8] & 1 << (block % 8) != 0
    }

    fn add(&mut self, range: Range<u64>) {
        for block in to_index(range.start / BLOCK_SIZE)..to_index(range.end / BLOCK_SIZE) {
            let (byte, bit) = (block / 8, 1 << (block % 8));
            if self.bits[byte] & bit == 0 {
                self.bits[byte] |= bit;
                self.unsaved.insert(byte - byte % PAGE_SIZE);
            }
        }
    }

    /// Returns the start of `range`, up to where the overlay begins or ceases to have its blocks, and whether it has them.
    fn first_run(&self, range: &Range<u64>) -> (Range<u64>, bool) {
        let is_present = self.has(range.start);
        let mut later_blocks = ((range.start + 1).next_multiple_of(BLOCK_SIZE)..range.end)
            .step_by(to_index(BLOCK_SIZE));
        let end = later_blocks.find(|offset| self.has(*offset) != is_present);
        (range.start..end.unwrap_or(range.end), is_present)
    }
}

/// Returns the disk that `files` make, bottom first.
pub(crate) fn open_stack(files: &[File]) -> io::Result<Arc<dyn Disk>> {
    let (mut bottom, overlays) = files.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let size = bottom.seek(SeekFrom::End(0))?;
    let mut disk: Arc<dyn Disk> = Arc::new(FlatDisk::new(bottom.try_clone()?)?);
    for file in overlays {
        disk = Arc::new(OverlayDisk {
            below: disk,
            file: file.try_clone()?,
            blocks: FlatDisk::new(file.try_clone()?)?,
            size,
            bitmap: Mutex::new(Bitmap::read(file, size)?),
            flushing: Mutex::default(),
        });
    }
    Ok(disk)
}

/// Writes the disk that `files` make, bottom first, to `target` as a raw image. That must be all holes, and as long as
/// the bottom file. Writes that have not been flushed are left out.
pub fn flatten(files: &[File], target: &File) -> io::Result<()> {
    let (mut bottom, overlays) = files.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let size = bottom.seek(SeekFrom::End(0))?;
    sparse::copy(bottom, target)?;
    for file in overlays {
        let bitmap = Bitmap::read(file, size)?;
        let mut rest = 0..size;
        while !rest.is_empty() {
            let (run, is_present) = bitmap.first_run(&rest);
            rest.start = run.end;
            if is_present {
                sparse::copy_range(file, target, run)?;
            }
        }
    }
    Ok(())
}

impl Disk for OverlayDisk {
    fn read(&self, offset: u64, buffers: &Buffers, wait: Wait) -> io::Result<()> {
        let mut range = range_within(offset, buffers.len() as u64, self.size)?;
        while !range.is_empty() {
            let (run, is_present) = lock(&self.bitmap).first_run(&range);
            let source: &dyn Disk = if is_present {
                &self.blocks
            } else {
                &*self.below
            };
            let part = buffers.part(to_index(run.start - offset)..to_index(run.end - offset));
            source.read(run.start, &part, wait)?;
            range.start = run.end;
        }
        Ok(())
    }

    fn write(&self, offset: u64, buffers: &Buffers) -> io::Result<()> {
        let range = range_within(offset, buffers.len() as u64, self.size)?;
        if !range.start.is_multiple_of(BLOCK_SIZE) || !range.end.is_multiple_of(BLOCK_SIZE) {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "part of a block",
            ));
        }
        // Room for the bitmap is taken first, since a flush cannot wait for it as a write does.
        let bitmap_pages = |offset: u64| offset / BLOCK_SIZE / 8 / PAGE_SIZE as u64;
        if !range.is_empty() && lock(&self.bitmap).first_run(&range) != (range.clone(), true) {
            let (first, last) = (bitmap_pages(range.start), bitmap_pages(range.end - 1));
            let [start, length] = [first, last - first + 1].map(|pages| pages * PAGE_SIZE as u64);
            match rustix::fs::fallocate(
                &self.file,
                rustix::fs::FallocateFlags::KEEP_SIZE,
                self.size + start,
                length,
            ) {
                Ok(()) | Err(rustix::io::Errno::OPNOTSUPP) => {}
                Err(error) => return Err(error.into()),
            }
        }
        self.blocks.write(offset, buffers)?;
        lock(&self.bitmap).add(range);
        Ok(())
    }

    /// The bitmap reaches the host's disk only after the blocks that it names. A crash then loses at most writes that
    /// were not flushed, and shows what lay below them.
    fn flush(&self) -> io::Result<()> {
        let _flushing = lock(&self.flushing);
        let pages: Vec<_> = {
            let bitmap = &mut *lock(&self.bitmap);
            let copy = |start: usize| (start, bitmap.bits[start..start + PAGE_SIZE].to_vec());
            std::mem::take(&mut bitmap.unsaved)
                .into_iter()
                .map(copy)
                .collect()
        };
        let save = || {
            self.file.sync_data()?;
            for (start, bits) in &pages {
                self.file.write_all_at(bits, self.size + *start as u64)?;
            }
            if pages.is_empty() {
                Ok(())
            } else {
                self.file.sync_data()
            }
        };
        save().inspect_err(|_| {
            lock(&self.bitmap)
                .unsaved
                .extend(pages.iter().map(|(start, _)| start))
        })
    }

    fn discard(&self, offset: u64, length: u64) -> io::Result<()> {
        range_within(offset, length, self.size)?;
        self.blocks.discard(offset, length)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const BLOCKS: usize = 24;
    const SIZE: u64 = BLOCKS as u64 * BLOCK_SIZE;

    fn empty_file() -> File {
        let file = tempfile::tempfile().unwrap();
        file.set_len(SIZE).unwrap();
        file
    }

    fn add_overlay(files: &mut Vec<File>) -> Arc<dyn Disk> {
        files.push(empty_file());
        format_overlay(files.last().unwrap(), SIZE).unwrap();
        open_stack(files).unwrap()
    }

    fn contents(files: &[File]) -> Vec<u8> {
        let mut bytes = vec![0; to_index(SIZE)];
        let disk = open_stack(files).unwrap();
        disk.read(0, &bytes.as_mut_slice().into(), Wait::Allowed)
            .unwrap();
        bytes
    }

    #[test]
    fn a_write_that_was_not_flushed_leaves_what_lay_below() {
        let mut files = vec![empty_file()];
        files[0].write_all_at(&[1; 4096], 0).unwrap();
        let disk = add_overlay(&mut files);
        disk.write(0, &[2; 4096].as_mut_slice().into()).unwrap();
        assert_eq!(contents(&files)[0], 1);
        disk.flush().unwrap();
        assert_eq!(contents(&files)[0], 2);
    }

    #[test]
    fn the_guest_reaches_neither_the_bitmap_nor_part_of_a_block() {
        let disk = add_overlay(&mut vec![empty_file()]);
        assert!(disk.write(SIZE, &[1; 4096].as_mut_slice().into()).is_err());
        assert!(disk.write(512, &[1; 4096].as_mut_slice().into()).is_err());
        assert!(disk.discard(SIZE, 4096).is_err());
    }

    proptest! {
        #![proptest_config(crate::seeded(30))]

        #[test]
        fn a_stack_and_its_flat_copy_read_as_one_disk_would(
            layers in prop::collection::vec(prop::collection::vec((0..BLOCKS, 1..6_usize, any::<u8>()), 0..5), 1..4),
        ) {
            let mut files = vec![empty_file()];
            let mut model = vec![0; to_index(SIZE)];
            for writes in layers {
                let disk = add_overlay(&mut files);
                for (first, count, byte) in writes {
                    let blocks = &mut model[first * 4096..(first + count).min(BLOCKS) * 4096];
                    blocks.fill(byte);
                    disk.write(first as u64 * BLOCK_SIZE, &blocks.into()).unwrap();
                }
                disk.flush().unwrap();
            }
            let flat = empty_file();
            flatten(&files, &flat).unwrap();
            prop_assert!(contents(&files) == model && contents(&[flat]) == model);
        }
    }
}
