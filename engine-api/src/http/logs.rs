//! `docker logs`: a container's stored output and, with `follow`, what it writes next.

use super::format;
use super::framing::Framing;
use super::request::Request;
use super::response::{self, Answer};
use crate::containers::LogRequest;
use crate::error::{Error, Result};

/// Handles `GET /containers/{name}/logs`.
pub async fn logs(request: Request) -> Result<Answer> {
    let stdout = request.flag("stdout");
    let stderr = request.flag("stderr");
    let timestamps = request.flag("timestamps");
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
        // Anything but a count, such as `all` or -1, means every line.
        tail: request.param("tail").and_then(|tail| tail.parse().ok()),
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
                // Each line gets a frame of its own, because SDKs hand each frame to their caller as one line.
                let mut wire = Vec::new();
                for line in chunk.lines() {
                    let parts = [stamp.as_bytes(), details.as_bytes(), line];
                    framing.append_frame(&mut wire, chunk.stream, &parts);
                }
                sink.send(wire).await;
            }
            Ok(())
        },
    ))
}
