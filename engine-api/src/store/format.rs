//! The format version of a data root. It is kept in a file of its own, since it has to be checked before anything is
//! written, and even opening the database writes to it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use super::DATABASE;
use crate::error::{Context, Error, Result};

/// Raised, with a migration, by any change that an older release would misread. Format 2 has disks that are stacks of
/// files, and needs no migration.
const VERSION: u32 = 2;
/// A data root has this format until its first fork, so that the release before can still read it.
const VERSION_WITHOUT_FORKS: u32 = 1;
const FILE: &str = "format";
/// From these directories the daemon deletes whatever its records do not mention. So a directory that has one of them
/// and no database is refused: the files in it are someone else's.
const SWEPT: [&str; 6] = [
    "blobs",
    "containers",
    "partial",
    "roots",
    "templates",
    "volumes",
];

/// Fails unless `root` is new, or is a data root in a format that this version reads. Nothing is written.
pub fn check(root: &Path) -> Result<()> {
    let message = match fs::read_to_string(root.join(FILE)) {
        Ok(text) => match text.trim().parse::<u32>() {
            Ok(1..=VERSION) => return Ok(()),
            Ok(newer @ 1..) => {
                format!("has format {newer}, from a newer Bulkhead; this one reads up to {VERSION}")
            }
            _ => format!("has a file called {FILE} that holds no version"),
        },
        Err(error) if error.kind() != io::ErrorKind::NotFound => format!("cannot be read: {error}"),
        Err(_) => match SWEPT.iter().find(|name| root.join(name).exists()) {
            Some(name) if !root.join(DATABASE).exists() => {
                format!("is not Bulkhead's, and has a {name} of its own; give an empty directory")
            }
            _ => return Ok(()),
        },
    };
    Err(Error::Conflict(format!(
        "the data root {} {message}",
        root.display()
    )))
}

/// Writes the version file, if the data root has none yet. The caller holds the data root's lock.
pub fn mark(root: &Path) -> Result<()> {
    if root.join(FILE).exists() {
        return Ok(());
    }
    write(root, VERSION_WITHOUT_FORKS)
}

/// Raises the format to the latest, unless it is that.
pub fn raise(root: &Path) -> Result<()> {
    if fs::read_to_string(root.join(FILE)).is_ok_and(|text| text.trim().parse() == Ok(VERSION)) {
        return Ok(());
    }
    write(root, VERSION)
}

fn write(root: &Path, version: u32) -> Result<()> {
    let write = || {
        let mut file = tempfile::NamedTempFile::new_in(root)?;
        writeln!(file, "{version}")?;
        file.as_file().sync_all()?;
        file.persist(root.join(FILE))?;
        File::open(root)?.sync_all()
    };
    write().context("mark the data root")
}
