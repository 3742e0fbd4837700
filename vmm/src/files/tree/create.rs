//! Creates files of every type. Each is made on the host as far as the host allows, and then given whatever else the
//! guest should see.

use std::ffi::CStr;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use libc::{S_IFDIR, S_IFLNK, S_IFMT, S_ISGID};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, mkdirat, openat, symlinkat, unlinkat};
use rustix::io::{Errno, Result};
use tracing::{debug, warn};

use super::{Location, Tree};
use crate::descriptor_path;
use crate::files::link_owners::NamedLink;
use crate::files::node::Node;
use crate::files::stat_override::{Owner, StatOverride};
use crate::files::wire::EntryOut;

/// A file that the guest wants to create, as the guest should see it.
#[derive(Clone, Copy)]
pub struct NewFile {
    /// The type and the permissions.
    pub mode: u32,
    /// The device number, for a device node.
    pub device: u32,
    pub owner: Owner,
}

impl NewFile {
    fn to_override(self) -> StatOverride {
        StatOverride {
            mode: self.mode,
            device: self.device,
            owner: None,
        }
    }

    fn host_mode(self, parent: &Node) -> Mode {
        Mode::from_raw_mode(self.to_override().host_mode(parent.rules))
    }
}

impl Tree {
    /// Applies a setgid directory's rule: it passes on its group, and to directories that bit too.
    fn inherit_group(&self, parent: &Node, mut new: NewFile) -> Result<NewFile> {
        let (stat, visible) = parent.look()?;
        if visible.mode & S_ISGID != 0 {
            new.owner.gid = visible
                .owner
                .unwrap_or(self.default_owner(parent, &stat))
                .gid;
            if new.mode & S_IFMT == S_IFDIR {
                new.mode |= S_ISGID;
            }
        }
        Ok(new)
    }

    /// Stores what the guest should see of a new file and the host's file does not show. Returns the owner, if that is
    /// not the default one.
    fn store_override(&self, node: &Node, new: NewFile) -> Result<Option<Owner>> {
        let (stat, found) = node.look()?;
        let owner = Some(new.owner).filter(|owner| *owner != self.default_owner(node, &stat));
        let wanted = StatOverride {
            owner,
            ..new.to_override()
        };
        if wanted != found && node.host_kind != S_IFLNK {
            match node.set_override(wanted) {
                // In a bind on a file system without extended attributes, another owner or mode is better than no file.
                Err(Errno::NOTSUP) if wanted.kind() == found.kind() && !node.rules.is_volume => {
                    debug!("a bind's file system cannot store the owner or the mode of a new file");
                }
                outcome => outcome?,
            }
        }
        Ok(owner)
    }

    /// Creates a file of any type. `make` creates it on the host from its directory, name and host's mode.
    fn create_with<T>(
        &mut self,
        location: Location,
        new: NewFile,
        make: impl Fn(&Node, &CStr, Mode) -> Result<T>,
    ) -> Result<(EntryOut, T)> {
        let name = location.name.as_c_str();
        let parent = self.table.open(location.parent)?;
        let new = self.inherit_group(&parent, new)?;
        let made = parent.with_write_access(|| make(&parent, name, new.host_mode(&parent)))?;
        let node = Rc::new(parent.child(location.name)?);
        let owner = self.store_override(&node, new).inspect_err(|_| {
            let flags = if node.is_directory() {
                AtFlags::REMOVEDIR
            } else {
                AtFlags::empty()
            };
            if let Err(error) = parent.with_write_access(|| unlinkat(&parent.file, name, flags)) {
                warn!(?name, %error, "could not remove a half-created file");
            }
        })?;
        if node.host_kind == S_IFLNK {
            self.link_owners.set(
                NamedLink {
                    directory: &parent,
                    name,
                    id: node.id,
                },
                owner,
            );
        }
        Ok((self.add_reference(&node, Some(location))?, made))
    }

    /// Creates a regular file on the host that holds `content`, and returns it opened with `flags`. The guest may see
    /// it as any type but a directory.
    pub fn create_file(
        &mut self,
        location: Location,
        new: NewFile,
        flags: OFlags,
        content: &[u8],
    ) -> Result<(EntryOut, OwnedFd)> {
        if matches!(new.mode & S_IFMT, 0 | S_IFDIR) {
            return Err(Errno::INVAL);
        }
        let flags = flags | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        self.create_with(location, new, |parent, name, mode| {
            let file = openat(&parent.file, name, flags, mode)?;
            if !content.is_empty() && rustix::io::write(&file, content) != Ok(content.len()) {
                unlinkat(&parent.file, name, AtFlags::empty())?;
                return Err(Errno::NOSPC);
            }
            Ok(file)
        })
    }

    /// Creates a file that has no name yet, on the file system of `parent`, and returns it also opened with `flags`.
    pub(super) fn create_unnamed(
        &self,
        parent: &Node,
        new: NewFile,
        flags: OFlags,
    ) -> Result<(Node, OwnedFd)> {
        let new = self.inherit_group(parent, new)?;
        let flags = flags | OFlags::TMPFILE | OFlags::CLOEXEC;
        let file = parent
            .with_write_access(|| openat(&parent.file, c".", flags, new.host_mode(parent)))?;
        // A duplicate would keep the file open for writing for as long as the guest knows it.
        let path_only = openat(
            CWD,
            descriptor_path(&file),
            OFlags::PATH | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        let node = Node::new(path_only, parent.share, parent.rules)?;
        self.store_override(&node, new)?;
        Ok((node, file))
    }

    /// Serves `FUSE_TMPFILE`.
    pub fn tmpfile(
        &mut self,
        parent: u64,
        new: NewFile,
        flags: OFlags,
    ) -> Result<(EntryOut, OwnedFd)> {
        let parent = self.table.open(parent)?;
        let (node, file) = self.create_unnamed(&parent, new, flags)?;
        Ok((self.add_reference(&Rc::new(node), None)?, file))
    }

    /// Serves `FUSE_MKDIR`.
    pub fn mkdir(&mut self, location: Location, new: NewFile) -> Result<EntryOut> {
        let (entry, ()) = self.create_with(location, new, |parent, name, mode| {
            mkdirat(&parent.file, name, mode)
        })?;
        Ok(entry)
    }

    /// Serves `FUSE_SYMLINK`. A bind gets a real link, which the host's programs can use. A volume gets a regular file
    /// that holds the target, which can have attributes of its own.
    pub fn symlink(&mut self, location: Location, new: NewFile, target: &CStr) -> Result<EntryOut> {
        if self.table.open(location.parent)?.rules.is_volume {
            let (entry, _file) =
                self.create_file(location, new, OFlags::WRONLY, target.to_bytes())?;
            return Ok(entry);
        }
        let (entry, ()) = self.create_with(location, new, |parent, name, _| {
            symlinkat(target, &parent.file, name)
        })?;
        Ok(entry)
    }
}
