//! The route that changes a container's policy, which Docker lacks.

use std::time::SystemTime;

use hyper::StatusCode;
use serde::Deserialize;

use super::request::{Request, decode};
use super::response::{self, Answer};
use crate::containers::PolicyChange;
use crate::error::Result;
use crate::settings::{TimeSpan, parse_egress};

/// The body of `POST /containers/{name}/policy`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct ChangeRequest {
    /// The time that the container has left, from now.
    ttl: Option<String>,
    /// The whole new list. An empty one allows nothing.
    egress: Option<Vec<String>>,
}

/// Handles `POST /containers/{name}/policy`.
pub async fn change(mut request: Request) -> Result<Answer> {
    let ChangeRequest { ttl, egress } = decode(&request.json().await?)?;
    let ttl = ttl.map(|text| text.parse::<TimeSpan>()).transpose()?;
    let parse = |entries: Vec<String>| match entries[..] {
        [] => Ok(Vec::new()),
        _ => parse_egress(&entries.join(",")),
    };
    let change = PolicyChange {
        expires: ttl.map(|ttl| SystemTime::now() + ttl.0),
        egress: egress.map(parse).transpose()?,
    };
    let containers = &request.engine.containers;
    containers
        .change_policy(request.container()?, change, &request.caller)
        .await?;
    Ok(response::empty(StatusCode::NO_CONTENT))
}
