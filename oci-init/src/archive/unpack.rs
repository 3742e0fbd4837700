//! Applies a tar to a directory, as an image layer or as a plain copy.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, OpenOptions, Permissions};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use bulkhead_protocol::Reply;
use bulkhead_tar::{Entry, EntryType, Reader, clean};
use rustix::fs::{
    AtFlags, CWD, FileType, Timespec, Timestamps, XattrFlags, lsetxattr, makedev, mknodat,
    utimensat,
};
use rustix::io::Errno;

use crate::error::Context;

pub const WHITEOUT_PREFIX: &str = ".wh.";
const OPAQUE_MARKER: &[u8] = b".wh..opq";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// Whiteouts delete, and any entry replaces what was there.
    Layer,
    Copy {
        allow_type_change: bool,
        owner: Option<(u32, u32)>,
    },
}

struct Unpacker<R> {
    reader: Reader<R>,
    destination: PathBuf,
    mode: Mode,
    /// What this layer has made, with the directories above it: whiteouts hide only what lies below the layer.
    made: HashSet<PathBuf>,
    /// The latest parent as the tar names it and with its links resolved. Entries come grouped by directory.
    last_parent: Option<(PathBuf, PathBuf)>,
    /// Filling a directory changes its time, so these are set last.
    directory_times: Vec<(PathBuf, i64)>,
}

pub fn unpack(source: impl Read, destination: &Path, mode: Mode) -> Reply<()> {
    unpack_adjusted(source, destination, mode, |_| Ok(()))
}

/// Passes each entry through `adjust` first.
pub fn unpack_adjusted(
    source: impl Read,
    destination: &Path,
    mode: Mode,
    adjust: impl Fn(&mut Entry) -> io::Result<()>,
) -> Reply<()> {
    let mut unpacker = Unpacker {
        reader: Reader::new(source),
        destination: destination.to_owned(),
        mode,
        made: HashSet::new(),
        last_parent: None,
        directory_times: Vec::new(),
    };
    while let Some(mut entry) = unpacker.reader.next_entry().context("read the archive")? {
        adjust(&mut entry)
            .and_then(|()| unpacker.apply(&entry))
            .context(format_args!("unpack {:?}", entry.path))?;
    }
    for (directory, time) in &unpacker.directory_times {
        // A later entry may have removed it.
        let _ = set_time(directory, *time);
    }
    Ok(())
}

