//! Attaching to a container, and resizing its terminal.

use futures_util::{FutureExt, StreamExt, stream};
use hyper::StatusCode;

use super::detach_keys::DetachKeys;
use super::framing::Framing;
use super::hijack::{self, Input, OnEof, Session};
use super::request::Request;
use super::response::{self, Answer};
use crate::containers::LogRequest;
use crate::error::Result;

/// Handles `POST /containers/{name}/attach`. `logs` asks for the output so far, and `stream` for what follows.
pub async fn attach(request: Request) -> Result<Answer> {
    let container = request.container()?;
    let view = container.view();
    let framing = Framing {
        tty: view.config.tty,
        stdout: request.flag("stdout"),
        stderr: request.flag("stderr"),
    };
    let detach_keys = DetachKeys::parse(request.param("detachKeys"), framing.tty)?;
    let logs = request
        .flag("logs")
        .then(|| container.logs(LogRequest::default()))
        .transpose()?;
    let history = stream::unfold(logs, async |mut logs| {
        let chunk = logs.as_mut()?.next().await.unwrap_or_else(|error| {
            // A hijacked connection has no way to carry an error.
            tracing::warn!("replay a log to an attached client: {error}");
            None
        })?;
        Some(((chunk.stream, chunk.bytes.into()), logs))
    });
    // The client is attached before it is answered, so that a start which follows the answer loses no output.
    let live = request
        .flag("stream")
        .then(|| container.attach(&request.name))
        .transpose()?;
    let takes_input = live.is_some() && request.flag("stdin") && view.config.open_stdin;
    let input = takes_input.then(|| {
        let receiver = container.clone();
        Input {
            writer: async move { receiver.input().await }.boxed(),
            on_eof: if view.config.stdin_once && !framing.tty {
                OnEof::CloseStdin
            } else {
                OnEof::EndSession
            },
            detach_keys,
            on_detach: Box::new(move || container.emit_event("detach", [])),
        }
    });
    let session = Session {
        output: history.chain(stream::iter(live).flatten()).boxed(),
        input,
    };
    Ok(hijack::answer(
        &request,
        framing,
        std::future::ready(session).boxed(),
    ))
}

/// Handles `POST /containers/{name}/resize`.
pub async fn resize(request: Request) -> Result<Answer> {
    request
        .container()?
        .resize(request.terminal_size()?)
        .await?;
    Ok(response::empty(StatusCode::OK))
}
