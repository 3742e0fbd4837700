//! The connection on which the daemon hears of one container's journal, and of its leaving a VM that goes on.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::watch;

use super::{Connection, FrameWriter};
use crate::lock;
use crate::runner::protocol::LEFT_VM;

/// For each runner's pid, how many of its containers the daemon is watching.
static WATCHED: Mutex<BTreeMap<u32, Weak<watch::Sender<usize>>>> = Mutex::new(BTreeMap::new());

/// A subscription to a container's journal. A container that has no task leaves its VM when this is dropped.
pub struct Watch {
    entries: watch::Receiver<()>,
    _writer: FrameWriter,
}

/// Whether a container is still in its VM, and whether others are.
#[derive(Clone)]
pub(super) struct Presence {
    has_left: watch::Receiver<bool>,
    watched: Arc<watch::Sender<usize>>,
}

fn watched_count(pid: u32) -> Arc<watch::Sender<usize>> {
    let mut all = lock(&WATCHED);
    all.retain(|_, count| count.strong_count() > 0);
    all.get(&pid).and_then(Weak::upgrade).unwrap_or_else(|| {
        let count = Arc::new(watch::Sender::new(0));
        all.insert(pid, Arc::downgrade(&count));
        count
    })
}

impl Watch {
    /// Follows the `connection` of a `Watch` request to the runner `pid`, until the runner closes it.
    pub(super) fn follow(connection: Connection, pid: u32) -> (Self, Presence) {
        let Connection { mut reader, writer } = connection;
        let (entry_added, entries) = watch::channel(());
        let (left, has_left) = watch::channel(false);
        let watched = watched_count(pid);
        watched.send_modify(|count| *count += 1);
        let presence = Presence {
            has_left,
            watched: watched.clone(),
        };
        tokio::spawn(async move {
            let last_byte = loop {
                match reader.last_byte().await {
                    ended @ (None | Some(LEFT_VM)) => break ended,
                    Some(_) => entry_added.send_replace(()),
                }
            };
            watched.send_modify(|count| *count -= 1);
            left.send_replace(last_byte.is_some());
        });
        let watch = Self {
            entries,
            _writer: writer,
        };
        (watch, presence)
    }

    /// Waits for new entries in the journal, and returns false if the container is gone from its runner instead. It is
    /// cancel-safe.
    pub async fn changed(&mut self) -> bool {
        self.entries.changed().await.is_ok()
    }
}

impl Presence {
    /// Returns once the container has left a VM that goes on. The runner's word for that counts only if the daemon knows
    /// of another container in it, so that one which has been taken over cannot outlive its last.
    pub async fn left(&self) {
        if self
            .has_left
            .clone()
            .wait_for(|has_left| *has_left)
            .await
            .is_err()
        {
            std::future::pending::<()>().await;
        }
        // This fails only once the sender is gone, and `self` has it.
        let _ = self.watched.subscribe().wait_for(|count| *count > 0).await;
    }

    /// Whether the container is in a VM with others.
    pub fn has_company(&self) -> bool {
        *self.watched.borrow() > 1
    }
}
