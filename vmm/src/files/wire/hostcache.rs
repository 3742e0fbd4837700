//! What the guest kernel's patch adds to FUSE, so that the guest can cache with no timeout. The names and values are
//! those of `scripts/guest-kernel/hostcache/protocol.h`, which explains each.

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const FUSE_HOSTCACHE_INIT: u32 = 4097;
pub const HOSTCACHE_VERSION: u32 = 1;
pub const FUSE_HOSTCACHE_CHANGES: u32 = 4098;
pub const FUSE_ATTR_NO_XATTRS: u32 = 1 << 31;
pub const FOPEN_WATCHED: u32 = 1 << 31;
pub const HOSTCACHE_HOST_USER_ID: u32 = 0xffff_fffd;

pub const HOSTCACHE_ENTRY: u32 = 1;
pub const HOSTCACHE_ATTRIBUTES: u32 = 2;
pub const HOSTCACHE_CONTENTS: u32 = 3;
pub const HOSTCACHE_EVENT: u32 = 4;
pub const HOSTCACHE_DELETED: u32 = 5;
pub const HOSTCACHE_ALL: u32 = 6;
pub const HOSTCACHE_OWNERS: u32 = 7;
pub const HOSTCACHE_MOVED: u32 = 8;

/// The longest reply to `FUSE_HOSTCACHE_CHANGES`: the guest's `BATCH_SIZE`.
pub const MAX_CHANGES_SIZE: usize = 4000;
/// The timeout, in seconds, of what the guest may keep until it is told otherwise.
pub const FOREVER: u64 = u32::MAX as u64;

/// The start of each record in the reply to `FUSE_HOSTCACHE_CHANGES`. Its payload follows, padded to a multiple of
/// eight bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
pub struct ChangeHeader {
    pub nodeid: u64,
    /// One of `HOSTCACHE_ENTRY` to `HOSTCACHE_MOVED`.
    pub kind: u32,
    /// The `IN_*` bits of an event, which the kernel's `FS_*` bits equal.
    pub mask: u32,
    /// The number that the two events of one move share.
    pub cookie: u32,
    pub payload_size: u32,
}

/// The payload of `HOSTCACHE_OWNERS`: who owns the files that have [`HOSTCACHE_HOST_USER_ID`].
#[repr(C)]
#[derive(Clone, Copy, Default, IntoBytes, Immutable)]
pub struct Owners {
    pub host_uid: u32,
    pub container_uid: u32,
    pub container_gid: u32,
}
