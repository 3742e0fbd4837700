//! The owners of real symbolic links, as the guest sees them.
//!
//! Linux allows no `user` attribute on a link, so its owner is kept in an attribute of its directory. A directory has
//! little room for those. What does not fit is kept in memory, for as long as the container runs.

use std::collections::HashMap;
use std::ffi::CStr;

use rustix::fs::{OFlags, XattrFlags, fremovexattr, fsetxattr, getxattr, listxattr};
use rustix::io::{Errno, Result};

use super::node::{FileId, Node};
use super::stat_override::Owner;

/// The link's name follows this in the name of the attribute, whose value is `UID GID`. Binds store it, so the format
/// is fixed.
const XATTR_PREFIX: &[u8] = b"user.bulkhead.link.";
/// No owner is stored once the names of a directory's attributes are this long. ext4 has one block for all of them,
/// which must keep room for the directory's own owner.
const MAX_NAMES_LENGTH: usize = 1024;
/// More than the longest text of an owner.
const MAX_OWNER_LENGTH: usize = 32;

/// A symbolic link, by one of its names.
#[derive(Clone, Copy)]
pub struct NamedLink<'a> {
    pub directory: &'a Node,
    pub name: &'a CStr,
    pub id: FileId,
}

impl NamedLink<'_> {
    fn xattr_name(self) -> Vec<u8> {
        [XATTR_PREFIX, self.name.to_bytes()].concat()
    }

    fn stored_owner(self) -> Option<Owner> {
        let mut text = [0; MAX_OWNER_LENGTH];
        let length = getxattr(self.directory.proc_path(), self.xattr_name(), &mut text[..]).ok()?;
        Owner::parse(str::from_utf8(&text[..length]).ok()?)
    }

    fn store_owner(self, owner: Option<Owner>) -> Result<()> {
        let stored = self.stored_owner();
        if stored == owner {
            return Ok(());
        }
        if stored.is_none()
            && listxattr(self.directory.proc_path(), &mut [0_u8; 0])? > MAX_NAMES_LENGTH
        {
            return Err(Errno::NOSPC);
        }
        let file = self.directory.open(OFlags::RDONLY)?;
        self.directory.with_write_access(|| match owner {
            Some(owner) => fsetxattr(
                &file,
                self.xattr_name(),
                owner.to_string().as_bytes(),
                XattrFlags::empty(),
            ),
            None => fremovexattr(&file, self.xattr_name()),
        })
    }
}

/// The owners that no directory could store.
#[derive(Default)]
pub struct LinkOwners {
    unstored: HashMap<FileId, Owner>,
}

impl LinkOwners {
    /// Returns a link's owner, or `None` if it has its share's default one.
    pub fn get(&self, link: NamedLink) -> Option<Owner> {
        self.unstored
            .get(&link.id)
            .copied()
            .or_else(|| link.stored_owner())
    }

    /// Sets a link's owner. `None` gives it the default one, and is also for a name that no longer leads to the link.
    pub fn set(&mut self, link: NamedLink, owner: Option<Owner>) {
        self.unstored.remove(&link.id);
        if let Err(error) = link.store_owner(owner) {
            tracing::debug!(%error, "could not store the owner of a symbolic link");
            self.unstored.extend(owner.map(|owner| (link.id, owner)));
        }
    }
}
