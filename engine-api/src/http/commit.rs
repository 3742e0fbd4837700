//! `docker commit`, which makes an image of a container's files.

use hyper::StatusCode;

use super::images::new_name;
use super::models::IdResponse;
use super::request::{Request, decode};
use super::response::{self, Answer};
use crate::build::apply_changes;
use crate::containers::{self, CommitRequest};
use crate::error::Result;

/// Handles `POST /commit`. The query names the container, and the body holds changes to its configuration.
pub async fn commit(mut request: Request) -> Result<Answer> {
    let config = decode(&request.json().await?)?;
    let text = |key| request.param(key).unwrap_or_default().to_owned();
    let container = request.engine.containers.find(&text("container"))?;
    let commit = CommitRequest {
        config,
        author: text("author"),
        comment: text("comment"),
        name: new_name(&request)?,
        pause: request.flag_unless_off("pause"),
    };
    let changes = request.params("changes");
    let id = containers::commit(&container, &request.engine.images, commit, |config| {
        apply_changes(config, &changes)
    })
    .await?;
    Ok(response::json_with(
        StatusCode::CREATED,
        &IdResponse { id: id.to_string() },
    ))
}
