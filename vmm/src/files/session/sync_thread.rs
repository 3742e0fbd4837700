//! The thread that serves `FUSE_FSYNC` and `FUSE_SYNCFS`, so that waiting for the disk holds up no other request.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::mpsc::{self, SyncSender};

use rustix::io::{Errno, Result};

use crate::files::replies::Replies;

/// The most requests that wait for the thread. A further one blocks the session until there is room.
const MAX_PENDING_SYNCS: usize = 64;

/// One request for the thread.
pub struct SyncJob {
    /// The id of the request, which the thread replies to.
    pub unique: u64,
    /// `fsync`, `fdatasync` or `syncfs`, which is called on each of `files`.
    pub sync: fn(OwnedFd) -> Result<()>,
    pub files: Vec<OwnedFd>,
}

/// A handle to the thread, which ends when this is dropped.
pub struct SyncThread {
    jobs: SyncSender<SyncJob>,
}

impl SyncThread {
    /// Starts the thread, which sends the outcome of each job to `replies`.
    pub fn start(replies: Replies) -> io::Result<Self> {
        let (jobs, queue) = mpsc::sync_channel::<SyncJob>(MAX_PENDING_SYNCS);
        crate::spawn("flush", move || {
            for job in queue {
                let outcome = job.files.into_iter().try_for_each(job.sync);
                if let Err(error) = outcome {
                    tracing::warn!(%error, "could not sync a mount's files to disk");
                }
                replies.send(job.unique, outcome.map(|()| &[][..]));
            }
        })?;
        Ok(Self { jobs })
    }

    /// Queues a job. If this succeeds, the thread sends the reply.
    pub fn submit(&self, job: SyncJob) -> Result<()> {
        self.jobs.send(job).map_err(|_| Errno::IO)
    }
}
