//! Tells apart the file servers of one guest, which sees them all through one device and one mount.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::wire::FUSE_ROOT_ID;

/// A node id has its server's number from this bit up.
const NODEID_SHIFT: u32 = 48;
/// `HOSTCACHE_MAX_SERVERS` in the guest's kernel.
const INDEXES: u16 = 32;

/// The number of a file server. A VM never gives one out twice, so that a node id which the guest has kept of an ended
/// server leads nowhere. The default, zero, is that of the mount's own root, which is no server's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ServerNumber(pub u16);

impl ServerNumber {
    /// The number of a VM's first server.
    pub const FIRST: Self = Self(1);

    /// Returns the server that a node belongs to.
    pub(crate) fn of_node(nodeid: u64) -> Self {
        Self((nodeid >> NODEID_SHIFT).try_into().unwrap_or(0))
    }

    /// Returns the id by which the guest knows the server's root. The ids of its other nodes follow.
    pub(crate) fn root_nodeid(self) -> u64 {
        u64::from(self.0) << NODEID_SHIFT | FUSE_ROOT_ID
    }

    /// Returns a small number for the guest's tables, which no two running servers have in common.
    pub(crate) fn index(self) -> u32 {
        (self.0.saturating_sub(1) % INDEXES).into()
    }

    /// Returns the numbers that may follow this one: the next for each index.
    pub(crate) fn successors(self) -> impl Iterator<Item = Self> {
        (1..=INDEXES).filter_map(move |step| self.0.checked_add(step).map(Self))
    }
}

impl fmt::Display for ServerNumber {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}
