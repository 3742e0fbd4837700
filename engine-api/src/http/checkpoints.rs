//! The routes of `docker checkpoint`. Restoring one is an option of start, in `containers`.

use hyper::StatusCode;
use serde::{Deserialize, Serialize};

use super::request::{Request, decode};
use super::response::{self, Answer};
use crate::containers::CheckpointRequest;
use crate::error::{Error, Result};

/// The body of a request to make a checkpoint.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct CreateOptions {
    #[serde(rename = "CheckpointID")]
    checkpoint_id: String,
    checkpoint_dir: String,
    /// Whether the container stops once it is saved.
    exit: bool,
}

/// One entry in the list of a container's checkpoints.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Checkpoint {
    name: String,
}

/// Fails if the client chose a directory for checkpoints.
pub fn refuse_directory(directory: Option<&str>) -> Result<()> {
    match directory {
        None | Some("") => Ok(()),
        Some(_) => Err(Error::invalid(
            "Bulkhead does not support checkpoint-dir: checkpoints are kept with their container",
        )),
    }
}

/// Handles `GET /containers/{name}/checkpoints`.
pub async fn list(request: Request) -> Result<Answer> {
    refuse_directory(request.param("dir"))?;
    let names = request.container()?.checkpoints();
    let checkpoints: Vec<_> = names.into_iter().map(|name| Checkpoint { name }).collect();
    Ok(response::json(&checkpoints))
}

/// Handles `POST /containers/{name}/checkpoints`.
pub async fn create(mut request: Request) -> Result<Answer> {
    let options: CreateOptions = decode(&request.json().await?)?;
    refuse_directory(Some(&options.checkpoint_dir))?;
    request
        .container()?
        .checkpoint(CheckpointRequest {
            name: options.checkpoint_id.parse()?,
            leave_running: !options.exit,
        })
        .await?;
    Ok(response::empty(StatusCode::CREATED))
}

/// Handles `DELETE /containers/{name}/checkpoints/{item}`.
pub async fn remove(request: Request) -> Result<Answer> {
    refuse_directory(request.param("dir"))?;
    request
        .container()?
        .remove_checkpoint(&request.item.parse()?, &request.engine.sandboxes)?;
    Ok(response::empty(StatusCode::NO_CONTENT))
}
