//! One file of the host's. It is held by a descriptor and never by a path, and no link is ever followed.

use std::os::fd::{AsFd, OwnedFd};

use libc::{S_IFDIR, S_IFLNK, S_IFMT, S_IFREG, S_ISGID, S_ISUID};
use rustix::fs::{
    CWD, Mode, OFlags, Stat, XattrFlags, fchmod, fremovexattr, fsetxattr, fstat, getxattr,
    lgetxattr, openat, readlinkat,
};
use rustix::io::{Errno, Result, pread};

use super::Rules;
use super::guise::{ATTRIBUTE, Guise};
use super::wire::Name;
use crate::descriptor_path;

const MAX_GUISE: usize = 64;

pub struct Node {
    pub file: OwnedFd,
    pub share: usize,
    pub rules: Rules,
    /// Its type on the host.
    pub kind: u32,
    /// Its device and inode numbers on the host.
    pub identity: (u64, u64),
}

fn read_guise(read: impl FnOnce(&mut [u8]) -> Result<usize>) -> Option<Guise> {
    let mut text = [0; MAX_GUISE];
    let length = read(&mut text).ok()?;
    str::from_utf8(&text[..length]).ok()?.parse().ok()
}

/// The guest's type for what the host lists as a regular file.
pub fn kind_of_entry(directory: impl AsFd, name: &[u8]) -> u32 {
    let path = [descriptor_path(directory).as_bytes(), b"/", name].concat();
    read_guise(|text| lgetxattr(path, ATTRIBUTE, text)).map_or(S_IFREG, Guise::kind)
}

impl Node {
    pub fn new(file: OwnedFd, share: usize, rules: Rules) -> Result<Self> {
        let status = fstat(&file)?;
        Ok(Self {
            file,
            share,
            rules,
            kind: status.st_mode & S_IFMT,
            identity: (status.st_dev, status.st_ino),
        })
    }

    pub fn child(&self, name: Name) -> Result<Self> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        Self::new(
            openat(&self.file, name.get(), flags, Mode::empty())?,
            self.share,
            self.rules,
        )
    }

    /// For the calls that take no `O_PATH` descriptor.
    pub fn path(&self) -> String {
        descriptor_path(&self.file)
    }

    /// Opening anything else could block, or reach a device of the host's.
    pub fn is_ordinary(&self) -> bool {
        matches!(self.kind, S_IFREG | S_IFDIR)
    }

    pub fn open(&self, flags: OFlags) -> Result<OwnedFd> {
        if !self.is_ordinary() {
            return Err(Errno::PERM);
        }
        let open = || openat(CWD, self.path(), flags | OFlags::CLOEXEC, Mode::empty());
        if flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::TRUNC) {
            self.change(open)
        } else {
            open()
        }
    }

    /// Every change to a share goes through here. The guest's kernel has checked its own user's permissions, and its
    /// root may write where the mode says no; so the host's user, if it is the owner, gives itself leave for a moment.
    pub fn change<T>(&self, change: impl Fn() -> Result<T>) -> Result<T> {
        if self.rules.read_only {
            return Err(Errno::ROFS);
        }
        match change() {
            Err(Errno::ACCESS) => {}
            outcome => return outcome,
        }
        let kept = if self.kind == S_IFDIR {
            S_ISGID | 0o1777
        } else {
            0o777
        };
        let (file, mode) = (
            self.open(OFlags::RDONLY)?,
            Mode::from_raw_mode(fstat(&self.file)?.st_mode & kept),
        );
        if mode.contains(Mode::WUSR) || fchmod(&file, mode | Mode::WUSR).is_err() {
            return Err(Errno::ACCESS);
        }
        let outcome = change();
        fchmod(&file, mode).and(outcome)
    }

    pub fn look(&self) -> Result<(Stat, Guise)> {
        let status = fstat(&self.file)?;
        let stored = self
            .is_ordinary()
            .then(|| read_guise(|text| getxattr(self.path(), ATTRIBUTE, text)))
            .flatten();
        let guise = match stored
            .filter(|stored| (stored.kind() == S_IFDIR) == (self.kind == S_IFDIR))
        {
            Some(stored)
                if self.rules.is_volume || stored.host_mode(false) == status.st_mode & !S_ISGID =>
            {
                stored
            }
            // The user has changed the mode since, on the host.
            Some(stored) => Guise {
                mode: stored.kind() | status.st_mode & !S_IFMT,
                ..stored
            },
            None => Guise {
                mode: status.st_mode,
                device: status.st_rdev.try_into().unwrap_or(0),
                owner: None,
            },
        };
        Ok((status, guise))
    }

    pub fn set_guise(&self, guise: Guise) -> Result<()> {
        if self.kind == S_IFLNK {
            // A real link has no mode, and nowhere to keep an owner.
            return self.change(|| Ok(()));
        }
        let (file, before) = (self.open(OFlags::RDONLY)?, fstat(&self.file)?.st_mode);
        let inherited = if self.kind == S_IFDIR {
            before & guise.mode & S_ISGID
        } else {
            0
        };
        let mode = guise.host_mode(self.rules.is_volume) | inherited;
        self.change(|| {
            if guise.owner.is_some() || guise.mode != mode {
                return fsetxattr(
                    &file,
                    ATTRIBUTE,
                    guise.to_string().as_bytes(),
                    XattrFlags::empty(),
                );
            }
            match fremovexattr(&file, ATTRIBUTE) {
                Err(Errno::NODATA | Errno::NOTSUP) => Ok(()),
                outcome => outcome,
            }
        })?;
        if mode == before {
            Ok(())
        } else {
            fchmod(&file, Mode::from_raw_mode(mode))
        }
    }

    pub fn drop_privileges(&self) -> Result<()> {
        let (_, guise) = self.look()?;
        if guise.without_privileges() == guise {
            Ok(())
        } else {
            self.set_guise(guise.without_privileges())
        }
    }

    pub fn has_privileges_on_the_host(&self) -> Result<bool> {
        Ok(fstat(&self.file)?.st_mode & (S_ISUID | S_ISGID) != 0)
    }

    pub fn link_target(&self) -> Result<Vec<u8>> {
        if self.kind == S_IFLNK {
            return Ok(readlinkat(&self.file, "", Vec::new())?.into_bytes());
        }
        let mut target = vec![0; libc::PATH_MAX as usize - 1];
        let length = pread(self.open(OFlags::RDONLY)?, &mut target[..], 0)?;
        target.truncate(length);
        Ok(target)
    }
}
