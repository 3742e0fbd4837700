//! The changes that wait for the guest to fetch them.
//!
//! Each has a sequence number. The guest asks for the next batch when it has applied the last, which is how the server
//! knows how far it has got.

use std::collections::{HashSet, VecDeque};
use std::ffi::CStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use libc::IN_Q_OVERFLOW;
use rustix::io::{Errno, Result};
use zerocopy::IntoBytes;

use crate::files::replies::Replies;
use crate::files::wire::*;

/// The most changes that wait. One more replaces them all with a single one that drops the whole cache.
const MAX_QUEUED: usize = 65_536;

/// One record for the guest.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Change {
    header: ChangeHeader,
    payload: Vec<u8>,
}

impl Change {
    fn new(kind: u32, nodeid: u64, payload: &[u8]) -> Self {
        let payload_size = payload.len().try_into().unwrap_or(0);
        Self {
            header: ChangeHeader {
                nodeid,
                kind,
                payload_size,
                ..ChangeHeader::default()
            },
            payload: payload.to_vec(),
        }
    }

    /// A name in a directory may lead to another file now, or to none.
    pub fn entry(directory: u64, name: &CStr) -> Self {
        Self::new(HOSTCACHE_ENTRY, directory, name.to_bytes())
    }

    /// A node's attributes are out of date.
    pub fn attributes(nodeid: u64) -> Self {
        Self::new(HOSTCACHE_ATTRIBUTES, nodeid, &[])
    }

    /// A node's attributes are out of date, and its data or its listing.
    pub fn contents(nodeid: u64) -> Self {
        Self::new(HOSTCACHE_CONTENTS, nodeid, &[])
    }

    /// An event for those who watch a node. It is about the node's entry `name` or, if that is empty, the node itself.
    pub fn event(nodeid: u64, name: &CStr, mask: u32, cookie: u32) -> Self {
        let mut change = Self::new(HOSTCACHE_EVENT, nodeid, name.to_bytes());
        change.header.mask = mask;
        change.header.cookie = cookie;
        change
    }

    /// A node has lost its last name.
    pub fn deleted(nodeid: u64) -> Self {
        Self::new(HOSTCACHE_DELETED, nodeid, &[])
    }

    /// A directory is now at `path` in its share. Returns `None` if that is too long for a batch.
    pub fn moved(nodeid: u64, share: usize, path: &Path) -> Option<Self> {
        let path = Path::new(&share.to_string()).join(path);
        let change = Self::new(HOSTCACHE_MOVED, nodeid, path.as_os_str().as_bytes());
        (change.encoded_size() <= MAX_CHANGES_SIZE).then_some(change)
    }

    /// Everything is out of date.
    pub fn all() -> Self {
        Self::new(HOSTCACHE_ALL, 0, &[])
    }

    /// Everything is out of date, and watchers have missed events.
    pub fn lost() -> Self {
        let mut change = Self::all();
        change.header.mask = IN_Q_OVERFLOW;
        change
    }

    /// The host user's files have a new owner, in the server with this index.
    pub fn owners(server_index: u32, owners: Owners) -> Self {
        let mut change = Self::new(HOSTCACHE_OWNERS, 0, owners.as_bytes());
        change.header.mask = server_index;
        change
    }

    /// Whether applying it once, late, does what applying it twice would.
    fn is_invalidation(&self) -> bool {
        matches!(
            self.header.kind,
            HOSTCACHE_ENTRY | HOSTCACHE_ATTRIBUTES | HOSTCACHE_CONTENTS | HOSTCACHE_ALL
        )
    }

    fn encoded_size(&self) -> usize {
        size_of::<ChangeHeader>() + self.payload.len().next_multiple_of(size_of::<u64>())
    }
}

/// The changes that have not been sent, oldest first.
pub struct ChangeQueue {
    replies: Replies,
    queued: VecDeque<(u64, Change)>,
    /// The invalidations among them, so that none is queued twice.
    invalidations: HashSet<Change>,
    /// The sequence numbers of the latest change that was queued, sent and applied.
    last_queued: u64,
    last_sent: u64,
    last_applied: u64,
    /// The id of the guest's request for changes, while it waits for some.
    request: Option<u64>,
    has_logged_overflow: bool,
}

impl ChangeQueue {
    /// Creates an empty queue, which answers the guest through `replies`.
    pub fn new(replies: Replies) -> Self {
        Self {
            replies,
            queued: VecDeque::new(),
            invalidations: HashSet::new(),
            last_queued: 0,
            last_sent: 0,
            last_applied: 0,
            request: None,
            has_logged_overflow: false,
        }
    }

    /// Returns the sequence number of the latest change.
    pub fn position(&self) -> u64 {
        self.last_queued
    }

    /// Returns whether the guest has applied the changes up to this sequence number.
    pub fn is_applied(&self, position: u64) -> bool {
        position <= self.last_applied
    }

    /// Adds a change, unless one that does the same is waiting.
    pub fn push(&mut self, change: Change) {
        if self.queued.len() >= MAX_QUEUED {
            self.overflow();
        }
        let is_repeat = if change.is_invalidation() {
            !self.invalidations.insert(change.clone())
        } else {
            // inotify too merges an event with an equal one just before it.
            self.queued.back().is_some_and(|(_, last)| *last == change)
        };
        if !is_repeat {
            self.last_queued += 1;
            self.queued.push_back((self.last_queued, change));
        }
    }

    /// Has the guest drop its whole cache and tell its watchers, because changes were lost.
    pub fn overflow(&mut self) {
        if !std::mem::replace(&mut self.has_logged_overflow, true) {
            tracing::warn!(
                "too many changes to a mount came at once, so the container's cache of it is dropped"
            );
        }
        let owners = self
            .queued
            .drain(..)
            .rfind(|(_, change)| change.header.kind == HOSTCACHE_OWNERS);
        self.invalidations.clear();
        self.push(Change::lost());
        if let Some((_, owners)) = owners {
            self.push(owners);
        }
    }

    /// Serves `FUSE_HOSTCACHE_CHANGES`. [`Self::flush`] sends the reply.
    pub fn request(&mut self, unique: u64) -> Result<()> {
        if self.request.is_some() {
            return Err(Errno::BUSY);
        }
        self.last_applied = self.last_sent;
        self.request = Some(unique);
        Ok(())
    }

    /// Answers the guest's request at once, with no changes.
    pub fn dismiss_request(&mut self) {
        if let Some(unique) = self.request.take() {
            self.replies.send(unique, Ok(&[]));
        }
    }

    /// Sends a batch, if there are changes and the guest waits for some.
    pub fn flush(&mut self) {
        let Some(unique) = self.request.take_if(|_| !self.queued.is_empty()) else {
            return;
        };
        let mut batch = Vec::new();
        while let Some((sequence, change)) = self
            .queued
            .pop_front_if(|(_, next)| batch.len() + next.encoded_size() <= MAX_CHANGES_SIZE)
        {
            let end = batch.len() + change.encoded_size();
            batch.extend(change.header.as_bytes());
            batch.extend(&change.payload);
            batch.resize(end, 0);
            self.invalidations.remove(&change);
            self.last_sent = sequence;
        }
        self.replies.send(unique, Ok(&batch));
    }
}
