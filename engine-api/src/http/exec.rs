//! `docker exec`. A client first creates an exec in a container, and then starts it by its id.

use bollard_stubs::models::{ExecInspectResponse, ProcessConfig};
use bulkhead_vmm::records::Stream;
use futures_util::{FutureExt, StreamExt, stream};
use hyper::StatusCode;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::detach_keys::DetachKeys;
use super::framing::Framing;
use super::hijack::{self, Input, OnEof, Session};
use super::models::IdResponse;
use super::request::{Request, decode};
use super::response::{self, Answer};
use crate::containers::{ExecConfig, ExecStartOptions, ExecState, parse_signal};
use crate::error::Result;

/// The body of a request to start an exec.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct StartRequest {
    detach: bool,
    tty: bool,
    /// The terminal's rows and columns.
    console_size: Option<[u16; 2]>,
}

/// The answer of `GET /exec/{name}/json`.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct ExecDetails {
    #[serde(flatten)]
    model: ExecInspectResponse,
    /// This is `null` until the process has exited.
    exit_code: Option<u8>,
    /// Whether it was killed for passing its `Timeout`. Docker lacks this.
    timed_out: bool,
}

/// Handles `POST /containers/{name}/exec`.
pub async fn create(mut request: Request) -> Result<Answer> {
    let config: ExecConfig = decode(&request.json().await?)?;
    // The keys are used only at the start, but a mistake in them is reported now.
    DetachKeys::parse(Some(&config.detach_keys), config.tty)?;
    let exec = request.engine.containers.execs.create(
        &request.caller,
        request.container()?,
        &request.name,
        config,
    )?;
    Ok(response::json_with(
        StatusCode::CREATED,
        &IdResponse {
            id: exec.id.to_string(),
        },
    ))
}

/// Handles `POST /exec/{name}/start`, which hijacks the connection unless the body says `Detach`.
pub async fn start(mut request: Request) -> Result<Answer> {
    let start: StartRequest = decode(&request.json().await?)?;
    let options = ExecStartOptions {
        detach: start.detach,
        console_size: start.console_size,
    };
    let execs = request.engine.containers.execs.clone();
    let exec = execs.find(&request.name)?;
    let detach_keys = DetachKeys::parse(Some(&exec.config.detach_keys), exec.config.tty)?;
    exec.check_container()?;
    let claimed = exec.claim();
    if start.detach {
        claimed?;
        let (_, started) = execs.start(exec, options).await;
        started?;
        return Ok(response::empty(StatusCode::OK));
    }
    let framing = Framing {
        tty: start.tty,
        stdout: exec.config.attach_stdout,
        stderr: exec.config.attach_stderr,
    };
    if let Err(error) = claimed {
        // compose's `watch` starts an exec twice, and gives up unless this is an error in the stream.
        let output = stream::iter([(Stream::Stdout, format!("{error}\r\n").into())]).boxed();
        let session = std::future::ready(Session {
            output,
            input: None,
        });
        return Ok(hijack::answer(
            &request,
            Framing {
                stdout: true,
                ..framing
            },
            session.boxed(),
        ));
    }
    let session = async move {
        let (output, writer) = execs.start(exec.clone(), options).await;
        let input = exec.config.attach_stdin.then(|| Input {
            writer: std::future::ready(writer.ok()).boxed(),
            on_eof: OnEof::CloseStdin,
            detach_keys,
            on_detach: Box::new(move || {
                exec.container
                    .emit_event("exec_detach", [("execID", exec.id.to_string())])
            }),
        });
        Session { output, input }
    };
    Ok(hijack::answer(
        &request,
        framing,
        even_if_dropped(session).boxed(),
    ))
}

/// Returns a future that begins `session` when it is first polled, or when it is dropped. An exec that has been claimed
/// has to run, however soon its client hangs up.
fn even_if_dropped(
    session: impl Future<Output = Session> + Send + 'static,
) -> impl Future<Output = Session> {
    let (hold, released) = oneshot::channel::<()>();
    let task = tokio::spawn(released.then(|_| session));
    async move {
        drop(hold);
        task.await.unwrap_or_else(|_| Session {
            output: stream::empty().boxed(),
            input: None,
        })
    }
}

/// Handles `POST /exec/{name}/resize`.
pub async fn resize(request: Request) -> Result<Answer> {
    request
        .engine
        .containers
        .execs
        .find(&request.name)?
        .resize(request.terminal_size()?)
        .await?;
    Ok(response::empty(StatusCode::OK))
}

/// Handles `POST /exec/{name}/kill`, which Docker lacks.
pub async fn kill(request: Request) -> Result<Answer> {
    let exec = request.engine.containers.execs.find(&request.name)?;
    exec.signal(parse_signal(request.param("signal").unwrap_or("KILL"))?)
        .await?;
    Ok(response::empty(StatusCode::NO_CONTENT))
}

/// Handles `GET /exec/{name}/json`.
pub async fn inspect(request: Request) -> Result<Answer> {
    let exec = request.engine.containers.execs.find(&request.name)?;
    let config = &exec.config;
    let state = exec.state();
    let command = config.cmd.as_deref().unwrap_or_default();
    // The process has no pid on the host, so the pid of its VM's runner stands in.
    let pid = match &exec.container.view().runner {
        Some(runner) if state == ExecState::Running => runner.pid(),
        _ => 0,
    };
    Ok(response::json(&ExecDetails {
        model: ExecInspectResponse {
            id: Some(exec.id.to_string()),
            container_id: Some(exec.container.id.to_string()),
            running: Some(matches!(state, ExecState::Starting | ExecState::Running)),
            pid: Some(pid.into()),
            open_stdin: Some(config.attach_stdin),
            open_stdout: Some(config.attach_stdout),
            open_stderr: Some(config.attach_stderr),
            can_remove: Some(false),
            detach_keys: Some(String::new()),
            process_config: Some(ProcessConfig {
                tty: Some(config.tty),
                entrypoint: command.first().cloned(),
                arguments: command.get(1..).map(<[String]>::to_vec),
                privileged: Some(config.privileged),
                user: Some(config.user.clone()),
            }),
            ..Default::default()
        },
        exit_code: match state {
            ExecState::Exited(exit) => Some(exit.code),
            _ => None,
        },
        timed_out: matches!(state, ExecState::Exited(exit) if exit.timed_out),
    }))
}
