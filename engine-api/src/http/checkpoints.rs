//! `/containers/{name}/checkpoints`.

use hyper::StatusCode;
use serde::Deserialize;
use serde_json::json;

use super::request::{Request, decode};
use super::response::{self, Answer};
use crate::error::{Error, Result};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct CreateOptions {
    #[serde(rename = "CheckpointID")]
    checkpoint_id: String,
    checkpoint_dir: String,
    exit: bool,
}

pub fn refuse_directory(directory: Option<&str>) -> Result<()> {
    match directory {
        None | Some("") => Ok(()),
        Some(_) => Err(Error::invalid(
            "Bulkhead does not support checkpoint-dir: checkpoints are kept with their container",
        )),
    }
}

pub async fn list(request: Request) -> Result<Answer> {
    refuse_directory(request.text("dir"))?;
    let names = request.container()?.checkpoints();
    Ok(response::json(
        &names.iter().map(|name| json!({"Name": name})).collect(),
    ))
}

pub async fn create(mut request: Request) -> Result<Answer> {
    let options: CreateOptions = decode(&request.json().await?)?;
    refuse_directory(Some(&options.checkpoint_dir))?;
    request
        .container()?
        .checkpoint(options.checkpoint_id.parse()?, options.exit)
        .await?;
    Ok(response::empty(StatusCode::CREATED))
}

pub async fn remove(request: Request) -> Result<Answer> {
    refuse_directory(request.text("dir"))?;
    request
        .container()?
        .remove_checkpoint(&request.item.parse()?, &request.engine.containers.supply)?;
    Ok(response::empty(StatusCode::NO_CONTENT))
}
