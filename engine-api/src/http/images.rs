//! The routes on stored images.

use hyper::StatusCode;
use serde_json::{Value, json};

use super::format;
use super::inspect::STORAGE_DRIVER;
use super::request::Request;
use super::response::{self, Answer};
use crate::error::{Error, Result};
use crate::images::{Description, Reference, Removal, Version};

/// The tags, and the digests.
fn names(description: &Description) -> [Vec<String>; 2] {
    [true, false].map(|tags| {
        description
            .references
            .iter()
            .filter(|name| name.is_tag() == tags)
            .map(Reference::familiar)
            .collect()
    })
}

pub fn summary(description: &Description) -> Value {
    let (Description { image, size, .. }, [tags, digests]) = (description, names(description));
    json!({
        "Id": image.id,
        "ParentId": "",
        "RepoTags": tags,
        "RepoDigests": digests,
        "Created": image.created().map_or(0, |created| format::since_epoch(created).as_secs()),
        "Size": size,
        "VirtualSize": size,
        "SharedSize": -1,
        "Containers": -1,
        "Labels": image.config.config.labels,
    })
}

pub async fn list(request: Request) -> Result<Answer> {
    let mut filters = request.filters()?;
    // How clients before API 1.41 ask for one name.
    if let Some(pattern) = request.text("filter") {
        filters
            .0
            .entry("reference".to_owned())
            .or_default()
            .push(pattern.to_owned());
    }
    Ok(response::json(
        &request
            .engine
            .images
            .list(&filters)?
            .iter()
            .map(summary)
            .collect(),
    ))
}

pub async fn inspect(request: Request) -> Result<Answer> {
    let description = request.engine.images.describe(&request.name)?;
    let (image, [tags, digests]) = (&description.image, names(&description));
    Ok(response::json(&json!({
        "Id": image.id,
        "RepoTags": tags,
        "RepoDigests": digests,
        "Parent": "",
        "Comment": image.config.comment,
        "Created": format::time(image.created()),
        "DockerVersion": image.config.docker_version,
        "Author": image.config.author,
        "Config": image.config.config,
        "Architecture": image.config.architecture,
        "Variant": image.config.variant,
        "Os": image.config.os,
        "Size": description.size,
        "VirtualSize": description.size,
        "GraphDriver": {"Name": STORAGE_DRIVER, "Data": {}},
        "RootFS": {"Type": "layers", "Layers": image.config.rootfs.diff_ids},
        "Metadata": {"LastTagTime": format::time(image.tagged())},
    })))
}

pub async fn tag(request: Request) -> Result<Answer> {
    let mut reference: Reference = request
        .parsed("repo")?
        .ok_or_else(|| Error::invalid("repository name must have at least one component"))?;
    reference.version = request
        .parsed::<Version>("tag")?
        .unwrap_or(reference.version);
    request.engine.images.tag(&request.name, &reference)?;
    Ok(response::empty(StatusCode::CREATED))
}

pub async fn remove(request: Request) -> Result<Answer> {
    let render = |removal| match removal {
        Removal::Untagged(reference) => json!({"Untagged": reference.familiar()}),
        Removal::Deleted(digest) => json!({"Deleted": digest}),
    };
    let users = request.engine.containers.image_users();
    Ok(response::json(
        &request
            .engine
            .images
            .remove(&request.name, request.flag("force"), &users)?
            .into_iter()
            .map(render)
            .collect(),
    ))
}
