//! `docker pull`, and the credentials that clients send for registries.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use futures_util::FutureExt;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::progress::{self, bar};
use super::request::Request;
use super::response::Answer;
use crate::error::Result;
use crate::go_json;
use crate::images::{Credentials, Keyring, LayerStep, Progress, PullRequest, split_reference};

/// Whatever cannot be read means anonymous. Clients differ in the alphabet and the padding.
fn secret_header<T: DeserializeOwned>(request: &Request, name: &str) -> Option<T> {
    let text = request
        .headers
        .get(name)?
        .to_str()
        .ok()?
        .replace('+', "-")
        .replace('/', "_");
    go_json::from_slice(
        &BASE64_URL_SAFE_NO_PAD
            .decode(text.trim_end_matches('='))
            .ok()?,
    )
    .ok()
}

pub fn credentials(request: &Request) -> Credentials {
    secret_header(request, "x-registry-auth").unwrap_or_default()
}

/// A build may pull from several registries.
pub fn credentials_by_registry(request: &Request) -> Keyring {
    secret_header(request, "x-registry-config")
        .map(Keyring)
        .unwrap_or_default()
}

fn render_step(id: &str, step: LayerStep) -> Value {
    let status = match step {
        LayerStep::Downloading { done, total } => return bar(id, "Downloading", done, total),
        LayerStep::Extracting { done, total } => return bar(id, "Extracting", done, total),
        LayerStep::Retrying { seconds } => return progress::retrying(id, seconds),
        LayerStep::Present => "Already exists",
        LayerStep::Queued => "Pulling fs layer",
        LayerStep::Verifying => "Verifying Checksum",
        LayerStep::Downloaded => "Download complete",
        LayerStep::Complete => "Pull complete",
    };
    progress::step(id, status)
}

pub fn render(progress: Progress) -> Value {
    match progress {
        Progress::Started(name) => {
            json!({"status": format!("Pulling from {}", name.repository.path()), "id": name.version.to_string()})
        }
        Progress::Layer(blob, step) => render_step(blob.id().short(), step),
        Progress::Resolved(digest) => json!({"status": format!("Digest: {digest}")}),
        Progress::Finished {
            name,
            changed: true,
        } => json!({"status": format!("Status: Downloaded newer image for {name}")}),
        Progress::Finished {
            name,
            changed: false,
        } => json!({"status": format!("Status: Image is up to date for {name}")}),
    }
}

pub async fn pull(request: Request) -> Result<Answer> {
    let (repository, version) = split_reference(request.text("fromImage").unwrap_or_default())?;
    let pull = PullRequest {
        repository,
        version: request.parsed("tag")?.or(version),
        platform: request.parsed("platform")?,
        credentials: credentials(&request),
    };
    let images = request.engine.images.clone();
    progress::stream(|lines| {
        async move {
            images
                .pull(&pull, &|progress| lines.send(render(progress)))
                .await
        }
        .boxed()
    })
    .await
}
