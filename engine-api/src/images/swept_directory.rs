//! A directory of files named by digest, from which the garbage collector (`gc.rs`) deletes those that are not in use.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use tokio::task::block_in_place;

use super::reservations::{Reservation, Reservations};
use crate::digest::Digest;
use crate::error::{Context, Result};
use crate::store::create_private_directory;

/// The directory, and which of its files are being written or deleted.
pub struct SweptDirectory {
    path: PathBuf,
    in_progress: Reservations<PathBuf>,
}

/// Files that are about to be deleted. Dropping this without a call to `sweep` spares them.
pub struct MarkedFiles<'a> {
    directory: &'a Path,
    files: Reservation<'a, PathBuf>,
}

impl SweptDirectory {
    pub fn new(path: PathBuf) -> Self {
        Self {
            path,
            in_progress: Reservations::default(),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the path of the file with this name, which need not exist.
    pub fn file(&self, name: &Digest) -> PathBuf {
        self.path.join(name.id().as_str())
    }

    /// Waits for any sweep that has marked this file, and keeps later ones from it until the result is dropped.
    pub fn reserve(&self, name: &Digest) -> Reservation<'_, PathBuf> {
        self.in_progress.reserve(self.file(name))
    }

    /// Lists every file. The directory is created again if the user has deleted it.
    pub fn list(&self) -> Result<Vec<PathBuf>> {
        let list = || -> io::Result<_> {
            fs::read_dir(&self.path)?
                .map(|entry| Ok(entry?.path()))
                .collect()
        };
        block_in_place(|| {
            create_private_directory(&self.path)?;
            list().context(format_args!("clean {}", self.path.display()))
        })
    }

    /// Marks those of `files` that are neither `in_use` nor reserved. It does no I/O and never waits.
    pub fn mark(&self, files: Vec<PathBuf>, in_use: &HashSet<PathBuf>) -> MarkedFiles<'_> {
        let unused = files.into_iter().filter(|file| !in_use.contains(file));
        MarkedFiles {
            directory: &self.path,
            files: self.in_progress.reserve_available(unused),
        }
    }
}

impl MarkedFiles<'_> {
    /// Deletes the files.
    pub fn sweep(self) -> Result<()> {
        block_in_place(|| self.files.keys().iter().try_for_each(|file| delete(file)))
            .context(format_args!("clean {}", self.directory.display()))
    }
}

/// Deletes a file, unless somebody else already has. It blocks.
pub fn delete(file: &Path) -> io::Result<()> {
    match fs::remove_file(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sweep_spares_files_that_are_in_use_or_being_written() {
        let root = tempfile::tempdir().unwrap();
        let directory = SweptDirectory::new(root.path().to_owned());
        let names = ["in use", "being written", "unused"].map(|name| Digest::of(name.as_bytes()));
        let files = names.each_ref().map(|name| directory.file(name));
        for file in &files {
            fs::write(file, "").unwrap();
        }
        let _writing = directory.reserve(&names[1]);
        let marked = directory.mark(directory.list().unwrap(), &[files[0].clone()].into());
        marked.sweep().unwrap();
        assert_eq!(files.map(|file| file.exists()), [true, true, false]);
    }
}
