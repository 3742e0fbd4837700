//! Decides what the guest may cache, and sets the watches that make that safe.
//!
//! The rule is that the guest keeps only what an event would outdate:
//!
//! | What | Needs a mark on |
//! |---|---|
//! | A name, present or missing, and a listing | The directory |
//! | A file's attributes | Its directory or, if it has several links, the file |
//! | A file's data, from one open to the next | The file, since it can be given a link elsewhere at any time |
//!
//! A write through a shared mapping raises no event. So a file is not cached while another process may have it open for
//! writing.

use std::collections::HashSet;
use std::path::Path;
use std::rc::Rc;

use libc::{S_IFDIR, S_IFREG};
use rustix::fs::fstat;

use super::{Key, KnownNode, NodeTable};
use crate::files::node::{FileId, Node};
use crate::files::wire::{FOPEN_KEEP_CACHE, FOPEN_WATCHED};

/// What is known of a node for the sake of the guest's cache.
#[derive(Default)]
pub struct CacheState {
    /// Whether the node has a fanotify mark of its own.
    pub is_marked: bool,
    /// Whether someone else has deleted the file.
    pub is_deleted: bool,
    /// Whether it is in one of the [`UncachedTrees`].
    is_uncached: bool,
    /// Whether the file had several links when it was last looked at.
    has_other_links: bool,
    /// Whether the guest has opened the file since it was marked, and so holds no older data.
    was_opened: bool,
    /// How often other processes have the file open, as far as events tell.
    foreign_opens: u32,
}

/// The tops of the trees that are watched, for the sake of inotify, but never cached: shares that are `consistent`, and
/// what two shares have in common. A change through one of those must show through the other at once.
pub struct UncachedTrees(HashSet<(usize, FileId)>);

impl UncachedTrees {
    pub(super) fn new(shares: &[Rc<Node>]) -> Self {
        let paths: Vec<_> = shares.iter().map(|root| root.path().ok()).collect();
        let mut tops = HashSet::new();
        for (inner, inner_path) in shares.iter().zip(&paths) {
            if inner.rules.is_consistent {
                tops.insert((inner.share, inner.id));
            }
            for (outer, outer_path) in shares.iter().zip(&paths) {
                let (Some(inner_path), Some(outer_path)) = (inner_path, outer_path) else {
                    continue;
                };
                // A mount that is attached nowhere has the path of the root, but nothing else is below it.
                let is_nested = inner_path.starts_with(outer_path)
                    && (outer_path != Path::new("/") || inner.id.device == outer.id.device);
                let is_writable = !inner.rules.read_only || !outer.rules.read_only;
                if inner.share != outer.share && is_nested && is_writable {
                    tops.extend([(inner.share, inner.id), (outer.share, inner.id)]);
                }
            }
        }
        Self(tops)
    }
}

impl NodeTable {
    fn state_mut(&mut self, nodeid: u64) -> Option<&mut CacheState> {
        self.nodes.get_mut(&nodeid).map(|known| &mut known.cache)
    }

    /// Watches a node that has just been found in the directory `parent`, if it is a directory or has none. This must
    /// precede the look at it, or a change in between would be missed.
    pub(super) fn start_caching(&mut self, nodeid: u64, node: &Node, parent: Option<u64>) {
        self.inherit_caching(nodeid, parent);
        if node.is_directory() || parent.is_none() {
            self.mark(nodeid, node);
        }
    }

    /// Notes whether a node in the directory `parent` is in one of the [`UncachedTrees`].
    pub(super) fn inherit_caching(&mut self, nodeid: u64, parent: Option<u64>) {
        let is_top = |known: &KnownNode| self.uncached.0.contains(&(known.share, known.id));
        let is_uncached = self.get(nodeid).is_some_and(is_top)
            || parent
                .and_then(|parent| self.get(parent))
                .is_some_and(|parent| parent.cache.is_uncached);
        if let Some(state) = self.state_mut(nodeid) {
            state.is_uncached = is_uncached;
            state.is_deleted = false;
        }
    }

