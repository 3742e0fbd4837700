//! Volumes, binds and relayed sockets, as the guest knows them: by number, and never by their path on the host.

use serde::{Deserialize, Serialize};

/// The tag of the virtio-fs device. Its root has a directory for each file server, and that an entry for each share.
/// Both are named by their numbers.
pub const TAG: &str = "bulkhead";
/// The lowest of the host's vsock ports that lead to relayed sockets.
pub(crate) const FIRST_RELAY_PORT: u32 = 2048;

/// An extended attribute of a server's directory. Init sets it to `UID GID`, to tell the file server whom the host user's
/// files in a bind should appear to belong to.
pub const USER_ATTRIBUTE: &str = "user.owner";
/// An extended attribute of a server's directory, through which init interrupts waits for file locks, since virtio-fs
/// cannot interrupt a request. Reading it blocks until some threads wait, and lists their ids. Setting it to one of
/// those ids ends that thread's wait.
pub const WAITERS_ATTRIBUTE: &str = "user.waiters";

/// A file, directory or socket of the host's, at a path in the container.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    /// The absolute path in the container.
    pub target: String,
    /// What is mounted.
    pub source: Source,
    /// The number of the file server that has the source, if that is a share.
    #[serde(default)]
    pub server: u16,
    /// Whether the mount is read-only. The host enforces this too, since it does not trust the guest.
    pub read_only: bool,
}

/// What a mount leads to on the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Source {
    /// The file or directory that the file server shares under this number.
    Share(u8),
    /// The unix socket that the host relays under this number.
    Socket(u8),
}

/// All of a container's mounts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mounts {
    /// The mounts, in any order.
    pub mounts: Vec<Mount>,
    /// The container's `user[:group]`, from which init sets [`USER_ATTRIBUTE`].
    pub user: String,
    /// The file server that was started for this container, unless others of the VM have all its shares already.
    #[serde(default)]
    pub own_server: Option<u16>,
}
