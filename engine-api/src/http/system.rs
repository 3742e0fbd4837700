//! `/_ping`, `/plugins`, and `GET /system/df`, which sums up the disk that every kind of object uses.

use bollard_stubs::models::{BuildCache, ImageSummary};
use hyper::StatusCode;
use serde::Serialize;

use super::container_list::{self, ContainerSummary};
use super::images;
use super::request::Request;
use super::response::{self, Answer};
use super::volumes::{self, VolumeDetails};
use crate::build::{CacheEntry, cache_usage};
use crate::containers::ListRequest;
use crate::error::{Error, Result};
use crate::filters::Filters;

/// The values of the parameter `type` of `GET /system/df`.
const OBJECT_TYPES: [&str; 4] = ["image", "container", "volume", "build-cache"];

/// The answer of `GET /system/df`. A list is `null` if the request asks only for other types.
#[derive(Default, Serialize)]
#[serde(rename_all = "PascalCase")]
struct DiskUsage {
    layers_size: u64,
    images: Option<Vec<ImageSummary>>,
    containers: Option<Vec<ContainerSummary>>,
    volumes: Option<Vec<VolumeDetails>>,
    build_cache: Option<Vec<BuildCache>>,
}

fn build_cache_entry(entry: CacheEntry) -> BuildCache {
    let time = |time| Some(super::format::timestamp(time).to_string());
    BuildCache {
        id: Some(entry.id.to_string()),
        typ: entry.kind.name().parse().ok(),
        description: Some(entry.description),
        in_use: Some(entry.is_in_use),
        shared: Some(entry.is_shared),
        size: entry.size.try_into().ok(),
        created_at: time(entry.created),
        last_used_at: time(entry.last_used),
        ..BuildCache::default()
    }
}

/// Handles `/_ping`. Its headers say that there is no swarm, and that `POST /build` is the classic builder. Clients that
/// have buildx use that in any case. A 2 would send the others to `POST /build?version=2`, which we do not serve.
pub async fn ping(_: Request) -> Result<Answer> {
    Ok(response::whole(StatusCode::OK, "OK")
        .with_header("content-type", "text/plain; charset=utf-8")
        .with_header("cache-control", "no-store")
        .with_header("builder-version", "1")
        .with_header("swarm", "inactive"))
}

/// Handles `GET /plugins`. None can be installed.
pub async fn plugins(_: Request) -> Result<Answer> {
    Ok(response::json(&[(); 0]))
}

/// Handles `GET /system/df`.
pub async fn disk_usage(request: Request) -> Result<Answer> {
    let kinds = request.params("type");
    if let Some(kind) = kinds
        .iter()
        .find(|kind| !OBJECT_TYPES.contains(&kind.as_str()))
    {
        return Err(Error::Invalid(format!("unknown object type: {kind}")));
    }
    let wants = |kind: &str| kinds.is_empty() || kinds.iter().any(|wanted| wanted == kind);
    let engine = &request.engine;
    let mut usage = DiskUsage::default();
    if wants("image") {
        let all = engine.images.list(&Filters::default(), false)?;
        let computed = images::Computed {
            shared_size: true,
            containers: true,
        };
        usage.images = Some(images::summaries(engine, &all, computed));
        usage.layers_size = engine.images.size_of(engine.images.layer_uses().keys());
    }
    if wants("container") {
        let all = engine.containers.list(&ListRequest {
            all: true,
            ..ListRequest::default()
        })?;
        usage.containers = Some(container_list::summaries(engine, all, true).await);
    }
    usage.volumes = wants("volume")
        .then(|| volumes::disk_usage(&engine.volumes))
        .transpose()?;
    usage.build_cache = wants("build-cache").then(|| {
        let entries = cache_usage(&engine.build_services());
        entries.into_iter().map(build_cache_entry).collect()
    });
    Ok(response::json(&usage))
}
