//! The files behind the guest's block devices: an image's stack of deltas (`layered`), a container's own sparse file
//! (`flat`), and the empty file systems that both start from (`blank`).
//!
//! The host only moves their bytes, and never reads them as a file system.

mod blank;
mod flat;
mod layered;

use std::io;

pub use blank::{BlankDisk, Purpose};
pub(crate) use flat::FlatDisk;
pub(crate) use layered::LayeredDisk;
pub use layered::{BuildId, Lineage, is_intact, lineage};

/// The size in bytes of an image's file system, and of a container's own unless that is limited.
pub const SIZE: u64 = 64 << 30;

/// The storage of a block device. Offsets and lengths are in bytes and come from the guest, so each implementation must
/// keep them within the disk.
pub(crate) trait Disk: Send {
    /// Fills `buffer` from `offset`.
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;
    /// Writes all of `data` at `offset`.
    fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<()>;
    /// Makes the writes so far survive a crash of the host, if the disk is of any use after one.
    fn flush(&mut self) -> io::Result<()>;
    /// Frees a range whose content the guest no longer needs, if the disk can.
    fn discard(&mut self, offset: u64, length: u64) -> io::Result<()>;

    /// Makes what was written final and the disk read-only. Only an image's disk supports this.
    fn seal(&mut self) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// Returns the range of `length` bytes at `offset`, or an error if it ends beyond `size`.
fn range_within(offset: u64, length: u64, size: u64) -> io::Result<std::ops::Range<u64>> {
    match offset.checked_add(length) {
        Some(end) if end <= size => Ok(offset..end),
        _ => Err(io::Error::new(
            io::ErrorKind::InvalidInput,
            "past the end of the disk",
        )),
    }
}
