use serde::{Deserialize, Serialize};

/// The answer to a request.
pub type Reply<T> = Result<T, Failure>;

/// Why a request failed, in words fit for the user.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    /// What a program can act on.
    pub kind: FailureKind,
    /// The action and its cause.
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
    /// Anything else.
    #[serde(other)]
    Other,
}

impl Failure {
    /// A failure of the given kind.
    pub fn new(kind: FailureKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
        }
    }

    /// A failure of no particular kind.
    pub fn other(message: impl ToString) -> Self {
        Self::new(FailureKind::Other, message.to_string())
    }

    /// The failure of a request that needs the workload.
    pub fn not_running() -> Self {
        Self::new(FailureKind::NotRunning, "the container is not running")
    }

    /// The exit code of a process that failed to start in this way.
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
