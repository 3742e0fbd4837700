//! Writes the large pieces of a layer's files past the page cache, so that the host takes them straight from the
//! buffer that it put them in.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};

use rustix::fs::{OFlags, fcntl_setfl};

/// Below this many bytes, waiting for the disk costs more than a copy.
const MIN_DIRECT_WRITE: usize = 96 << 10;
/// A direct write covers whole blocks of the disk, from an address that is a multiple of a sector. A tar's contents
/// start at such a multiple.
const BLOCK_SIZE: usize = 4096;
const SECTOR_SIZE: usize = 512;

/// A new file on the image's disk.
pub struct DirectWriter<'a> {
    file: &'a File,
    position: u64,
}

impl<'a> DirectWriter<'a> {
    /// `file` must be at its start.
    pub fn new(file: &'a File) -> Self {
        Self { file, position: 0 }
    }

    fn write_blocks(&mut self, blocks: &[u8]) -> io::Result<usize> {
        fcntl_setfl(self.file, OFlags::DIRECT)?;
        let written = self.file.write(blocks);
        fcntl_setfl(self.file, OFlags::empty())?;
        written
    }
}

impl Write for DirectWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let to_block_end = self.position.next_multiple_of(BLOCK_SIZE as u64) - self.position;
        let count = match usize::try_from(to_block_end).unwrap_or(0) {
            _ if bytes.len() < MIN_DIRECT_WRITE => self.file.write(bytes),
            0 if bytes.as_ptr().addr().is_multiple_of(SECTOR_SIZE) => {
                self.write_blocks(bytes.as_chunks::<BLOCK_SIZE>().0.as_flattened())
            }
            0 => self.file.write(bytes),
            to_block_end => self.file.write(&bytes[..to_block_end]),
        }?;
        self.position += count as u64;
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for DirectWriter<'_> {
    fn seek(&mut self, target: SeekFrom) -> io::Result<u64> {
        self.position = self.file.seek(target)?;
        Ok(self.position)
    }
}
