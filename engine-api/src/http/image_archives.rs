//! The routes on which images come and go as tars: load, save and import.

use futures_util::FutureExt;
use reqwest::Url;
use serde_json::{Value, json};

use super::images;
use super::progress::{self, Lines};
use super::request::Request;
use super::response::{self, Answer};
use crate::build::{apply_changes, fetch};
use crate::error::{Error, Result};
use crate::images::archive::LoadProgress;
use crate::images::{ImportRequest, Platform, RunConfig};

fn render(progress: LoadProgress) -> Value {
    let text = match progress {
        LoadProgress::Unpacking {
            diff_id,
            done,
            total,
        } => return progress::bar(diff_id.id().short(), "Loading layer", done, total),
        LoadProgress::Renamed(name, former) => format!(
            "The image {} already exists, renaming the old one with ID {former} to empty string\n",
            name.familiar()
        ),
        LoadProgress::Named(name) => format!("Loaded image: {}\n", name.familiar()),
        LoadProgress::Unnamed(id) => format!("Loaded image ID: {id}\n"),
    };
    json!({"stream": text})
}

/// docker-py tells a bad archive from a failed request by the error being in the stream.
pub async fn load(request: Request) -> Result<Answer> {
    let quiet = request.text("quiet").is_none() || request.flag("quiet");
    let images = request.engine.images.clone();
    let loading = |lines: Lines| async move {
        let report = |progress| {
            if !(quiet && matches!(progress, LoadProgress::Unpacking { .. })) {
                lines.send(render(progress));
            }
        };
        let loaded = images.load_archive(request.body, &report).await;
        loaded.inspect_err(|error| {
            request
                .engine
                .audit
                .note_failure(&request.caller.who, "POST /images/load", error)
        })
    };
    Ok(progress::stream_with_errors(|lines| loading(lines).boxed()).await)
}

pub async fn save(request: Request) -> Result<Answer> {
    let names = if request.name.is_empty() {
        request.texts("names")
    } else {
        vec![request.name]
    };
    let mut saving = request.engine.images.save(&names)?;
    Ok(response::streamed("application/x-tar", async move |sink| {
        while let Some(chunk) = saving.next().await? {
            sink.send(chunk).await;
        }
        Ok(())
    }))
}

/// The source as the image's history will have it: without any password.
fn without_password(source: &str) -> String {
    let cleaned = Url::parse(source)
        .ok()
        .and_then(|mut url| url.set_password(None).ok().map(|()| url));
    cleaned.map_or_else(|| source.to_owned(), String::from)
}

/// `fromSrc` is a URL, or `-` for the request's body.
pub async fn import(request: Request) -> Result<Answer> {
    let source = request
        .text("fromSrc")
        .ok_or_else(|| Error::invalid("give fromImage or fromSrc"))?
        .to_owned();
    let (shown, mut config) = (without_password(&source), RunConfig::default());
    apply_changes(&mut config, &request.texts("changes"))?;
    let import = ImportRequest {
        name: images::new_name(&request)?,
        comment: request
            .text("message")
            .map_or_else(|| format!("Imported from {shown}"), str::to_owned),
        config,
        platform: request.parsed("platform")?.unwrap_or_else(Platform::host),
    };
    // Before anything is downloaded.
    request
        .engine
        .images
        .check_arrival(import.name.as_slice())?;
    let policy = request.engine.containers.policy_for(&request.caller)?;
    let Request {
        engine,
        body,
        caller,
        ..
    } = request;
    let importing = |lines: Lines| async move {
        let image = if source == "-" {
            engine.images.import(import, body).await?
        } else {
            lines.send(json!({"status": format!("Downloading from {shown}")}));
            let fetched = fetch(&engine, &policy, &source)
                .await
                .inspect_err(|error| {
                    engine
                        .audit
                        .note_failure(&caller.who, "POST /images/create", error)
                })?;
            engine.images.import(import, fetched.file).await?
        };
        lines.send(json!({"status": image.id}));
        Ok(())
    };
    progress::stream(|lines| importing(lines).boxed()).await
}
