//! What a guest takes a file to be, where the host's user cannot or should not make it so.

use std::fmt;
use std::str::FromStr;

use libc::{S_IFDIR, S_IFMT, S_IFREG, S_ISGID, S_ISUID, S_IXGRP};

/// Holds a [`Guise`] as `MODE DEVICE [UID GID]`, with the mode in octal. Volumes store it, so it must stay readable.
pub const ATTRIBUTE: &str = "user.bulkhead.stat";

pub type Owner = (u32, u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Guise {
    /// With the file's type.
    pub mode: u32,
    pub device: u32,
    /// `None` is whoever a file that nobody has claimed belongs to.
    pub owner: Option<Owner>,
}

impl Guise {
    pub fn kind(self) -> u32 {
        self.mode & S_IFMT
    }

    /// The mode that the file has on the host. It never has a setuid bit, and the server can always open it.
    pub fn host_mode(self, is_volume: bool) -> u32 {
        let writable = if is_volume { 0o200 } else { 0 };
        match self.kind() {
            S_IFDIR => S_IFDIR | self.mode & 0o1777 | 0o500 | writable,
            S_IFREG => S_IFREG | self.mode & 0o777 | 0o400 | writable,
            _ => S_IFREG | 0o600,
        }
    }

    /// As after a write or a change of owner.
    pub fn without_privileges(self) -> Self {
        let group = if self.mode & S_IXGRP == 0 { 0 } else { S_ISGID };
        let lost = if self.kind() == S_IFDIR {
            0
        } else {
            S_ISUID | group
        };
        Self {
            mode: self.mode & !lost,
            ..self
        }
    }
}

impl fmt::Display for Guise {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:o} {}", self.mode, self.device)?;
        self.owner
            .map_or(Ok(()), |(uid, gid)| write!(formatter, " {uid} {gid}"))
    }
}

pub fn parse_owner(text: &str) -> Option<Owner> {
    let (uid, gid) = text.split_once(' ')?;
    Some((uid.parse().ok()?, gid.parse().ok()?))
}

impl FromStr for Guise {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let mut fields = text.splitn(3, ' ');
        Ok(Self {
            mode: u32::from_str_radix(fields.next().ok_or(())?, 8).map_err(drop)?,
            device: fields.next().ok_or(())?.parse().map_err(drop)?,
            owner: fields
                .next()
                .map(|owner| parse_owner(owner).ok_or(()))
                .transpose()?,
        })
    }
}
