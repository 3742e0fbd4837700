//! The files of a sandbox's writable disk. It begins as one, `disk`. Each fork adds an overlay, `disk.1` and so on, and
//! the forks get hard links to all that lies below. Only the file with the highest number is ever written.
//!
//! Every function here blocks, and leaves a stack that reads the same wherever it is cut short.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use bulkhead_vmm::disk::{flatten, format_overlay};

use super::directory::{DISK, open_read_write};

/// A stack with this many files has all but its top merged before it gets another.
const MAX_FILES: usize = 32;

/// The stack in one directory.
pub struct DiskStack {
    directory: PathBuf,
    /// The numbers of its overlays, in ascending order.
    overlays: Vec<u64>,
}

impl DiskStack {
    /// Lists the stack in `directory`, whose bottom file need not exist yet.
    pub fn list(directory: &Path) -> io::Result<Self> {
        let mut overlays = Vec::new();
        for entry in fs::read_dir(directory)? {
            let name = entry?.file_name();
            let number = name
                .to_str()
                .and_then(|name| name.strip_prefix(DISK)?.strip_prefix('.'));
            overlays.extend(number.and_then(|number| number.parse::<u64>().ok()));
        }
        overlays.sort_unstable();
        Ok(Self {
            directory: directory.to_owned(),
            overlays,
        })
    }

    fn bottom(&self) -> PathBuf {
        self.directory.join(DISK)
    }

    fn overlay(&self, number: u64) -> PathBuf {
        self.directory.join(format!("{DISK}.{number}"))
    }

    /// Returns the files' paths, bottom first.
    pub fn paths(&self) -> Vec<PathBuf> {
        let overlays = self.overlays.iter().map(|number| self.overlay(*number));
        [self.bottom()].into_iter().chain(overlays).collect()
    }

    /// Opens the files, bottom first. The top one is writable, and locked.
    pub fn open(&self) -> io::Result<Vec<File>> {
        let mut paths = self.paths();
        let top = open_read_write(&paths.pop().unwrap_or_default())?;
        top.lock()?;
        paths.iter().map(File::open).chain([Ok(top)]).collect()
    }

    /// Adds an empty overlay. A VM that still writes to the file below does no harm, since the overlay hides nothing.
    pub fn add_overlay(&mut self) -> io::Result<()> {
        if self.overlays.len() + 1 >= MAX_FILES {
            self.merge_lower_files()?;
        }
        let number = self.overlays.last().map_or(1, |last| last + 1);
        let file = tempfile::NamedTempFile::new_in(&self.directory)?;
        format_overlay(file.as_file(), self.bottom().metadata()?.len())?;
        file.as_file().sync_all()?;
        file.persist(self.overlay(number))?;
        self.overlays.push(number);
        File::open(&self.directory)?.sync_all()
    }

    /// Replaces the bottom file with a raw image of all that lie below the one that a VM writes to. That is the top one
    /// unless a fork has failed.
    fn merge_lower_files(&mut self) -> io::Result<()> {
        let in_use =
            |path: &PathBuf| File::open(path).is_ok_and(|file| file.try_lock_shared().is_err());
        let mut paths = self.paths();
        paths.truncate(paths.iter().position(in_use).unwrap_or(paths.len() - 1));
        if paths.len() < 2 {
            return Ok(());
        }
        let files = paths
            .iter()
            .map(File::open)
            .collect::<io::Result<Vec<_>>>()?;
        let merged = tempfile::NamedTempFile::new_in(&self.directory)?;
        merged.as_file().set_len(self.bottom().metadata()?.len())?;
        flatten(&files, merged.as_file())?;
        merged.as_file().sync_all()?;
        merged.persist(self.bottom())?;
        // An overlay that is left hides only blocks that the merged file has too, as long as those above it are there.
        for path in &paths[1..] {
            File::open(&self.directory)?.sync_all()?;
            fs::remove_file(path)?;
            self.overlays.remove(0);
        }
        Ok(())
    }

    /// Gives `directory` a stack of its own on all of this one's files but the top, which must be an overlay.
    pub fn share_with(&self, directory: &Path) -> io::Result<()> {
        let mut shared = Self {
            directory: directory.to_owned(),
            overlays: self.overlays.clone(),
        };
        shared.overlays.pop();
        for (original, link) in self.paths().iter().zip(shared.paths()) {
            fs::hard_link(original, link)?;
        }
        shared.add_overlay()
    }

    /// Replaces the whole stack with the raw image at `path`. Cut short, it leaves the disk as of an earlier fork.
    pub fn replace_with(&self, path: &Path) -> io::Result<()> {
        (self.overlays.iter().rev())
            .try_for_each(|number| fs::remove_file(self.overlay(*number)))?;
        fs::rename(path, self.bottom())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    fn new_stack(directory: &Path) -> DiskStack {
        fs::write(directory.join(DISK), [7; 8192]).unwrap();
        DiskStack::list(directory).unwrap()
    }

    #[test]
    fn a_fork_shares_all_but_the_top() {
        let [parent, fork] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let mut stack = new_stack(parent.path());
        (0..2).for_each(|_| stack.add_overlay().unwrap());
        stack.share_with(fork.path()).unwrap();
        let paths = DiskStack::list(fork.path()).unwrap().paths();
        let links = paths.iter().map(|path| path.metadata().unwrap().nlink());
        assert_eq!(links.collect::<Vec<_>>(), [2, 2, 1]);
    }

    #[test]
    fn a_deep_stack_is_merged_below_the_file_that_is_being_written() {
        let directory = tempfile::tempdir().unwrap();
        let mut stack = new_stack(directory.path());
        (0..5).for_each(|_| stack.add_overlay().unwrap());
        let _in_use = stack.open().unwrap();
        (5..MAX_FILES).for_each(|_| stack.add_overlay().unwrap());
        assert_eq!(
            DiskStack::list(directory.path()).unwrap().overlays,
            stack.overlays
        );
        assert_eq!(stack.overlays[0], 5);
        assert_eq!(fs::read(stack.bottom()).unwrap(), [7; 8192]);
    }
}
