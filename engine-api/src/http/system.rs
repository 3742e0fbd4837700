//! `/_ping`, `/plugins`, and `GET /system/df`, which sums up the disk that every kind of object uses.

use bollard_stubs::models::{BuildCache, ImageSummary};
use hyper::StatusCode;
use serde::Serialize;

use super::container_list::{self, ContainerSummary};
use super::images;
use super::request::Request;
use super::response::{self, Answer};
use super::volumes::{self, VolumeDetails};
use crate::containers::ListRequest;
use crate::error::Result;
use crate::filters::Filters;

/// The answer of `GET /system/df`.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct DiskUsage {
    layers_size: u64,
    images: Vec<ImageSummary>,
    containers: Vec<ContainerSummary>,
    volumes: Vec<VolumeDetails>,
    /// This lists BuildKit's cache on Docker, and is always empty here.
    build_cache: Vec<BuildCache>,
}

/// Handles `/_ping`. Its headers tell the CLI to use the classic builder, and that there is no swarm.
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
pub async fn disk_usage(Request { engine, .. }: Request) -> Result<Answer> {
    let layer_uses = engine.images.layer_uses();
    let all = engine.images.list(&Filters::default(), false)?;
    let computed = images::Computed {
        shared_size: true,
        containers: true,
    };
    let images = images::summaries(&engine, &all, computed);
    let everything = ListRequest {
        all: true,
        ..ListRequest::default()
    };
    let containers =
        container_list::summaries(&engine, engine.containers.list(&everything)?, true).await;
    Ok(response::json(&DiskUsage {
        layers_size: engine.images.size_of(layer_uses.keys()),
        images,
        containers,
        volumes: volumes::disk_usage(&engine.volumes)?,
        build_cache: Vec::new(),
    }))
}
