//! The FUSE protocol, version 7.38, as far as the file server uses it.
//!
//! Constants and fields have their names from `linux/fuse.h`, and `FooIn` is its `struct fuse_foo_in`. A request is an
//! [`InHeader`] and then the opcode's arguments; a reply is an [`OutHeader`] and then its body. Host and guest are both
//! little-endian.

mod arguments;
mod hostcache;

use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use self::arguments::{Arguments, Name};
pub use self::hostcache::*;

pub const FUSE_KERNEL_VERSION: u32 = 7;
pub const FUSE_KERNEL_MINOR_VERSION: u32 = 38;
/// The node id of the file system's root. Here that is a virtual directory, whose entries are the shares.
pub const FUSE_ROOT_ID: u64 = 1;

pub const PAGE_SIZE: u32 = 4096;
/// The most pages of data in one read or write that `FUSE_INIT` allows. The runner of an earlier release takes no more.
pub const INITIAL_MAX_PAGES: u16 = 64;
/// The most bytes of data in one read or write, once the guest has turned on its cache.
pub const MAX_DATA: u32 = 256 * PAGE_SIZE;
/// The longest request or reply: the data, and a page for its headers.
pub const MAX_MESSAGE: usize = (MAX_DATA + PAGE_SIZE) as usize;

// The opcodes that are served. Any other gets `ENOSYS`.
pub const FUSE_LOOKUP: u32 = 1;
pub const FUSE_FORGET: u32 = 2;
pub const FUSE_GETATTR: u32 = 3;
pub const FUSE_SETATTR: u32 = 4;
pub const FUSE_READLINK: u32 = 5;
pub const FUSE_SYMLINK: u32 = 6;
pub const FUSE_MKNOD: u32 = 8;
pub const FUSE_MKDIR: u32 = 9;
pub const FUSE_UNLINK: u32 = 10;
pub const FUSE_RMDIR: u32 = 11;
pub const FUSE_RENAME: u32 = 12;
pub const FUSE_LINK: u32 = 13;
pub const FUSE_OPEN: u32 = 14;
pub const FUSE_READ: u32 = 15;
pub const FUSE_WRITE: u32 = 16;
pub const FUSE_STATFS: u32 = 17;
pub const FUSE_RELEASE: u32 = 18;
pub const FUSE_FSYNC: u32 = 20;
pub const FUSE_SETXATTR: u32 = 21;
pub const FUSE_GETXATTR: u32 = 22;
pub const FUSE_LISTXATTR: u32 = 23;
pub const FUSE_REMOVEXATTR: u32 = 24;
pub const FUSE_FLUSH: u32 = 25;
pub const FUSE_INIT: u32 = 26;
pub const FUSE_OPENDIR: u32 = 27;
pub const FUSE_READDIR: u32 = 28;
pub const FUSE_RELEASEDIR: u32 = 29;
pub const FUSE_FSYNCDIR: u32 = 30;
pub const FUSE_GETLK: u32 = 31;
pub const FUSE_SETLK: u32 = 32;
pub const FUSE_SETLKW: u32 = 33;
pub const FUSE_CREATE: u32 = 35;
pub const FUSE_DESTROY: u32 = 38;
pub const FUSE_BATCH_FORGET: u32 = 42;
pub const FUSE_FALLOCATE: u32 = 43;
pub const FUSE_READDIRPLUS: u32 = 44;
pub const FUSE_RENAME2: u32 = 45;
pub const FUSE_LSEEK: u32 = 46;
pub const FUSE_SYNCFS: u32 = 50;
pub const FUSE_TMPFILE: u32 = 51;

// The features in the `flags` of `InitIn` and `InitOut`.
pub const FUSE_ASYNC_READ: u32 = 1;
pub const FUSE_POSIX_LOCKS: u32 = 1 << 1;
pub const FUSE_ATOMIC_O_TRUNC: u32 = 1 << 3;
pub const FUSE_BIG_WRITES: u32 = 1 << 5;
pub const FUSE_FLOCK_LOCKS: u32 = 1 << 10;
pub const FUSE_AUTO_INVAL_DATA: u32 = 1 << 12;
pub const FUSE_PARALLEL_DIROPS: u32 = 1 << 18;
pub const FUSE_MAX_PAGES: u32 = 1 << 22;

/// Our own opcode, which only the runner sends, when it saves its VM. The server answers the requests that it holds, and
/// then sends its state in several replies, of which the last is empty.
pub const FUSE_SAVE_STATE: u32 = 4099;
pub const FUSE_HANDLE_KILLPRIV_V2: u32 = 1 << 28;

// The bits of `SetattrIn::valid`, which say what is to be changed.
pub const FATTR_MODE: u32 = 1;
pub const FATTR_UID: u32 = 1 << 1;
pub const FATTR_GID: u32 = 1 << 2;
pub const FATTR_SIZE: u32 = 1 << 3;
pub const FATTR_ATIME: u32 = 1 << 4;
pub const FATTR_MTIME: u32 = 1 << 5;
pub const FATTR_FH: u32 = 1 << 6;
pub const FATTR_ATIME_NOW: u32 = 1 << 7;
pub const FATTR_MTIME_NOW: u32 = 1 << 8;
pub const FATTR_KILL_SUIDGID: u32 = 1 << 11;

