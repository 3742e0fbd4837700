//! Several disks in one drive, each in a *window* at a multiple of [`SIZE`]. A VM boots with a fixed set of devices, so
//! this is how it gets the disks of further containers, and of a build step's cache mounts.

use std::io;
use std::sync::Arc;

use super::{Buffers, Disk, SIZE, Wait, range_within};

/// The windows, in the order of their offsets. An empty one reads as zeros and drops what is written to it, so that a
/// guest which still has a departed container's disk mounted fails no other container's sync.
pub struct ConcatenatedDisk(pub Vec<Option<Arc<dyn Disk>>>);

impl ConcatenatedDisk {
    /// Returns the disk in the window that has the whole range, and the range's offset in that.
    fn locate(&self, offset: u64, length: u64) -> io::Result<(Option<&dyn Disk>, u64)> {
        let range = range_within(offset % SIZE, length, SIZE)?;
        let index = usize::try_from(offset / SIZE).unwrap_or(usize::MAX);
        Ok((self.0.get(index).and_then(Option::as_deref), range.start))
    }
}

impl Disk for ConcatenatedDisk {
    fn read(&self, offset: u64, buffers: &Buffers, wait: Wait) -> io::Result<()> {
        match self.locate(offset, buffers.len() as u64)? {
            (Some(disk), offset) => disk.read(offset, buffers, wait)?,
            (None, _) => buffers.fill_with_zeros(),
        }
        Ok(())
    }

    fn write(&self, offset: u64, buffers: &Buffers) -> io::Result<()> {
        let (disk, offset) = self.locate(offset, buffers.len() as u64)?;
        disk.map_or(Ok(()), |disk| disk.write(offset, buffers))
    }

    fn flush(&self) -> io::Result<()> {
        self.0.iter().flatten().try_for_each(|disk| disk.flush())
    }

    fn discard(&self, offset: u64, length: u64) -> io::Result<()> {
        let (disk, offset) = self.locate(offset, length)?;
        disk.map_or(Ok(()), |disk| disk.discard(offset, length))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::disk::FlatDisk;

    #[test]
    fn a_range_lies_within_one_disk() {
        let flat = || Arc::new(FlatDisk::new(tempfile::tempfile().unwrap()).unwrap());
        let disks = ConcatenatedDisk(vec![None, Some(flat())]);
        let offset_of = |offset, length| {
            let (disk, offset) = disks.locate(offset, length).ok()?;
            disk.map(|_| offset)
        };
        assert_eq!(offset_of(SIZE + 512, 512), Some(512));
        assert_eq!(offset_of(512, 512), None);
        assert_eq!(offset_of(2 * SIZE - 512, 1024), None);
        assert_eq!(offset_of(2 * SIZE, 512), None);
    }
}
