//! The session's part in keeping the guest's cache right: it passes on the host's changes, and holds back a granted
//! lock until the guest has applied those that came before it.

use std::io;
use std::os::fd::BorrowedFd;

use rustix::io::{Errno, Result};
use zerocopy::FromBytes;

use super::{Reply, Session};
use crate::files::watch::{Change, ChangeQueue};
use crate::files::wire::*;

/// The most granted locks that are held back. The guest's queue has room for fewer requests than this.
const MAX_HELD_LOCKS: usize = 2048;

impl Session {
    /// Serves `FUSE_HOSTCACHE_INIT`, which must come before anything is looked up.
    pub(super) fn start_caching(&mut self, version: u32) -> Result<Reply> {
        if version != HOSTCACHE_VERSION {
            return Err(Errno::NOSYS);
        }
        self.tree.table.is_guest_caching = true;
        self.announce_owners();
        Ok(Reply::EMPTY)
    }

    /// Tells the guest's kernel whom to show as the owner of the host user's files.
    pub(super) fn announce_owners(&mut self) {
        if self.tree.table.is_guest_caching {
            self.changes.push(Change::owners(
                self.tree.number.index(),
                Owners {
                    host_uid: self.tree.host_user,
                    container_uid: self.tree.container_user.uid,
                    container_gid: self.tree.container_user.gid,
                },
            ));
        }
    }

    /// Returns a descriptor that is readable while [`Self::catch_up`] has something to take.
    pub fn host_events(&self) -> Option<BorrowedFd<'_>> {
        self.tree.table.watcher.events()
    }

    /// Returns whether the host's events can be left unread while `request` is served. That holds for a write, which
    /// names no file that could have moved, unless its own event has to be told to another share.
    pub fn can_defer_events(&self, request: &[u8]) -> bool {
        let is_write = InHeader::read_from_prefix(request)
            .is_ok_and(|(header, _)| header.opcode == FUSE_WRITE);
        is_write && !self.tree.table.has_aliases()
    }

    /// Returns the changes for the guest.
    pub fn changes(&self) -> &ChangeQueue {
        &self.changes
    }

    /// Queues all the changes that the host has by now, and returns the position of the last.
    pub fn catch_up(&mut self) -> io::Result<u64> {
        self.translator
            .take_events(&mut self.tree.table, &mut self.changes)?;
        Ok(self.changes.position())
    }

    /// Has the guest drop its whole cache, because what is mounted below a share has changed.
    pub fn mounts_changed(&mut self) {
        self.tree.table.fids.forget_devices();
        if self.tree.table.is_guest_caching {
            self.changes.push(Change::all());
        }
    }

    /// Sends the guest what is due, and tells the runner whether the guest is behind. It must follow each piece of work.
    pub fn flush(&mut self) -> io::Result<()> {
        if !self.granted_locks.is_empty() {
            // The lock's last holder may have changed files under it.
            let position = self.catch_up()?;
            self.held_locks.extend(
                self.granted_locks
                    .drain(..)
                    .map(|unique| (position, unique)),
            );
        }
        let is_overfull = self.held_locks.len() > MAX_HELD_LOCKS;
        while let Some((_, unique)) = self
            .held_locks
            .pop_front_if(|(position, _)| is_overfull || self.changes.is_applied(*position))
        {
            self.replies.send(unique, Ok(&[]));
        }
        let is_behind = !self.changes.is_applied(self.changes.position());
        self.tree.table.watcher.set_unapplied(is_behind)?;
        self.changes.flush();
        Ok(())
    }

    pub(super) fn set_lock(&mut self, header: &InHeader, request: LkIn) -> Result<Reply> {
        let handle = self.handles.get(request.fh)?;
        match self.locks.set(header.nodeid, handle, &request) {
            Ok(()) if request.lk.type_ == libc::F_UNLCK => return Ok(Reply::EMPTY),
            Ok(()) => self.granted_locks.push(header.unique),
            Err(Errno::AGAIN) if header.opcode == FUSE_SETLKW => {
                self.waiters.add(*header, request)?
            }
            Err(error) => return Err(error),
        }
        Ok(Reply::Later)
    }

    /// Retries the requests that wait for a lock.
    pub fn retry_locks(&mut self) {
        let granted = self.waiters.retry(|nodeid, request| {
            self.locks
                .set(nodeid, self.handles.get(request.fh)?, request)
        });
        self.granted_locks.extend(granted);
    }

    /// Returns whether any request waits for a lock.
    pub fn has_lock_waiters(&self) -> bool {
        !self.waiters.is_empty()
    }
}
