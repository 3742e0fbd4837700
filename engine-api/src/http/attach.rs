//! Attaching to a container, and resizing its terminal.

use futures_util::{FutureExt, StreamExt, stream};
use hyper::StatusCode;

use super::hijack::{self, DetachKeys, Framing, Input, Session};
use super::request::Request;
use super::response::{self, Answer};
use crate::containers::LogRequest;
use crate::error::Result;

pub async fn attach(request: Request) -> Result<Answer> {
    let container = request.container()?;
    let view = container.view();
    let framing = Framing {
        tty: view.config.tty,
        stdout: request.flag("stdout"),
        stderr: request.flag("stderr"),
    };
    let detach_keys = DetachKeys::parse(request.text("detachKeys"), framing.tty)?;
    let logs = request
        .flag("logs")
        .then(|| container.logs(LogRequest::default()))
        .transpose()?;
    let history = stream::unfold(logs, async |mut logs| {
        let chunk = logs.as_mut()?.next().await.ok()??;
        Some(((chunk.stream, chunk.bytes.into()), logs))
    });
    // Registered before the answer, so that a start which follows it loses no output.
    let live = request
        .flag("stream")
        .then(|| container.attach())
        .transpose()?;
    let feeding = container.clone();
    let input =
        (live.is_some() && request.flag("stdin") && view.config.open_stdin).then(|| Input {
            writer: async move { feeding.input().await }.boxed(),
            closes: view.config.stdin_once && !framing.tty,
            detach_keys,
            on_detach: Box::new(move || container.announce("detach", [])),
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

pub async fn resize(request: Request) -> Result<Answer> {
    request
        .container()?
        .resize(request.terminal_size()?)
        .await?;
    Ok(response::empty(StatusCode::OK))
}
