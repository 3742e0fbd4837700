//! The directory tree that the guest sees, and the operations on its names and attributes. Its root is virtual, and has
//! the shares as its entries.

mod attributes;
mod create;
mod listing;
mod rename;

use std::rc::Rc;

use rustix::io::{Errno, Result};

pub use self::create::NewFile;
pub use self::listing::ListingKind;
use super::link_owners::LinkOwners;
use super::node::Node;
use super::stat_override::Owner;
use super::table::NodeTable;
use super::watch::Watcher;
use super::wire::*;
use super::{ServerNumber, Share};

/// The shares, and the nodes in them that the guest has looked up.
pub struct Tree {
    pub number: ServerNumber,
    /// The root of each share.
    pub shares: Vec<Rc<Node>>,
    pub table: NodeTable,
    /// The owner that the guest sees for the host user's files in a bind. Init sets it to the container's user.
    pub container_user: Owner,
    /// The uid that the server runs as.
    pub host_user: u32,
    link_owners: LinkOwners,
    /// The host's devices that files have been seen on, in that order.
    pub devices: Vec<u64>,
}

/// A name in a directory.
#[derive(Clone, Copy)]
pub struct Location<'a> {
    /// The directory's node id.
    pub parent: u64,
    pub name: Name<'a>,
}

impl Tree {
    /// Creates a tree in which the guest knows only the root. It keeps up to `max_recent` descriptors to save time.
    pub fn new(
        number: ServerNumber,
        shares: Vec<Share>,
        watcher: Watcher,
        max_recent: usize,
        host_user: u32,
    ) -> Result<Self> {
        let mut roots = Vec::new();
        for (index, share) in shares.into_iter().enumerate() {
            roots.push(Rc::new(Node::new(share.root.into(), index, share.rules)?));
        }
        Ok(Self {
            number,
            table: NodeTable::new(number, &roots, watcher, max_recent),
            shares: roots,
            container_user: Owner::ROOT,
            host_user,
            link_owners: LinkOwners::default(),
            devices: Vec::new(),
        })
    }

    /// Returns how long the guest may keep a node's attributes, or a directory's entries.
    fn timeout(&self, nodeid: u64) -> u64 {
        if self.table.is_cacheable(nodeid) {
            FOREVER
        } else {
            0
        }
    }

    /// Gives the guest one more reference to `node`, which was found at `location` or has no name.
    fn add_reference(&mut self, node: &Rc<Node>, location: Option<Location>) -> Result<EntryOut> {
        let found_at = location.map(|location| (location.parent, location.name.as_c_str()));
        let nodeid = self.table.add_reference(node, found_at);
        let AttrOut {
            attr, attr_valid, ..
        } = self
            .describe(nodeid, node)
            .inspect_err(|_| self.table.forget(nodeid, 1))?;
        // The guest keeps a node for as long as it keeps a name of it, and one that cannot be reopened costs a descriptor.
        let is_kept = self.table.can_reopen(nodeid);
        Ok(EntryOut {
            nodeid,
            entry_valid: location
                .filter(|_| is_kept)
                .map_or(0, |location| self.timeout(location.parent)),
            attr_valid,
            attr,
            ..EntryOut::default()
        })
    }

    /// Serves `FUSE_LOOKUP`. A name that the guest may remember to be missing gets the node id zero.
    pub fn lookup(&mut self, location: Location) -> Result<EntryOut> {
        if location.parent == FUSE_ROOT_ID {
            let root = self.share_named(location.name).ok_or(Errno::NOENT)?;
            return self.add_reference(&root, None);
        }
        match self.table.open(location.parent)?.child(location.name) {
            Err(Errno::NOENT) if self.table.is_cacheable(location.parent) => Ok(EntryOut {
                entry_valid: FOREVER,
                ..EntryOut::default()
            }),
            found => self.add_reference(&Rc::new(found?), Some(location)),
        }
    }

    fn share_named(&self, name: Name) -> Option<Rc<Node>> {
        let index: usize = name.as_c_str().to_str().ok()?.parse().ok()?;
        self.shares.get(index).cloned()
    }
}
