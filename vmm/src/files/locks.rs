//! The guest's file locks, of both fcntl(2) and flock(2). They are taken on the host, so they hold against other VMs
//! and against the host's own programs.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::os::fd::{AsRawFd, OwnedFd};

use libc::{F_OFD_GETLK, F_OFD_SETLK, F_RDLCK, F_UNLCK, F_WRLCK, c_int};
use rustix::fs::{FlockOperation, OFlags, flock};
use rustix::io::{Errno, Result};

use super::handles::Handle;
use super::wire::{FUSE_LK_FLOCK, FileLock, LkIn};

/// The end of a lock that reaches to the end of the file, however that grows.
const OFFSET_MAX: u64 = i64::MAX as u64;

/// One lock owner of the guest's, on one file.
#[derive(PartialEq, Eq, Hash)]
struct HolderKey {
    nodeid: u64,
    owner: u64,
}

/// The descriptor that holds one owner's locks on one file. All the guest's processes are one process to the host, so
/// their locks are open file description locks, and each owner needs an open file of its own.
struct Holder {
    file: OwnedFd,
    /// The handle through which the owner first locked the file.
    fh: u64,
}

/// The holders of all range locks. A flock(2) lock needs none, since it belongs to the handle's own descriptor.
#[derive(Default)]
pub struct Locks {
    holders: HashMap<HolderKey, Holder>,
}

/// Calls fcntl(2) with `F_OFD_GETLK` or `F_OFD_SETLK`, and returns the lock as the call left it.
fn fcntl_lock(file: &OwnedFd, command: c_int, lock: FileLock) -> Result<FileLock> {
    if lock.start > lock.end || lock.end > OFFSET_MAX {
        return Err(Errno::INVAL);
    }
    // To fcntl, a length of zero reaches to the end of the file.
    let length = if lock.end == OFFSET_MAX {
        0
    } else {
        lock.end - lock.start + 1
    };
    let mut raw = libc::flock {
        l_type: lock.type_.try_into().map_err(|_| Errno::INVAL)?,
        l_whence: 0,
        l_start: lock.start.cast_signed(),
        l_len: length.cast_signed(),
        l_pid: 0,
    };
    // SAFETY: both commands take a pointer to a `flock`, which outlives the call.
    if unsafe { libc::fcntl(file.as_raw_fd(), command, &mut raw) } == -1 {
        return Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO));
    }
    let start = raw.l_start.cast_unsigned();
    let end = match raw.l_len.cast_unsigned() {
        0 => OFFSET_MAX,
        length => start + length - 1,
    };
    Ok(FileLock {
        start,
        end,
        type_: raw.l_type.into(),
        pid: 0,
    })
}

impl Locks {
    /// Serves `FUSE_GETLK`: returns a lock that conflicts with the request, or one of type `F_UNLCK` if there is none.
    pub fn test(&self, nodeid: u64, handle: &Handle, request: &LkIn) -> Result<FileLock> {
        // Through the holder's descriptor, the owner's own locks are no conflict.
        let file = match self.holders.get(&HolderKey {
            nodeid,
            owner: request.owner,
        }) {
            Some(holder) => &holder.file,
            None => &handle.file,
        };
        fcntl_lock(file, F_OFD_GETLK, request.lk)
    }

    /// Takes or releases a lock. It never waits: a conflict gives `EAGAIN`.
    pub fn set(&mut self, nodeid: u64, handle: &Handle, request: &LkIn) -> Result<()> {
        if request.lk_flags & FUSE_LK_FLOCK != 0 {
            let operation = match request.lk.type_ {
                F_RDLCK => FlockOperation::NonBlockingLockShared,
                F_WRLCK => FlockOperation::NonBlockingLockExclusive,
                _ => FlockOperation::Unlock,
            };
            return flock(&handle.file, operation);
        }
        let holder = match self.holders.entry(HolderKey {
            nodeid,
            owner: request.owner,
        }) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(_) if request.lk.type_ == F_UNLCK => return Ok(()),
            Entry::Vacant(entry) => {
                // A write lock needs a writable descriptor, but a file that cannot be written can still have read
                // locks.
                let file = handle
                    .node
                    .open(OFlags::RDWR)
                    .or_else(|_| handle.node.open(OFlags::RDONLY))?;
                entry.insert(Holder {
                    file,
                    fh: request.fh,
                })
            }
        };
        fcntl_lock(&holder.file, F_OFD_SETLK, request.lk)?;
        Ok(())
    }

    /// Releases an owner's locks on a file. By POSIX, a process loses them when it closes any descriptor of that file.
    pub fn release_owner(&mut self, nodeid: u64, owner: u64) {
        self.holders.remove(&HolderKey { nodeid, owner });
    }

    /// Releases the locks that were taken through a handle. The guest's open file description locks end this way.
    pub fn release_handle(&mut self, fh: u64) {
        self.holders.retain(|_, holder| holder.fh != fh);
    }
}
