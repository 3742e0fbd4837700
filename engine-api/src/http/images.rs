//! The routes on stored images.

use hyper::StatusCode;
use serde_json::{Value, json};

use super::inspect::STORAGE_DRIVER;
use super::request::Request;
use super::response::{self, Answer};
use super::{format, image_archives, pull};
use crate::error::{Error, Result};
use crate::images::{Description, Image, Reference, Removal, Version};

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

fn parent(image: &Image) -> String {
    image.parent().map(ToString::to_string).unwrap_or_default()
}

pub fn summary(description: &Description) -> Value {
    let (Description { image, size, .. }, [tags, digests]) = (description, names(description));
    json!({
        "Id": image.id,
        "ParentId": parent(image),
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
            .list(&filters, request.flag("all"))?
            .iter()
            .map(summary)
            .collect(),
    ))
}

pub async fn create(request: Request) -> Result<Answer> {
    match request.text("fromImage") {
        Some(_) => pull::pull(request).await,
        None => image_archives::import(request).await,
    }
}

pub async fn inspect(request: Request) -> Result<Answer> {
    let description = request.engine.images.describe(&request.name)?;
    let (image, [tags, digests]) = (&description.image, names(&description));
    Ok(response::json(&json!({
        "Id": image.id,
        "RepoTags": tags,
        "RepoDigests": digests,
        "Parent": parent(image),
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

pub async fn history(request: Request) -> Result<Answer> {
    let entries = request.engine.images.history(&request.name)?;
    let rendered = entries.into_iter().map(|entry| {
        let tags: Vec<_> = entry.tags.iter().map(Reference::familiar).collect();
        json!({
            "Id": entry.image.map_or_else(|| "<missing>".to_owned(), String::from),
            "Created": entry.created.map_or(0, |created| format::since_epoch(created).as_secs()),
            "CreatedBy": entry.step.created_by,
            "Tags": Some(tags).filter(|tags| !tags.is_empty()),
            "Size": entry.size,
            "Comment": entry.step.comment,
        })
    });
    Ok(response::json(&rendered.collect()))
}

/// The name that `repo` and `tag` give to an image.
pub fn new_name(request: &Request) -> Result<Option<Reference>> {
    let Some(mut name) = request.parsed::<Reference>("repo")? else {
        return Ok(None);
    };
    name.version = request.parsed::<Version>("tag")?.unwrap_or(name.version);
    name.require_tag().map(|()| Some(name))
}

pub async fn tag(request: Request) -> Result<Answer> {
    let name = new_name(&request)?
        .ok_or_else(|| Error::invalid("repository name must have at least one component"))?;
    request.engine.images.tag(&request.name, &name)?;
    Ok(response::empty(StatusCode::CREATED))
}

fn render_removals(removals: Vec<Removal>) -> Value {
    let render = |removal| match removal {
        Removal::Untagged(reference) => json!({"Untagged": reference.familiar()}),
        Removal::Deleted(digest) => json!({"Deleted": digest}),
    };
    removals.into_iter().map(render).collect()
}

pub async fn remove(request: Request) -> Result<Answer> {
    let (force, parents) = (request.flag("force"), !request.flag("noprune"));
    let users = request.engine.containers.image_users();
    let removals = request
        .engine
        .images
        .remove(&request.name, force, parents, &users)?;
    Ok(response::json(&render_removals(removals)))
}

pub async fn prune(request: Request) -> Result<Answer> {
    let users = request.engine.containers.image_users();
    let (removals, reclaimed) = request.engine.images.prune(&request.filters()?, &users)?;
    Ok(response::json(
        &json!({"ImagesDeleted": render_removals(removals), "SpaceReclaimed": reclaimed}),
    ))
}
