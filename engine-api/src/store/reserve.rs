//! Room that is kept for a full disk. Removing things is how it gets room again, and even that writes to the database.

use std::fs::File;
use std::path::Path;

use rustix::fs::{FallocateFlags, fallocate, statvfs};

use crate::error::{Context, Error, Result};

const SIZE: u64 = 8 << 20;
/// A little at a time, because running containers take whatever becomes free.
const STEP: u64 = 256 << 10;

pub struct Reserve(File);

impl Reserve {
    /// Empty, so that the daemon can start on a full disk.
    pub fn emptied(path: &Path) -> Result<Self> {
        File::create(path)
            .map(Self)
            .context(format_args!("create {}", path.display()))
    }

    fn size(&self) -> u64 {
        self.0.metadata().map_or(0, |file| file.len())
    }

    /// As far as there is room.
    pub fn refill(&self) {
        let mut steps = (self.size()..SIZE).step_by(STEP.try_into().unwrap_or(usize::MAX));
        let _ =
            steps.try_for_each(|offset| fallocate(&self.0, FallocateFlags::empty(), offset, STEP));
    }

    /// Says whether any was left to give.
    pub fn draw(&self) -> bool {
        let size = self.size();
        size > 0 && self.0.set_len(size.saturating_sub(STEP)).is_ok()
    }
}

/// Names the cause of an error that could not know it, if `directory` has no room.
pub fn blame_full_disk(directory: &Path, error: Error) -> Error {
    match statvfs(directory) {
        Ok(found) if found.f_bavail.saturating_mul(found.f_frsize) < STEP => {
            error.prefixed("No space left on device")
        }
        _ => error,
    }
}
