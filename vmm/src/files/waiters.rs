//! The requests that wait for a lock.

use rustix::io::{Errno, Result};

use super::replies::Replies;
use super::wire::{Lock, RequestHeader};

/// Each holds a place in the guest's queue, and most of those must stay free.
const MAX_WAITERS: usize = 512;

pub struct Waiters {
    replies: Replies,
    waiting: Vec<(RequestHeader, Lock)>,
    /// Init's request for the list of waiters, while there are none.
    watcher: Option<u64>,
}

impl Waiters {
    pub fn new(replies: Replies) -> Self {
        Self {
            replies,
            waiting: Vec::new(),
            watcher: None,
        }
    }

    pub fn add(&mut self, header: RequestHeader, lock: Lock) -> Result<()> {
        if self.waiting.len() == MAX_WAITERS {
            return Err(Errno::NOLCK);
        }
        self.waiting.push((header, lock));
        self.tell_watcher();
        Ok(())
    }

    /// Answers the request `unique` with the threads that wait, once there are some.
    pub fn watch(&mut self, unique: u64) -> Result<()> {
        if self.watcher.is_some() {
            return Err(Errno::NODATA);
        }
        self.watcher = Some(unique);
        self.tell_watcher();
        Ok(())
    }

    fn tell_watcher(&mut self) {
        if let Some(watcher) = self.watcher.take_if(|_| !self.waiting.is_empty()) {
            let threads: Vec<_> = self
                .waiting
                .iter()
                .map(|(waiter, _)| waiter.thread.to_string())
                .collect();
            self.replies.send(watcher, Ok(threads.join(" ").as_bytes()));
        }
    }

    pub fn interrupt(&mut self, thread: u32) {
        for (waiter, _) in self
            .waiting
            .extract_if(.., |(waiter, _)| waiter.thread == thread)
        {
            self.replies.send(waiter.unique, Err(Errno::INTR));
        }
    }

    /// Has `take` try each one's lock on its node, and says whether any still waits.
    pub fn retry(&mut self, mut take: impl FnMut(u64, &Lock) -> Result<()>) -> bool {
        self.waiting.retain(|(header, lock)| {
            let outcome = take(header.node, lock);
            if outcome != Err(Errno::AGAIN) {
                self.replies.send(header.unique, outcome.map(|()| &[][..]));
            }
            outcome == Err(Errno::AGAIN)
        });
        !self.waiting.is_empty()
    }
}
