//! The routes on which images come and go as tars: load, save and import.

use futures_util::FutureExt;
use reqwest::Url;

use super::images;
use super::progress::{self, Line, LineSender};
use super::request::Request;
use super::response::{self, Answer, TAR};
use crate::build::{apply_changes, fetch};
use crate::error::{Error, Result};
use crate::images::archive::LoadProgress;
use crate::images::{ImportRequest, Platform, RunConfig};

fn render(progress: LoadProgress) -> Line {
    let text = match progress {
        LoadProgress::Unpacking {
            diff_id,
            done,
            total,
        } => return Line::bar(diff_id.id().short(), "Loading layer", done, total),
        LoadProgress::Renamed(name, former) => format!(
            "The image {} already exists, renaming the old one with ID {former} to empty string\n",
            name.familiar()
        ),
        LoadProgress::Named(name) => format!("Loaded image: {}\n", name.familiar()),
        LoadProgress::Unnamed(id) => format!("Loaded image ID: {id}\n"),
    };
    Line::Stream { stream: text }
}

/// Handles `POST /images/load`. Every error is a line of the stream, because that is how docker-py tells a bad archive
/// from a failed request.
pub async fn load(request: Request) -> Result<Answer> {
    let quiet = request.flag_unless_off("quiet");
    let platform = request.json_platform("platform")?;
    let images = request.engine.images.clone();
    let loading = |lines: LineSender| async move {
        let report = |progress| {
            if !(quiet && matches!(progress, LoadProgress::Unpacking { .. })) {
                lines.send(render(progress));
            }
        };
        let loaded = images.load_archive(request.body, platform, &report).await;
        // An error in the stream does not pass through `routes::dispatch`, which audits all other refusals.
        loaded.inspect_err(|error| {
            request
                .engine
                .audit
                .record_if_refusal(&request.caller.who, "POST /images/load", error)
        })
    };
    Ok(progress::stream_with_errors(|lines| loading(lines).boxed()).await)
}

/// Handles `GET /images/{name}/get`, and `GET /images/get`, which takes several `names`.
pub async fn save(request: Request) -> Result<Answer> {
    let platform = request.json_platform("platform")?;
    let names = if request.name.is_empty() {
        request.params("names")
    } else {
        vec![request.name]
    };
    let mut saving = request.engine.images.save(&names, platform.as_ref())?;
    Ok(response::streamed(TAR, async move |sink| {
        while let Some(chunk) = saving.next().await? {
            sink.send(chunk).await;
        }
        Ok(())
    }))
}

/// Returns the source of an import as the image's history will show it, which is without any password.
fn without_password(source: &str) -> String {
    if let Ok(mut url) = Url::parse(source)
        && url.set_password(None).is_ok()
    {
        return url.into();
    }
    source.to_owned()
}

/// Handles a `POST /images/create` that makes an image of one tar. `fromSrc` is its URL, or `-` for the request's body.
pub async fn import(request: Request) -> Result<Answer> {
    let source = request
        .param("fromSrc")
        .ok_or_else(|| Error::invalid("give fromImage or fromSrc"))?
        .to_owned();
    let shown = without_password(&source);
    let mut config = RunConfig::default();
    apply_changes(&mut config, &request.params("changes"))?;
    let import = ImportRequest {
        name: images::new_name(&request)?,
        comment: request
            .param("message")
            .map_or_else(|| format!("Imported from {shown}"), str::to_owned),
        config,
        platform: request.parsed("platform")?.unwrap_or_else(Platform::host),
    };
    // A name that policy refuses is refused before anything is downloaded.
    request
        .engine
        .images
        .check_arrival(import.name.as_slice())?;
    let policy = request.engine.containers.policy_for(&request.caller);
    let Request {
        engine,
        body,
        caller,
        ..
    } = request;
    let importing = |lines: LineSender| async move {
        let image = if source == "-" {
            engine.images.import(import, body).await?
        } else {
            lines.send(Line::status(format!("Downloading from {shown}")));
            let fetched = fetch(&engine.store, &policy, &source)
                .await
                .inspect_err(|error| {
                    engine
                        .audit
                        .record_if_refusal(&caller.who, "POST /images/create", error)
                })?;
            engine.images.import(import, fetched.file).await?
        };
        lines.send(Line::status(image.id.to_string()));
        Ok(())
    };
    progress::stream(|lines| importing(lines).boxed()).await
}
