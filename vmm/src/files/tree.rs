//! The directory tree that the guest sees: the table of nodes that it knows by FUSE node id, and the operations on
//! their names and attributes. Its root is virtual, and has the shares as its entries.

use std::collections::HashMap;
use std::ffi::CStr;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use libc::{S_IFDIR, S_IFLNK, S_IFMT, S_IFREG, S_ISGID};
use rustix::fs::{
    AtFlags, CWD, Mode, OFlags, RenameFlags, Stat, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT,
    fstatvfs, ftruncate, linkat, mkdirat, openat, renameat_with, symlinkat, unlinkat, utimensat,
};
use rustix::io::{Errno, Result};
use tracing::{debug, warn};

use super::Share;
use super::node::{FileId, Node};
use super::stat_override::{Owner, StatOverride};
use super::wire::*;

/// The guest's inode numbers have the index of the host's device from this bit up.
const DEVICE_INDEX_SHIFT: u32 = 48;

/// The shares, and the nodes in them that the guest has looked up.
pub struct Tree {
    /// The root of each share.
    pub shares: Vec<Rc<Node>>,
    /// The owner that the guest sees for the host user's files in a bind. Init sets it to the container's user.
    pub container_user: Owner,
    /// The uid that the server runs as.
    host_user: u32,
    /// The nodes by their ids, which are never reused.
    nodes: HashMap<u64, KnownNode>,
    nodeids: HashMap<NodeKey, u64>,
    last_nodeid: u64,
    /// The host's devices that files have been seen on, in that order.
    devices: Vec<u64>,
}

struct KnownNode {
    node: Rc<Node>,
    /// The number of references that the guest has: one for each entry that it was sent, until it forgets them.
    nlookup: u64,
}

/// Identifies a node. A file that is in two shares is two nodes, each under its own share's rules.
#[derive(PartialEq, Eq, Hash)]
struct NodeKey {
    share: usize,
    id: FileId,
}

impl NodeKey {
    fn of(node: &Node) -> Self {
        Self {
            share: node.share,
            id: node.id,
        }
    }
}

/// A name in a directory.
#[derive(Clone, Copy)]
pub struct Location<'a> {
    /// The directory's node id.
    pub parent: u64,
    pub name: Name<'a>,
}

/// A file that the guest wants to create, as the guest should see it.
pub struct NewFile<'a> {
    pub location: Location<'a>,
    /// The type and the permissions.
    pub mode: u32,
    /// The device number, for a device node.
    pub device: u32,
    pub owner: Owner,
}

fn saturate(number: u64) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}

impl Tree {
    /// Creates a tree in which the guest knows only the root.
    pub fn new(shares: Vec<Share>, host_user: u32) -> Result<Self> {
        let mut roots = Vec::new();
        for (index, share) in shares.into_iter().enumerate() {
            roots.push(Rc::new(Node::new(share.root.into(), index, share.rules)?));
        }
        Ok(Self {
            shares: roots,
            container_user: Owner::ROOT,
            host_user,
            nodes: HashMap::new(),
            nodeids: HashMap::new(),
            last_nodeid: FUSE_ROOT_ID,
            devices: Vec::new(),
        })
    }

