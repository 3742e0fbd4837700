//! The exec routes.

use futures_util::FutureExt;
use hyper::StatusCode;
use serde::Deserialize;
use serde_json::json;

use super::hijack::{self, DetachKeys, Framing, Input, Session};
use super::request::{Request, decode};
use super::response::{self, Answer};
use crate::containers::{ExecConfig, ExecState};
use crate::error::Result;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Start {
    detach: bool,
    tty: bool,
    console_size: Option<[u16; 2]>,
}

pub async fn create(mut request: Request) -> Result<Answer> {
    let config: ExecConfig = decode(&request.json().await?)?;
    DetachKeys::parse(Some(&config.detach_keys), config.tty)?;
    let exec =
        request
            .engine
            .containers
            .create_exec(&request.caller, request.container()?, config)?;
    Ok(response::json_with(
        StatusCode::CREATED,
        &json!({"Id": exec.id}),
    ))
}

pub async fn start(mut request: Request) -> Result<Answer> {
    let start: Start = decode(&request.json().await?)?;
    let containers = request.engine.containers.clone();
    let exec = containers.find_exec(&request.name)?;
    let detach_keys = DetachKeys::parse(Some(&exec.config.detach_keys), exec.config.tty)?;
    exec.claim()?;
    if start.detach {
        containers
            .start_exec(exec, start.console_size, false)
            .await
            .1?;
        return Ok(response::empty(StatusCode::OK));
    }
    let framing = Framing {
        tty: start.tty,
        stdout: exec.config.attach_stdout,
        stderr: exec.config.attach_stderr,
    };
    let session = async move {
        let (output, writer) = containers
            .start_exec(exec.clone(), start.console_size, true)
            .await;
        let input = exec.config.attach_stdin.then(|| Input {
            writer: std::future::ready(writer.ok()).boxed(),
            closes: true,
            detach_keys,
            on_detach: Box::new(move || {
                exec.container
                    .announce("exec_detach", [("execID", exec.id.to_string())])
            }),
        });
        Session { output, input }
    };
    Ok(hijack::answer(&request, framing, session.boxed()))
}

pub async fn resize(request: Request) -> Result<Answer> {
    request
        .engine
        .containers
        .find_exec(&request.name)?
        .resize(request.terminal_size()?)
        .await?;
    Ok(response::empty(StatusCode::OK))
}

pub async fn inspect(request: Request) -> Result<Answer> {
    let exec = request.engine.containers.find_exec(&request.name)?;
    let (config, state) = (&exec.config, exec.state());
    let (program, arguments) = config
        .cmd
        .iter()
        .find_map(|command| command.split_first())
        .unzip();
    let runner = exec
        .container
        .view()
        .runner
        .clone()
        .filter(|_| state == ExecState::Running);
    Ok(response::json(&json!({
        "ID": exec.id,
        "ContainerID": exec.container.id,
        "Running": matches!(state, ExecState::Starting | ExecState::Running),
        "ExitCode": if let ExecState::Exited(code) = state { Some(code) } else { None },
        "Pid": runner.map_or(0, |runner| runner.pid()),
        "OpenStdin": config.attach_stdin,
        "OpenStdout": config.attach_stdout,
        "OpenStderr": config.attach_stderr,
        "CanRemove": false,
        "DetachKeys": "",
        "ProcessConfig": {
            "tty": config.tty, "entrypoint": program, "arguments": arguments,
            "privileged": config.privileged, "user": config.user,
        },
    })))
}
