//! The routes that move a container through its life.

use hyper::StatusCode;
use serde_json::json;

use super::request::Request;
use super::response::{self, Answer, JSON};
use crate::containers::{Stop, WaitCondition};
use crate::error::{Error, Result};

/// Docker lets this much through, for clients that send `{}` or `null`.
const TOLERATED_START_BODY: usize = 7;

fn done((): ()) -> Answer {
    response::empty(StatusCode::NO_CONTENT)
}

fn done_unless_already(changed: bool) -> Answer {
    response::empty(if changed {
        StatusCode::NO_CONTENT
    } else {
        StatusCode::NOT_MODIFIED
    })
}

fn stop_options(request: &Request) -> Result<Stop> {
    Ok(Stop {
        signal: request.text("signal").map(str::to_owned),
        seconds: request.number("t")?,
    })
}

pub async fn start(request: Request) -> Result<Answer> {
    if request.body.start.len() > TOLERATED_START_BODY {
        return Err(Error::invalid(
            "starting container with non-empty request body was removed in API v1.24",
        ));
    }
    super::checkpoints::refuse_directory(request.text("checkpoint-dir"))?;
    let container = request.container()?;
    match request.parsed("checkpoint")? {
        Some(checkpoint) => container.start_from(&checkpoint).await,
        None => container.start().await,
    }
    .map(done_unless_already)
}

pub async fn stop(request: Request) -> Result<Answer> {
    request
        .container()?
        .stop(&stop_options(&request)?)
        .await
        .map(done_unless_already)
}

pub async fn restart(request: Request) -> Result<Answer> {
    request
        .container()?
        .restart(&stop_options(&request)?)
        .await
        .map(done)
}

pub async fn kill(request: Request) -> Result<Answer> {
    let killed = async { request.container()?.kill(request.text("signal")).await };
    killed
        .await
        .map(done)
        .map_err(|error| error.prefixed(format_args!("cannot kill container: {}", request.name)))
}

pub async fn pause(request: Request) -> Result<Answer> {
    request.container()?.set_paused(true).await.map(done)
}

pub async fn unpause(request: Request) -> Result<Answer> {
    request.container()?.set_paused(false).await.map(done)
}

pub async fn rename(request: Request) -> Result<Answer> {
    let name = request
        .parsed("name")?
        .ok_or_else(|| Error::invalid("Neither old nor new names may be empty"))?;
    request.container()?.rename(name).await.map(done)
}

pub async fn remove(request: Request) -> Result<Answer> {
    if request.flag("link") {
        return Err(Error::invalid("Bulkhead does not support link"));
    }
    let (container, force) = (request.container()?, request.flag("force"));
    if request.flag("v") {
        request
            .engine
            .containers
            .remove_with_volumes(&container, force)
            .await
            .map(done)
    } else {
        container.remove(force).await.map(done)
    }
}

/// The CLI sends start only once it has this answer's head.
pub async fn wait(request: Request) -> Result<Answer> {
    let condition = match request.text("condition").unwrap_or("not-running") {
        "not-running" => WaitCondition::NotRunning,
        "next-exit" => WaitCondition::NextExit,
        "removed" => WaitCondition::Removed,
        other => return Err(Error::Invalid(format!("invalid condition: {other:?}"))),
    };
    let exit = request.container()?.wait(condition);
    Ok(response::streamed(JSON, async |sink| {
        sink.json(&json!({"StatusCode": exit.await})).await;
        Ok(())
    }))
}

pub async fn prune(request: Request) -> Result<Answer> {
    let (removed, reclaimed) = request.engine.containers.prune(&request.filters()?).await?;
    Ok(response::json(
        &json!({"ContainersDeleted": removed, "SpaceReclaimed": reclaimed}),
    ))
}