    /// Returns a node. The root is no file of the host's, so whatever needs a node fails on it with `EPERM`.
    pub fn node(&self, nodeid: u64) -> Result<Rc<Node>> {
        match self.nodes.get(&nodeid) {
            Some(known) => Ok(known.node.clone()),
            None if nodeid == FUSE_ROOT_ID => Err(Errno::PERM),
            None => Err(Errno::STALE),
        }
    }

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
        id.inode ^ (index as u64) << DEVICE_INDEX_SHIFT
    }

    /// Returns the owner that the guest sees for a file whose override names none.
    fn default_owner(&self, node: &Node, stat: &Stat) -> Owner {
        if stat.st_uid != self.host_user {
            Owner {
                uid: stat.st_uid,
                gid: stat.st_gid,
            }
        } else if node.rules.is_volume {
            Owner::ROOT
        } else {
            self.container_user
        }
    }

    /// Returns a node's current attributes, as the guest sees them.
    fn attributes_of(&mut self, node: &Node) -> Result<Attr> {
        let (stat, visible) = node.look()?;
        let owner = visible.owner.unwrap_or(self.default_owner(node, &stat));
        Ok(Attr {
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
            flags: 0,
        })
    }

    /// Serves `FUSE_GETATTR`.
    pub fn getattr(&mut self, nodeid: u64) -> Result<Attr> {
        if nodeid == FUSE_ROOT_ID {
            return Ok(Attr {
                ino: FUSE_ROOT_ID,
                mode: S_IFDIR | 0o755,
                nlink: 2,
                ..Attr::default()
            });
        }
        self.attributes_of(&*self.node(nodeid)?)
    }

    /// Gives the guest one more reference to `node`, under the id that it already has for that file or else a new one.
    fn add_reference(&mut self, node: Rc<Node>) -> Result<EntryOut> {
        let attr = self.attributes_of(&node)?;
        let nodeid = *self.nodeids.entry(NodeKey::of(&node)).or_insert_with(|| {
            self.last_nodeid += 1;
            self.last_nodeid
        });
        let known = self
            .nodes
            .entry(nodeid)
            .or_insert(KnownNode { node, nlookup: 0 });
        known.nlookup += 1;
        Ok(EntryOut {
            nodeid,
            attr,
            ..EntryOut::default()
        })
    }

    /// Serves `FUSE_LOOKUP`.
    pub fn lookup(&mut self, location: Location) -> Result<EntryOut> {
        let node = if location.parent == FUSE_ROOT_ID {
            self.share_named(location.name).ok_or(Errno::NOENT)?
        } else {
            Rc::new(self.node(location.parent)?.child(location.name)?)
        };
        self.add_reference(node)
    }

    fn share_named(&self, name: Name) -> Option<Rc<Node>> {
        let index: usize = name.as_c_str().to_str().ok()?.parse().ok()?;
        self.shares.get(index).cloned()
    }

    /// Serves `FUSE_FORGET`: drops `nlookup` references, and the node with the last.
    pub fn forget(&mut self, nodeid: u64, nlookup: u64) {
        let Some(known) = self.nodes.get_mut(&nodeid) else {
            return;
        };
        known.nlookup = known.nlookup.saturating_sub(nlookup);
        if known.nlookup == 0 {
            self.nodeids.remove(&NodeKey::of(&known.node));
            self.nodes.remove(&nodeid);
        }
    }

    /// Creates a file of any type. `make` creates it on the host from its directory, name and host's mode, and this
    /// then stores whatever else the guest should see.
    fn create_with<T>(
        &mut self,
        new: &NewFile,
        make: impl Fn(&Node, &CStr, Mode) -> Result<T>,
    ) -> Result<(EntryOut, T)> {
        let Location {
            parent: parent_id,
            name,
        } = new.location;
        let parent = self.node(parent_id)?;
        let parent_attr = self.attributes_of(&parent)?;
        let mut owner = new.owner;
        let mut wanted = StatOverride {
            mode: new.mode,
            device: new.device,
            owner: None,
        };
        // A setgid directory passes on its group, and to directories that bit too.
        if parent_attr.mode & S_ISGID != 0 {
            owner.gid = parent_attr.gid;
            if wanted.kind() == S_IFDIR {
                wanted.mode |= S_ISGID;
            }
        }

        let host_mode = Mode::from_raw_mode(wanted.host_mode(parent.rules));
        let made = parent.with_write_access(|| make(&parent, name.as_c_str(), host_mode))?;
        let node = parent.child(name)?;
        let (stat, found) = node.look()?;
        if owner != self.default_owner(&node, &stat) {
            wanted.owner = Some(owner);
        }
        if wanted != found {
            match node.set_override(wanted) {
                Ok(()) => {}
                // In a bind on a file system without extended attributes, another owner or mode is better than no file.
                Err(Errno::NOTSUP) if wanted.kind() == found.kind() && !node.rules.is_volume => {
                    debug!("a bind's file system cannot store the owner or the mode of a new file");
                }
                Err(error) => {
                    self.undo_create(new);
                    return Err(error);
                }
            }
        }
        Ok((self.add_reference(Rc::new(node))?, made))
    }

    /// Removes a file that was created on the host but could not be given its override.
    fn undo_create(&self, new: &NewFile) {
        let flags = if new.mode & S_IFMT == S_IFDIR {
            AtFlags::REMOVEDIR
        } else {
            AtFlags::empty()
        };
        if let Err(error) = self.unlink(new.location, flags) {
            warn!(name = ?new.location.name.as_c_str(), %error, "could not remove a half-created file");
        }
    }

    /// Creates a regular file on the host that holds `content`, and returns it opened with `flags`. The guest may see
    /// it as any type but a directory.
    pub fn create_file(
        &mut self,
        new: &NewFile,
        flags: OFlags,
        content: &[u8],
    ) -> Result<(EntryOut, OwnedFd)> {
        if matches!(new.mode & S_IFMT, 0 | S_IFDIR) {
            return Err(Errno::INVAL);
        }
        let flags = flags | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        self.create_with(new, |parent, name, mode| {
            let file = openat(&parent.file, name, flags, mode)?;
            if !content.is_empty() && rustix::io::write(&file, content) != Ok(content.len()) {
                unlinkat(&parent.file, name, AtFlags::empty())?;
                return Err(Errno::NOSPC);
            }
            Ok(file)
        })
    }

    /// Serves `FUSE_MKDIR`.
    pub fn mkdir(&mut self, new: &NewFile) -> Result<EntryOut> {
        let (entry, ()) =
            self.create_with(new, |parent, name, mode| mkdirat(&parent.file, name, mode))?;
        Ok(entry)
    }

    /// Serves `FUSE_SYMLINK`. A bind gets a real link, which the host's programs can use. A volume gets a regular file
    /// that holds the target, because a real link cannot have the attribute that stores an owner.
    pub fn symlink(&mut self, new: &NewFile, target: &CStr) -> Result<EntryOut> {
        if self.node(new.location.parent)?.rules.is_volume {
            let (entry, _file) = self.create_file(new, OFlags::WRONLY, target.to_bytes())?;
            return Ok(entry);
        }
        let (entry, ()) =
            self.create_with(new, |parent, name, _| symlinkat(target, &parent.file, name))?;
        Ok(entry)
    }

    /// Serves `FUSE_UNLINK` or, with `AtFlags::REMOVEDIR`, `FUSE_RMDIR`.
    pub fn unlink(&self, location: Location, flags: AtFlags) -> Result<()> {
        let parent = self.node(location.parent)?;
        parent.with_write_access(|| unlinkat(&parent.file, location.name.as_c_str(), flags))
    }

    /// Returns two nodes, or `EXDEV` if they are in different shares, whose rules may differ.
    fn nodes_in_one_share(&self, first: u64, second: u64) -> Result<(Rc<Node>, Rc<Node>)> {
        let first = self.node(first)?;
        let second = self.node(second)?;
        if first.share != second.share {
            return Err(Errno::XDEV);
        }
        Ok((first, second))
    }

    /// Serves `FUSE_RENAME` and `FUSE_RENAME2`.
    pub fn rename(&self, old: Location, new: Location, flags: u32) -> Result<()> {
        let (old_parent, new_parent) = self.nodes_in_one_share(old.parent, new.parent)?;
        let flags = RenameFlags::from_bits_retain(flags);
        // The only other flag, `RENAME_WHITEOUT`, would leave a device node on the host.
        if !(RenameFlags::NOREPLACE | RenameFlags::EXCHANGE).contains(flags) {
            return Err(Errno::INVAL);
        }
        let rename = || {
            renameat_with(
                &old_parent.file,
                old.name.as_c_str(),
                &new_parent.file,
                new.name.as_c_str(),
                flags,
            )
        };
        old_parent.with_write_access(|| new_parent.with_write_access(rename))
    }

    /// Serves `FUSE_LINK`. A file that is a special one, setuid or setgid on the host gets no further name.
    pub fn link(&mut self, nodeid: u64, new: Location) -> Result<EntryOut> {
        let (node, parent) = self.nodes_in_one_share(nodeid, new.parent)?;
        if !matches!(node.host_kind, S_IFREG | S_IFLNK) || node.is_suidgid_on_host()? {
            return Err(Errno::PERM);
        }
        // The link that is followed is the one in `/proc`, which leads to the node itself.
        parent.with_write_access(|| {
            linkat(
                CWD,
                node.proc_path(),
                &parent.file,
                new.name.as_c_str(),
                AtFlags::SYMLINK_FOLLOW,
            )
        })?;
        self.add_reference(node)
    }

    /// Serves `FUSE_SETATTR`, and returns the attributes after the change.
    pub fn setattr(&mut self, nodeid: u64, request: &SetattrIn) -> Result<Attr> {
        let node = self.node(nodeid)?;
        self.set_mode_and_owner(&node, request)?;
        if request.has(FATTR_SIZE) {
            ftruncate(node.open(OFlags::WRONLY)?, request.size)?;
        }
        if request.has(FATTR_ATIME | FATTR_MTIME) {
            let times = requested_times(request);
            node.with_write_access(|| utimensat(CWD, node.proc_path(), &times, AtFlags::empty()))?;
        }
        self.attributes_of(&node)
    }

    fn set_mode_and_owner(&self, node: &Node, request: &SetattrIn) -> Result<()> {
        let (stat, before) = node.look()?;
        let mut wanted = before;
        if request.has(FATTR_KILL_SUIDGID) {
            wanted = wanted.without_suidgid();
        }
        if request.has(FATTR_MODE) {
            wanted.mode = wanted.kind() | request.mode & !S_IFMT;
        }
        if request.has(FATTR_UID | FATTR_GID) {
            let default_owner = self.default_owner(node, &stat);
            let mut owner = wanted.owner.unwrap_or(default_owner);
            if request.has(FATTR_UID) {
                owner.uid = request.uid;
            }
            if request.has(FATTR_GID) {
                owner.gid = request.gid;
            }
            wanted.owner = (owner != default_owner).then_some(owner);
        }
        if wanted != before {
            node.set_override(wanted)?;
        }
        Ok(())
    }

    /// Serves `FUSE_STATFS`, with the figures of the host's file system that the node is on.
    pub fn statfs(&self, nodeid: u64) -> Result<Kstatfs> {
        if nodeid == FUSE_ROOT_ID {
            return Ok(Kstatfs::default());
        }
        let host = fstatvfs(&self.node(nodeid)?.file)?;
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
