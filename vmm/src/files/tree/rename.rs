//! Adds, moves and removes the names of files that exist.

use std::rc::Rc;

use libc::{S_IFCHR, S_IFLNK, S_IFREG};
use rustix::fs::{AtFlags, CWD, OFlags, RenameFlags, linkat, renameat_with, unlinkat};
use rustix::io::{Errno, Result};

use super::{Location, NewFile, Tree};
use crate::files::link_owners::NamedLink;
use crate::files::node::Node;
use crate::files::stat_override::Owner;
use crate::files::wire::{EntryOut, Name};

/// The known node at a name that is about to change. Holding it open lets the table keep it if it loses its last name,
/// since the guest may still be using it.
struct Occupant {
    nodeid: u64,
    node: Rc<Node>,
    /// The owner of a real symbolic link, which is stored by its name.
    link_owner: Option<Owner>,
}

fn add_name(node: &Node, parent: &Node, name: Name) -> Result<()> {
    // The link that is followed is the one in `/proc`, which leads to the node itself.
    parent.with_write_access(|| {
        linkat(
            CWD,
            node.proc_path(),
            &parent.file,
            name.as_c_str(),
            AtFlags::SYMLINK_FOLLOW,
        )
    })
}

impl Tree {
    /// Returns two nodes, or `EXDEV` if they are in different shares, whose rules may differ.
    fn nodes_in_one_share(&mut self, first: u64, second: u64) -> Result<(Rc<Node>, Rc<Node>)> {
        let first = self.table.open(first)?;
        let second = self.table.open(second)?;
        if first.share != second.share {
            return Err(Errno::XDEV);
        }
        Ok((first, second))
    }

    fn occupant(&mut self, directory: &Node, location: Location) -> Option<Occupant> {
        let name = location.name.as_c_str();
        let nodeid = self.table.child(location.parent, name)?;
        let node = self.table.open(nodeid).ok()?;
        let link = NamedLink {
            directory,
            name,
            id: node.id,
        };
        let link_owner = (node.host_kind == S_IFLNK)
            .then(|| self.link_owners.get(link))
            .flatten();
        Some(Occupant {
            nodeid,
            node,
            link_owner,
        })
    }

    /// Removes the stored owner of a link that has left `location`.
    fn clear_link_owner(&mut self, directory: &Node, location: Location, left: Option<&Occupant>) {
        if let Some(left) = left.filter(|left| left.link_owner.is_some()) {
            self.link_owners.set(
                NamedLink {
                    directory,
                    name: location.name.as_c_str(),
                    id: left.node.id,
                },
                None,
            );
        }
    }

    /// Records that `location` now leads to `arrived`, or to no known node.
    fn set_occupant(&mut self, directory: &Node, location: Location, arrived: Option<&Occupant>) {
        let name = location.name.as_c_str();
        let Some(arrived) = arrived else {
            return self.table.unlink(location.parent, name);
        };
        self.table.link(location.parent, name, arrived.nodeid);
        if arrived.node.host_kind == S_IFLNK {
            self.link_owners.set(
                NamedLink {
                    directory,
                    name,
                    id: arrived.node.id,
                },
                arrived.link_owner,
            );
        }
    }

    /// Serves `FUSE_UNLINK` or, with `AtFlags::REMOVEDIR`, `FUSE_RMDIR`.
    pub fn unlink(&mut self, location: Location, flags: AtFlags) -> Result<()> {
        let parent = self.table.open(location.parent)?;
        let removed = self.occupant(&parent, location);
        parent.with_write_access(|| unlinkat(&parent.file, location.name.as_c_str(), flags))?;
        self.clear_link_owner(&parent, location, removed.as_ref());
        self.set_occupant(&parent, location, None);
        Ok(())
    }

    /// Serves `FUSE_RENAME` and `FUSE_RENAME2`.
    pub fn rename(
        &mut self,
        old: Location,
        new: Location,
        flags: u32,
        caller: Owner,
    ) -> Result<()> {
        let (old_parent, new_parent) = self.nodes_in_one_share(old.parent, new.parent)?;
        let flags = RenameFlags::from_bits_retain(flags);
        if !(RenameFlags::NOREPLACE | RenameFlags::EXCHANGE | RenameFlags::WHITEOUT).contains(flags)
        {
            return Err(Errno::INVAL);
        }
        // The host's own whiteout would be a real device node. Ours is made first, so that a full disk changes nothing.
        let whiteout = NewFile {
            mode: S_IFCHR,
            device: 0,
            owner: caller,
        };
        let whiteout = flags
            .contains(RenameFlags::WHITEOUT)
            .then(|| self.create_unnamed(&old_parent, whiteout, OFlags::WRONLY))
            .transpose()?;
        let moved = self.occupant(&old_parent, old);
        let replaced = self.occupant(&new_parent, new);
        let rename = || {
            let flags = flags - RenameFlags::WHITEOUT;
            renameat_with(
                &old_parent.file,
                old.name.as_c_str(),
                &new_parent.file,
                new.name.as_c_str(),
                flags,
            )
        };
        old_parent.with_write_access(|| new_parent.with_write_access(rename))?;

        self.clear_link_owner(&old_parent, old, moved.as_ref());
        self.clear_link_owner(&new_parent, new, replaced.as_ref());
        self.set_occupant(&new_parent, new, moved.as_ref());
        self.set_occupant(
            &old_parent,
            old,
            replaced
                .as_ref()
                .filter(|_| flags.contains(RenameFlags::EXCHANGE)),
        );
        match whiteout {
            Some((node, _file)) => add_name(&node, &old_parent, old.name),
            None => Ok(()),
        }
    }

    /// Serves `FUSE_LINK`. A file that is a special one, setuid or setgid on the host gets no further name.
    pub fn link(&mut self, nodeid: u64, new: Location) -> Result<EntryOut> {
        let (node, parent) = self.nodes_in_one_share(nodeid, new.parent)?;
        if !matches!(node.host_kind, S_IFREG | S_IFLNK) || node.is_suidgid_on_host()? {
            return Err(Errno::PERM);
        }
        let (_, visible) = self.look(nodeid, &node)?;
        add_name(&node, &parent, new.name)?;
        self.set_occupant(
            &parent,
            new,
            Some(&Occupant {
                nodeid,
                node: node.clone(),
                link_owner: visible.owner,
            }),
        );
        self.add_reference(&node, Some(new))
    }
}
