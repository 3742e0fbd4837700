//! The routes other than pull that speak to a registry: push, login, search, and inspecting a remote image.

use bollard_stubs::models::{ProgressDetail, SystemAuthResponse};
use futures_util::FutureExt;
use serde::Serialize;
use serde_json::Value;

use super::credentials::credentials;
use super::progress::{self, Line, LineSender, PushResult};
use super::request::{Request, decode};
use super::response::{self, Answer};
use crate::error::Result;
use crate::go_json;
use crate::images::{Platform, PushProgress, PushRequest, PushStep, UploadOutcome};
use crate::reference::split_reference;

/// The answer of `GET /distribution/{name}/json`. Its parts are in the format of the OCI image specification.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct DistributionInspect<Descriptor> {
    descriptor: Descriptor,
    platforms: Vec<Platform>,
}

fn render_step(id: &str, step: PushStep) -> Line {
    let status = match step {
        PushStep::Uploading { done, total } => return Line::bar(id, "Pushing", done, total),
        PushStep::Retrying { seconds } => return Line::retrying(id, seconds),
        PushStep::Queued => "Preparing",
        PushStep::Delivered(UploadOutcome::Present) => "Layer already exists",
        PushStep::Delivered(UploadOutcome::Mounted(source)) => {
            &format!("Mounted from {}", source.path())
        }
        PushStep::Delivered(UploadOutcome::Uploaded) => "Pushed",
    };
    Line::step(id, status)
}

fn report(lines: &LineSender, progress: PushProgress) {
    match progress {
        PushProgress::Layer(diff_id, step) => lines.send(render_step(diff_id.id().short(), step)),
        PushProgress::Finished(tag, manifest) => {
            let result = PushResult {
                tag: tag.to_string(),
                digest: manifest.digest.to_string(),
                size: manifest.size,
            };
            let PushResult { tag, digest, size } = &result;
            lines.send(Line::status(format!(
                "{tag}: digest: {digest} size: {size}"
            )));
            lines.send(Line::Pushed {
                aux: result,
                progress_detail: ProgressDetail::default(),
            });
        }
    }
}

/// Handles `POST /images/{name}/push`.
pub async fn push(request: Request) -> Result<Answer> {
    let (repository, version) = split_reference(&request.name)?;
    let push = PushRequest {
        repository,
        version: request.parsed("tag")?.or(version),
        platform: request.json_platform("platform")?,
        credentials: credentials(&request),
    };
    let images = request.engine.images.clone();
    let pushing = |lines: LineSender| async move {
        lines.send(Line::status(format!(
            "The push refers to repository [{}]",
            push.repository
        )));
        images
            .push(&push, &|progress| report(&lines, progress))
            .await
    };
    progress::stream(|lines| pushing(lines).boxed()).await
}

/// Handles `POST /auth`. The registry checks the credentials; it is the client that stores them.
pub async fn login(mut request: Request) -> Result<Answer> {
    let body = request.json().await?;
    let address = go_json::member(&body, "serveraddress")
        .and_then(Value::as_str)
        .unwrap_or_default();
    request
        .engine
        .images
        .registries
        .login(address, decode(&body)?)
        .await?;
    Ok(response::json(&SystemAuthResponse {
        status: "Login Succeeded".to_owned(),
        identity_token: Some(String::new()),
    }))
}

/// Handles `GET /images/search`.
pub async fn search(request: Request) -> Result<Answer> {
    let term = request.param("term").unwrap_or_default();
    let limit = request.number("limit")?;
    let filters = request.filters()?;
    let hits = request
        .engine
        .images
        .registries
        .search(term, limit, &filters, &credentials(&request))
        .await?;
    Ok(response::json(&hits))
}

/// Handles `GET /distribution/{name}/json`, which describes an image in a registry without pulling it.
pub async fn inspect(request: Request) -> Result<Answer> {
    let name = request.name.parse()?;
    let (descriptor, platforms) = request
        .engine
        .images
        .registries
        .inspect(&name, &credentials(&request))
        .await?;
    Ok(response::json(&DistributionInspect {
        descriptor,
        platforms,
    }))
}
