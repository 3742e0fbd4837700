//! Measures and deletes a volume's files. A guest decides how deep its directories go, so neither function recurses.

use std::collections::HashSet;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::digest::Id;

/// The bytes of all files below `root`, with each hard-linked file counted once. What cannot be read, or lies deeper
/// than a path can name, is left out.
pub fn size(root: &Path) -> u64 {
    let mut pending = vec![root.to_owned()];
    let mut linked = HashSet::new();
    let mut total = 0_u64;
    while let Some(directory) = pending.pop() {
        for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
            match entry.metadata() {
                Ok(found) if found.is_dir() => pending.push(entry.path()),
                Ok(found) if found.nlink() == 1 || linked.insert(found.ino()) => {
                    total = total.saturating_add(found.len())
                }
                _ => {}
            }
        }
    }
    total
}

/// Deletes `root` and all below it. Subdirectories are first moved up into `root`, so that no path grows too long to
/// use.
pub fn delete(root: &Path) -> io::Result<()> {
    let mut pending = vec![root.to_owned()];
    while let Some(directory) = pending.pop() {
        for entry in fs::read_dir(&directory)?.collect::<io::Result<Vec<_>>>()? {
            if !entry.file_type()?.is_dir() {
                fs::remove_file(entry.path())?;
            } else if directory == root {
                pending.push(entry.path());
            } else {
                let moved = root.join(Id::random().as_str());
                fs::rename(entry.path(), &moved)?;
                pending.push(moved);
            }
        }
        if directory != root {
            fs::remove_dir(directory)?;
        }
    }
    fs::remove_dir(root)
}

#[cfg(test)]
mod tests {
    use rustix::fs::{Mode, OFlags, mkdirat, openat};

    use super::*;

    #[test]
    fn a_tree_deeper_than_any_path_is_deleted_and_links_are_not_followed() {
        let (outer, kept) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let root = outer.path().join("volume");
        fs::create_dir(&root).unwrap();
        fs::write(kept.path().join("file"), "kept").unwrap();
        std::os::unix::fs::symlink(kept.path(), root.join("link")).unwrap();
        let mut directory = fs::File::open(&root).unwrap().into();
        for _ in 0..3000 {
            mkdirat(&directory, "deeper", Mode::RWXU).unwrap();
            directory = openat::<_, &std::os::fd::OwnedFd>(
                &directory,
                "deeper",
                OFlags::RDONLY,
                Mode::empty(),
            )
            .unwrap();
        }
        drop(directory);
        delete(&root).unwrap();
        assert!(!root.exists() && kept.path().join("file").exists());
    }
}
