//! The type, mode and owner that a guest sees for a file, where the host's file cannot or must not have them.
//!
//! The file server is unprivileged, so it cannot give a file away or make a device node, and it must never leave a
//! setuid file on the host. It keeps such metadata in an extended attribute of an ordinary file or directory.

use std::fmt;
use std::str::FromStr;

use libc::{
    S_IFDIR, S_IFMT, S_IFREG, S_IRUSR, S_ISGID, S_ISUID, S_ISVTX, S_IWUSR, S_IXGRP, S_IXUSR,
};

use super::Rules;

/// The extended attribute that holds a [`StatOverride`], as `MODE DEVICE [UID GID]` with the mode in octal. Volumes
/// store it, so the format is fixed.
pub const OVERRIDE_XATTR: &str = "user.bulkhead.stat";
/// The read, write and execute bits of a mode.
pub const ACCESSPERMS: u32 = 0o777;

/// A file's user and group, as the guest sees them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
}

impl Owner {
    /// The guest's superuser.
    pub const ROOT: Self = Self { uid: 0, gid: 0 };

    /// Parses `UID GID`.
    pub fn parse(text: &str) -> Option<Self> {
        let (uid, gid) = text.split_once(' ')?;
        Some(Self {
            uid: uid.parse().ok()?,
            gid: gid.parse().ok()?,
        })
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} {}", self.uid, self.gid)
    }
}

/// The fields of a file's `stat` that the guest may see differently from the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StatOverride {
    /// The file's type and permissions.
    pub mode: u32,
    /// The device number, for a device node.
    pub device: u32,
    /// The owner that the guest has set. With `None` the file has its share's default owner.
    pub owner: Option<Owner>,
}

impl StatOverride {
    /// Returns the file's type, as one of `S_IF*`.
    pub fn kind(self) -> u32 {
        self.mode & S_IFMT
    }

    /// Returns the mode that the file has on the host. Anything but a directory is a regular file there, and none is
    /// setuid or setgid. The server can always read it and, in a volume, write it.
    pub fn host_mode(self, rules: Rules) -> u32 {
        let writable = if rules.is_volume { S_IWUSR } else { 0 };
        match self.kind() {
            S_IFDIR => S_IFDIR | self.mode & (S_ISVTX | ACCESSPERMS) | S_IRUSR | S_IXUSR | writable,
            S_IFREG => S_IFREG | self.mode & ACCESSPERMS | S_IRUSR | writable,
            _ => S_IFREG | S_IRUSR | S_IWUSR,
        }
    }

    /// Clears the bits that Linux clears on a write or a change of owner: setuid, and setgid if the group may execute
    /// the file. A directory keeps both.
    pub fn without_suidgid(self) -> Self {
        if self.kind() == S_IFDIR {
            return self;
        }
        let setgid = if self.mode & S_IXGRP == 0 { 0 } else { S_ISGID };
        Self {
            mode: self.mode & !(S_ISUID | setgid),
            ..self
        }
    }
}

impl fmt::Display for StatOverride {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:o} {}", self.mode, self.device)?;
        if let Some(owner) = self.owner {
            write!(formatter, " {owner}")?;
        }
        Ok(())
    }
}

impl FromStr for StatOverride {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let mut fields = text.splitn(3, ' ');
        let mode = u32::from_str_radix(fields.next().ok_or(())?, 8).map_err(drop)?;
        let device = fields.next().ok_or(())?.parse().map_err(drop)?;
        let owner = match fields.next() {
            Some(owner) => Some(Owner::parse(owner).ok_or(())?),
            None => None,
        };
        Ok(Self {
            mode,
            device,
            owner,
        })
    }
}
