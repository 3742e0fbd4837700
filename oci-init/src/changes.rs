//! `docker diff`: what the overlay's upper layer holds, compared with the layers below.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use bulkhead_protocol::{Change, ChangeKind, Reply};

use crate::disks::IMAGE_TREE;
use crate::error::Context;
use crate::root::{self, MOUNT_POINTS, UPPER};

type Report<'a> = &'a mut dyn FnMut(Change) -> io::Result<()>;

pub fn walk(report: Report) -> Reply<()> {
    visit("".as_ref(), &[MOUNT_POINTS, IMAGE_TREE], false, report)
        .context("compare the container with its image")
}

/// `lowers` are the layers in which `directory` is a real directory; `hidden` says that the upper layer covers them.
fn visit(directory: &Path, lowers: &[&str], hidden: bool, report: Report) -> io::Result<()> {
    let upper = Path::new(UPPER).join(directory);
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
        let own = below(UPPER).filter(|own| !(own.file_type().is_char_device() && own.rdev() == 0));
        let kind = match &own {
            None => ChangeKind::Deleted,
            Some(_) if lowers.iter().any(|lower| below(lower).is_some()) => ChangeKind::Modified,
            Some(_) => ChangeKind::Added,
        };
        let size = own
            .as_ref()
            .filter(|own| !own.is_dir())
            .map_or(0, fs::Metadata::len);
        report(Change {
            path: format!("/{}", path.display()),
            kind,
            size,
        })?;
        if own.is_some_and(|own| own.is_dir()) {
            let has_directory = |lower: &&str| below(lower).is_some_and(|found| found.is_dir());
            visit(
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
