//! Follows redirects. reqwest's own way keeps a header across any hop within one host, so that a storage host which
//! redirects to itself would be sent the registry's credentials.

use reqwest::header::LOCATION;
use reqwest::{Client, Method, Request, RequestBuilder, Response, StatusCode};

use super::response::header_text;
use super::retry::Attempt;
use crate::error::{Error, Result};

/// Go's limit.
const MAX_REDIRECTS: usize = 10;

/// Sends the request that `build` makes, and makes it anew for each redirect. `prepare` sees it with the URL of each hop,
/// and decides what that host may be told.
pub async fn send(
    client: &Client,
    build: impl Fn() -> Result<RequestBuilder>,
    prepare: impl Fn(&mut Request) -> Result<()>,
) -> Attempt<Response> {
    let mut location = None;
    for _ in 0..=MAX_REDIRECTS {
        let mut request = build()?.build()?;
        if let Some(location) = location {
            *request.url_mut() = location;
        }
        prepare(&mut request)?;
        let is_read = [Method::GET, Method::HEAD].contains(request.method());
        let response = client.execute(request).await?;
        let is_followed = match response.status() {
            StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT => true,
            // These would turn a write into a GET, which would then seem to have succeeded.
            StatusCode::MOVED_PERMANENTLY | StatusCode::FOUND | StatusCode::SEE_OTHER => is_read,
            _ => false,
        };
        location =
            header_text(&response, LOCATION).and_then(|target| response.url().join(target).ok());
        if !is_followed || location.is_none() {
            return Ok(response);
        }
    }
    Err(Error::Internal(format!("stopped after {MAX_REDIRECTS} redirects")).into())
}
