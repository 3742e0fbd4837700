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
use crate::users::Owner;

/// The prefix of a whiteout, which is how an OCI layer deletes a file: the entry `.wh.NAME` deletes `NAME`.
pub const WHITEOUT_PREFIX: &str = ".wh.";
/// The rest of the name of an opaque whiteout, `.wh..wh..opq`, which deletes all that the lower layers have in its
/// directory.
const OPAQUE_MARKER: &[u8] = b".wh..opq";

/// What an archive is unpacked as.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// An image layer: whiteouts delete, and any entry replaces what was there.
    Layer,
    /// Plain files, as for `docker cp`. An entry that is named like a whiteout is an ordinary file.
    Copy {
        /// Whether a directory may replace a file, and a file a directory.
        allow_type_change: bool,
        /// The owner of every entry, in place of the owners in the tar.
        owner: Option<Owner>,
    },
}

/// The directory that an entry is in.
struct Parent {
    /// Its path as the tar names it.
    in_archive: PathBuf,
    /// Its path in the file system, with links resolved.
    resolved: PathBuf,
}

/// The state of unpacking one archive.
struct Unpacker<R> {
    reader: Reader<R>,
    destination: PathBuf,
    mode: Mode,
    /// What this layer has created, with the directories above it. Whiteouts spare these, since they hide only what
    /// lies below the layer.
    created: HashSet<PathBuf>,
    /// The previous entry's directory, which is worth keeping because entries come grouped by directory.
    last_parent: Option<Parent>,
    /// The modification time of each directory. Filling a directory changes its time, so these are set last.
    directory_times: Vec<(PathBuf, i64)>,
}

/// Unpacks the tar `source` into the directory `destination`.
pub fn unpack(source: impl Read, destination: &Path, mode: Mode) -> Reply<()> {
    unpack_adjusted(source, destination, mode, |_| Ok(()))
}

/// Does as [`unpack`], but lets `adjust` change each entry before it is applied.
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
        created: HashSet::new(),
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
    /// Creates the file for one entry, or deletes what a whiteout names.
    fn apply(&mut self, entry: &Entry) -> io::Result<()> {
        let relative = clean(&entry.path)?;
        let (Some(parent), Some(name)) = (relative.parent(), relative.file_name()) else {
            // As on Docker, an entry for the destination itself changes nothing.
            return Ok(());
        };
        let parent = self.make_parent(parent)?;
        if self.mode == Mode::Layer
            && let Some(hidden) = name.as_bytes().strip_prefix(WHITEOUT_PREFIX.as_bytes())
        {
            self.last_parent = None;
            return match hidden {
                OPAQUE_MARKER => self.apply_opaque_whiteout(&parent),
                b"" | b"." | b".." => Err(io::Error::other("the whiteout names no file")),
                _ => self.apply_whiteout(&parent.join(OsStr::from_bytes(hidden))),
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
        self.note_created(&path);
        Ok(())
    }

    fn note_created(&mut self, path: &Path) {
        if self.mode == Mode::Layer {
            self.created.insert(path.to_owned());
        }
    }

    /// Creates an entry's directory if it is missing, and returns its path with links resolved.
    fn make_parent(&mut self, relative: &Path) -> io::Result<PathBuf> {
        if let Some(last) = &self.last_parent
            && last.in_archive == relative
        {
            return Ok(last.resolved.clone());
        }
        let named = self.destination.join(relative);
        let resolved = fs::canonicalize(&named).or_else(|_| {
            fs::create_dir_all(&named)?;
            fs::canonicalize(&named)
        })?;
        for directory in resolved.ancestors() {
            self.note_created(directory);
        }
        self.last_parent = Some(Parent {
            in_archive: relative.to_owned(),
            resolved: resolved.clone(),
        });
        Ok(resolved)
    }

    /// Removes `path`, except for what this layer has itself put there.
    fn apply_whiteout(&self, path: &Path) -> io::Result<()> {
        match fs::symlink_metadata(path) {
            Ok(found) if !self.created.contains(path) => remove(path, found.is_dir()),
            Ok(found) if found.is_dir() => self.apply_opaque_whiteout(path),
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }

    /// Empties `directory`, except for what this layer has itself put there.
    fn apply_opaque_whiteout(&self, directory: &Path) -> io::Result<()> {
        fs::read_dir(directory)?.try_for_each(|child| self.apply_whiteout(&child?.path()))
    }

    /// Puts `entry` where something already exists. A directory merges with a directory, and in any other case the old
    /// file is removed.
    fn replace(&mut self, entry: &Entry, path: &Path) -> io::Result<()> {
        let was_directory = fs::symlink_metadata(path)?.is_dir();
        let is_directory = entry.kind == EntryType::Directory;
        if was_directory && is_directory {
            return Ok(());
        }
        let allow_type_change = match self.mode {
            Mode::Layer => true,
            Mode::Copy {
                allow_type_change, ..
            } => allow_type_change,
        };
        if was_directory != is_directory && !allow_type_change {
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

    /// Creates the file for `entry`, and fails with `AlreadyExists` if there is one.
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

    /// Sets the owner, mode, extended attributes and time. The owner comes first, because changing it clears setuid
    /// bits and capabilities.
    fn set_attributes(&mut self, entry: &Entry, path: &Path) -> io::Result<()> {
        let (uid, gid) = match self.mode {
            Mode::Copy {
                owner: Some(owner), ..
            } => (owner.uid, owner.gid),
            _ => entry.owner,
        };
        lchown(path, Some(uid), Some(gid))?;
        let is_symlink = entry.kind == EntryType::Symlink
            || (entry.kind == EntryType::Link && path.is_symlink());
        if !is_symlink {
            fs::set_permissions(path, Permissions::from_mode(entry.mode))?;
        }
        // overlayfs reads `trusted.overlay.*` as its own metadata, with which an archive could hide or redirect files.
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
