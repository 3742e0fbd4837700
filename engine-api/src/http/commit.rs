//! `/commit`.

use hyper::StatusCode;
use serde_json::json;

use super::images::new_name;
use super::request::{Request, decode};
use super::response::{self, Answer};
use crate::containers::CommitRequest;
use crate::error::Result;

pub async fn commit(mut request: Request) -> Result<Answer> {
    let config = decode(&request.json().await?)?;
    let text = |key| request.text(key).unwrap_or_default().to_owned();
    let containers = &request.engine.containers;
    let container = containers.find(&text("container"))?;
    let commit = CommitRequest {
        config,
        changes: request.texts("changes"),
        author: text("author"),
        comment: text("comment"),
        name: new_name(&request)?,
        pause: request.text("pause").is_none() || request.flag("pause"),
    };
    let id = containers.commit(container, commit).await?;
    Ok(response::json_with(StatusCode::CREATED, &json!({"Id": id})))
}
