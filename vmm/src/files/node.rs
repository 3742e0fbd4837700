//! One file of the host's in a share. It is held by a descriptor and never by a path, and no symbolic link is followed,
//! so neither the guest nor a rename on the host can lead the server out of the share.

use std::cell::Cell;
use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use libc::{S_IFDIR, S_IFLNK, S_IFMT, S_IFREG, S_ISGID, S_ISUID, S_ISVTX};
use rustix::fs::{
    AtFlags, CWD, Mode, OFlags, Stat, Timespec, Timestamps, XattrFlags, fchmod, fremovexattr,
    fsetxattr, fstat, getxattr, lgetxattr, openat, readlinkat, utimensat,
};
use rustix::io::{Errno, Result, pread};
use serde::{Deserialize, Serialize};

use super::Rules;
use super::stat_override::{ACCESSPERMS, OVERRIDE_XATTR, StatOverride};
use super::wire::Name;
use crate::descriptor_path;

/// More than the longest text of a [`StatOverride`].
const MAX_OVERRIDE_LENGTH: usize = 64;

/// Identifies a file on the host.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FileId {
    pub device: u64,
    pub inode: u64,
}

/// A file, directory or symbolic link in a share.
pub struct Node {
    /// The file's descriptor, which may be opened with `O_PATH`.
    pub file: OwnedFd,
    /// The index of the share through which the file was reached.
    pub share: usize,
    /// That share's rules.
    pub rules: Rules,
    /// The file's type on the host, as one of `S_IF*`.
    pub host_kind: u32,
    pub id: FileId,
    /// How many of the guest's handles to the file are open for writing.
    pub guest_writers: Cell<u32>,
}

/// Parses the attribute that `read` fetches. One that is missing or malformed counts as no override.
fn read_override(read: impl FnOnce(&mut [u8]) -> Result<usize>) -> Option<StatOverride> {
    let mut text = [0; MAX_OVERRIDE_LENGTH];
    let length = read(&mut text).ok()?;
    str::from_utf8(&text[..length]).ok()?.parse().ok()
}

/// Returns the type that the guest sees for a directory's entry that is a regular file on the host.
pub fn kind_of_entry(directory: impl AsFd, name: &[u8]) -> u32 {
    let path = [descriptor_path(directory).as_bytes(), b"/", name].concat();
    read_override(|text| lgetxattr(path, OVERRIDE_XATTR, text)).map_or(S_IFREG, StatOverride::kind)
}

impl Node {
    /// Wraps an open file of the share with this index and these rules.
    pub fn new(file: OwnedFd, share: usize, rules: Rules) -> Result<Self> {
        let stat = fstat(&file)?;
        Ok(Self {
            file,
            share,
            rules,
            host_kind: stat.st_mode & S_IFMT,
            id: FileId {
                device: stat.st_dev,
                inode: stat.st_ino,
            },
            guest_writers: Cell::new(0),
        })
    }

