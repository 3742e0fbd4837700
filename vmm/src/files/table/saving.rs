//! Saves the table of nodes, and fills that of a new server from it.

use std::collections::HashMap;
use std::rc::{Rc, Weak};

use libc::S_IFDIR;

use super::{CacheState, Key, KnownNode, NodeTable};
use crate::files::node::Node;
use crate::files::saved::{SavedNode, SavedTable};

impl NodeTable {
    /// Returns the id of a node that the guest knows.
    pub fn nodeid_of(&mut self, node: &Node) -> Option<u64> {
        let key = Key::new(self.fids.of(node), node.id);
        let (nodeid, _) = self
            .with_key(key)
            .find(|(_, known)| known.share == node.share)?;
        Some(nodeid)
    }

    pub fn save(&self) -> SavedTable {
        let save = |(nodeid, known): (&u64, &KnownNode)| SavedNode {
            nodeid: *nodeid,
            share: known.share,
            host_kind: known.host_kind,
            id: known.id,
            fid: known.fid,
            nlookup: known.nlookup,
            names: known
                .names
                .iter()
                .map(|link| (link.parent, (*link.name).to_owned()))
                .collect(),
            is_marked: known.cache.is_marked,
        };
        let mut nodes: Vec<_> = self.nodes.iter().map(save).collect();
        nodes.sort_unstable_by_key(|node| node.nodeid);
        SavedTable {
            shares: self.shares.iter().map(|root| root.id).collect(),
            nodes,
            last_nodeid: self.last_nodeid,
            is_guest_caching: self.is_guest_caching,
        }
    }

    /// Returns the number that a saved device has now. That of a share may have changed, as after a reboot.
    pub fn present_device(&self, saved: &SavedTable, device: u64) -> u64 {
        let mut shares = saved.shares.iter().zip(&self.shares);
        shares
            .find(|(then, _)| then.device == device)
            .map_or(device, |(_, now)| now.id.device)
    }

    /// Fills an empty table, and watches what the saved one did.
    pub fn restore(&mut self, saved: &SavedTable) {
        self.is_guest_caching = saved.is_guest_caching;
        self.last_nodeid = saved.last_nodeid;
        let share_count = self.shares.len();
        let nodes = || {
            saved
                .nodes
                .iter()
                .filter(move |node| node.share < share_count)
        };
        for node in nodes() {
            self.insert_saved(saved, node);
        }
        for node in nodes() {
            for (parent, name) in &node.names {
                self.link(*parent, name, node.nodeid);
            }
        }
        // Whether a node is cached goes by its directory, so the tree is walked from the top.
        let was_marked: HashMap<_, _> = nodes().map(|node| (node.nodeid, node.is_marked)).collect();
        let tops = nodes().filter(|node| node.names.is_empty());
        let mut pending: Vec<_> = tops.map(|node| (node.nodeid, None)).collect();
        while let Some((nodeid, parent)) = pending.pop() {
            self.watch_again(nodeid, parent, was_marked.get(&nodeid) == Some(&true));
            if let Some(known) = self.get(nodeid).filter(|known| known.host_kind == S_IFDIR) {
                pending.extend(known.children.values().map(|child| (*child, Some(nodeid))));
            }
        }
    }

    fn insert_saved(&mut self, table: &SavedTable, saved: &SavedNode) {
        let mut known = KnownNode {
            share: saved.share,
            host_kind: saved.host_kind,
            id: saved.id,
            cache: CacheState::default(),
            fid: saved.fid,
            nlookup: saved.nlookup,
            names: Vec::new(),
            children: HashMap::new(),
            open: Weak::new(),
            pinned: None,
        };
        known.id.device = self.present_device(table, saved.id.device);
        // The guest's mounts rest on the shares' roots, so each stands for whatever its share is now.
        if saved.names.is_empty() && table.shares.get(saved.share) == Some(&saved.id) {
            let root = self.shares[saved.share].clone();
            (known.id, known.fid) = (root.id, self.fids.of(&root));
            (known.open, known.pinned) = (Rc::downgrade(&root), Some(root));
        }
        let aliases = self
            .nodeids
            .entry(Key::new(known.fid, known.id))
            .or_default();
        self.has_aliases |= !aliases.is_empty();
        aliases.push(saved.nodeid);
        self.nodes.insert(saved.nodeid, known);
    }

    /// Gives a node the mark that it had, and opens one that could not be found again later. A node whose file has gone
    /// stays closed, and gives `ESTALE`.
    fn watch_again(&mut self, nodeid: u64, parent: Option<u64>, was_marked: bool) {
        self.inherit_caching(nodeid, parent);
        if (was_marked || !self.can_reopen(nodeid))
            && let Ok(node) = self.open(nodeid)
        {
            if was_marked {
                self.mark(nodeid, &node);
            }
            self.update_pin(nodeid);
        }
    }
}
