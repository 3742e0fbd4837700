//! The commands about containers for which the docker CLI has none: `suspend`, `resume`, `fork`, `ttl`, `egress` and
//! `kill-exec`.

use std::io::Write;
use std::path::Path;

use anyhow::Context;
use hyper::Method;
use serde::Deserialize;
use serde_json::Value;

use super::client::{Client, escape};

/// The daemon's answer to a fork.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Forks {
    pub ids: Vec<String>,
}

/// Posts to a route of the Bulkhead on `socket`, and returns the body of the answer.
#[tokio::main(flavor = "current_thread")]
async fn post(socket: &Path, path: &str, body: &Value) -> anyhow::Result<String> {
    let client = Client::new(socket);
    client.ping().await?;
    client.call(Method::POST, path, body).await
}

/// Suspends or resumes each container, as `action` says, and prints its name as `docker pause` does.
pub fn change(socket: &Path, action: &str, containers: &[String]) -> anyhow::Result<()> {
    for container in containers {
        post(
            socket,
            &format!("/containers/{}/{action}", escape(container)),
            &Value::Null,
        )?;
        writeln!(std::io::stdout(), "{container}")?;
    }
    Ok(())
}

/// Forks a container, and prints the id of each fork.
pub fn fork(socket: &Path, container: &str, count: usize) -> anyhow::Result<()> {
    let path = format!("/containers/{}/fork?count={count}", escape(container));
    let answer = post(socket, &path, &Value::Null)?;
    let Forks { ids } = serde_json::from_str(&answer).context("read the daemon's answer")?;
    Ok(ids
        .iter()
        .try_for_each(|id| writeln!(std::io::stdout(), "{id}"))?)
}

/// Makes a `change` to a container's policy, and prints its name as `docker update` does.
pub fn change_policy(socket: &Path, container: &str, change: &Value) -> anyhow::Result<()> {
    post(
        socket,
        &format!("/containers/{}/policy", escape(container)),
        change,
    )?;
    Ok(writeln!(std::io::stdout(), "{container}")?)
}

pub fn kill_exec(socket: &Path, exec: &str, signal: &str) -> anyhow::Result<()> {
    let path = format!("/exec/{}/kill?signal={}", escape(exec), escape(signal));
    post(socket, &path, &Value::Null).map(drop)
}