    /// Looks up an entry of this directory. A symbolic link gives the link itself.
    pub fn child(&self, name: Name) -> Result<Self> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = openat(&self.file, name.as_c_str(), flags, Mode::empty())?;
        Self::new(file, self.share, self.rules)
    }

    /// Returns the descriptor's path under `/proc`, for the system calls that take no `O_PATH` descriptor.
    pub fn proc_path(&self) -> String {
        descriptor_path(&self.file)
    }

    /// Returns where the file is on the host now.
    pub fn path(&self) -> Result<PathBuf> {
        Ok(OsString::from_vec(readlinkat(CWD, self.proc_path(), Vec::new())?.into_bytes()).into())
    }

    /// Returns whether this is a directory.
    pub fn is_directory(&self) -> bool {
        self.host_kind == S_IFDIR
    }

    /// Returns whether this is a regular file or a directory on the host.
    pub fn is_file_or_directory(&self) -> bool {
        matches!(self.host_kind, S_IFREG | S_IFDIR)
    }

    /// Opens a regular file or a directory. Anything else is refused: it could block, or be a device of the host's.
    pub fn open(&self, flags: OFlags) -> Result<OwnedFd> {
        if !self.is_file_or_directory() {
            return Err(Errno::PERM);
        }
        let open = || {
            openat(
                CWD,
                self.proc_path(),
                flags | OFlags::CLOEXEC,
                Mode::empty(),
            )
        };
        if flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::TRUNC) {
            self.with_write_access(open)
        } else {
            open()
        }
    }

    /// Returns whether any process has this regular file open for writing. Linux tells that only by refusing a read
    /// lease, and only to the file's owner; for anyone else's file the answer is no.
    pub fn is_open_for_writing(&self) -> bool {
        self.open(OFlags::RDONLY).is_ok_and(|file| {
            // SAFETY: the command takes an integer. A lease that is granted ends at once, when the file is closed.
            let result = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK) };
            result == -1 && io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock
        })
    }

    /// Fails with `EROFS` in a read-only share.
    pub fn check_writable(&self) -> Result<()> {
        if self.rules.read_only {
            Err(Errno::ROFS)
        } else {
            Ok(())
        }
    }

    /// Runs `change`, which modifies this file or directory. Every change to a share goes through here, so this is
    /// where read-only shares are enforced.
    ///
    /// The guest's kernel has checked its own user's permissions, and its root may write where the mode forbids it. So
    /// if the host refuses, and the host's user owns the file, `change` is run again with the owner's write bit set for
    /// that moment.
    pub fn with_write_access<T>(&self, change: impl Fn() -> Result<T>) -> Result<T> {
        self.check_writable()?;
        match change() {
            Err(Errno::ACCESS) => {}
            outcome => return outcome,
        }
        // The server never sets a setuid bit, nor setgid on a file, even to put it back.
        let restorable = if self.host_kind == S_IFDIR {
            S_ISGID | S_ISVTX | ACCESSPERMS
        } else {
            ACCESSPERMS
        };
        let file = self.open(OFlags::RDONLY)?;
        let mode = Mode::from_raw_mode(fstat(&self.file)?.st_mode & restorable);
        if mode.contains(Mode::WUSR) || fchmod(&file, mode | Mode::WUSR).is_err() {
            return Err(Errno::ACCESS);
        }
        let outcome = change();
        fchmod(&file, mode)?;
        outcome
    }

    /// Returns the host's `stat` of the file, and the type, mode and owner that the guest sees in place of the host's.
    pub fn look(&self) -> Result<(Stat, StatOverride)> {
        let stat = fstat(&self.file)?;
        let Some(mut visible) = self.stored_override() else {
            let device = stat.st_rdev.try_into().unwrap_or(0);
            return Ok((
                stat,
                StatOverride {
                    mode: stat.st_mode,
                    device,
                    owner: None,
                },
            ));
        };
        // In a bind, a mode that the user has set on the host since then replaces the stored one.
        if !self.rules.is_volume && visible.host_mode(self.rules) != stat.st_mode & !S_ISGID {
            visible.mode = visible.kind() | stat.st_mode & !S_IFMT;
        }
        Ok((stat, visible))
    }

    /// Reads the file's override. One that makes a directory of a file, or the reverse, is ignored.
    fn stored_override(&self) -> Option<StatOverride> {
        if !self.is_file_or_directory() {
            return None;
        }
        read_override(|text| getxattr(self.proc_path(), OVERRIDE_XATTR, text))
            .filter(|stored| (stored.kind() == S_IFDIR) == (self.host_kind == S_IFDIR))
    }

    /// Makes the guest see `wanted`. The host's mode follows as far as it may, and the attribute is stored only if that
    /// is not enough.
    pub fn set_override(&self, wanted: StatOverride) -> Result<()> {
        let file = self.open(OFlags::RDONLY)?;
        let old_mode = fstat(&self.file)?.st_mode;
        // A directory keeps a setgid bit that it already has on the host, but never gains one.
        let kept_setgid = if self.host_kind == S_IFDIR {
            old_mode & wanted.mode & S_ISGID
        } else {
            0
        };
        let host_mode = wanted.host_mode(self.rules) | kept_setgid;
        self.with_write_access(|| {
            if wanted.owner.is_some() || wanted.mode != host_mode {
                let text = wanted.to_string();
                return fsetxattr(&file, OVERRIDE_XATTR, text.as_bytes(), XattrFlags::empty());
            }
            match fremovexattr(&file, OVERRIDE_XATTR) {
                Err(Errno::NODATA | Errno::NOTSUP) => Ok(()),
                outcome => outcome,
            }
        })?;
        if host_mode != old_mode {
            fchmod(&file, Mode::from_raw_mode(host_mode))?;
        }
        Ok(())
    }

    /// Sets the file's times of access and modification.
    pub fn set_times(&self, times: &Timestamps) -> Result<()> {
        self.with_write_access(|| utimensat(CWD, self.proc_path(), times, AtFlags::empty()))
    }

    /// Dates a change of attributes that leaves the host's `stat` as it is, by setting one of them again. A file that
    /// the server may not do that to keeps its date.
    pub fn touch_ctime(&self, stat: &Stat) -> Result<()> {
        self.check_writable()?;
        let time = |tv_sec, nanoseconds: u64| Timespec {
            tv_sec,
            tv_nsec: nanoseconds.cast_signed(),
        };
        let outcome = if self.host_kind == S_IFLNK {
            self.set_times(&Timestamps {
                last_access: time(stat.st_atime, stat.st_atime_nsec),
                last_modification: time(stat.st_mtime, stat.st_mtime_nsec),
            })
        } else if stat.st_mode & (S_ISUID | S_ISGID) == 0 {
            self.open(OFlags::RDONLY)
                .and_then(|file| fchmod(file, Mode::from_raw_mode(stat.st_mode)))
        } else {
            Ok(())
        };
        match outcome {
            Err(Errno::PERM | Errno::ACCESS) => Ok(()),
            outcome => outcome,
        }
    }

    /// Clears the setuid and setgid bits that the guest sees, as `FUSE_HANDLE_KILLPRIV_V2` leaves to the server.
    pub fn kill_suidgid(&self) -> Result<()> {
        let (_, visible) = self.look()?;
        let cleared = visible.without_suidgid();
        if cleared != visible {
            self.set_override(cleared)?;
        }
        Ok(())
    }

    /// Returns whether the file really is setuid or setgid, on the host.
    pub fn is_suidgid_on_host(&self) -> Result<bool> {
        Ok(fstat(&self.file)?.st_mode & (S_ISUID | S_ISGID) != 0)
    }

    /// Returns the target of a symbolic link: a real one, or a regular file that stands for one and holds its target.
    pub fn link_target(&self) -> Result<Vec<u8>> {
        if self.host_kind == S_IFLNK {
            return Ok(readlinkat(&self.file, "", Vec::new())?.into_bytes());
        }
        let mut target = vec![0; libc::PATH_MAX as usize - 1];
        let length = pread(self.open(OFlags::RDONLY)?, &mut target[..], 0)?;
        target.truncate(length);
        Ok(target)
    }
}
