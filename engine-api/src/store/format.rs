//! The version of all that a data root holds. It is a file of its own, since even opening the database writes to it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use super::DATABASE;
use crate::error::{Context, Error, Result};

/// Raised, with a migration, by any change that an older release would misread.
const VERSION: u32 = 1;
const FILE: &str = "format";
/// The daemon deletes from these what its records do not mention.
const SWEPT: [&str; 6] = [
    "blobs",
    "containers",
    "partial",
    "roots",
    "templates",
    "volumes",
];

/// Whether `root` is ours to use. It only reads.
pub fn check(root: &Path) -> Result<()> {
    let complaint = match fs::read_to_string(root.join(FILE)) {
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
        "the data root {} {complaint}",
        root.display()
    )))
}

/// Gives a new data root its version. The caller holds the lock.
pub fn mark(root: &Path) -> Result<()> {
    let (path, partial) = (root.join(FILE), root.join("format.partial"));
    let write = || {
        let mut file = File::create(&partial)?;
        writeln!(file, "{VERSION}")?;
        file.sync_all()?;
        fs::rename(&partial, &path)
    };
    if path.exists() {
        Ok(())
    } else {
        write().context("mark the data root")
    }
}