/// In `open_flags`: the open truncates the file, and must clear its setuid and setgid bits.
pub const FUSE_OPEN_KILL_SUIDGID: u32 = 1;
/// In the reply's `open_flags`: the guest keeps the data that it has cached.
pub const FOPEN_KEEP_CACHE: u32 = 1 << 1;
/// In `write_flags`: the data comes from the guest's page cache, as after a write to a mapping.
pub const FUSE_WRITE_CACHE: u32 = 1;
/// In `write_flags`: the write must clear the file's setuid and setgid bits.
pub const FUSE_WRITE_KILL_SUIDGID: u32 = 1 << 2;
/// In `lk_flags`: the lock is one of flock(2), and not a range of fcntl(2).
pub const FUSE_LK_FLOCK: u32 = 1;
/// In `fsync_flags`: the call was fdatasync(2).
pub const FUSE_FSYNC_FDATASYNC: u32 = 1;

/// The start of every request.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct InHeader {
    pub len: u32,
    pub opcode: u32,
    /// The request's id, which its reply repeats.
    pub unique: u64,
    /// The file that the request is about, or the directory for a request about a name.
    pub nodeid: u64,
    pub uid: u32,
    pub gid: u32,
    /// The id of the calling thread in the guest.
    pub pid: u32,
    pub padding: u32,
}

/// The start of every reply.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct OutHeader {
    /// The length of the reply, including this header.
    pub len: u32,
    /// Zero, or a negated `errno`.
    pub error: i32,
    pub unique: u64,
}

impl OutHeader {
    /// Returns the header for a successful reply with `body`.
    pub fn success(unique: u64, body: &[u8]) -> Self {
        let len = (size_of::<Self>() + body.len())
            .try_into()
            .unwrap_or(u32::MAX);
        Self {
            len,
            error: 0,
            unique,
        }
    }

    /// Returns the whole reply to a request that failed.
    pub fn error(unique: u64, error: Errno) -> Self {
        Self {
            error: -error.raw_os_error(),
            ..Self::success(unique, &[])
        }
    }
}

/// The start of `FUSE_INIT`'s arguments. The rest has only features that the server does not use.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct InitIn {
    pub major: u32,
    pub minor: u32,
    pub max_readahead: u32,
    pub flags: u32,
}

/// The reply to `FUSE_INIT`.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct InitOut {
    pub major: u32,
    pub minor: u32,
    pub max_readahead: u32,
    pub flags: u32,
    pub max_background: u16,
    pub congestion_threshold: u16,
    pub max_write: u32,
    pub time_gran: u32,
    pub max_pages: u16,
    pub map_alignment: u16,
    pub flags2: u32,
    pub unused: [u32; 7],
}

/// A file's attributes, as in stat(2). The seconds are signed, as the kernel reads them.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct Attr {
    pub ino: u64,
    pub size: u64,
    pub blocks: u64,
    pub atime: i64,
    pub mtime: i64,
    pub ctime: i64,
    pub atimensec: u32,
    pub mtimensec: u32,
    pub ctimensec: u32,
    pub mode: u32,
    pub nlink: u32,
    pub uid: u32,
    pub gid: u32,
    pub rdev: u32,
    pub blksize: u32,
    pub flags: u32,
}

/// The reply to `FUSE_GETATTR` and `FUSE_SETATTR`.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct AttrOut {
    pub attr_valid: u64,
    pub attr_valid_nsec: u32,
    pub dummy: u32,
    pub attr: Attr,
}

/// The reply to a request that finds or creates a name. Its timeouts (`*_valid`) say for how many seconds the guest may
/// keep the name and the attributes.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct EntryOut {
    pub nodeid: u64,
    pub generation: u64,
    pub entry_valid: u64,
    pub attr_valid: u64,
    pub entry_valid_nsec: u32,
    pub attr_valid_nsec: u32,
    pub attr: Attr,
}

/// The arguments of `FUSE_BATCH_FORGET`. A [`ForgetOne`] follows for each node.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct BatchForgetIn {
    pub count: u32,
    pub dummy: u32,
}

/// Says that the guest has dropped `nlookup` of its references to a node.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct ForgetOne {
    pub nodeid: u64,
    pub nlookup: u64,
}

/// The arguments of `FUSE_SETATTR`.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct SetattrIn {
    pub valid: u32,
    pub padding: u32,
    pub fh: u64,
    pub size: u64,
    pub lock_owner: u64,
    pub atime: i64,
    pub mtime: i64,
    pub ctime: i64,
    pub atimensec: u32,
    pub mtimensec: u32,
    pub ctimensec: u32,
    pub mode: u32,
    pub unused4: u32,
    pub uid: u32,
    pub gid: u32,
    pub unused5: u32,
}

impl SetattrIn {
    /// Returns whether any of the `FATTR_*` bits in `mask` is set.
    pub fn has(&self, mask: u32) -> bool {
        self.valid & mask != 0
    }
}

