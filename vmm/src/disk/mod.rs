//! The files behind the guest's block devices: an image's stack of deltas (`layered`), a container's own sparse file
//! (`flat`) or the stack that it shares with forks (`overlay`), the empty file systems that both start from (`blank`), a layer on its way to a builder (`stream`), and
//! several of these in one drive (`concatenated`).
//!
//! The host only moves their bytes, and never reads them as a file system.

mod blank;
mod buffers;
mod concatenated;
mod flat;
mod layered;
mod overlay;
mod stream;

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

pub use blank::{BlankDisk, Purpose};
pub(crate) use buffers::{Buffers, Wait};
pub(crate) use concatenated::ConcatenatedDisk;
pub(crate) use flat::FlatDisk;
pub(crate) use layered::LayeredDisk;
pub use layered::{BuildId, Lineage, is_intact, lineage};
pub(crate) use overlay::open_stack;
pub use overlay::{flatten, format_overlay};
pub(crate) use stream::StreamDisk;

/// The size in bytes of an image's file system, and of a container's own unless that is limited.
pub const SIZE: u64 = bulkhead_protocol::WINDOW_SIZE;

/// The most cache disks that fit in a drive after the container's own disk, each of [`SIZE`].
pub const MAX_CACHES: usize = 15;

/// After how many new bytes a large file that will be synced is given to [`start_writeback`].
pub const WRITEBACK_STEP: u64 = 16 << 20;

/// The storage of a block device. Offsets and lengths are in bytes and come from the guest, so each implementation must
/// keep them within the disk. Several threads call it at a time.
pub(crate) trait Disk: Send + Sync {
    /// Fills `buffers` from `offset`.
    fn read(&self, offset: u64, buffers: &Buffers, wait: Wait) -> io::Result<()>;
    /// Writes all of `buffers` at `offset`. A write that fails may be repeated.
    fn write(&self, offset: u64, buffers: &Buffers) -> io::Result<()>;

    /// Makes the writes so far survive a crash of the host, if the disk is of any use after one.
    fn flush(&self) -> io::Result<()> {
        Ok(())
    }

    /// Frees a range whose content the guest no longer needs, if the disk can.
    fn discard(&self, _offset: u64, _length: u64) -> io::Result<()> {
        Ok(())
    }

    /// Makes what was written final and the disk read-only. Only an image's disk supports this.
    fn seal(&self) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// Has the kernel begin to write `file` to the host's disk, so that a later sync has less to wait for.
pub fn start_writeback(file: &File) {
    // SAFETY: the call takes no pointer. It is only a hint, and the sync reports any error.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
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
