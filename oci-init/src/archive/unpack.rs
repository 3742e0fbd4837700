//! Applies a tar to a directory, as an image layer or as a plain copy.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Permissions};
use std::io::{self, BufRead};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, fchown, lchown, symlink};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use bulkhead_protocol::Reply;
use bulkhead_tar::{Entry, EntryType, Reader, clean};
use rustix::fs::{
    AtFlags, CWD, FileType, OFlags, Timespec, Timestamps, XattrFlags, fstat, futimens, lsetxattr,
    makedev, mknodat, openat, utimensat,
};
use rustix::io::Errno;

use super::direct::DirectWriter;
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
    /// Lets its files be created without a walk of that path for each.
    directory: OwnedFd,
}

/// The state of unpacking one archive.
struct Unpacker<R> {
    reader: Reader<R>,
    destination: PathBuf,
    mode: Mode,
    /// What this layer has created, with the directories above it. Whiteouts spare these, since they hide only what
    /// lies below the layer.
    created: HashSet<OsString>,
    /// The previous entry's directory, which is worth keeping because entries come grouped by directory.
    last_parent: Option<Rc<Parent>>,
    /// The modification time of each directory. Filling a directory changes its time, so these are set last.
    directory_times: Vec<(PathBuf, i64)>,
}

/// Unpacks the tar `source` into the directory `destination`.
pub fn unpack(source: impl BufRead, destination: &Path, mode: Mode) -> Reply<()> {
    unpack_adjusted(source, destination, mode, |_| Ok(()))
}

/// Does as [`unpack`], but lets `adjust` change each entry before it is applied.
pub fn unpack_adjusted(
    source: impl BufRead,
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

impl<R: BufRead> Unpacker<R> {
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
                OPAQUE_MARKER => self.apply_opaque_whiteout(&parent.resolved),
                b"" | b"." | b".." => Err(io::Error::other("the whiteout names no file")),
                _ => self.apply_whiteout(&parent.resolved.join(OsStr::from_bytes(hidden))),
            };
        }
        let path = parent.resolved.join(name);
        let file = match self.create(entry, &parent, &path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                self.replace(entry, &parent, &path)?
            }
            created => created?,
        };
        match file {
            Some(file) => self.set_file_attributes(entry, &file, &path)?,
            None => self.set_attributes(entry, &path)?,
        }
        self.note_created(path);
        Ok(())
    }

    fn note_created(&mut self, path: PathBuf) {
        if self.mode == Mode::Layer {
            self.created.insert(path.into_os_string());
        }
    }

    /// Creates an entry's directory if it is missing, and returns it.
    fn make_parent(&mut self, relative: &Path) -> io::Result<Rc<Parent>> {
        if let Some(last) = &self.last_parent
            && last.in_archive.as_os_str() == relative.as_os_str()
        {
            return Ok(last.clone());
        }
        let named = self.destination.join(relative);
        let resolved = fs::canonicalize(&named).or_else(|_| {
            fs::create_dir_all(&named)?;
            fs::canonicalize(&named)
        })?;
        for directory in resolved.ancestors() {
            self.note_created(directory.to_owned());
        }
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let parent = Rc::new(Parent {
            in_archive: relative.to_owned(),
            directory: rustix::fs::open(&resolved, flags, rustix::fs::Mode::empty())?,
            resolved,
        });
        self.last_parent = Some(parent.clone());
        Ok(parent)
    }

    /// Removes `path`, except for what this layer has itself put there.
    fn apply_whiteout(&self, path: &Path) -> io::Result<()> {
        match fs::symlink_metadata(path) {
            Ok(found) if !self.created.contains(path.as_os_str()) => remove(path, found.is_dir()),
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
    fn replace(&mut self, entry: &Entry, parent: &Parent, path: &Path) -> io::Result<Option<File>> {
        let was_directory = fs::symlink_metadata(path)?.is_dir();
        let is_directory = entry.kind == EntryType::Directory;
        if was_directory && is_directory {
            return Ok(None);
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
        self.create(entry, parent, path)
    }

    /// Creates the file for `entry`, and fails with `AlreadyExists` if there is one. A regular file is returned open.
    fn create(&mut self, entry: &Entry, parent: &Parent, path: &Path) -> io::Result<Option<File>> {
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
            EntryType::Regular => return self.create_regular(entry, parent, path).map(Some),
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
        .map(|()| None)
    }

    fn create_regular(&mut self, entry: &Entry, parent: &Parent, path: &Path) -> io::Result<File> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let permissions = rustix::fs::Mode::from_raw_mode(entry.mode & 0o777);
        let name = path.file_name().unwrap_or_default();
        let mut file = File::from(openat(&parent.directory, name, flags, permissions)?);
        match self.mode {
            Mode::Layer => self
                .reader
                .write_content(entry, &mut DirectWriter::new(&file))?,
            Mode::Copy { .. } => self.reader.write_content(entry, &mut file)?,
        }
        Ok(file)
    }

    fn owner_of(&self, entry: &Entry) -> (u32, u32) {
        match self.mode {
            Mode::Copy {
                owner: Some(owner), ..
            } => (owner.uid, owner.gid),
            _ => entry.owner,
        }
    }

    /// Does as [`set_attributes`](Self::set_attributes) for a new regular file, with fewer calls: most of a layer's
    /// files are created with the owner and the mode that they should have.
    fn set_file_attributes(&self, entry: &Entry, file: &File, path: &Path) -> io::Result<()> {
        let (uid, gid) = self.owner_of(entry);
        let found = (self.mode == Mode::Layer)
            .then(|| fstat(file))
            .transpose()?;
        if found.is_none_or(|found| (found.st_uid, found.st_gid) != (uid, gid)) {
            fchown(file, Some(uid), Some(gid))?;
        }
        if found.is_none_or(|found| found.st_mode & 0o7777 != entry.mode) {
            file.set_permissions(Permissions::from_mode(entry.mode))?;
        }
        set_xattrs(entry, path)?;
        Ok(futimens(file, &timestamps(entry.modified))?)
    }

    /// Sets the owner, mode, extended attributes and time. The owner comes first, because changing it clears setuid
    /// bits and capabilities.
    fn set_attributes(&mut self, entry: &Entry, path: &Path) -> io::Result<()> {
        let (uid, gid) = self.owner_of(entry);
        lchown(path, Some(uid), Some(gid))?;
        let is_symlink = entry.kind == EntryType::Symlink
            || (entry.kind == EntryType::Link && path.is_symlink());
        if !is_symlink {
            fs::set_permissions(path, Permissions::from_mode(entry.mode))?;
        }
        set_xattrs(entry, path)?;
        if entry.kind == EntryType::Directory {
            self.directory_times.push((path.to_owned(), entry.modified));
            return Ok(());
        }
        set_time(path, entry.modified)
    }
}

fn set_xattrs(entry: &Entry, path: &Path) -> io::Result<()> {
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
    Ok(())
}

fn remove(path: &Path, is_directory: bool) -> io::Result<()> {
    if is_directory {
        fs::remove_dir_all(path)
    } else {
        fs::remove_file(path)
    }
}

fn timestamps(seconds: i64) -> Timestamps {
    let time = Timespec {
        tv_sec: seconds,
        tv_nsec: 0,
    };
    Timestamps {
        last_access: time,
        last_modification: time,
    }
}

fn set_time(path: &Path, seconds: i64) -> io::Result<()> {
    Ok(utimensat(
        CWD,
        path,
        &timestamps(seconds),
        AtFlags::SYMLINK_NOFOLLOW,
    )?)
}
