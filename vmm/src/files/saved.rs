//! What a file server must know to go on with a guest that another one has served: a fork, or one that is restored from a
//! checkpoint. Checkpoints store this as JSON, so the serialized names are fixed. It comes from a process that had a
//! hostile guest, so it is read only inside the jail.
//!
//! A file is found again by its names, and must be the same one. Locks are not saved: they stay with the first guest.

use std::ffi::CString;

use serde::{Deserialize, Serialize};

use super::node::FileId;
use super::stat_override::Owner;
use super::watch::Fid;

/// A server's state.
#[derive(Serialize, Deserialize)]
pub struct SavedSession {
    pub table: SavedTable,
    pub handles: Vec<SavedHandle>,
    pub last_fh: u64,
    pub container_user: Owner,
    /// The devices in the order that the guest's inode numbers go by.
    pub devices: Vec<u64>,
}

/// The nodes that the guest knows.
#[derive(Serialize, Deserialize)]
pub struct SavedTable {
    /// The root of each share.
    pub shares: Vec<FileId>,
    pub nodes: Vec<SavedNode>,
    pub last_nodeid: u64,
    pub is_guest_caching: bool,
}

/// One of those. `KnownNode` describes the fields.
#[derive(Serialize, Deserialize)]
pub struct SavedNode {
    pub nodeid: u64,
    pub share: usize,
    pub host_kind: u32,
    pub id: FileId,
    pub fid: Option<Fid>,
    pub nlookup: u64,
    /// Each is the node id of a directory, and a name in it.
    pub names: Vec<(u64, CString)>,
    pub is_marked: bool,
}

/// A file that the guest has open.
#[derive(Serialize, Deserialize)]
pub struct SavedHandle {
    pub fh: u64,
    pub nodeid: u64,
    /// The access mode of open(2).
    pub access: u32,
}
