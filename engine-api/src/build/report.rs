//! What a build tells its front end: its progress, and why it failed. The front end puts these into words.

use bulkhead_vmm::records::Stream;
use bytes::Bytes;

use crate::digest::{Digest, Id};
use crate::error::Error;
use crate::images::PullProgress;
use crate::reference::Reference;

/// One event in a build's progress.
pub enum Report {
    /// A step begins.
    Step {
        /// The step's position in the whole build, counting from 1.
        number: usize,
        /// How many steps the build has.
        count: usize,
        /// The instruction as the Dockerfile has it.
        text: String,
    },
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
    /// A step has ended with this image. There is none after `FROM scratch`.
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
}

pub type BuildResult<T> = Result<T, BuildError>;

impl From<Error> for BuildError {
    fn from(error: Error) -> Self {
        Self {
            error,
            exit_code: None,
        }
    }
}

impl From<bulkhead_dockerfile::Error> for BuildError {
    fn from(error: bulkhead_dockerfile::Error) -> Self {
        Error::from(error).into()
    }
}

impl BuildError {
    /// Adds the Dockerfile's line number to the message. A refusal by policy stays one, so that it is audited.
    pub(super) fn on_line(self, line: usize) -> Self {
        let message = format!("{} (Dockerfile line {line})", self.error);
        let error = match self.error {
            Error::Refused { limit, .. } => Error::Refused { limit, message },
            _ => Error::Invalid(message),
        };
        Self { error, ..self }
    }
}
