//! The nodes that the guest knows, by FUSE node id.
//!
//! The guest may know far more files than the server may have descriptors. So each node remembers the names that it was
//! found by, and is opened again through one of them when it is needed. It must then be the same file, or the request
//! fails with `ESTALE`, upon which the guest looks up the path afresh.

mod caching;
mod saving;

use std::collections::HashMap;
use std::ffi::CStr;
use std::path::PathBuf;
use std::rc::{Rc, Weak};

use hashlink::LruCache;
use libc::S_IFDIR;
use rustix::io::{Errno, Result};

use self::caching::CacheState;
use self::caching::UncachedTrees;
use super::ServerNumber;
use super::node::{FileId, Node};
use super::watch::{Fid, Fids, Watcher};
use super::wire::{FUSE_ROOT_ID, Name};

/// A name of a node.
#[derive(Clone, PartialEq, Eq)]
pub struct Link {
    /// The directory's node id.
    pub parent: u64,
    pub name: Rc<CStr>,
}

/// A file that the guest knows, or a directory above one.
pub struct KnownNode {
    /// A file that is in two shares is two nodes, each under its own share's rules.
    pub share: usize,
    /// The file's type on the host, as one of `S_IF*`.
    pub host_kind: u32,
    pub id: FileId,
    pub cache: CacheState,
    fid: Option<Fid>,
    /// The number of references that the guest has: one for each entry that it was sent, until it forgets them.
    nlookup: u64,
    /// The node's names. A directory has at most one.
    names: Vec<Link>,
    /// The nodes that have a name in this directory.
    children: HashMap<Rc<CStr>, u64>,
    /// The open node, for as long as anything holds it.
    open: Weak<Node>,
    /// Holds a node that could not be found again: it has no name, or one that may change unnoticed.
    pinned: Option<Rc<Node>>,
}

/// What a node is found by when a lookup or an event names its file.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key {
    Fid(Fid),
    /// For a file that has no [`Fid`]. It is pinned, so its inode number cannot pass to another file.
    Inode(FileId),
}

impl Key {
    fn new(fid: Option<Fid>, id: FileId) -> Self {
        fid.map_or(Self::Inode(id), Self::Fid)
    }
}

/// All the known nodes, and the watches that let the guest cache them.
pub struct NodeTable {
    pub watcher: Watcher,
    pub fids: Fids,
    /// Whether the guest's kernel takes reports of changes. If not, nothing is watched or cached.
    pub is_guest_caching: bool,
    /// The nodes by their ids, which are never reused.
    nodes: HashMap<u64, KnownNode>,
    nodeids: HashMap<Key, Vec<u64>>,
    last_nodeid: u64,
    /// Whether some file has been seen through two shares.
    has_aliases: bool,
    /// The nodes that were used last, which are kept open.
    recent: LruCache<u64, Rc<Node>>,
    /// The root of each share.
    shares: Vec<Rc<Node>>,
    uncached: UncachedTrees,
}

impl NodeTable {
    /// Creates an empty table, which keeps up to `max_recent` nodes open that it could do without.
    pub fn new(
        server: ServerNumber,
        shares: &[Rc<Node>],
        watcher: Watcher,
        max_recent: usize,
    ) -> Self {
        Self {
            watcher,
            fids: Fids::default(),
            is_guest_caching: false,
            nodes: HashMap::new(),
            nodeids: HashMap::new(),
            last_nodeid: server.root_nodeid(),
            has_aliases: false,
            recent: LruCache::new(max_recent),
            shares: shares.to_vec(),
            uncached: UncachedTrees::new(shares),
        }
    }

    /// Returns what is known of a node.
    pub fn get(&self, nodeid: u64) -> Option<&KnownNode> {
        self.nodes.get(&nodeid)
    }

    /// Returns the node that a name in a directory is known to lead to.
    pub fn child(&self, parent: u64, name: &CStr) -> Option<u64> {
        self.get(parent)?.children.get(name).copied()
    }

    /// Returns one of a node's names.
    pub fn first_name(&self, nodeid: u64) -> Option<Link> {
        self.get(nodeid)?.names.first().cloned()
    }

    fn with_key(&self, key: Key) -> impl Iterator<Item = (u64, &KnownNode)> {
        let nodeids = self.nodeids.get(&key).into_iter().flatten();
        nodeids.filter_map(|nodeid| Some((*nodeid, self.get(*nodeid)?)))
    }

    /// Returns the node that a file is in a share.
    pub fn find(&self, share: usize, fid: Fid) -> Option<u64> {
        let (nodeid, _) = self
            .with_key(Key::Fid(fid))
            .find(|(_, known)| known.share == share)?;
        Some(nodeid)
    }

