//! The files behind the guest's block devices. The host moves their bytes and never reads them as a file system.

mod blank;
mod flat;
mod layered;

use std::io;

pub use blank::{BlankDisk, Purpose};
pub(crate) use flat::FlatDisk;
pub(crate) use layered::LayeredDisk;
pub use layered::{BuildId, Lineage, is_intact, lineage};

/// The size of an image's file system, and of a container's own.
pub const SIZE: u64 = 64 << 30;

pub(crate) trait Disk: Send {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;
    fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<()>;
    fn flush(&mut self) -> io::Result<()>;
    /// The guest no longer cares what this range holds.
    fn discard(&mut self, offset: u64, length: u64) -> io::Result<()>;

    /// Makes what was written final, and the disk read-only.
    fn seal(&mut self) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// The range of `length` bytes at `offset`, if it lies within `size`.
fn range_within(offset: u64, length: u64, size: u64) -> io::Result<std::ops::Range<u64>> {
    let end = offset.checked_add(length).filter(|end| *end <= size);
    Ok(offset
        ..end.ok_or_else(|| {
            io::Error::new(io::ErrorKind::InvalidInput, "past the end of the disk")
        })?)
}
