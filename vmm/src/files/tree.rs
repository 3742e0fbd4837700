//! The nodes that the guest knows by number, and what it can do to their names and attributes.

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

use super::Share;
use super::guise::{Guise, Owner};
use super::node::Node;
use super::wire::{Attributes, Entry, Name, ROOT, SetAttributes, Space, set};

struct Known {
    node: Rc<Node>,
    lookups: u64,
}

pub struct Tree {
    pub shares: Vec<Rc<Node>>,
    /// Whom the host user's files in a bind appear to belong to.
    pub container_user: Owner,
    host_user: u32,
    known: HashMap<u64, Known>,
    /// A file in two shares is two nodes, each under its share's rules.
    numbers: HashMap<(usize, (u64, u64)), u64>,
    last_number: u64,
    devices: Vec<u64>,
}

/// A file to make.
pub struct Creation<'a> {
    pub parent: u64,
    pub name: Name<'a>,
    pub mode: u32,
    pub device: u32,
    pub owner: Owner,
}

fn narrow(number: u64) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}

impl Tree {
    pub fn new(shares: Vec<Share>, host_user: u32) -> Result<Self> {
        let node = |(index, share): (usize, Share)| {
            Node::new(share.root.into(), index, share.rules).map(Rc::new)
        };
        Ok(Self {
            shares: shares
                .into_iter()
                .enumerate()
                .map(node)
                .collect::<Result<_>>()?,
            container_user: (0, 0),
            host_user,
            known: HashMap::new(),
            numbers: HashMap::new(),
            last_number: ROOT,
            devices: Vec::new(),
        })
    }

    /// The root, which only lists the shares, is no node and cannot be changed.
    pub fn node(&self, number: u64) -> Result<Rc<Node>> {
        let missing = if number == ROOT {
            Errno::PERM
        } else {
            Errno::STALE
        };
        self.known
            .get(&number)
            .map(|known| known.node.clone())
            .ok_or(missing)
    }

    /// The guest sees one device, so files from different ones of the host's must not get the same number.
    pub fn inode_number(&mut self, (device, inode): (u64, u64)) -> u64 {
        let index = self
            .devices
            .iter()
            .position(|known| *known == device)
            .unwrap_or_else(|| {
                self.devices.push(device);
                self.devices.len() - 1
            });
        inode ^ (index as u64) << 48
    }

    fn unclaimed_owner(&self, node: &Node, status: &Stat) -> Owner {
        match (status.st_uid == self.host_user, node.rules.is_volume) {
            (true, true) => (0, 0),
            (true, false) => self.container_user,
            (false, _) => (status.st_uid, status.st_gid),
        }
    }

    fn describe(&mut self, node: &Node) -> Result<Attributes> {
        let (status, guise) = node.look()?;
        let (uid, gid) = guise.owner.unwrap_or(self.unclaimed_owner(node, &status));
        Ok(Attributes {
            inode: self.inode_number(node.identity),
            size: status.st_size.cast_unsigned(),
            blocks: status.st_blocks.cast_unsigned(),
            seconds: [status.st_atime, status.st_mtime, status.st_ctime],
            nanoseconds: [
                status.st_atime_nsec,
                status.st_mtime_nsec,
                status.st_ctime_nsec,
            ]
            .map(narrow),
            mode: guise.mode,
            links: narrow(status.st_nlink),
            uid,
            gid,
            device: guise.device,
            block_size: narrow(status.st_blksize.cast_unsigned()),
            flags: 0,
        })
    }

    pub fn attributes(&mut self, number: u64) -> Result<Attributes> {
        if number == ROOT {
            return Ok(Attributes {
                inode: ROOT,
                mode: S_IFDIR | 0o755,
                links: 2,
                ..Attributes::default()
            });
        }
        self.describe(&*self.node(number)?)
    }

    fn introduce(&mut self, node: Rc<Node>) -> Result<Entry> {
        let attributes = self.describe(&node)?;
        let number = *self
            .numbers
            .entry((node.share, node.identity))
            .or_insert_with(|| {
                self.last_number += 1;
                self.last_number
            });
        self.known
            .entry(number)
            .or_insert(Known { node, lookups: 0 })
            .lookups += 1;
        Ok(Entry {
            node: number,
            attributes,
            ..Entry::default()
        })
    }

