//! The `FUSE_SETLKW` requests that wait for a file lock. The server retries them from time to time, and never blocks.
//!
//! virtio-fs cannot interrupt a request, so a signal would not end such a wait. The guest's init makes up for that: it
//! reads the list of waiting threads from here, and asks to interrupt those that have a signal pending.

use rustix::io::{Errno, Result};

use super::replies::Replies;
use super::wire::{InHeader, LkIn};

/// The most requests that may wait. Each takes a place in the guest's virtqueue, which must keep room for others.
const MAX_WAITERS: usize = 512;

/// The requests that have no reply yet, oldest first.
pub struct Waiters {
    replies: Replies,
    waiting: Vec<Waiter>,
    /// The id of init's request for the list of waiters, which is held back while the list is empty.
    watcher: Option<u64>,
}

struct Waiter {
    header: InHeader,
    request: LkIn,
}

impl Waiters {
    /// Creates an empty list, which answers its requests through `replies`.
    pub fn new(replies: Replies) -> Self {
        Self {
            replies,
            waiting: Vec::new(),
            watcher: None,
        }
    }

    /// Adds a request whose lock is held by someone else.
    pub fn add(&mut self, header: InHeader, request: LkIn) -> Result<()> {
        if self.waiting.len() == MAX_WAITERS {
            tracing::warn!("refused a file lock: {MAX_WAITERS} requests are already waiting");
            return Err(Errno::NOLCK);
        }
        self.waiting.push(Waiter { header, request });
        self.notify_watcher();
        Ok(())
    }

    /// Answers init's request `unique` with the ids of the waiting threads, as soon as there are any.
    pub fn watch(&mut self, unique: u64) -> Result<()> {
        if self.watcher.is_some() {
            return Err(Errno::NODATA);
        }
        self.watcher = Some(unique);
        self.notify_watcher();
        Ok(())
    }

    /// Answers init's request at once, with no threads.
    pub fn dismiss_watcher(&mut self) {
        if let Some(watcher) = self.watcher.take() {
            self.replies.send(watcher, Ok(&[]));
        }
    }

    fn notify_watcher(&mut self) {
        if !self.waiting.is_empty()
            && let Some(watcher) = self.watcher.take()
        {
            let threads: Vec<_> = self
                .waiting
                .iter()
                .map(|waiter| waiter.header.pid.to_string())
                .collect();
            self.replies.send(watcher, Ok(threads.join(" ").as_bytes()));
        }
    }

    /// Ends the wait of one of the guest's threads with `EINTR`.
    pub fn interrupt(&mut self, thread: u32) {
        for waiter in self
            .waiting
            .extract_if(.., |waiter| waiter.header.pid == thread)
        {
            self.replies.send(waiter.header.unique, Err(Errno::INTR));
        }
    }

    /// Returns whether no request waits.
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Calls `try_lock` with each request and its node id. Answers those that fail with anything but `EAGAIN`, and
    /// returns the ids of those that succeed, for the caller to answer.
    pub fn retry(&mut self, mut try_lock: impl FnMut(u64, &LkIn) -> Result<()>) -> Vec<u64> {
        let mut granted = Vec::new();
        self.waiting.retain(|waiter| {
            match try_lock(waiter.header.nodeid, &waiter.request) {
                Err(Errno::AGAIN) => return true,
                Err(error) => self.replies.send(waiter.header.unique, Err(error)),
                Ok(()) => granted.push(waiter.header.unique),
            }
            false
        });
        granted
    }
}