impl<R: Read> Unpacker<R> {
    fn apply(&mut self, entry: &Entry) -> io::Result<()> {
        let relative = clean(&entry.path)?;
        let (Some(parent), Some(name)) = (relative.parent(), relative.file_name()) else {
            // As on Docker, an entry for the destination itself changes nothing.
            return Ok(());
        };
        let parent = self.make_parent(parent)?;
        if let (Mode::Layer, Some(hidden)) = (
            self.mode,
            name.as_bytes().strip_prefix(WHITEOUT_PREFIX.as_bytes()),
        ) {
            self.last_parent = None;
            return match hidden {
                OPAQUE_MARKER => self.hide_children(&parent),
                b"" | b"." | b".." => Err(io::Error::other("the whiteout names no file")),
                _ => self.hide(&parent.join(OsStr::from_bytes(hidden))),
            };
        }
        let path = parent.join(name);
        match self.create(entry, &path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                self.replace(entry, &path)?
            }
            created => created?,
        }
        self.set_attributes(entry, &path)?;
        self.note_made(&path);
        Ok(())
    }

    fn note_made(&mut self, path: &Path) {
        if self.mode == Mode::Layer {
            self.made.insert(path.to_owned());
        }
    }

    fn make_parent(&mut self, relative: &Path) -> io::Result<PathBuf> {
        if let Some((_, resolved)) = self
            .last_parent
            .as_ref()
            .filter(|(last, _)| last == relative)
        {
            return Ok(resolved.clone());
        }
        let named = self.destination.join(relative);
        let resolved = fs::canonicalize(&named).or_else(|_| {
            fs::create_dir_all(&named)?;
            fs::canonicalize(&named)
        })?;
        resolved
            .ancestors()
            .for_each(|directory| self.note_made(directory));
        self.last_parent = Some((relative.to_owned(), resolved.clone()));
        Ok(resolved)
    }

    fn hide(&self, path: &Path) -> io::Result<()> {
        match fs::symlink_metadata(path) {
            Ok(found) if !self.made.contains(path) => remove(path, found.is_dir()),
            Ok(found) if found.is_dir() => self.hide_children(path),
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }

    fn hide_children(&self, directory: &Path) -> io::Result<()> {
        fs::read_dir(directory)?.try_for_each(|child| self.hide(&child?.path()))
    }

    /// A directory merges with a directory; any other pairing replaces.
    fn replace(&mut self, entry: &Entry, path: &Path) -> io::Result<()> {
        let was_directory = fs::symlink_metadata(path)?.is_dir();
        let is_directory = entry.kind == EntryType::Directory;
        if was_directory && is_directory {
            return Ok(());
        }
        if was_directory != is_directory
            && matches!(
                self.mode,
                Mode::Copy {
                    allow_type_change: false,
                    ..
                }
            )
        {
            let (old, new) = if was_directory {
                ("directory", "non-directory")
            } else {
                ("non-directory", "directory")
            };
            return Err(io::Error::other(format!(
                "cannot overwrite {old} {path:?} with {new}"
            )));
        }
        self.last_parent = None;
        remove(path, was_directory)?;
        self.create(entry, path)
    }

    fn create(&mut self, entry: &Entry, path: &Path) -> io::Result<()> {
        let (major, minor) = entry.device;
        let node = |kind| {
            Ok(mknodat(
                CWD,
                path,
                kind,
                rustix::fs::Mode::empty(),
                makedev(major, minor),
            )?)
        };
        match entry.kind {
            EntryType::Regular => self.reader.write_content(
                entry,
                &mut OpenOptions::new().write(true).create_new(true).open(path)?,
            ),
            EntryType::Directory => fs::create_dir(path),
            EntryType::Symlink => symlink(&entry.link_target, path),
            EntryType::Link => {
                fs::hard_link(self.destination.join(clean(&entry.link_target)?), path)
            }
            EntryType::Char => node(FileType::CharacterDevice),
            EntryType::Block => node(FileType::BlockDevice),
            EntryType::Fifo => node(FileType::Fifo),
            other => Err(io::Error::other(format!(
                "unhandled tar entry type {other:?}"
            ))),
        }
    }

    /// The owner comes first, because changing it clears setuid bits and capabilities.
    fn set_attributes(&mut self, entry: &Entry, path: &Path) -> io::Result<()> {
        let (uid, gid) = match self.mode {
            Mode::Copy {
                owner: Some(owner), ..
            } => owner,
            _ => entry.owner,
        };
        lchown(path, Some(uid), Some(gid))?;
        let is_symlink = entry.kind == EntryType::Symlink
            || (entry.kind == EntryType::Link && path.is_symlink());
        if !is_symlink {
            fs::set_permissions(path, Permissions::from_mode(entry.mode))?;
        }
        // The overlay would take its own attributes as instructions.
        for (name, value) in entry
            .xattrs
            .iter()
            .filter(|(name, _)| !name.starts_with(b"trusted.overlay."))
        {
            match lsetxattr(path, &name[..], value, XattrFlags::empty()) {
                // Another system's attribute, or a user attribute on a link or device: Docker drops these too.
                Err(Errno::NOTSUP | Errno::PERM) => {}
                set => set?,
            }
        }
        if entry.kind == EntryType::Directory {
            self.directory_times.push((path.to_owned(), entry.modified));
            return Ok(());
        }
        set_time(path, entry.modified)
    }
}

fn remove(path: &Path, is_directory: bool) -> io::Result<()> {
    if is_directory {
        fs::remove_dir_all(path)
    } else {
        fs::remove_file(path)
    }
}

fn set_time(path: &Path, seconds: i64) -> io::Result<()> {
    let time = Timespec {
        tv_sec: seconds,
        tv_nsec: 0,
    };
    let times = Timestamps {
        last_access: time,
        last_modification: time,
    };
    Ok(utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}
