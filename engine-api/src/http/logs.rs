//! `docker logs`: a container's stored output and, with `follow`, what it writes next.

use super::format;
use super::framing::Framing;
use super::request::Request;
use super::response::{self, Answer};
use crate::containers::LogRequest;
use crate::error::{Error, Result};

/// How many bytes of frames are sent together. Details can make a chunk of short lines thousands of times as large.
const BATCH_SIZE: usize = 256 << 10;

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
    // The CLI expects the space even if there are no details.
    let details = if request.flag("details") {
        container.view().log_details()? + " "
    } else {
        String::new()
    };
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
                    if wire.len() >= BATCH_SIZE {
                        sink.send(std::mem::take(&mut wire)).await;
                    }
                }
                sink.send(wire).await;
            }
            Ok(())
        },
    ))
}
