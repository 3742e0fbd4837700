//! `docker pull`, with its progress in Docker's words.

use futures_util::FutureExt;

use super::credentials::credentials;
use super::progress::{self, Line};
use super::request::Request;
use super::response::Answer;
use crate::error::Result;
use crate::images::{LayerStep, PullProgress, PullRequest};
use crate::reference::split_reference;

fn render_step(id: &str, step: LayerStep) -> Line {
    let status = match step {
        LayerStep::Downloading { done, total } => return Line::bar(id, "Downloading", done, total),
        LayerStep::Extracting { done, total } => return Line::bar(id, "Extracting", done, total),
        LayerStep::Retrying { seconds } => return Line::retrying(id, seconds),
        LayerStep::Present => "Already exists",
        LayerStep::Queued => "Pulling fs layer",
        LayerStep::Verifying => "Verifying Checksum",
        LayerStep::Downloaded => "Download complete",
        LayerStep::Complete => "Pull complete",
    };
    Line::step(id, status)
}

/// Words one report of a pull. A build shows the same lines when it pulls.
pub fn render(progress: PullProgress) -> Line {
    match progress {
        PullProgress::Started(name) => Line::Status {
            status: format!("Pulling from {}", name.repository.path()),
            id: Some(name.version.to_string()),
        },
        PullProgress::Layer(blob, step) => render_step(blob.id().short(), step),
        PullProgress::Resolved(digest) => Line::status(format!("Digest: {digest}")),
        PullProgress::Finished {
            name,
            changed: true,
        } => Line::status(format!("Status: Downloaded newer image for {name}")),
        PullProgress::Finished {
            name,
            changed: false,
        } => Line::status(format!("Status: Image is up to date for {name}")),
    }
}

/// Handles a `POST /images/create` that has `fromImage`.
pub async fn pull(request: Request) -> Result<Answer> {
    let (repository, version) = split_reference(request.param("fromImage").unwrap_or_default())?;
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
