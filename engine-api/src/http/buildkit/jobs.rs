//! Joins the calls that make up one build, which name it by an id and may come in any order.
//!
//! `Control.Solve` lasts for the whole build, and `Control.Status` follows it. Meanwhile the client has the Dockerfile
//! built with `LLBBridge.Solve`, and hands the outcome back with `LLBBridge.Return`. `Control.Solve` then exports it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use bollard_buildkit_proto::moby::buildkit::v1::SolveRequest;
use bollard_buildkit_proto::moby::buildkit::v1::frontend::ReturnRequest;
use tokio::sync::{SetOnce, mpsc};

use super::checked_id;
use super::status::{Progress, Statuses};
use crate::build::{Build, PinnedImage};
use crate::digest::Id;
use crate::error::{Error, Result};
use crate::lock;

/// The most builds that one connection may have, with those that have just ended.
const MAX_JOBS: usize = 4096;
/// How long after a build's first call its others may still be on their way. Then a job that no call holds is forgotten,
/// and so is progress that no call follows.
const GRACE: Duration = Duration::from_secs(30);

/// The builds of one connection, by their ids.
#[derive(Default)]
pub struct Jobs(Mutex<HashMap<String, (Instant, Arc<Job>)>>);

/// A Dockerfile that has been built, and not exported yet.
pub struct Solved {
    /// The name by which the client refers to it.
    pub id: Id,
    pub build: Build,
    pub result: PinnedImage,
}

/// One build.
pub struct Job {
    /// The request of its `Control.Solve`.
    pub request: SetOnce<SolveRequest>,
    pub returned: SetOnce<ReturnRequest>,
    /// Set when its `Control.Solve` has ended, which is how a client cancels it.
    pub ended: SetOnce<()>,
    pub progress: Progress,
    statuses: Mutex<Option<mpsc::Receiver<Statuses>>>,
    solved: Mutex<Option<Arc<Solved>>>,
}

impl Jobs {
    /// Returns the job with this id, which is new if this is the first call that names it.
    pub fn get(&self, id: &str) -> Result<Arc<Job>> {
        checked_id("the build's id", id)?;
        let mut jobs = lock(&self.0);
        jobs.retain(|_, (since, job)| Arc::strong_count(job) > 1 || since.elapsed() < GRACE);
        if jobs.len() >= MAX_JOBS && !jobs.contains_key(id) {
            return Err(Error::Unavailable(format!(
                "the connection is over the limit of {MAX_JOBS} builds"
            )));
        }
        let entry = jobs.entry(id.to_owned());
        let (_, job) = entry.or_insert_with(|| {
            let job = Arc::new(Job::new(id));
            tokio::spawn(drop_unfollowed_progress(Arc::downgrade(&job)));
            (Instant::now(), job)
        });
        Ok(job.clone())
    }

    /// Finds the result of a build that has not ended, by its [`Solved::id`].
    pub fn find_solved(&self, id: &str) -> Option<Arc<Solved>> {
        let jobs = lock(&self.0);
        let mut solved = jobs.values().filter_map(|(_, job)| job.solved());
        solved.find(|solved| solved.id.as_str() == id)
    }
}

/// A client need not call `Control.Status`, and its build would otherwise wait for ever to report.
async fn drop_unfollowed_progress(job: Weak<Job>) {
    tokio::time::sleep(GRACE).await;
    drop(job.upgrade().and_then(|job| job.take_statuses()));
}

impl Job {
    fn new(id: &str) -> Self {
        let (progress, statuses) = Progress::new(id);
        Self {
            request: SetOnce::new(),
            returned: SetOnce::new(),
            ended: SetOnce::new(),
            progress,
            statuses: Mutex::new(Some(statuses)),
            solved: Mutex::default(),
        }
    }

    /// Returns the receiver of its progress, which only one call can have.
    pub fn take_statuses(&self) -> Option<mpsc::Receiver<Statuses>> {
        lock(&self.statuses).take()
    }

    pub fn solved(&self) -> Option<Arc<Solved>> {
        lock(&self.solved).clone()
    }

    pub fn set_solved(&self, solved: Arc<Solved>) {
        let _earlier = lock(&self.solved).replace(solved);
    }
}

/// Ends a job when this is dropped.
pub struct EndOnDrop<'a>(pub &'a Job);

impl Drop for EndOnDrop<'_> {
    fn drop(&mut self) {
        // Only the one `Control.Solve` of a job has this guard, so it has not ended before.
        let _ = self.0.ended.set(());
        let _result = lock(&self.0.solved).take();
    }
}
