//! A failed request, and whether and when to try it again.

use std::time::Duration;

use reqwest::header::RETRY_AFTER;
use reqwest::{Response, StatusCode};
use serde::Deserialize;

use crate::error::{Error, chain};
use crate::go_json;

pub const MAX_DOCUMENT: usize = 8 << 20;
const FIRST_WAIT: Duration = Duration::from_millis(500);
const LONGEST_WAIT: Duration = Duration::from_secs(30);

pub type Attempt<T> = Result<T, Setback>;

pub enum Setback {
    /// With the wait that the registry asked for.
    Passing(Error, Option<Duration>),
    Final(Error),
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Complaint {
    errors: Vec<Complaint>,
    message: String,
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl From<reqwest::Error> for Setback {
    fn from(error: reqwest::Error) -> Self {
        let described = Error::Internal(chain(&error));
        if error.is_builder() || error.is_redirect() {
            Self::Final(described)
        } else {
            Self::Passing(described, None)
        }
    }
}

impl Setback {
    pub async fn unless_success(response: Response) -> Attempt<Response> {
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let wait = response
            .headers()
            .get(RETRY_AFTER)
            .and_then(|value| value.to_str().ok()?.parse().ok())
            .map(Duration::from_secs);
        let body: Option<Complaint> = read_document(response)
            .await
            .ok()
            .and_then(|body| go_json::from_slice(&body).ok());
        let said = body
            .and_then(|body| body.errors.into_iter().next())
            .map(|first| first.message.chars().take(500).collect());
        let said: String = said.unwrap_or_else(|| format!("the registry answered {status}"));
        Err(match status {
            StatusCode::UNAUTHORIZED => {
                Self::Final(Error::Unauthorized(format!("unauthorized: {said}")))
            }
            StatusCode::FORBIDDEN => Self::Final(Error::Unauthorized(format!("denied: {said}"))),
            StatusCode::NOT_FOUND => Self::Final(Error::NotFound(said)),
            StatusCode::TOO_MANY_REQUESTS => {
                Self::Passing(Error::Internal(format!("toomanyrequests: {said}")), wait)
            }
            _ if status.is_server_error() => Self::Passing(Error::Internal(said), wait),
            _ => Self::Final(Error::Internal(said)),
        })
    }

    /// How long to wait after this many failures in a row, or the error to give up with.
    pub fn wait(self, failures: u32, attempts: u32) -> Result<Duration, Error> {
        match self {
            Self::Passing(_, asked)
                if failures < attempts && asked.is_none_or(|asked| asked <= LONGEST_WAIT) =>
            {
                Ok(asked.unwrap_or(FIRST_WAIT * 2_u32.pow(failures - 1)))
            }
            Self::Passing(error, _) | Self::Final(error) => Err(error),
        }
    }
}

/// Makes up to `attempts` attempts. `waiting` hears of each pause.
pub async fn persevere<T, F: Future<Output = Attempt<T>>>(
    attempts: u32,
    waiting: impl Fn(Duration),
    attempt: impl Fn() -> F,
) -> Result<T, Error> {
    let mut failures = 0;
    loop {
        failures += 1;
        let wait = match attempt().await {
            Ok(outcome) => return Ok(outcome),
            Err(setback) => setback.wait(failures, attempts)?,
        };
        waiting(wait);
        tokio::time::sleep(wait).await;
    }
}

/// A body that is small enough to hold in memory.
pub async fn read_document(mut response: Response) -> Attempt<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        body.extend(chunk);
        if body.len() > MAX_DOCUMENT {
            return Err(Error::Internal(format!(
                "{} is over the limit of {MAX_DOCUMENT} bytes",
                response.url().path()
            ))
            .into());
        }
    }
    Ok(body)
}
