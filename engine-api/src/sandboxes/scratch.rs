//! Temporary directories in the data root, for what is being made or thrown away.

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use tokio::task::block_in_place;

use crate::error::{Context, Result};
use crate::store::{Store, delete_directory};

/// Makes temporary directories in the data root's `partial/`, which each daemon empties when it starts.
#[derive(Clone)]
pub struct Scratch(PathBuf);

/// A directory that is deleted, with all in it, when this is dropped.
pub struct ScratchDirectory(PathBuf);

impl Scratch {
    pub fn new(store: &Store) -> Result<Self> {
        store.partial().map(Self)
    }

    pub fn new_directory(&self) -> Result<ScratchDirectory> {
        let directory =
            block_in_place(|| TempDir::new_in(&self.0)).context("create a directory")?;
        Ok(ScratchDirectory(directory.keep()))
    }

    /// Moves a directory away, to be deleted when the result is dropped.
    ///
    /// A full disk has no room for even the new place, and removing things is how it gets room. So if the directory
    /// cannot be moved, it is deleted now.
    pub fn move_to_trash(&self, directory: &Path) -> Option<ScratchDirectory> {
        let trash = self
            .new_directory()
            .ok()
            .filter(|trash| block_in_place(|| fs::rename(directory, trash.path())).is_ok());
        if trash.is_none() {
            delete_directory(directory);
        }
        trash
    }
}

impl ScratchDirectory {
    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for ScratchDirectory {
    fn drop(&mut self) {
        delete_directory(&self.0);
    }
}
