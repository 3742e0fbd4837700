//! The routes for what a VM can do and Docker cannot: to suspend a container, and to fork one.

use hyper::StatusCode;
use serde::Serialize;

use super::request::Request;
use super::response::{self, Answer};
use crate::digest::Id;
use crate::error::Result;

/// The answer to a fork.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Forks {
    ids: Vec<Id>,
}

/// Answers as Docker does for a start or a stop: with 304 if there was nothing to do.
fn changed(has_changed: bool) -> Answer {
    response::empty(if has_changed {
        StatusCode::NO_CONTENT
    } else {
        StatusCode::NOT_MODIFIED
    })
}

/// Handles `POST /containers/{name}/suspend`.
pub async fn suspend(request: Request) -> Result<Answer> {
    request.container()?.suspend().await.map(changed)
}

/// Handles `POST /containers/{name}/resume`.
pub async fn resume(request: Request) -> Result<Answer> {
    request.container()?.resume().await.map(changed)
}

/// Handles `POST /containers/{name}/fork`.
pub async fn fork(request: Request) -> Result<Answer> {
    let (parent, count) = (request.container()?, request.number("count")?.unwrap_or(1));
    let ids = request
        .engine
        .containers
        .fork(&parent, count, &request.caller)
        .await?;
    Ok(response::json_with(StatusCode::CREATED, &Forks { ids }))
}