    /// Gives a node a mark of its own, and returns whether it has gained one.
    pub(super) fn mark(&mut self, nodeid: u64, node: &Node) -> bool {
        let Some(known) = self
            .nodes
            .get_mut(&nodeid)
            .filter(|known| !known.cache.is_marked)
        else {
            return false;
        };
        if !self.is_guest_caching {
            self.watcher
                .log_unwatched("the guest kernel was built without Bulkhead's patch");
        } else if known.fid.is_none() {
            self.watcher
                .log_unwatched("its file system may change with no event");
        } else {
            known.cache.is_marked = self.watcher.mark(node);
        }
        known.cache.is_marked
    }

    /// Removes the mark of a node that is about to be forgotten.
    pub(super) fn stop_watching(&mut self, nodeid: u64) {
        let Some(known) = self.get(nodeid).filter(|known| known.cache.is_marked) else {
            return;
        };
        let is_file = known.host_kind != S_IFDIR;
        let aliases = self.with_key(Key::new(known.fid, known.id));
        if aliases.filter(|(_, alias)| alias.cache.is_marked).count() == 1
            && let Ok(node) = self.open(nodeid)
        {
            self.watcher.unmark(&node);
        }
        if is_file {
            self.watcher.release_file_mark();
        }
    }

    /// Goes on watching a node that has been moved to a directory that is not watched, if the node is still open.
    pub fn mark_if_open(&mut self, nodeid: u64) {
        if let Ok(node) = self.open(nodeid) {
            self.mark(nodeid, &node);
        }
    }

    /// Records a file's link count. Returns whether the file has been marked for it, and must be looked at again.
    pub fn note_link_count(&mut self, nodeid: u64, node: &Node, count: u64) -> bool {
        let Some(state) = self.state_mut(nodeid).filter(|_| !node.is_directory()) else {
            return false;
        };
        state.has_other_links = count > 1;
        state.has_other_links && !state.is_uncached && self.mark(nodeid, node)
    }

    /// Returns whether the guest may keep a node's attributes, and a directory's entries.
    pub fn is_cacheable(&self, nodeid: u64) -> bool {
        self.get(nodeid).is_some_and(|known| {
            let state = &known.cache;
            let is_watched_by_parent = known.host_kind != S_IFDIR
                && known.fid.is_some()
                && !state.has_other_links
                && self.has_watched_name(known);
            (state.is_marked || is_watched_by_parent)
                && !state.is_uncached
                && state.foreign_opens == 0
        })
    }

    /// Watches a file that the guest is about to open, and returns the `FOPEN_*` flags that say what it may cache.
    pub fn prepare_open(&mut self, nodeid: u64, node: &Node) -> u32 {
        if node.host_kind != S_IFREG || self.get(nodeid).is_none_or(|known| known.cache.is_uncached)
        {
            return 0;
        }
        self.mark(nodeid, node);
        let Some(state) = self.state_mut(nodeid).filter(|state| state.is_marked) else {
            return 0;
        };
        // Events tell neither of an open before the mark, nor whether an open was for writing.
        if (!state.was_opened || state.foreign_opens > 0) && node.guest_writers.get() == 0 {
            state.foreign_opens = if node.is_open_for_writing() {
                state.foreign_opens.max(1)
            } else {
                0
            };
        }
        if state.foreign_opens > 0 {
            return 0;
        }
        if std::mem::replace(&mut state.was_opened, true) {
            FOPEN_WATCHED | FOPEN_KEEP_CACHE
        } else {
            FOPEN_WATCHED
        }
    }

    /// Records that another process has opened a file.
    pub fn note_foreign_open(&mut self, nodeid: u64) {
        if let Some(state) = self.state_mut(nodeid) {
            state.foreign_opens = state.foreign_opens.saturating_add(1);
        }
    }

    /// Records that another process has closed a file.
    pub fn note_foreign_close(&mut self, nodeid: u64) {
        if let Some(state) = self.state_mut(nodeid) {
            state.foreign_opens = state.foreign_opens.saturating_sub(1);
        }
    }

    /// Returns whether a node that someone else has unlinked has just lost its last link, and records that.
    pub fn note_if_deleted(&mut self, nodeid: u64) -> bool {
        let Some(known) = self
            .nodes
            .get_mut(&nodeid)
            .filter(|known| known.names.is_empty() && !known.cache.is_deleted)
        else {
            return false;
        };
        known.cache.is_deleted = match known.open.upgrade() {
            Some(node) => fstat(&node.file).is_ok_and(|stat| stat.st_nlink == 0),
            None => !known.cache.has_other_links,
        };
        known.cache.is_deleted
    }
}
