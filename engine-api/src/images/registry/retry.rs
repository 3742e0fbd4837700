//! Decides whether and when a failed request to a registry is tried again.

use std::time::Duration;

use crate::error::{Error, Result, chain};

/// How often a request is made before its error is returned.
pub const MAX_ATTEMPTS: u32 = 5;
/// The same, where a user waits for a quick answer or there is another server to ask.
pub const MAX_QUICK_ATTEMPTS: u32 = 2;
/// The delay after the first failure. It doubles with each further one.
const FIRST_DELAY: Duration = Duration::from_millis(500);
/// A registry that asks for a longer delay than this is not tried again.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(30);

/// The result of one attempt at a request.
pub type Attempt<T> = std::result::Result<T, RetryError>;

/// An error, and whether another attempt could succeed.
pub enum RetryError {
    Transient {
        error: Error,
        /// The delay that the registry asked for in its `Retry-After` header.
        retry_after: Option<Duration>,
    },
    Permanent(Error),
}

impl From<Error> for RetryError {
    fn from(error: Error) -> Self {
        Self::Permanent(error)
    }
}

impl From<reqwest::Error> for RetryError {
    fn from(cause: reqwest::Error) -> Self {
        let error = Error::Internal(chain(&cause));
        if cause.is_builder() || cause.is_redirect() {
            Self::Permanent(error)
        } else {
            Self::transient(error)
        }
    }
}

impl RetryError {
    /// Makes a transient error for which the registry named no delay.
    pub fn transient(error: Error) -> Self {
        Self::Transient {
            error,
            retry_after: None,
        }
    }

    /// Returns how long to wait after this many failures in a row, or the error to give up with.
    pub fn into_delay(self, failures: u32, max_attempts: u32) -> Result<Duration> {
        match self {
            Self::Permanent(error) => Err(error),
            Self::Transient { error, .. } if failures >= max_attempts => Err(error),
            Self::Transient { error, retry_after } => match retry_after {
                Some(delay) if delay > MAX_RETRY_AFTER => Err(error),
                Some(delay) => Ok(delay),
                None => Ok(FIRST_DELAY * 2_u32.pow(failures - 1)),
            },
        }
    }
}

/// Calls `attempt` until it succeeds or fails for good, at most `max_attempts` times.
pub async fn retry<T, F: Future<Output = Attempt<T>>>(
    max_attempts: u32,
    attempt: impl Fn() -> F,
) -> Result<T> {
    retry_and_report(max_attempts, |_| (), attempt).await
}

/// Does the same as [`retry`], and tells `report` of each delay before it begins.
pub async fn retry_and_report<T, F: Future<Output = Attempt<T>>>(
    max_attempts: u32,
    report: impl Fn(Duration),
    attempt: impl Fn() -> F,
) -> Result<T> {
    let mut failures = 0;
    loop {
        let error = match attempt().await {
            Ok(outcome) => return Ok(outcome),
            Err(error) => error,
        };
        failures += 1;
        let delay = error.into_delay(failures, max_attempts)?;
        report(delay);
        tokio::time::sleep(delay).await;
    }
}
