//! `GET /containers/{name}/logs`.

use super::format;
use super::hijack::Framing;
use super::request::Request;
use super::response::{self, Answer};
use crate::containers::LogRequest;
use crate::error::{Error, Result};

pub async fn logs(request: Request) -> Result<Answer> {
    let (stdout, stderr, timestamps) = (
        request.flag("stdout"),
        request.flag("stderr"),
        request.flag("timestamps"),
    );
    if !stdout && !stderr {
        return Err(Error::invalid(
            "Bad parameters: you must choose at least one stream",
        ));
    }
    let container = request.container()?;
    let framing = Framing {
        tty: container.view().config.tty,
        stdout,
        stderr,
    };
    // A line has no details, but the CLI expects the space after them.
    let details = if request.flag("details") { " " } else { "" };
    let mut logs = container.logs(LogRequest {
        follow: request.flag("follow"),
        tail: request.text("tail").and_then(|tail| tail.parse().ok()),
        since: request.time("since")?,
        until: request.time("until")?,
    })?;
    Ok(response::streamed(
        framing.content_type(),
        async move |sink| {
            while let Some(chunk) = logs.next().await? {
                let stamp = if timestamps {
                    format!("{:.9} ", format::timestamp(chunk.time))
                } else {
                    String::new()
                };
                // SDKs hand each frame to their caller as one line.
                let mut wire = Vec::new();
                chunk.lines().for_each(|line| {
                    framing.put(
                        &mut wire,
                        chunk.stream,
                        &[stamp.as_bytes(), details.as_bytes(), line],
                    )
                });
                sink.send(wire).await;
            }
            Ok(())
        },
    ))
}