    pub fn look_up(&mut self, parent: u64, name: Name) -> Result<Entry> {
        let node = if parent == ROOT {
            let index = name
                .get()
                .to_str()
                .ok()
                .and_then(|digits| digits.parse::<usize>().ok());
            index
                .and_then(|index| self.shares.get(index))
                .ok_or(Errno::NOENT)?
                .clone()
        } else {
            Rc::new(self.node(parent)?.child(name)?)
        };
        self.introduce(node)
    }

    pub fn forget(&mut self, number: u64, lookups: u64) {
        let Some(known) = self.known.get_mut(&number) else {
            return;
        };
        known.lookups = known.lookups.saturating_sub(lookups);
        if known.lookups == 0 {
            self.numbers
                .remove(&(known.node.share, known.node.identity));
            self.known.remove(&number);
        }
    }

    /// Has `make` put a file there with the host's mode, and gives it the rest of what was asked for.
    fn create_with<T>(
        &mut self,
        creation: &Creation,
        make: impl Fn(&Node, &CStr, Mode) -> Result<T>,
    ) -> Result<(Entry, T)> {
        let (parent, above) = (
            self.node(creation.parent)?,
            self.attributes(creation.parent)?,
        );
        let (mut owner, mut guise) = (
            creation.owner,
            Guise {
                mode: creation.mode,
                device: creation.device,
                owner: None,
            },
        );
        if above.mode & S_ISGID != 0 {
            owner.1 = above.gid;
            guise.mode |= if guise.kind() == S_IFDIR { S_ISGID } else { 0 };
        }
        let host_mode = Mode::from_raw_mode(guise.host_mode(parent.rules.is_volume));
        let made = parent.change(|| make(&parent, creation.name.get(), host_mode))?;
        let node = parent.child(creation.name)?;
        let (status, found) = node.look()?;
        guise.owner = Some(owner).filter(|owner| *owner != self.unclaimed_owner(&node, &status));
        match if guise == found {
            Ok(())
        } else {
            node.set_guise(guise)
        } {
            // Where the host keeps no attributes, it is better to have the file with another owner than not at all.
            Err(Errno::NOTSUP) if guise.kind() == found.kind() && !node.rules.is_volume => {}
            Err(error) => {
                let _ = self.remove(creation.parent, creation.name, guise.kind() == S_IFDIR);
                return Err(error);
            }
            Ok(()) => {}
        }
        Ok((self.introduce(Rc::new(node))?, made))
    }

    /// Anything but a directory is a regular file on the host.
    pub fn create_file(
        &mut self,
        creation: &Creation,
        access: OFlags,
        content: &[u8],
    ) -> Result<(Entry, OwnedFd)> {
        if matches!(creation.mode & S_IFMT, 0 | S_IFDIR) {
            return Err(Errno::INVAL);
        }
        self.create_with(creation, |parent, name, mode| {
            let file = openat(
                &parent.file,
                name,
                access | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC,
                mode,
            )?;
            if !content.is_empty() && rustix::io::write(&file, content) != Ok(content.len()) {
                unlinkat(&parent.file, name, AtFlags::empty())?;
                return Err(Errno::NOSPC);
            }
            Ok(file)
        })
    }

    pub fn create_directory(&mut self, creation: &Creation) -> Result<Entry> {
        Ok(self
            .create_with(creation, |parent, name, mode| {
                mkdirat(&parent.file, name, mode)
            })?
            .0)
    }

    pub fn create_link(&mut self, creation: &Creation, target: &CStr) -> Result<Entry> {
        if self.node(creation.parent)?.rules.is_volume {
            return Ok(self
                .create_file(creation, OFlags::WRONLY, target.to_bytes())?
                .0);
        }
        Ok(self
            .create_with(creation, |parent, name, _| {
                symlinkat(target, &parent.file, name)
            })?
            .0)
    }

