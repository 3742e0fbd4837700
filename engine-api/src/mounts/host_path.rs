//! Paths of the host that are bound. Guests can make links in what they have, so a path is checked with its links
//! resolved, and then opened without following any.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::{Component, Path, PathBuf};

use bulkhead_vmm::files::{self, Rules};
use rustix::fs::{Mode, OFlags, mkdirat, openat};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

const MAX_LINKS: usize = 40;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HostPath {
    pub given: PathBuf,
    /// Where it led when it was given.
    pub resolved: PathBuf,
    /// Whether it was allowed because of where it led, and so is never resolved again.
    pub is_fixed: bool,
}

/// An absolute path with no `.` or `..` left, as Docker cleans it.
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

/// Resolves as much of a clean path as exists.
pub fn resolve(path: &Path) -> PathBuf {
    let resolved = path.ancestors().find_map(|existing| {
        let rest = path.strip_prefix(existing).ok()?;
        Some(
            existing
                .canonicalize()
                .ok()?
                .components()
                .chain(rest.components())
                .collect(),
        )
    });
    resolved.unwrap_or_else(|| path.to_owned())
}

fn open_step(directory: &File, name: &OsStr) -> rustix::io::Result<File> {
    openat(
        directory,
        name,
        OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
        Mode::empty(),
    )
    .map(File::from)
}

/// Opens a clean path with `O_PATH`, and fails at a link. What is missing is made, as directories, if asked.
pub fn open(resolved: &Path, create: bool) -> io::Result<File> {
    resolved
        .iter()
        .skip(1)
        .try_fold(File::open("/")?, |directory, name| {
            let file = match open_step(&directory, name) {
                Err(Errno::NOENT) if create => {
                    match mkdirat(&directory, name, Mode::from_raw_mode(0o755)) {
                        Ok(()) | Err(Errno::EXIST) => open_step(&directory, name),
                        Err(error) => Err(error),
                    }
                }
                opened => opened,
            }?;
            if file.metadata()?.is_symlink() {
                Err(io::Error::other(format!("{name:?} is a symbolic link")))
            } else {
                Ok(file)
            }
        })
}

/// Opens a volume's subpath. Its links are followed as a guest sees them, for as long as they stay in the volume.
pub fn open_within(root: File, subpath: &Path, rules: Rules) -> io::Result<File> {
    let steps = |path: &Path| path.iter().rev().map(OsStr::to_owned).collect::<Vec<_>>();
    let leads_out = || io::Error::other("it leads out of the volume");
    let (mut opened, mut pending, mut links) = (Vec::new(), steps(subpath), 0);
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
        self.resolved
            .metadata()
            .is_ok_and(|found| found.file_type().is_socket())
    }

    /// Where it leads now. A link may have been changed, as on Docker; but one inside a directory that a guest has been
    /// able to write must not come to lead out of that directory.
    pub fn current(&self, writable: impl FnOnce() -> Vec<Self>) -> Result<PathBuf> {
        let now = if self.is_fixed {
            self.resolved.clone()
        } else {
            resolve(&self.given)
        };
        if now == self.resolved {
            return Ok(now);
        }
        let is_left = |outer: &&Self| {
            let is_inside = |path: &Path| {
                [&outer.given, &outer.resolved]
                    .iter()
                    .any(|outer| path != *outer && path.starts_with(outer))
            };
            (is_inside(&self.given) || is_inside(&self.resolved))
                && !now.starts_with(&outer.resolved)
        };
        match writable().iter().find(is_left) {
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
            open(&root.join("link/new"), true).is_err() && open(&root.join("link"), false).is_err()
        );
        assert!(!root.join("other/new").exists());
        assert!(
            open(&root.join("other/new/deeper"), true)
                .unwrap()
                .metadata()
                .unwrap()
                .is_dir()
        );
    }
}
