//! File locks. They are taken on the host, so they hold against other VMs and against the host's own programs.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::os::fd::{AsRawFd, OwnedFd};

use libc::{F_OFD_GETLK, F_OFD_SETLK, F_RDLCK, F_UNLCK, F_WRLCK, c_int};
use rustix::fs::{FlockOperation, OFlags, flock};
use rustix::io::{Errno, Result};

use super::handles::Handle;
use super::wire::{LOCK_IS_FLOCK, Lock, Range};

const TO_THE_END: u64 = i64::MAX as u64;

/// The host tells owners apart by open file, so each of the guest's has its own.
struct Holder {
    file: OwnedFd,
    /// The handle that it first locked through.
    handle: u64,
}

/// By node and owner.
#[derive(Default)]
pub struct Locks(HashMap<(u64, u64), Holder>);

fn control(file: &OwnedFd, command: c_int, range: Range) -> Result<Range> {
    if range.start > range.end || range.end > TO_THE_END {
        return Err(Errno::INVAL);
    }
    let mut lock = libc::flock {
        l_type: range.kind.try_into().map_err(|_| Errno::INVAL)?,
        l_whence: 0,
        l_start: range.start.cast_signed(),
        l_len: if range.end == TO_THE_END {
            0
        } else {
            (range.end - range.start + 1).cast_signed()
        },
        l_pid: 0,
    };
    // SAFETY: both commands take a pointer to a `flock`, which outlives the call.
    if unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) } == -1 {
        return Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO));
    }
    let (start, length) = (lock.l_start.cast_unsigned(), lock.l_len.cast_unsigned());
    Ok(Range {
        start,
        end: if length == 0 {
            TO_THE_END
        } else {
            start + length - 1
        },
        kind: lock.l_type.into(),
        pid: 0,
    })
}

impl Locks {
    /// A lock that stands in the way of this one, or one of the kind `F_UNLCK`.
    pub fn test(&self, node: u64, handle: &Handle, lock: &Lock) -> Result<Range> {
        control(
            self.0
                .get(&(node, lock.owner))
                .map_or(&handle.file, |holder| &holder.file),
            F_OFD_GETLK,
            lock.range,
        )
    }

    /// Never waits.
    pub fn set(&mut self, node: u64, handle: &Handle, lock: &Lock) -> Result<()> {
        if lock.flags & LOCK_IS_FLOCK != 0 {
            let operation = match lock.range.kind {
                F_RDLCK => FlockOperation::NonBlockingLockShared,
                F_WRLCK => FlockOperation::NonBlockingLockExclusive,
                _ => FlockOperation::Unlock,
            };
            return flock(&handle.file, operation);
        }
        let holder = match self.0.entry((node, lock.owner)) {
            Entry::Occupied(holder) => holder.into_mut(),
            Entry::Vacant(_) if lock.range.kind == F_UNLCK => return Ok(()),
            Entry::Vacant(place) => {
                let file = handle
                    .node
                    .open(OFlags::RDWR)
                    .or_else(|_| handle.node.open(OFlags::RDONLY))?;
                place.insert(Holder {
                    file,
                    handle: lock.handle,
                })
            }
        };
        control(&holder.file, F_OFD_SETLK, lock.range).map(drop)
    }

    /// A process loses its locks on a file when it closes any descriptor of it.
    pub fn drop_owner(&mut self, node: u64, owner: u64) {
        self.0.remove(&(node, owner));
    }

    /// Locks that belong to an open file last as long as it does.
    pub fn drop_handle(&mut self, handle: u64) {
        self.0.retain(|_, holder| holder.handle != handle);
    }
}
