//! Reads and changes the attributes of nodes, and decides whom the guest sees as their owner.

use std::os::fd::OwnedFd;

use libc::{S_IFDIR, S_IFLNK, S_IFMT};
use rustix::fs::{OFlags, Stat, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT, fstatvfs, ftruncate};
use rustix::io::{Errno, Result};

use super::Tree;
use crate::files::link_owners::NamedLink;
use crate::files::node::{FileId, Node};
use crate::files::stat_override::{Owner, StatOverride};
use crate::files::wire::*;
use crate::files::xattrs;

/// The guest's inode numbers have the index of the host's device from this bit up.
const DEVICE_INDEX_SHIFT: u32 = 48;
/// They have the server's index from this bit up.
const SERVER_INDEX_SHIFT: u32 = 58;

fn saturate(number: u64) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}

impl Attr {
    /// Returns the attributes of a server's root, which is no file of the host's.
    pub fn of_root() -> Self {
        Self {
            ino: FUSE_ROOT_ID,
            mode: S_IFDIR | 0o755,
            nlink: 2,
            ..Self::default()
        }
    }
}

impl Tree {
    /// Returns the inode number that the guest sees for a file. The guest sees a single device, so files on different
    /// devices of the host's must not get the same number.
    pub fn guest_inode(&mut self, id: FileId) -> u64 {
        let index = match self.devices.iter().position(|device| *device == id.device) {
            Some(index) => index,
            None => {
                self.devices.push(id.device);
                self.devices.len() - 1
            }
        };
        let server = u64::from(self.number.index()) << SERVER_INDEX_SHIFT;
        id.inode ^ (index as u64) << DEVICE_INDEX_SHIFT ^ server
    }

    /// Returns the owner that the guest's kernel shows as the container's user, and to a process with the host user's
    /// uid as that process.
    fn host_user_owner(&self) -> Owner {
        let id = HOSTCACHE_HOST_USER_ID - self.number.index();
        Owner { uid: id, gid: id }
    }

    fn is_host_users_in_bind(&self, node: &Node, stat: &Stat) -> bool {
        stat.st_uid == self.host_user && !node.rules.is_volume
    }

    /// Returns the owner that the guest sees for a file whose override names none.
    pub(super) fn default_owner(&self, node: &Node, stat: &Stat) -> Owner {
        if self.is_host_users_in_bind(node, stat) {
            self.container_user
        } else if stat.st_uid == self.host_user {
            Owner::ROOT
        } else {
            Owner {
                uid: stat.st_uid,
                gid: stat.st_gid,
            }
        }
    }

    /// Does what [`Node::look`] does, and also finds the owner of a real symbolic link.
    pub(super) fn look(&mut self, nodeid: u64, node: &Node) -> Result<(Stat, StatOverride)> {
        let (stat, mut visible) = node.look()?;
        if node.host_kind == S_IFLNK
            && let Some(link) = self.table.first_name(nodeid)
        {
            let directory = self.table.open(link.parent)?;
            visible.owner = self.link_owners.get(NamedLink {
                directory: &directory,
                name: &link.name,
                id: node.id,
            });
        }
        Ok((stat, visible))
    }

    /// Returns a node's current attributes as the guest sees them, and how long it may keep them.
    pub(super) fn describe(&mut self, nodeid: u64, node: &Node) -> Result<AttrOut> {
        let (mut stat, mut visible) = self.look(nodeid, node)?;
        if self.table.note_link_count(nodeid, node, stat.st_nlink) {
            (stat, visible) = self.look(nodeid, node)?;
        }
        let owner = match visible.owner {
            Some(owner) => owner,
            None if self.table.is_guest_caching && self.is_host_users_in_bind(node, &stat) => {
                self.host_user_owner()
            }
            None => self.default_owner(node, &stat),
        };
        let attr_valid = self.timeout(nodeid);
        let attr = Attr {
            ino: self.guest_inode(node.id),
            size: stat.st_size.cast_unsigned(),
            blocks: stat.st_blocks.cast_unsigned(),
            atime: stat.st_atime,
            mtime: stat.st_mtime,
            ctime: stat.st_ctime,
            atimensec: saturate(stat.st_atime_nsec),
            mtimensec: saturate(stat.st_mtime_nsec),
            ctimensec: saturate(stat.st_ctime_nsec),
            mode: visible.mode,
            nlink: saturate(stat.st_nlink),
            uid: owner.uid,
            gid: owner.gid,
            rdev: visible.device,
            blksize: saturate(stat.st_blksize.cast_unsigned()),
            flags: if attr_valid != 0 && xattrs::has_none(node) {
                FUSE_ATTR_NO_XATTRS
            } else {
                0
            },
        };
        Ok(AttrOut {
            attr_valid,
            attr,
            ..AttrOut::default()
        })
    }

    /// Serves `FUSE_GETATTR`.
    pub fn getattr(&mut self, nodeid: u64) -> Result<AttrOut> {
        if nodeid == FUSE_ROOT_ID {
            return Ok(AttrOut {
                attr: Attr::of_root(),
                ..AttrOut::default()
            });
        }
        let node = self.table.open(nodeid)?;
        self.describe(nodeid, &node)
    }

