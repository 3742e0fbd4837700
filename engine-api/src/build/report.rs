//! What a build tells its front end: its progress, and why it failed. The front end puts these into words.

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU64, Ordering};

use bulkhead_dockerfile::Statement;
use bulkhead_vmm::records::Stream;
use bytes::Bytes;
use tokio::sync::mpsc;

use crate::digest::{Digest, Id};
use crate::error::Error;
use crate::images::PullProgress;
use crate::reference::Reference;

/// How many reports may wait for the front end. Beyond that, a client that reads slowly slows the step that writes to it.
const QUEUED_REPORTS: usize = 32;

/// A series of steps that follow each other, such as those of one stage. Different tracks may run side by side.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Track(u64);

/// Sends the reports of one track.
#[derive(Clone)]
pub struct Reporter {
    track: Track,
    sender: mpsc::Sender<(Track, Report)>,
}

impl Reporter {
    /// Returns a build's first reporter, and the receiver for it and all that are made from it.
    pub fn channel() -> (Self, mpsc::Receiver<(Track, Report)>) {
        let (sender, receiver) = mpsc::channel(QUEUED_REPORTS);
        let track = Track(0);
        (Self { track, sender }, receiver)
    }

    pub(super) fn new_track(&self) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self {
            track: Track(NEXT.fetch_add(1, Ordering::Relaxed)),
            sender: self.sender.clone(),
        }
    }

    /// Reports the start of work that is no instruction, on a new track. It ends with [`Report::Reached`].
    pub async fn begin_task(&self, name: String) -> Self {
        let reporter = self.new_track();
        reporter.send(Report::Task(name)).await;
        reporter
    }

    pub async fn send(&self, report: Report) {
        // Sending fails only if the client has stopped following the build.
        let _ = self.sender.send((self.track, report)).await;
    }
}

/// One event in a build's progress.
pub enum Report {
    /// A step begins.
    Step {
        /// The name of its stage, in a BuildKit build that has several or names its only one.
        stage: Option<String>,
        /// The step's position, counting from 1: in the whole of a classic build, or in its stage of a BuildKit build.
        number: usize,
        /// How many steps that build or stage has.
        count: usize,
        /// The instruction as the Dockerfile has it.
        text: String,
    },
    /// Work that is no instruction begins, such as fetching a context. Only BuildKit builds have such tasks.
    Task(String),
    /// The client has sent this many bytes of files.
    Transferred { subject: String, bytes: u64 },
    /// A task has done this part of its work.
    Done(String),
    /// A task has failed for this reason. The build may go on.
    Failed(String),
    /// The base image has this many `ONBUILD` instructions, which run next.
    Triggers(usize),
    /// The pull of a base image has made progress.
    Pull(PullProgress),
    /// The step was found in the cache.
    Cached,
    /// The container with this id has been created for a `RUN`.
    Running(Id),
    /// That container's command has written these bytes.
    Output(Stream, Bytes),
    /// That container has been removed.
    Removed(Id),
    /// A step has ended with this image. There is none after `FROM scratch`, or after a task.
    Reached(Option<Digest>),
    /// A stage has ended with this image.
    StageBuilt(Digest),
    /// The user should know of this, but the build goes on.
    Warning(String),
    /// The build has succeeded with this image, which already has its tags.
    Built(Digest),
    /// The result has been given this name.
    Tagged(Reference),
}

/// Why a build failed.
pub struct BuildError {
    pub error: Error,
    /// The exit code of the command, if it was a `RUN` that failed.
    pub exit_code: Option<u8>,
    pub location: Option<Location>,
}

/// The statement at which a build has failed.
pub struct Location {
    /// Its lines in the Dockerfile, counting from 1.
    pub lines: RangeInclusive<usize>,
    /// The track on which it ran. There is none if it could not be parsed.
    pub track: Option<Track>,
}

impl Location {
    pub(super) fn of(statement: &Statement, reporter: &Reporter) -> Self {
        Self {
            lines: statement.line..=statement.last_line,
            track: Some(reporter.track),
        }
    }
}

pub type BuildResult<T> = Result<T, BuildError>;

impl From<Error> for BuildError {
    fn from(error: Error) -> Self {
        Self {
            error,
            exit_code: None,
            location: None,
        }
    }
}

impl From<bulkhead_dockerfile::Error> for BuildError {
    fn from(error: bulkhead_dockerfile::Error) -> Self {
        Self {
            location: error.line().map(|line| Location {
                lines: line..=line,
                track: None,
            }),
            ..Error::from(error).into()
        }
    }
}

impl BuildError {
    pub(super) fn at(self, location: Location) -> Self {
        Self {
            location: Some(location),
            ..self
        }
    }
}
