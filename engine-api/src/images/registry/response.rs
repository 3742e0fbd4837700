//! Reads what a registry sends, within limits, and turns its refusals into Docker's errors.

use std::time::Duration;

use bytes::Bytes;
use oci_client::errors::OciEnvelope;
use reqwest::header::{HeaderName, RETRY_AFTER};
use reqwest::{Response, StatusCode};
use serde::de::DeserializeOwned;

use super::retry::{Attempt, RetryError};
use super::session::STALL_TIMEOUT;
use crate::digest::Digest;
use crate::error::{Context, Error, Result};
use crate::go_json;

/// The most bytes of anything that is held in memory whole: a manifest, a configuration, a token or an error.
pub const MAX_DOCUMENT: usize = 8 << 20;
/// How many characters of a registry's error message are passed on.
const MAX_MESSAGE_CHARS: usize = 500;

/// Returns a header's value, unless it is absent or not ASCII.
pub fn header_text(response: &Response, name: HeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

/// Passes a successful response through, and turns any other into an error that says whether to try again.
pub async fn check_status(response: Response) -> Attempt<Response> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let retry_after = header_text(&response, RETRY_AFTER)
        .and_then(|seconds| seconds.parse().ok())
        .map(Duration::from_secs);
    let message = error_message(response)
        .await
        .unwrap_or_else(|| format!("the registry answered {status}"));
    let error = match status {
        StatusCode::UNAUTHORIZED => Error::Unauthorized(format!("unauthorized: {message}")),
        StatusCode::FORBIDDEN => Error::Unauthorized(format!("denied: {message}")),
        StatusCode::NOT_FOUND => Error::NotFound(message),
        StatusCode::TOO_MANY_REQUESTS => Error::Internal(format!("toomanyrequests: {message}")),
        _ => Error::Internal(message),
    };
    if status == StatusCode::TOO_MANY_REQUESTS || status.is_server_error() {
        Err(RetryError::Transient { error, retry_after })
    } else {
        Err(RetryError::Permanent(error))
    }
}

/// Reads the first message of an error response, if its body is in the specification's format.
async fn error_message(response: Response) -> Option<String> {
    let body = read_document(response).await.ok()?;
    let body: OciEnvelope = go_json::from_slice(&body).ok()?;
    let message = &body.errors.first()?.message;
    Some(message.chars().take(MAX_MESSAGE_CHARS).collect())
}

/// Reads the next piece of a body, and fails if the server is silent for `timeout`.
pub async fn next_chunk(response: &mut Response, timeout: Duration) -> Attempt<Option<Bytes>> {
    match tokio::time::timeout(timeout, response.chunk()).await {
        Ok(chunk) => Ok(chunk?),
        Err(_) => Err(RetryError::transient(Error::Internal(format!(
            "the registry sent nothing for {} s",
            timeout.as_secs()
        )))),
    }
}

/// Reads a body into memory, and fails as soon as it is longer than [`MAX_DOCUMENT`].
pub async fn read_document(mut response: Response) -> Attempt<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(chunk) = next_chunk(&mut response, STALL_TIMEOUT).await? {
        body.extend(chunk);
        if body.len() > MAX_DOCUMENT {
            return Err(RetryError::Permanent(Error::Internal(format!(
                "{} is over the limit of {MAX_DOCUMENT} bytes",
                response.url().path()
            ))));
        }
    }
    Ok(body)
}

/// Parses JSON from a registry. `what` names the document in the error.
pub fn parse<T: DeserializeOwned>(body: &[u8], what: &str) -> Result<T> {
    go_json::from_slice(body).context(format_args!("read the registry's {what}"))
}

/// Checks that what a registry sent has the digest by which it was asked for. `what` names it in the error.
pub fn verify_digest(found: &Digest, expected: &Digest, what: &str) -> Result<()> {
    if found == expected {
        return Ok(());
    }
    Err(Error::Internal(format!(
        "{what} verification failed for digest {expected}: the registry sent {found}"
    )))
}