    /// Serves `FUSE_SETATTR`, and returns the attributes after the change. `file` is the open file that the request
    /// names, if it names one.
    pub fn setattr(
        &mut self,
        nodeid: u64,
        caller: Owner,
        request: &SetattrIn,
        file: Option<&OwnedFd>,
    ) -> Result<AttrOut> {
        let node = self.table.open(nodeid)?;
        if request.has(FATTR_MODE | FATTR_UID | FATTR_GID | FATTR_KILL_SUIDGID) {
            self.set_mode_and_owner(nodeid, &node, caller, request)?;
        }
        if request.has(FATTR_SIZE) {
            match file {
                Some(file) => ftruncate(file, request.size)?,
                // The jail allows no truncate(2), which Landlock governs only from Linux 6.2 on.
                None => ftruncate(node.open(OFlags::WRONLY)?, request.size)?,
            }
        }
        if request.has(FATTR_ATIME | FATTR_MTIME) {
            node.set_times(&requested_times(request))?;
        }
        self.describe(nodeid, &node)
    }

    fn set_mode_and_owner(
        &mut self,
        nodeid: u64,
        node: &Node,
        caller: Owner,
        request: &SetattrIn,
    ) -> Result<()> {
        let (stat, before) = self.look(nodeid, node)?;
        let mut wanted = before;
        if request.has(FATTR_KILL_SUIDGID) {
            wanted = wanted.without_suidgid();
        }
        if request.has(FATTR_MODE) {
            wanted.mode = wanted.kind() | request.mode & !S_IFMT;
        }
        let default_owner = self.default_owner(node, &stat);
        let is_callers = self.is_host_users_in_bind(node, &stat)
            && caller.uid == self.host_user
            && caller.uid != default_owner.uid;
        // A setuid bit is for the owner that the caller sees, and must not lend it the container's user.
        let sets_id_bit = request.has(FATTR_MODE) && wanted != wanted.without_suidgid();
        if request.has(FATTR_UID | FATTR_GID) || (is_callers && sets_id_bit) {
            // The half of the owner that is not given stays as the caller sees it.
            let mut owner = wanted
                .owner
                .unwrap_or(if is_callers { caller } else { default_owner });
            if request.has(FATTR_UID) {
                owner.uid = request.uid;
            }
            if request.has(FATTR_GID) {
                owner.gid = request.gid;
            }
            wanted.owner = (owner != default_owner).then_some(owner);
        }
        if wanted == before {
            return if request.has(FATTR_MODE | FATTR_UID | FATTR_GID) {
                node.touch_ctime(&stat)
            } else {
                Ok(())
            };
        }
        match node.host_kind {
            S_IFLNK => self.set_link_owner(nodeid, node, &stat, wanted.owner),
            _ => node.set_override(wanted),
        }
    }

    fn set_link_owner(
        &mut self,
        nodeid: u64,
        node: &Node,
        stat: &Stat,
        owner: Option<Owner>,
    ) -> Result<()> {
        let link = self.table.first_name(nodeid).ok_or(Errno::STALE)?;
        let directory = self.table.open(link.parent)?;
        node.check_writable()?;
        self.link_owners.set(
            NamedLink {
                directory: &directory,
                name: &link.name,
                id: node.id,
            },
            owner,
        );
        // This is also the event by which other containers learn of the new owner.
        node.touch_ctime(stat)
    }

    /// Serves `FUSE_STATFS`, with the figures of the host's file system that the node is on.
    pub fn statfs(&mut self, nodeid: u64) -> Result<Kstatfs> {
        if nodeid == FUSE_ROOT_ID {
            return Ok(Kstatfs::default());
        }
        let host = fstatvfs(&self.table.open(nodeid)?.file)?;
        Ok(Kstatfs {
            blocks: host.f_blocks,
            bfree: host.f_bfree,
            bavail: host.f_bavail,
            files: host.f_files,
            ffree: host.f_ffree,
            bsize: saturate(host.f_bsize),
            namelen: saturate(host.f_namemax),
            frsize: saturate(host.f_frsize),
            ..Kstatfs::default()
        })
    }
}

/// Returns the times of a `FUSE_SETATTR` as utimensat(2) takes them.
fn requested_times(request: &SetattrIn) -> Timestamps {
    let time = |set_flag, now_flag, tv_sec, nanoseconds: u32| {
        let tv_nsec = if !request.has(set_flag) {
            UTIME_OMIT
        } else if request.has(now_flag) {
            UTIME_NOW
        } else {
            nanoseconds.into()
        };
        Timespec { tv_sec, tv_nsec }
    };
    Timestamps {
        last_access: time(
            FATTR_ATIME,
            FATTR_ATIME_NOW,
            request.atime,
            request.atimensec,
        ),
        last_modification: time(
            FATTR_MTIME,
            FATTR_MTIME_NOW,
            request.mtime,
            request.mtimensec,
        ),
    }
}
