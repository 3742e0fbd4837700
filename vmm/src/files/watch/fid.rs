//! The ids by which fanotify names files.

use std::collections::HashMap;
use std::hash::Hasher;
use std::os::fd::AsRawFd;

use libc::{AT_EMPTY_PATH, MAX_HANDLE_SZ, c_long};
use rustix::fs::{fstatfs, fstatvfs};
use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;
use zerocopy::{FromZeros, Immutable, IntoBytes};

use crate::files::node::Node;

/// OpenZFS's `f_type`, which is not in Linux's headers.
const ZFS_SUPER_MAGIC: c_long = 0x2fc1_2fc1;
const BCACHEFS_SUPER_MAGIC: c_long = 0xca45_1a4e;
/// The file systems that change only through this kernel, and whose files keep their handles. Any other might change
/// with no event, as NFS and FUSE do. ext2 and ext3 have the number of ext4.
const WATCHABLE_FILE_SYSTEMS: [c_long; 7] = [
    libc::EXT4_SUPER_MAGIC,
    libc::XFS_SUPER_MAGIC,
    libc::BTRFS_SUPER_MAGIC,
    libc::TMPFS_MAGIC,
    libc::F2FS_SUPER_MAGIC,
    ZFS_SUPER_MAGIC,
    BCACHEFS_SUPER_MAGIC,
];

/// A hash of a file system's id and a file's handle. Unlike an inode number, a handle is not reused for a later file.
/// Checkpoints store it, so the hash function is fixed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Fid(u64);

impl Fid {
    /// Makes the id from the bytes of a `__kernel_fsid_t` and of the `struct file_handle` that follows it in an event.
    pub(super) fn new(fsid: [u8; 8], handle: &[u8]) -> Self {
        let mut hasher = SipHasher13::new();
        hasher.write(&fsid);
        hasher.write(handle);
        Self(hasher.finish())
    }
}

/// `struct file_handle`, with room for the longest handle.
#[repr(C)]
#[derive(FromZeros, IntoBytes, Immutable)]
struct FileHandle {
    handle_bytes: u32,
    handle_type: i32,
    f_handle: [u8; MAX_HANDLE_SZ as usize],
}

/// The length of the fields of a `struct file_handle` that precede the handle itself.
pub(super) const HANDLE_HEADER_LENGTH: usize = 8;

/// Finds the ids of files, and remembers that of each of the host's devices.
#[derive(Default)]
pub struct Fids {
    /// By device number. A file system that cannot be watched has none.
    fsids: HashMap<u64, Option<[u8; 8]>>,
}

impl Fids {
    /// Returns a file's id, or `None` if its file system cannot be watched.
    pub fn of(&mut self, node: &Node) -> Option<Fid> {
        let fsid = self.fsids.entry(node.id.device).or_insert_with(|| {
            let kind = fstatfs(&node.file).ok()?.f_type;
            let fsid = fstatvfs(&node.file).ok()?.f_fsid;
            WATCHABLE_FILE_SYSTEMS
                .contains(&kind)
                .then_some(fsid.to_ne_bytes())
        });
        let fsid = (*fsid)?;
        let mut handle = FileHandle::new_zeroed();
        handle.handle_bytes = MAX_HANDLE_SZ.cast_unsigned();
        let mut mount_id = 0_i32;
        // SAFETY: the path is a C string, and `handle` has the room that it states. All outlive the call.
        let result = unsafe {
            libc::syscall(
                libc::SYS_name_to_handle_at,
                node.file.as_raw_fd(),
                c"".as_ptr(),
                &raw mut handle,
                &raw mut mount_id,
                AT_EMPTY_PATH,
            )
        };
        let length = HANDLE_HEADER_LENGTH + handle.handle_bytes as usize;
        (result == 0).then(|| Fid::new(fsid, &handle.as_bytes()[..length]))
    }

    /// Forgets the devices, whose numbers pass to other file systems when the host's mounts change.
    pub fn forget_devices(&mut self) {
        self.fsids.clear();
    }
}
