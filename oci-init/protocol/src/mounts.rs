//! Volumes, binds and relayed sockets, as the guest knows them: by number.

use serde::{Deserialize, Serialize};

/// The virtio-fs device. Its root has an entry for each share, named by its number.
pub const TAG: &str = "bulkhead";
/// The guest reaches the host's socket number N by dialling this port plus N.
pub const FIRST_RELAY_PORT: u32 = 2048;

/// Set on the root to `UID GID`: whom the host user's files in a bind appear to belong to.
pub const USER_ATTRIBUTE: &str = "user.owner";
/// virtio-fs cannot interrupt a request, so init does it for those that wait for a lock. Reading this attribute of
/// the root blocks until there are some, and lists their threads. Setting it to one of them ends that wait.
pub const WAITERS_ATTRIBUTE: &str = "user.waiters";

/// Something of the host's, at a path of the container.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    /// Absolute.
    pub target: String,
    /// What is mounted.
    pub source: Source,
    /// The host enforces this too.
    pub read_only: bool,
}

/// What the host offers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Source {
    /// A file or directory of the file server's.
    Share(u8),
    /// A unix socket.
    Socket(u8),
}

/// All of a container's mounts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mounts {
    /// In any order.
    pub mounts: Vec<Mount>,
    /// The container's `user[:group]`.
    pub user: String,
}
