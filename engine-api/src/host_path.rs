//! Paths of the host that containers bind.
//!
//! A guest can make symbolic links in any directory that it can write to. So a path is checked with its links
//! resolved, and the resolved path is then opened without following any.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::{Component, Path, PathBuf};

use bulkhead_vmm::files::{self, Rules};
use rustix::fs::{Mode, OFlags, mkdirat, openat};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;

use crate::error::{Error, Result};

/// The most links that one lookup follows, as Linux's `MAXSYMLINKS`.
const MAX_LINKS: usize = 40;

/// A path of the host, as it is stored in the records of containers and volumes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HostPath {
    /// The path as the user gave it, cleaned.
    pub given: PathBuf,
    /// The same path with its links resolved, as of when it was given.
    pub resolved: PathBuf,
    /// Whether policy allowed the path because of where it led then. If so, it is never resolved again.
    pub is_fixed: bool,
}

/// Removes `.` and `..` from an absolute path without looking at the file system, as Docker does.
pub fn clean(path: &str) -> Result<PathBuf> {
    if !path.starts_with('/') || path.contains('\0') {
        return Err(Error::Invalid(format!(
            "invalid mount path: '{path}' mount path must be absolute"
        )));
    }
    let mut cleaned = PathBuf::new();
    for component in Path::new(path).components() {
        if component == Component::ParentDir {
            cleaned.pop();
        } else {
            cleaned.push(component);
        }
    }
    Ok(cleaned)
}

/// Resolves the links in as much of a clean path as exists, and appends the rest as it is.
pub fn resolve(path: &Path) -> PathBuf {
    let resolve_from = |ancestor: &Path| {
        let missing = path.strip_prefix(ancestor).ok()?;
        let existing = ancestor.canonicalize().ok()?;
        Some(existing.components().chain(missing.components()).collect())
    };
    block_in_place(|| path.ancestors().find_map(resolve_from)).unwrap_or_else(|| path.to_owned())
}

/// Opens one entry of a directory with `O_PATH`. A link is opened itself, and not followed.
fn open_step(directory: &File, name: &OsStr) -> rustix::io::Result<File> {
    openat(
        directory,
        name,
        OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
        Mode::empty(),
    )
    .map(File::from)
}

/// What [`open`] does about a part of the path that does not exist.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IfMissing {
    Fail,
    CreateDirectory,
}

/// Opens a resolved path with `O_PATH`, and fails if any part of it is a link.
pub fn open(resolved: &Path, if_missing: IfMissing) -> io::Result<File> {
    block_in_place(|| {
        let mut file = File::open("/")?;
        for name in resolved.iter().skip(1) {
            file = match open_step(&file, name) {
                Err(Errno::NOENT) if if_missing == IfMissing::CreateDirectory => {
                    match mkdirat(&file, name, Mode::from_raw_mode(0o755)) {
                        Ok(()) | Err(Errno::EXIST) => open_step(&file, name),
                        Err(error) => Err(error),
                    }
                }
                opened => opened,
            }?;
            if file.metadata()?.is_symlink() {
                return Err(io::Error::other(format!("{name:?} is a symbolic link")));
            }
        }
        Ok(file)
    })
}

/// Opens a volume's subpath. Its links are followed as a guest sees them, for as long as they stay in the volume.
/// This blocks.
pub fn open_within(root: File, subpath: &Path, rules: Rules) -> io::Result<File> {
    let steps = |path: &Path| path.iter().rev().map(OsStr::to_owned).collect::<Vec<_>>();
    let leads_out = || io::Error::other("it leads out of the volume");
    // The directories from the root down to where the walk is, and the steps that remain, with the next one last.
    let mut opened = Vec::new();
    let mut pending = steps(subpath);
    let mut links = 0;
    while let Some(step) = pending.pop() {
        match step.to_str() {
            Some(".") => {}
            Some("/") => return Err(leads_out()),
            Some("..") => drop(opened.pop().ok_or_else(leads_out)?),
            _ => {
                let file = open_step(opened.last().unwrap_or(&root), &step)?;
                match files::link_target(&file, rules)? {
                    Some(_) if links == MAX_LINKS => return Err(Errno::LOOP.into()),
                    Some(target) => {
                        links += 1;
                        pending.extend(steps(&target));
                    }
                    None => opened.push(file),
                }
            }
        }
    }
    Ok(opened.pop().unwrap_or(root))
}

impl HostPath {
    pub fn new(path: &str) -> Result<Self> {
        let given = clean(path)?;
        let resolved = resolve(&given);
        if resolved.to_str().is_none() {
            return Err(Error::Invalid(format!(
                "{path} leads to a path that is not UTF-8"
            )));
        }
        Ok(Self {
            given,
            resolved,
            is_fixed: false,
        })
    }

    pub fn is_socket(&self) -> bool {
        block_in_place(|| self.resolved.metadata()).is_ok_and(|found| found.file_type().is_socket())
    }

    /// Resolves the path anew, for a container's start.
    ///
    /// As on Docker, a link in it may have been changed since. But if the path lies inside a directory that some
    /// container can write to, it must not have come to lead out of that directory, since a guest may have made that
    /// link. `writable` lists those directories.
    pub fn current(&self, writable: impl FnOnce() -> Vec<Self>) -> Result<PathBuf> {
        let now = if self.is_fixed {
            self.resolved.clone()
        } else {
            resolve(&self.given)
        };
        if now == self.resolved {
            return Ok(now);
        }
        let has_escaped_from = |outer: &&Self| {
            let is_inside = |path: &Path| {
                [&outer.given, &outer.resolved]
                    .iter()
                    .any(|outer| path != *outer && path.starts_with(outer))
            };
            (is_inside(&self.given) || is_inside(&self.resolved))
                && !now.starts_with(&outer.resolved)
        };
        match writable().iter().find(has_escaped_from) {
            None => Ok(now),
            Some(outer) => Err(Error::Forbidden(format!(
                "the bind source {} now leads to {}, out of {}, which a container can write to; if that is meant, create this container again",
                self.given.display(),
                now.display(),
                outer.given.display()
            ))),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    fn host_path(path: PathBuf) -> HostPath {
        HostPath::new(path.to_str().unwrap()).unwrap()
    }

    #[test]
    fn a_link_may_be_changed_but_not_to_lead_out_of_a_writable_bind() {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path().canonicalize().unwrap();
        fs::create_dir_all(root.join("work/inner")).unwrap();
        let (work, bound) = (
            host_path(root.join("work")),
            host_path(root.join("work/bound")),
        );
        symlink("inner", root.join("work/bound")).unwrap();
        assert_eq!(
            bound.current(|| vec![work.clone()]),
            Ok(root.join("work/inner"))
        );
        fs::remove_file(root.join("work/bound")).unwrap();
        symlink("..", root.join("work/bound")).unwrap();
        assert!(matches!(
            bound.current(|| vec![work]),
            Err(Error::Forbidden(_))
        ));
        assert_eq!(bound.current(|| vec![bound.clone()]), Ok(root));
    }

    #[test]
    fn nothing_is_opened_or_made_through_a_link() {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path().canonicalize().unwrap();
        fs::create_dir(root.join("other")).unwrap();
        symlink("other", root.join("link")).unwrap();
        assert!(
            open(&root.join("link/new"), IfMissing::CreateDirectory).is_err()
                && open(&root.join("link"), IfMissing::Fail).is_err()
        );
        assert!(!root.join("other/new").exists());
        assert!(
            open(&root.join("other/new/deeper"), IfMissing::CreateDirectory)
                .unwrap()
                .metadata()
                .unwrap()
                .is_dir()
        );
    }
}
