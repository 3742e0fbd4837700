//! A container's writable disk, which holds the upper layer of its overlay. It is a raw image in one sparse file: an
//! offset on the disk is the same offset in the file.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};

use rustix::fs::{FallocateFlags, fallocate};

use super::{Buffers, Disk, Wait, range_within};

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
    fn read(&self, offset: u64, buffers: &Buffers, wait: Wait) -> io::Result<()> {
        buffers.read_from(&self.file, offset, wait)
    }

    fn write(&self, offset: u64, buffers: &Buffers) -> io::Result<()> {
        range_within(offset, buffers.len() as u64, self.size)?;
        buffers.write_to(&self.file, offset)
    }

    fn flush(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    fn discard(&self, offset: u64, length: u64) -> io::Result<()> {
        range_within(offset, length, self.size)?;
        Ok(fallocate(
            &self.file,
            FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
            offset,
            length,
        )?)
    }
}
