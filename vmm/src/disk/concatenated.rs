//! Several disks in one drive, each at a multiple of [`SIZE`]. A VM boots with a fixed set of devices, so this is how a
//! build step gets a disk for each of its cache mounts.

use std::io;
use std::sync::Arc;

use super::{Buffers, Disk, SIZE, Wait, range_within};

/// The disks, in the order of their offsets.
pub struct ConcatenatedDisk(pub Vec<Arc<dyn Disk>>);

impl ConcatenatedDisk {
    /// Returns the disk that has the whole range, and the range's offset in that.
    fn locate(&self, offset: u64, length: u64) -> io::Result<(&dyn Disk, u64)> {
        let range = range_within(offset % SIZE, length, SIZE)?;
        let index = usize::try_from(offset / SIZE).unwrap_or(usize::MAX);
        let disk = self.0.get(index).ok_or(io::ErrorKind::InvalidInput)?;
        Ok((&**disk, range.start))
    }
}

impl Disk for ConcatenatedDisk {
    fn read(&self, offset: u64, buffers: &Buffers, wait: Wait) -> io::Result<()> {
        let (disk, offset) = self.locate(offset, buffers.len() as u64)?;
        disk.read(offset, buffers, wait)
    }

    fn write(&self, offset: u64, buffers: &Buffers) -> io::Result<()> {
        let (disk, offset) = self.locate(offset, buffers.len() as u64)?;
        disk.write(offset, buffers)
    }

    fn flush(&self) -> io::Result<()> {
        self.0.iter().try_for_each(|disk| disk.flush())
    }

    fn discard(&self, offset: u64, length: u64) -> io::Result<()> {
        let (disk, offset) = self.locate(offset, length)?;
        disk.discard(offset, length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::disk::FlatDisk;

    #[test]
    fn a_range_lies_within_one_disk() {
        let flat = || Arc::new(FlatDisk::new(tempfile::tempfile().unwrap()).unwrap());
        let disks = ConcatenatedDisk(vec![flat(), flat()]);
        let offset_of = |offset, length| disks.locate(offset, length).ok().map(|found| found.1);
        assert_eq!(offset_of(SIZE + 512, 512), Some(512));
        assert_eq!(offset_of(SIZE - 512, 1024), None);
        assert_eq!(offset_of(2 * SIZE, 512), None);
    }
}
