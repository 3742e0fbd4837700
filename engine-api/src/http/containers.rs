//! The routes that start, stop, pause, rename, wait for and remove containers.

use bollard_stubs::models::{ContainerPruneResponse, ContainerWaitResponse};
use hyper::StatusCode;

use super::models::{int64, strings};
use super::request::Request;
use super::response::{self, Answer, JSON};
use crate::containers::{AnonymousVolumes, Force, Stop, WaitCondition};
use crate::error::{Error, Result};

/// The longest body that start ignores. Docker lets this much through, for clients that send `{}` or `null`.
const MAX_START_BODY_SIZE: usize = 7;

fn no_content() -> Answer {
    response::empty(StatusCode::NO_CONTENT)
}

/// Answers a start or a stop, which gets a 304 if the container was in that state already.
fn no_content_or_not_modified(changed: bool) -> Answer {
    if changed {
        no_content()
    } else {
        response::empty(StatusCode::NOT_MODIFIED)
    }
}

fn stop_options(request: &Request) -> Result<Stop> {
    Ok(Stop {
        signal: request.param("signal").map(str::to_owned),
        seconds: request.number("t")?,
        reason: None,
    })
}

/// Handles `POST /containers/{name}/start`, which can also restore a checkpoint.
pub async fn start(request: Request) -> Result<Answer> {
    if request.body.buffered.len() > MAX_START_BODY_SIZE {
        return Err(Error::invalid(
            "starting container with non-empty request body was removed in API v1.24",
        ));
    }
    super::checkpoints::refuse_directory(request.param("checkpoint-dir"))?;
    let container = request.container()?;
    let changed = match request.parsed("checkpoint")? {
        Some(checkpoint) => container.start_from(&checkpoint).await?,
        None => container.start().await?,
    };
    Ok(no_content_or_not_modified(changed))
}

/// Handles `POST /containers/{name}/stop`.
pub async fn stop(request: Request) -> Result<Answer> {
    let changed = request.container()?.stop(&stop_options(&request)?).await?;
    Ok(no_content_or_not_modified(changed))
}

/// Handles `POST /containers/{name}/restart`.
pub async fn restart(request: Request) -> Result<Answer> {
    request
        .container()?
        .restart(&stop_options(&request)?)
        .await?;
    Ok(no_content())
}

/// Handles `POST /containers/{name}/kill`. As on Docker, every error starts with the same words.
pub async fn kill(request: Request) -> Result<Answer> {
    let prefix =
        |error: Error| error.prefixed(format_args!("cannot kill container: {}", request.name));
    let container = request.container().map_err(prefix)?;
    container
        .kill(request.param("signal"))
        .await
        .map_err(prefix)?;
    Ok(no_content())
}

/// Handles `POST /containers/{name}/pause`.
pub async fn pause(request: Request) -> Result<Answer> {
    request.container()?.pause().await?;
    Ok(no_content())
}

/// Handles `POST /containers/{name}/unpause`.
pub async fn unpause(request: Request) -> Result<Answer> {
    request.container()?.unpause().await?;
    Ok(no_content())
}

/// Handles `POST /containers/{name}/rename`.
pub async fn rename(request: Request) -> Result<Answer> {
    let name = request
        .parsed("name")?
        .ok_or_else(|| Error::invalid("Neither old nor new names may be empty"))?;
    request.container()?.rename(name).await?;
    Ok(no_content())
}

/// Handles `DELETE /containers/{name}`. With `v`, the container's anonymous volumes are removed too. With `link`, the
/// name is one that `--link` has given, and only that link is removed.
pub async fn remove(request: Request) -> Result<Answer> {
    if request.flag("link") {
        request.engine.containers.remove_link(&request.name).await?;
        return Ok(no_content());
    }
    let container = request.container()?;
    let force = if request.flag("force") {
        Force::Yes
    } else {
        Force::No
    };
    let volumes = if request.flag("v") {
        AnonymousVolumes::Remove
    } else {
        AnonymousVolumes::Keep
    };
    container.remove(force, volumes).await?;
    Ok(no_content())
}

/// Handles `POST /containers/{name}/wait`. The head goes out at once and the body at the exit, because the CLI sends
/// its start request only when it has this head.
pub async fn wait(request: Request) -> Result<Answer> {
    let condition = match request.param("condition").unwrap_or("not-running") {
        "not-running" => WaitCondition::NotRunning,
        "next-exit" => WaitCondition::NextExit,
        "removed" => WaitCondition::Removed,
        other => return Err(Error::Invalid(format!("invalid condition: {other:?}"))),
    };
    let exit = request.container()?.wait(condition);
    Ok(response::streamed(JSON, async |sink| {
        let answer = ContainerWaitResponse {
            status_code: exit.await.into(),
            error: None,
        };
        sink.json(&answer).await;
        Ok(())
    }))
}

/// Handles `POST /containers/prune`.
pub async fn prune(request: Request) -> Result<Answer> {
    let (removed, reclaimed) = request.engine.containers.prune(&request.filters()?).await?;
    Ok(response::json(&ContainerPruneResponse {
        containers_deleted: Some(strings(&removed)),
        space_reclaimed: Some(int64(reclaimed)),
    }))
}
