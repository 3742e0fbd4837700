//! A container's writable disk, which holds the upper layer of its overlay. It is a raw image in one sparse file: an
//! offset on the disk is the same offset in the file.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, fallocate};

use super::{Disk, range_within};

/// A raw disk image. The guest cannot make the file longer.
pub struct FlatDisk {
    file: File,
    size: u64,
}

impl FlatDisk {
    /// Uses `file` as a disk of the file's present length.
    pub fn new(mut file: File) -> io::Result<Self> {
        Ok(Self {
            size: file.seek(SeekFrom::End(0))?,
            file,
        })
    }
}

impl Disk for FlatDisk {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(buffer, offset)
    }

    fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<()> {
        range_within(offset, data.len() as u64, self.size)?;
        self.file.write_all_at(data, offset)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.sync_data()
    }

    fn discard(&mut self, offset: u64, length: u64) -> io::Result<()> {
        range_within(offset, length, self.size)?;
        Ok(fallocate(
            &self.file,
            FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
            offset,
            length,
        )?)
    }
}
