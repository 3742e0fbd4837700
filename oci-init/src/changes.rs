//! `docker diff` and `commit`: what an overlay's upper layer holds, compared with the layers below.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use bulkhead_protocol::{Change, ChangeKind, Reply};

use crate::archive::Packer;
use crate::disks::IMAGE_TREE;
use crate::error::Context;
use crate::root::{self, MOUNT_POINTS, UPPER};

/// Hears of each path, from the root, with the bytes that the upper layer holds for it.
type Report<'a> = &'a mut dyn FnMut(&Path, ChangeKind, u64) -> io::Result<()>;

pub struct Overlay {
    pub upper: &'static str,
    pub lowers: &'static [&'static str],
}

pub const CONTAINER: Overlay = Overlay {
    upper: UPPER,
    lowers: &[MOUNT_POINTS, IMAGE_TREE],
};

pub fn walk(report: &mut dyn FnMut(Change) -> io::Result<()>) -> Reply<()> {
    CONTAINER.walk(&mut |path, kind, size| {
        report(Change {
            path: format!("/{}", path.display()),
            kind,
            size,
        })
    })
}

impl Overlay {
    /// Writes the changes as an image layer, or nothing at all if there are none.
    pub fn pack(&self, sink: &mut dyn Write) -> Reply<()> {
        let (mut packer, mut is_empty) = (Packer::new(sink), true);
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

    fn walk(&self, report: Report) -> Reply<()> {
        self.visit("".as_ref(), self.lowers, false, report)
            .context("compare the container with its image")
    }

    /// `lowers` are the layers in which `directory` is a real directory; `hidden` says that the upper one covers them.
    fn visit(
        &self,
        directory: &Path,
        lowers: &[&str],
        hidden: bool,
        report: Report,
    ) -> io::Result<()> {
        let upper = Path::new(self.upper).join(directory);
        let hidden = hidden || is_opaque(&upper);
        let mut names = names_in(&upper)?;
        if hidden {
            for lower in lowers {
                names.extend(names_in(&Path::new(lower).join(directory))?);
            }
        }
        for path in names
            .iter()
            .map(|name| directory.join(name))
            .filter(|path| !root::is_engine_file(path))
        {
            let below = |layer: &str| fs::symlink_metadata(Path::new(layer).join(&path)).ok();
            let own = below(self.upper)
                .filter(|own| !(own.file_type().is_char_device() && own.rdev() == 0));
            let kind = match &own {
                None => ChangeKind::Deleted,
                Some(_) if lowers.iter().any(|lower| below(lower).is_some()) => {
                    ChangeKind::Modified
                }
                Some(_) => ChangeKind::Added,
            };
            let size = own
                .as_ref()
                .filter(|own| !own.is_dir())
                .map_or(0, fs::Metadata::len);
            report(&path, kind, size)?;
            if own.is_some_and(|own| own.is_dir()) {
                let has_directory = |lower: &&str| below(lower).is_some_and(|found| found.is_dir());
                self.visit(
                    &path,
                    &lowers
                        .iter()
                        .copied()
                        .filter(has_directory)
                        .collect::<Vec<_>>(),
                    hidden,
                    report,
                )?;
            }
        }
        Ok(())
    }
}

fn names_in(directory: &Path) -> io::Result<BTreeSet<OsString>> {
    match fs::read_dir(directory) {
        // The workload may be removing it.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(BTreeSet::new()),
        entries => entries?.map(|entry| Ok(entry?.file_name())).collect(),
    }
}

fn is_opaque(directory: &Path) -> bool {
    let mut value = [0];
    rustix::fs::lgetxattr(directory, "trusted.overlay.opaque", &mut value).is_ok() && value == *b"y"
}
