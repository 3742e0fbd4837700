//! How a request fails. Init and the runner both reply with these types.

use serde::{Deserialize, Serialize};

/// The reply to a request: its result, or why it failed.
pub type Reply<T> = Result<T, Failure>;

/// Why a request failed, in words fit for the user.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    /// The class of the failure, from which the daemon derives a status code or an exit code.
    pub kind: FailureKind,
    /// The action that failed and its cause.
    pub message: String,
}

/// The classes of failure that the host tells apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureKind {
    /// The program to run does not exist.
    CommandNotFound,
    /// The program exists but cannot be run.
    CommandNotExecutable,
    /// A path does not exist.
    NotFound,
    /// The request makes no sense for this container.
    Invalid,
    /// The request needs a process that is not running.
    NotRunning,
    /// Any other failure, including a kind that only a newer peer knows.
    #[serde(other)]
    Other,
}

impl Failure {
    /// Makes a failure of the given kind.
    pub fn new(kind: FailureKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
        }
    }

    /// Makes a failure of the kind [`FailureKind::Other`].
    pub fn other(message: impl ToString) -> Self {
        Self::new(FailureKind::Other, message.to_string())
    }

    /// Makes the failure of a request that needs the workload when it is not running.
    pub fn not_running() -> Self {
        Self::new(FailureKind::NotRunning, "the container is not running")
    }

    /// Returns the exit code that Docker gives a process which failed to start in this way.
    pub fn exit_code(&self) -> u8 {
        match self.kind {
            FailureKind::CommandNotFound => 127,
            FailureKind::CommandNotExecutable => 126,
            _ => 128,
        }
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::other(error)
    }
}
