//! `bulkhead suspend`, `resume` and `fork`, for which the docker CLI has no command.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, bail};
use hyper::{Method, StatusCode};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use super::client::{Body, Client, read_text};

#[derive(Deserialize)]
struct Refusal {
    message: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Forks {
    ids: Vec<String>,
}

/// Posts to one of a container's routes, and returns the body of the answer. An error has the daemon's message.
async fn post(client: &Client, container: &str, action: &str) -> anyhow::Result<String> {
    let path = format!(
        "/containers/{}/{action}",
        utf8_percent_encode(container, NON_ALPHANUMERIC)
    );
    let response = client.send(Method::POST, &path, Body::default()).await?;
    let status = response.status();
    let text = read_text(response).await?;
    if !status.is_success() && status != StatusCode::NOT_MODIFIED {
        bail!(serde_json::from_str(&text).map_or(text, |Refusal { message }| message));
    }
    Ok(text)
}

/// Suspends or resumes each container, as `action` says, and prints its name as `docker pause` does.
#[tokio::main(flavor = "current_thread")]
pub async fn change(socket: &Path, action: &str, containers: &[String]) -> anyhow::Result<()> {
    let client = Client::new(socket);
    client.ping().await?;
    for container in containers {
        post(&client, container, action).await?;
        writeln!(std::io::stdout(), "{container}")?;
    }
    Ok(())
}

/// Forks a container, and prints the id of each fork.
#[tokio::main(flavor = "current_thread")]
pub async fn fork(socket: &Path, container: &str, count: usize) -> anyhow::Result<()> {
    let client = Client::new(socket);
    client.ping().await?;
    let answer = post(&client, container, &format!("fork?count={count}")).await?;
    let Forks { ids } = serde_json::from_str(&answer).context("read the daemon's answer")?;
    Ok(ids
        .iter()
        .try_for_each(|id| writeln!(std::io::stdout(), "{id}"))?)
}
