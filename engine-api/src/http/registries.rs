//! The routes that speak to a registry, other than pull.

use futures_util::FutureExt;
use serde_json::{Value, json};

use super::progress::{self, Lines};
use super::pull::credentials;
use super::request::{Request, decode};
use super::response::{self, Answer};
use crate::error::Result;
use crate::go_json;
use crate::images::{Delivery, PushProgress, PushRequest, PushStep, split_reference};

fn render_step(id: &str, step: PushStep) -> Value {
    let status = match step {
        PushStep::Uploading { done, total } => return progress::bar(id, "Pushing", done, total),
        PushStep::Retrying { seconds } => return progress::retrying(id, seconds),
        PushStep::Queued => "Preparing",
        PushStep::Delivered(Delivery::Present) => "Layer already exists",
        PushStep::Delivered(Delivery::Mounted(source)) => {
            &format!("Mounted from {}", source.path())
        }
        PushStep::Delivered(Delivery::Uploaded) => "Pushed",
    };
    progress::step(id, status)
}

fn report(lines: &Lines, progress: PushProgress) {
    match progress {
        PushProgress::Layer(diff_id, step) => lines.send(render_step(diff_id.id().short(), step)),
        PushProgress::Finished(tag, manifest) => {
            let (tag, digest, size) = (tag.to_string(), manifest.digest, manifest.size);
            lines.send(json!({"status": format!("{tag}: digest: {digest} size: {size}")}));
            lines.send(
                json!({"progressDetail": {}, "aux": {"Tag": tag, "Digest": digest, "Size": size}}),
            );
        }
    }
}

pub async fn push(request: Request) -> Result<Answer> {
    let (repository, version) = split_reference(&request.name)?;
    let push = PushRequest {
        repository,
        version: request.parsed("tag")?.or(version),
        credentials: credentials(&request),
    };
    let images = request.engine.images.clone();
    let pushing = |lines: Lines| async move {
        lines.send(
            json!({"status": format!("The push refers to repository [{}]", push.repository)}),
        );
        images
            .push(&push, &|progress| report(&lines, progress))
            .await
    };
    progress::stream(|lines| pushing(lines).boxed()).await
}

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
    Ok(response::json(
        &json!({"Status": "Login Succeeded", "IdentityToken": ""}),
    ))
}

pub async fn search(request: Request) -> Result<Answer> {
    let (term, limit) = (
        request.text("term").unwrap_or_default(),
        request.number("limit")?,
    );
    let (filters, credentials) = (request.filters()?, credentials(&request));
    let hits = request
        .engine
        .images
        .registries
        .search(term, limit, &filters, &credentials)
        .await?;
    Ok(response::json(&json!(hits)))
}

pub async fn inspect(request: Request) -> Result<Answer> {
    let (name, credentials) = (request.name.parse()?, credentials(&request));
    let (descriptor, platforms) = request
        .engine
        .images
        .registries
        .inspect(&name, &credentials)
        .await?;
    Ok(response::json(
        &json!({"Descriptor": descriptor, "Platforms": platforms}),
    ))
}
