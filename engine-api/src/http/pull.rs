//! `POST /images/create`, with Docker's progress messages.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use futures_util::FutureExt;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::format;
use super::request::Request;
use super::response::{self, Answer, JSON};
use crate::error::{Error, Result};
use crate::images::{Credentials, LayerStep, Progress, PullRequest, split_reference};
use crate::{go_json, lock};

const BAR_WIDTH: u64 = 50;
const BAR_INTERVAL: Duration = Duration::from_millis(100);

/// Whatever cannot be read means anonymous. Clients differ in the alphabet and the padding.
fn credentials(request: &Request) -> Option<Credentials> {
    let text = request
        .headers
        .get("x-registry-auth")?
        .to_str()
        .ok()?
        .replace('+', "-")
        .replace('/', "_");
    go_json::from_slice(
        &BASE64_URL_SAFE_NO_PAD
            .decode(text.trim_end_matches('='))
            .ok()?,
    )
    .ok()
}

fn render_step(id: &str, step: LayerStep) -> Value {
    let bar = |status: &str, done: u64, total: u64| {
        let filled = done
            .min(total)
            .saturating_mul(BAR_WIDTH)
            .checked_div(total)
            .unwrap_or(BAR_WIDTH);
        let bar: String = (0..=BAR_WIDTH)
            .map(|place| {
                ['=', '>', ' '][usize::from(place >= filled) + usize::from(place > filled)]
            })
            .collect();
        let progress = format!("[{bar}] {:>8}/{}", format::size(done), format::size(total));
        json!({"status": status, "progressDetail": {"current": done, "total": total}, "progress": progress, "id": id})
    };
    let status = match step {
        LayerStep::Downloading { done, total } => return bar("Downloading", done, total),
        LayerStep::Extracting { done, total } => return bar("Extracting", done, total),
        LayerStep::Retrying { seconds } => &format!(
            "Retrying in {seconds} second{}",
            if seconds == 1 { "" } else { "s" }
        ),
        LayerStep::Present => "Already exists",
        LayerStep::Queued => "Pulling fs layer",
        LayerStep::Verifying => "Verifying Checksum",
        LayerStep::Downloaded => "Download complete",
        LayerStep::Complete => "Pull complete",
    };
    json!({"status": status, "progressDetail": {}, "id": id})
}

fn render(progress: Progress) -> Value {
    match progress {
        Progress::Started(name) => {
            json!({"status": format!("Pulling from {}", name.repository.path()), "id": name.version.to_string()})
        }
        Progress::Layer(blob, step) => render_step(blob.id().short(), step),
        Progress::Resolved(digest) => json!({"status": format!("Digest: {digest}")}),
        Progress::Finished {
            name,
            changed: true,
        } => json!({"status": format!("Status: Downloaded newer image for {name}")}),
        Progress::Finished {
            name,
            changed: false,
        } => json!({"status": format!("Status: Image is up to date for {name}")}),
    }
}

pub async fn pull(request: Request) -> Result<Answer> {
    let name = request.text("fromImage").ok_or_else(|| {
        Error::Unsupported("Bulkhead does not support import (fromSrc): give fromImage".to_owned())
    })?;
    let (repository, version) = split_reference(name)?;
    let (version, platform) = (
        request.parsed("tag")?.or(version),
        request.parsed("platform")?,
    );
    let pull = PullRequest {
        repository,
        version,
        platform,
        credentials: credentials(&request).unwrap_or_default(),
    };

    let (sender, mut messages) = mpsc::unbounded_channel();
    let images = request.engine.images.clone();
    let pulling = async move {
        let last_bars = Mutex::new(HashMap::new());
        let report = |progress: Progress| {
            if let Progress::Layer(
                blob,
                LayerStep::Downloading { done, total } | LayerStep::Extracting { done, total },
            ) = &progress
                && done < total
            {
                let mut last_bars = lock(&last_bars);
                if last_bars
                    .get(blob)
                    .is_some_and(|last: &Instant| last.elapsed() < BAR_INTERVAL)
                {
                    return;
                }
                last_bars.insert(blob.clone(), Instant::now());
            }
            let _ = sender.send(Ok(render(progress)));
        };
        let pulled = tokio::select! {
            pulled = images.pull(&pull, &report) => pulled,
            () = sender.closed() => Ok(()),
        };
        let _ = pulled.map_err(|error| sender.send(Err(error)));
    };
    tokio::spawn(pulling.boxed());

    // A failure before any progress gets a status code; a later one is the stream's last line.
    let mut message = messages.recv().await.transpose()?.map(Ok);
    Ok(response::streamed(JSON, async move |sink| {
        while let Some(line) = message {
            let line = line.map_err(|error: Error| error.to_string());
            let line = line
                .unwrap_or_else(|text| json!({"error": text, "errorDetail": {"message": text}}));
            sink.send(format!("{line}\r\n")).await;
            message = messages.recv().await;
        }
        Ok(())
    }))
}
