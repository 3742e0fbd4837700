//! What can go wrong with a request. `http::response` maps each kind to its status code.

use std::fmt::Display;

use bulkhead_protocol::{Failure, FailureKind};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error with the message that the client gets. Clients match on some of these texts, so where Docker has one for
/// a case, it is used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Unauthorized(String),
    #[error("{0}")]
    Forbidden(String),
    /// Refused by policy. `limit` is the key of the setting or label that refused.
    #[error("{message}")]
    Refused {
        limit: &'static str,
        message: String,
    },
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Unsupported(String),
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    Internal(String),
}

impl Error {
    pub fn invalid(message: impl Display) -> Self {
        Self::Invalid(message.to_string())
    }

    pub fn refused(limit: &'static str, reason: impl Display) -> Self {
        Self::Refused {
            limit,
            message: format!("refused by policy ({limit}): {reason}"),
        }
    }

    /// Returns the same kind of error with `prefix` and a colon before its message.
    pub fn prefixed(mut self, prefix: impl Display) -> Self {
        let (Self::Invalid(message)
        | Self::Unauthorized(message)
        | Self::Forbidden(message)
        | Self::Refused { message, .. }
        | Self::NotFound(message)
        | Self::Conflict(message)
        | Self::Unsupported(message)
        | Self::Unavailable(message)
        | Self::Internal(message)) = &mut self;
        *message = format!("{prefix}: {message}");
        self
    }
}

impl From<Failure> for Error {
    fn from(Failure { kind, message }: Failure) -> Self {
        match kind {
            FailureKind::CommandNotFound
            | FailureKind::CommandNotExecutable
            | FailureKind::Invalid => Self::Invalid(message),
            FailureKind::NotFound => Self::NotFound(message),
            FailureKind::NotRunning => Self::Conflict(message),
            FailureKind::Other => Self::Internal(message),
        }
    }
}

impl From<bulkhead_dockerfile::Error> for Error {
    fn from(error: bulkhead_dockerfile::Error) -> Self {
        Self::invalid(error)
    }
}

/// Formats an error and its causes on one line.
pub fn chain(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()) {
        text += &format!(": {cause}");
    }
    text
}

/// Turns any error into an [`Error::Internal`] that names the action which failed.
pub trait Context<T> {
    fn context(self, action: impl Display) -> Result<T>;
}

impl<T, E: std::error::Error> Context<T> for std::result::Result<T, E> {
    fn context(self, action: impl Display) -> Result<T> {
        self.map_err(|error| Error::Internal(format!("{action}: {}", chain(&error))))
    }
}
