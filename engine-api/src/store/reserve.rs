//! A file that keeps some room free for when the disk is full. Users get room back by removing containers and images,
//! and even a removal has to write to the database.

use std::fs::File;
use std::path::Path;

use rustix::fs::{FallocateFlags, fallocate, statvfs};

use crate::error::{Context, Error, Result};

const SIZE: u64 = 8 << 20;
/// The room is released a little at a time, because running containers take whatever becomes free.
const STEP: u64 = 256 << 10;

/// The open file.
pub struct Reserve(File);

impl Reserve {
    /// Creates the file, or empties it, which gives the daemon room to start on a full disk.
    pub fn create_empty(path: &Path) -> Result<Self> {
        File::create(path)
            .map(Self)
            .context(format_args!("create {}", path.display()))
    }

    fn size(&self) -> u64 {
        self.0.metadata().map_or(0, |file| file.len())
    }

    /// Grows the file to its full size, or as far as the disk has room.
    pub fn refill(&self) {
        let mut size = self.size();
        while size < SIZE && fallocate(&self.0, FallocateFlags::empty(), size, STEP).is_ok() {
            size += STEP;
        }
    }

    /// Gives one step of room back to the disk. Returns false if none was left.
    pub fn release_step(&self) -> bool {
        let size = self.size();
        size > 0 && self.0.set_len(size.saturating_sub(STEP)).is_ok()
    }
}

/// Adds "No space left on device" to an error if `directory` has no room. It is for errors from a guest, which knows
/// only that a write failed.
pub fn blame_full_disk(directory: &Path, error: Error) -> Error {
    match tokio::task::block_in_place(|| statvfs(directory)) {
        Ok(found) if found.f_bavail.saturating_mul(found.f_frsize) < STEP => {
            error.prefixed("No space left on device")
        }
        _ => error,
    }
}
