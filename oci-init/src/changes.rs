//! Finds what an overlay's upper layer has changed, compared with the layers below it. This serves `docker diff`,
//! `docker commit` and the layers of a build.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use bulkhead_protocol::{Change, ChangeKind, Reply};

use crate::archive::Packer;
use crate::container::Container;
use crate::disks::IMAGE_TREE;
use crate::error::Context;
use crate::root::{self, MOUNT_POINTS, UPPER};

/// Is called for each changed path, which is relative to the root, with the number of bytes that the upper layer holds
/// for it.
type Visitor<'a> = &'a mut dyn FnMut(&Path, ChangeKind, u64) -> io::Result<()>;

/// The directories that make up an overlay file system.
pub struct Overlay<'a> {
    /// The layer that takes the writes.
    pub upper: &'a str,
    /// The read-only layers, the topmost first.
    pub lowers: &'a [&'a str],
}

/// Calls `work` with the overlay that is the container's root.
pub fn with_overlay<T>(container: &Container, work: impl FnOnce(Overlay) -> T) -> T {
    let [upper, mount_points, image] =
        [UPPER, MOUNT_POINTS, IMAGE_TREE].map(|path| container.path(path));
    work(Overlay {
        upper: &upper,
        lowers: &[&mount_points, &image],
    })
}

impl Overlay<'_> {
    /// Calls `visitor` for each change, with a directory before what it holds.
    pub fn list(&self, visitor: &mut dyn FnMut(Change) -> io::Result<()>) -> Reply<()> {
        self.walk(&mut |path, kind, size| {
            visitor(Change {
                path: format!("/{}", path.display()),
                kind,
                size,
            })
        })
    }
    /// Writes the changes as an image layer, or nothing at all if there are none.
    pub fn pack(&self, sink: &mut dyn Write) -> Reply<()> {
        let mut packer = Packer::new(sink);
        let mut is_empty = true;
        self.walk(&mut |path, kind, _| {
            is_empty = false;
            match kind {
                ChangeKind::Deleted => packer.add_whiteout(path),
                ChangeKind::Added | ChangeKind::Modified => {
                    packer.add_one(&Path::new(self.upper).join(path), path)
                }
            }
        })?;
        if is_empty { Ok(()) } else { packer.finish() }
    }

    fn walk(&self, visitor: Visitor) -> Reply<()> {
        let root = Directory {
            path: Path::new(""),
            lowers: self.lowers,
            is_in_opaque: false,
        };
        self.visit(root, visitor)
            .context("compare the container with its image")
    }

    /// Reports the changes in `directory`, and in the directories below it.
    fn visit(&self, directory: Directory, visitor: Visitor) -> io::Result<()> {
        let upper = Path::new(self.upper).join(directory.path);
        let hides_lowers = directory.is_in_opaque || is_opaque(&upper);
        let mut names = names_in(&upper)?;
        if hides_lowers {
            // What only the lower layers have is deleted, although it has no whiteout.
            for lower in directory.lowers {
                names.extend(names_in(&Path::new(lower).join(directory.path))?);
            }
        }
        for name in names {
            let path = directory.path.join(name);
            if root::is_injected_file(&path) {
                continue;
            }
            let stat_in = |layer: &str| fs::symlink_metadata(Path::new(layer).join(&path)).ok();
            let Some(metadata) = stat_in(self.upper).filter(|found| !is_whiteout(found)) else {
                visitor(&path, ChangeKind::Deleted, 0)?;
                continue;
            };
            let kind = if directory
                .lowers
                .iter()
                .any(|lower| stat_in(lower).is_some())
            {
                ChangeKind::Modified
            } else {
                ChangeKind::Added
            };
            if !metadata.is_dir() {
                visitor(&path, kind, metadata.len())?;
                continue;
            }
            visitor(&path, kind, 0)?;
            let mut lowers = directory.lowers.to_vec();
            lowers.retain(|lower| stat_in(lower).is_some_and(|found| found.is_dir()));
            let child = Directory {
                path: &path,
                lowers: &lowers,
                is_in_opaque: hides_lowers,
            };
            self.visit(child, visitor)?;
        }
        Ok(())
    }
}

/// A directory of the upper layer that is to be compared.
struct Directory<'a> {
    /// The path from the overlay's root.
    path: &'a Path,
    /// The lower layers in which that path is a real directory, and not a link to one.
    lowers: &'a [&'a str],
    /// Whether a directory above it is opaque.
    is_in_opaque: bool,
}

/// Whether this is the overlay's mark for a deleted file: a character device with the number 0.
fn is_whiteout(metadata: &fs::Metadata) -> bool {
    metadata.file_type().is_char_device() && metadata.rdev() == 0
}

fn names_in(directory: &Path) -> io::Result<BTreeSet<OsString>> {
    match fs::read_dir(directory) {
        // The workload may be removing it.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(BTreeSet::new()),
        entries => entries?.map(|entry| Ok(entry?.file_name())).collect(),
    }
}

/// Whether the overlay has marked this directory of the upper layer as hiding all that the lower layers have in it.
fn is_opaque(directory: &Path) -> bool {
    let mut value = [0];
    rustix::fs::lgetxattr(directory, "trusted.overlay.opaque", &mut value).is_ok() && value == *b"y"
}
