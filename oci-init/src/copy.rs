//! The guest's side of `docker cp`. Every function here must run on a thread whose root is the container's.

use std::fs;
use std::io::{self, BufRead, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bulkhead_protocol::{Extraction, Failure, FailureKind, PathStatus, Reply};
use rustix::fs::{StatVfsMountFlags, statvfs};

use crate::archive::{self, Mode};
use crate::error::{Context, describe};
use crate::users::Database;

fn path_failure(path: &str, error: &io::Error) -> Failure {
    let kind = match error.kind() {
        io::ErrorKind::NotFound => FailureKind::NotFound,
        _ => FailureKind::Invalid,
    };
    Failure::new(kind, format!("lstat {path}: {}", describe(error)))
}

/// Returns a path's last component as it is written. That of `dir/.` is `.`, which asks for the contents without the
/// directory.
fn base_name(path: &str) -> &str {
    path.rsplit('/')
        .find(|component| !component.is_empty())
        .unwrap_or("/")
}

/// Describes the file at `path`, without following a final symbolic link.
pub fn status(path: &str) -> Reply<PathStatus> {
    let metadata = fs::symlink_metadata(path).map_err(|error| path_failure(path, &error))?;
    let link_target = metadata
        .is_symlink()
        .then(|| follow(path.as_ref()).display().to_string());
    Ok(PathStatus {
        name: base_name(path).to_owned(),
        size: metadata.len(),
        mode: metadata.mode(),
        modified: (
            metadata.mtime(),
            metadata.mtime_nsec().try_into().unwrap_or(0),
        ),
        link_target,
    })
}

/// Returns where a symbolic link leads, even if nothing is there.
fn follow(link: &Path) -> PathBuf {
    fs::canonicalize(link).unwrap_or_else(|_| {
        let directory = Path::new("/").join(link.parent().unwrap_or(link));
        directory.join(fs::read_link(link).unwrap_or_default())
    })
}

/// Writes the file or tree at `path` as a tar, under its base name.
pub fn pack(path: &str, sink: &mut dyn Write) -> Reply<()> {
    let parent = fs::canonicalize(path).unwrap_or_default();
    let name = match base_name(path) {
        ".." => parent.file_name().unwrap_or("/".as_ref()),
        name => name.as_ref(),
    };
    archive::pack(path.as_ref(), name.as_ref(), sink)
}

/// Fails unless the destination is a directory that can be written to, so that the host hears of it before it sends the tar.
pub fn check_destination(extraction: &Extraction) -> Reply<()> {
    let destination = &extraction.destination;
    let metadata = fs::metadata(destination).map_err(|error| path_failure(destination, &error))?;
    let is_read_only =
        || statvfs(destination).is_ok_and(|found| found.f_flag.contains(StatVfsMountFlags::RDONLY));
    let refusal = if !metadata.is_dir() {
        "extraction point is not a directory"
    } else if extraction.is_root_read_only && is_read_only() {
        "container rootfs is marked read-only"
    } else {
        return Ok(());
    };
    Err(Failure::new(FailureKind::Invalid, refusal))
}

/// Unpacks the tar `source` as `extraction` says, and syncs the container's disk.
pub fn unpack(source: impl BufRead, extraction: &Extraction) -> Reply<()> {
    let owner = match &extraction.owner {
        Some(name) => Some(Database::load().resolve(name, &[])?.owner()),
        None => None,
    };
    let mode = Mode::Copy {
        allow_type_change: extraction.allow_type_change,
        owner,
    };
    archive::unpack(source, &Path::new("/").join(&extraction.destination), mode)?;
    // The copy is acknowledged, so it must survive whatever ends this VM.
    rustix::fs::syncfs(fs::File::open("/")?).context("write the files to disk")
}
