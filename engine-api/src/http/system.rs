//! `/_ping`, and `GET /system/df`, which sums up the disk that every kind of object uses.

use bollard_stubs::models::{BuildCache, ImageSummary};
use hyper::StatusCode;
use serde::Serialize;

use super::container_list::{self, ContainerSummary};
use super::models::int64;
use super::request::Request;
use super::response::{self, Answer};
use super::volumes::{self, VolumeDetails};
use super::{images, inspect};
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

/// Handles `GET /system/df`.
pub async fn disk_usage(Request { engine, .. }: Request) -> Result<Answer> {
    let layer_uses = engine.images.layer_uses();
    let image_users = engine.containers.image_users();
    let mut images = Vec::new();
    for description in engine.images.list(&Filters::default(), false)? {
        let image = &description.image;
        let layers = image.config.rootfs.diff_ids.iter();
        let shared_layers = layers.filter(|layer| layer_uses.get(layer) > Some(&1));
        let users = image_users.iter().filter(|user| user.image == image.id);
        images.push(ImageSummary {
            shared_size: int64(engine.images.size_of(shared_layers)),
            containers: int64(users.count()),
            ..images::summary(&description)
        });
    }
    let mut containers = Vec::new();
    let everything = ListRequest {
        all: true,
        ..ListRequest::default()
    };
    for (container, view) in engine.containers.list(&everything)? {
        let sizes = inspect::sizes(&engine, &container).await;
        containers.push(container_list::summary(&engine, &view, Some(sizes)));
    }
    Ok(response::json(&DiskUsage {
        layers_size: engine.images.size_of(layer_uses.keys()),
        images,
        containers,
        volumes: volumes::disk_usage(&engine.volumes)?,
        build_cache: Vec::new(),
    }))
}