    /// Returns the shares in which any of these files is known.
    pub fn shares_with(&self, fids: impl Iterator<Item = Fid>) -> Vec<usize> {
        let nodes = fids.flat_map(|fid| self.with_key(Key::Fid(fid)));
        let mut shares: Vec<_> = nodes.map(|(_, known)| known.share).collect();
        shares.sort_unstable();
        shares.dedup();
        shares
    }

    /// Returns whether some file has been seen through two shares.
    pub fn has_aliases(&self) -> bool {
        self.has_aliases
    }

    /// Gives the guest one more reference to `node`, under the id that it already has for that file or else a new one.
    /// `found_at` is the directory and the name that led to it, if there are any.
    pub fn add_reference(&mut self, node: &Rc<Node>, found_at: Option<(u64, &CStr)>) -> u64 {
        let fid = self.fids.of(node);
        let key = Key::new(fid, node.id);
        let is_same = |known: &KnownNode| known.share == node.share && known.id == node.id;
        let existing = self.with_key(key).find(|(_, known)| is_same(known));
        let nodeid = existing.map(|(nodeid, _)| nodeid).unwrap_or_else(|| {
            self.last_nodeid += 1;
            let aliases = self
                .nodeids
                .entry(key)
                .or_insert_with(|| Vec::with_capacity(1));
            self.has_aliases |= !aliases.is_empty();
            aliases.push(self.last_nodeid);
            self.last_nodeid
        });
        let known = self.nodes.entry(nodeid).or_insert_with(|| KnownNode {
            share: node.share,
            host_kind: node.host_kind,
            id: node.id,
            cache: CacheState::default(),
            fid,
            nlookup: 0,
            names: Vec::new(),
            children: HashMap::new(),
            open: Weak::new(),
            pinned: None,
        });
        known.nlookup += 1;
        if known.open.strong_count() == 0 {
            self.keep_open(nodeid, node);
        }
        match found_at {
            Some((parent, name)) => self.link(parent, name, nodeid),
            None => self.update_pin(nodeid),
        }
        self.start_caching(nodeid, node, found_at.map(|(parent, _)| parent));
        nodeid
    }

    /// Serves `FUSE_FORGET`: drops `nlookup` references, and the node with the last.
    pub fn forget(&mut self, nodeid: u64, nlookup: u64) {
        if let Some(known) = self.nodes.get_mut(&nodeid) {
            known.nlookup = known.nlookup.saturating_sub(nlookup);
            self.remove_if_unused(nodeid);
        }
    }

    /// Removes a node that neither the guest nor a child needs, and then likewise the directories above it.
    fn remove_if_unused(&mut self, nodeid: u64) {
        let mut candidates = vec![nodeid];
        while let Some(nodeid) = candidates.pop() {
            if !self
                .get(nodeid)
                .is_some_and(|known| known.nlookup == 0 && known.children.is_empty())
            {
                continue;
            }
            self.stop_watching(nodeid);
            self.recent.remove(&nodeid);
            let Some(known) = self.nodes.remove(&nodeid) else {
                continue;
            };
            let key = Key::new(known.fid, known.id);
            let aliases = self.nodeids.entry(key).or_default();
            aliases.retain(|alias| *alias != nodeid);
            if aliases.is_empty() {
                self.nodeids.remove(&key);
            }
            for link in known.names {
                if let Some(parent) = self.nodes.get_mut(&link.parent) {
                    parent.children.remove(&link.name);
                    candidates.push(link.parent);
                }
            }
        }
    }

    /// Records that a name leads to a node, and no longer to any other.
    pub fn link(&mut self, parent: u64, name: &CStr, nodeid: u64) {
        if self.child(parent, name) == Some(nodeid) || !self.nodes.contains_key(&nodeid) {
            return;
        }
        let link = Link {
            parent,
            name: name.into(),
        };
        let Some(directory) = self.nodes.get_mut(&parent) else {
            return;
        };
        if let Some(replaced) = directory.children.insert(link.name.clone(), nodeid) {
            self.remove_name(replaced, parent, name);
        }
        let Some(known) = self.nodes.get_mut(&nodeid) else {
            return;
        };
        let old_name = known
            .names
            .first()
            .filter(|_| known.host_kind == S_IFDIR)
            .cloned();
        // Nearly every node has one name, and a vector's first growth is to four.
        known
            .names
            .reserve_exact(usize::from(known.names.is_empty()));
        known.names.push(link);
        if let Some(old) = old_name {
            self.unlink(old.parent, &old.name);
        }
        self.update_pin(nodeid);
    }