    pub fn remove(&self, parent: u64, name: Name, is_directory: bool) -> Result<()> {
        let (parent, flags) = (
            self.node(parent)?,
            if is_directory {
                AtFlags::REMOVEDIR
            } else {
                AtFlags::empty()
            },
        );
        parent.change(|| unlinkat(&parent.file, name.get(), flags))
    }

    fn in_one_share(&self, first: u64, second: u64) -> Result<(Rc<Node>, Rc<Node>)> {
        let (first, second) = (self.node(first)?, self.node(second)?);
        if first.share == second.share {
            Ok((first, second))
        } else {
            Err(Errno::XDEV)
        }
    }

    pub fn rename(&self, from: (u64, Name), to: (u64, Name), flags: u32) -> Result<()> {
        let (source, target) = self.in_one_share(from.0, to.0)?;
        let flags = RenameFlags::from_bits_retain(flags);
        // The third flag leaves a device node behind.
        if !(RenameFlags::NOREPLACE | RenameFlags::EXCHANGE).contains(flags) {
            return Err(Errno::INVAL);
        }
        source.change(|| {
            target.change(|| {
                renameat_with(&source.file, from.1.get(), &target.file, to.1.get(), flags)
            })
        })
    }

    pub fn link(&mut self, number: u64, parent: u64, name: Name) -> Result<Entry> {
        let (node, directory) = self.in_one_share(number, parent)?;
        if !matches!(node.kind, S_IFREG | S_IFLNK) || node.has_privileges_on_the_host()? {
            return Err(Errno::PERM);
        }
        directory.change(|| {
            linkat(
                CWD,
                node.path(),
                &directory.file,
                name.get(),
                AtFlags::SYMLINK_FOLLOW,
            )
        })?;
        self.introduce(node)
    }

    pub fn set_attributes(&mut self, number: u64, wanted: &SetAttributes) -> Result<Attributes> {
        let (node, has) = (self.node(number)?, |part: u32| wanted.valid & part != 0);
        let (status, before) = node.look()?;
        let (mut guise, unclaimed) = (before, self.unclaimed_owner(&node, &status));
        if has(set::KILL_SUIDGID) {
            guise = guise.without_privileges();
        }
        if has(set::MODE) {
            guise.mode = guise.kind() | wanted.mode & !S_IFMT;
        }
        if has(set::UID | set::GID) {
            let (uid, gid) = guise.owner.unwrap_or(unclaimed);
            let owner = (
                if has(set::UID) { wanted.uid } else { uid },
                if has(set::GID) { wanted.gid } else { gid },
            );
            guise.owner = Some(owner).filter(|owner| *owner != unclaimed);
        }
        if guise != before {
            node.set_guise(guise)?;
        }
        if has(set::SIZE) {
            ftruncate(node.open(OFlags::WRONLY)?, wanted.size)?;
        }
        if has(set::ATIME | set::MTIME) {
            let time = |index: usize, given, now| Timespec {
                tv_sec: wanted.seconds[index],
                tv_nsec: match (has(given), has(now)) {
                    (false, _) => UTIME_OMIT,
                    (true, true) => UTIME_NOW,
                    (true, false) => wanted.nanoseconds[index].into(),
                },
            };
            let times = Timestamps {
                last_access: time(0, set::ATIME, set::ATIME_NOW),
                last_modification: time(1, set::MTIME, set::MTIME_NOW),
            };
            node.change(|| utimensat(CWD, node.path(), &times, AtFlags::empty()))?;
        }
        self.describe(&node)
    }

    pub fn space(&self, number: u64) -> Result<Space> {
        if number == ROOT {
            return Ok(Space::default());
        }
        let found = fstatvfs(&self.node(number)?.file)?;
        Ok(Space {
            blocks: found.f_blocks,
            free_blocks: found.f_bfree,
            available_blocks: found.f_bavail,
            files: found.f_files,
            free_files: found.f_ffree,
            block_size: narrow(found.f_bsize),
            max_name: narrow(found.f_namemax),
            fragment_size: narrow(found.f_frsize),
            ..Space::default()
        })
    }
}