/// The arguments of `FUSE_MKNOD`, before the name.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct MknodIn {
    pub mode: u32,
    pub rdev: u32,
    pub umask: u32,
    pub padding: u32,
}

/// The arguments of `FUSE_MKDIR`, before the name.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct MkdirIn {
    pub mode: u32,
    pub umask: u32,
}

/// The arguments of `FUSE_RENAME2`, before the old name and the new one. `FUSE_RENAME` has only `newdir`.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct Rename2In {
    pub newdir: u64,
    pub flags: u32,
    pub padding: u32,
}

/// The arguments of `FUSE_OPEN` and `FUSE_OPENDIR`.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct OpenIn {
    /// The flags of open(2).
    pub flags: u32,
    /// The `FUSE_OPEN_*` flags.
    pub open_flags: u32,
}

/// The arguments of `FUSE_CREATE` and `FUSE_TMPFILE`, before the name. Its flags are those of [`OpenIn`].
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct CreateIn {
    pub flags: u32,
    pub mode: u32,
    pub umask: u32,
    pub open_flags: u32,
}

/// The reply to an open, with the file handle that later requests name.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct OpenOut {
    pub fh: u64,
    pub open_flags: u32,
    pub padding: u32,
}

/// The arguments of `FUSE_RELEASE` and `FUSE_RELEASEDIR`, which come when an open file's last descriptor is closed.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct ReleaseIn {
    pub fh: u64,
    pub flags: u32,
    pub release_flags: u32,
    pub lock_owner: u64,
}

/// The arguments of `FUSE_FLUSH`, which comes for every close(2).
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct FlushIn {
    pub fh: u64,
    pub unused: u32,
    pub padding: u32,
    pub lock_owner: u64,
}

/// The arguments of `FUSE_READ` and `FUSE_READDIR`.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct ReadIn {
    pub fh: u64,
    pub offset: u64,
    pub size: u32,
    pub read_flags: u32,
    pub lock_owner: u64,
    pub flags: u32,
    pub padding: u32,
}

/// The arguments of `FUSE_WRITE`, before the data.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct WriteIn {
    pub fh: u64,
    pub offset: u64,
    pub size: u32,
    pub write_flags: u32,
    pub lock_owner: u64,
    /// The open file's current flags, as in open(2).
    pub flags: u32,
    pub padding: u32,
}

/// The reply to `FUSE_WRITE`.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct WriteOut {
    pub size: u32,
    pub padding: u32,
}

/// The arguments of `FUSE_FSYNC` and `FUSE_FSYNCDIR`.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct FsyncIn {
    pub fh: u64,
    pub fsync_flags: u32,
    pub padding: u32,
}

/// The arguments of `FUSE_FALLOCATE`.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct FallocateIn {
    pub fh: u64,
    pub offset: u64,
    pub length: u64,
    pub mode: u32,
    pub padding: u32,
}

/// The arguments of `FUSE_LSEEK`, which the guest sends only for `SEEK_DATA` and `SEEK_HOLE`.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct LseekIn {
    pub fh: u64,
    pub offset: u64,
    pub whence: i32,
    pub padding: u32,
}

/// The arguments of `FUSE_GETXATTR` (before the name) and `FUSE_LISTXATTR`.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct GetxattrIn {
    pub size: u32,
    pub padding: u32,
}

/// The reply to a [`GetxattrIn`] of size zero, which asks how large the value is.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct GetxattrOut {
    pub size: u32,
    pub padding: u32,
}

/// The arguments of `FUSE_SETXATTR`, before the name and the value, in their short form without `FUSE_SETXATTR_EXT`.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct SetxattrIn {
    pub size: u32,
    pub flags: u32,
}

/// A lock on a range of bytes, which includes both ends. It is also the reply to `FUSE_GETLK`.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct FileLock {
    pub start: u64,
    pub end: u64,
    /// `F_RDLCK`, `F_WRLCK` or `F_UNLCK`.
    pub type_: i32,
    pub pid: u32,
}

/// The arguments of `FUSE_GETLK`, `FUSE_SETLK` and `FUSE_SETLKW`.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct LkIn {
    pub fh: u64,
    /// Identifies the process or the open file in the guest that the lock belongs to.
    pub owner: u64,
    pub lk: FileLock,
    pub lk_flags: u32,
    pub padding: u32,
}

/// An entry in the reply to `FUSE_READDIR`. Its name follows, padded to a multiple of eight bytes.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct Dirent {
    pub ino: u64,
    /// The offset at which the listing continues after this entry.
    pub off: u64,
    pub namelen: u32,
    /// One of `DT_*`.
    pub type_: u32,
}

/// The reply to `FUSE_STATFS`.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct Kstatfs {
    pub blocks: u64,
    pub bfree: u64,
    pub bavail: u64,
    pub files: u64,
    pub ffree: u64,
    pub bsize: u32,
    pub namelen: u32,
    pub frsize: u32,
    pub padding: u32,
    pub spare: [u32; 6],
}