    /// Records that a name leads to no known node. If that leaves a node with no name, it stays usable only if it is
    /// open now.
    pub fn unlink(&mut self, parent: u64, name: &CStr) {
        if let Some(nodeid) = self
            .nodes
            .get_mut(&parent)
            .and_then(|directory| directory.children.remove(name))
        {
            self.remove_name(nodeid, parent, name);
            self.remove_if_unused(parent);
        }
    }

    fn remove_name(&mut self, nodeid: u64, parent: u64, name: &CStr) {
        if let Some(known) = self.nodes.get_mut(&nodeid) {
            known
                .names
                .retain(|link| link.parent != parent || *link.name != *name);
            self.update_pin(nodeid);
        }
    }

    /// Returns whether a node has a name in a watched directory, so that the table hears when that name changes.
    fn has_watched_name(&self, known: &KnownNode) -> bool {
        let is_watched = |link: &Link| {
            self.get(link.parent)
                .is_some_and(|parent| parent.cache.is_marked)
        };
        known.names.iter().any(is_watched)
    }

    /// Returns whether the table can close a node, because it could find and recognize the file again.
    pub fn can_reopen(&self, nodeid: u64) -> bool {
        self.get(nodeid)
            .is_some_and(|known| known.fid.is_some() && self.has_watched_name(known))
    }

    /// Returns whether the table holds a node open, because it could not find the file again.
    pub fn is_pinned(&self, nodeid: u64) -> bool {
        self.get(nodeid).is_some_and(|known| known.pinned.is_some())
    }

    fn update_pin(&mut self, nodeid: u64) {
        let can_reopen = self.can_reopen(nodeid);
        if let Some(known) = self.nodes.get_mut(&nodeid) {
            known.pinned = known.open.upgrade().filter(|_| !can_reopen);
        }
    }

    fn keep_open(&mut self, nodeid: u64, node: &Rc<Node>) {
        if let Some(known) = self.nodes.get_mut(&nodeid) {
            known.open = Rc::downgrade(node);
        }
        // A descriptor on a file system that is mounted below the share would keep the host from unmounting it.
        if self.shares[node.share].id.device == node.id.device {
            self.recent.insert(nodeid, node.clone());
        }
    }

    /// Returns a node, open. The root is no file of the host's, so whatever needs a node fails on it with `EPERM`.
    pub fn open(&mut self, nodeid: u64) -> Result<Rc<Node>> {
        if nodeid == FUSE_ROOT_ID {
            return Err(Errno::PERM);
        }
        let known = self.get(nodeid).ok_or(Errno::STALE)?;
        if let Some(node) = known.open.upgrade() {
            self.keep_open(nodeid, &node);
            return Ok(node);
        }
        let mut outcome = Err(Errno::STALE);
        for link in known.names.clone() {
            outcome = self
                .open_directory(link.parent)
                .and_then(|parent| self.reopen(nodeid, &parent, &link.name));
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    /// Returns where a node is now, from the root of its share, if it can be opened and is still in there.
    pub fn path_in_share(&mut self, nodeid: u64) -> Option<PathBuf> {
        let node = self.open(nodeid).ok()?;
        let root = self.shares[node.share].path().ok()?;
        Some(node.path().ok()?.strip_prefix(root).ok()?.to_owned())
    }

    /// Opens a directory from the nearest one above it that is open.
    fn open_directory(&mut self, mut nodeid: u64) -> Result<Rc<Node>> {
        let mut closed = Vec::new();
        let mut directory = loop {
            let known = self.get(nodeid).ok_or(Errno::STALE)?;
            if let Some(node) = known.open.upgrade() {
                break node;
            }
            // Names that are out of date can form a loop.
            let link = known
                .names
                .first()
                .filter(|_| closed.len() < self.nodes.len())
                .ok_or(Errno::STALE)?;
            closed.push((nodeid, link.name.clone()));
            nodeid = link.parent;
        };
        for (nodeid, name) in closed.into_iter().rev() {
            directory = self.reopen(nodeid, &directory, &name)?;
        }
        Ok(directory)
    }

    fn reopen(&mut self, nodeid: u64, parent: &Node, name: &CStr) -> Result<Rc<Node>> {
        let node = match parent.child(Name::new(name).ok_or(Errno::STALE)?) {
            Err(Errno::NOENT) => return Err(Errno::STALE),
            outcome => Rc::new(outcome?),
        };
        let fid = self.fids.of(&node);
        if !self
            .get(nodeid)
            .is_some_and(|known| known.id == node.id && known.fid == fid)
        {
            return Err(Errno::STALE);
        }
        self.keep_open(nodeid, &node);
        self.update_pin(nodeid);
        Ok(node)
    }
}
