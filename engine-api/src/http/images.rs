//! The routes that list, describe, tag and remove stored images.

use bollard_stubs::models::{
    ImageDeleteResponseItem, ImageInspect, ImageInspectMetadata, ImageInspectRootFs,
    ImagePruneResponse, ImageSummary,
};
use hyper::StatusCode;
use serde::Serialize;

use super::models::{graph_driver, int64, non_empty, string_map, strings};
use super::request::Request;
use super::response::{self, Answer};
use super::version::ApiVersion;
use super::{format, image_archives, pull};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::images::{Description, Image, Removal, RemoveOptions, RunConfig};
use crate::reference::{Reference, Version};

/// What Docker puts in an image's `SharedSize` and `Containers` when it has not computed them.
const NOT_COMPUTED: i64 = -1;

/// The answer of `GET /images/{name}/json`.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct ImageDetails<'a> {
    #[serde(flatten)]
    model: ImageInspect,
    /// The defaults for the image's containers, in our own type. The model's `config` is left out.
    config: &'a RunConfig,
}

/// One row of `docker history`. bollard-stubs' model has no room for the `null` of a step without tags.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct HistoryItem {
    id: String,
    created: i64,
    created_by: String,
    tags: Option<Vec<String>>,
    size: u64,
    comment: String,
}

/// Returns the image's names of the form `repository:tag`.
fn repo_tags(description: &Description) -> Vec<String> {
    let names = description.references.iter();
    names
        .filter(|name| name.is_tag())
        .map(Reference::familiar)
        .collect()
}

/// Returns the image's names of the form `repository@digest`.
fn repo_digests(description: &Description) -> Vec<String> {
    let names = description.references.iter();
    names
        .filter(|name| !name.is_tag())
        .map(Reference::familiar)
        .collect()
}

/// Returns the id of the image that this one was built or committed on, or an empty string if there is none.
fn parent_id(image: &Image) -> String {
    image.parent().map(ToString::to_string).unwrap_or_default()
}

/// Which of the figures that depend on other objects a list of images has.
#[derive(Clone, Copy)]
pub struct Computed {
    pub shared_size: bool,
    pub containers: bool,
}

/// Renders images for the list, and for `docker system df`.
pub fn summaries(
    engine: &Engine,
    descriptions: &[Description],
    computed: Computed,
) -> Vec<ImageSummary> {
    let layer_uses = computed.shared_size.then(|| engine.images.layer_uses());
    let users = computed.containers.then(|| engine.containers.image_users());
    let render = |description: &Description| {
        let image = &description.image;
        let mut summary = summary(description);
        if let Some(uses) = &layer_uses {
            let shared = image
                .diff_ids()
                .iter()
                .filter(|layer| uses.get(layer) > Some(&1));
            summary.shared_size = int64(engine.images.size_of(shared));
        }
        if let Some(users) = &users {
            summary.containers = int64(users.iter().filter(|user| user.image == image.id).count());
        }
        summary
    };
    descriptions.iter().map(render).collect()
}

fn summary(description: &Description) -> ImageSummary {
    let image = &description.image;
    ImageSummary {
        id: image.id.to_string(),
        parent_id: parent_id(image),
        repo_tags: repo_tags(description),
        repo_digests: repo_digests(description),
        created: image.created().map_or(0, format::unix_seconds),
        size: int64(description.size),
        virtual_size: Some(int64(description.size)),
        shared_size: NOT_COMPUTED,
        containers: NOT_COMPUTED,
        labels: string_map(&image.config.config.labels),
        ..Default::default()
    }
}

/// Handles `GET /images/json`.
pub async fn list(request: Request) -> Result<Answer> {
    let mut filters = request.filters()?;
    // Clients before API 1.41 ask for one name with this parameter.
    if let Some(pattern) = request.param("filter") {
        filters
            .0
            .entry("reference".to_owned())
            .or_default()
            .push(pattern.to_owned());
    }
    let found = request.engine.images.list(&filters, request.flag("all"))?;
    let computed = Computed {
        shared_size: request.flag("shared-size"),
        containers: request.is_at_least(ApiVersion::new(1, 51)),
    };
    Ok(response::json(&summaries(
        &request.engine,
        &found,
        computed,
    )))
}

/// Fails if the query's parameter `key` names a platform, and the image `name` is for another.
pub fn check_platform(request: &Request, name: &str, key: &str) -> Result<()> {
    request
        .engine
        .images
        .check_platform(name, request.json_platform(key)?.as_ref())
}

/// Handles `POST /images/create`, which is both `docker pull` and `docker import`.
pub async fn create(request: Request) -> Result<Answer> {
    match request.param("fromImage") {
        Some(_) => pull::pull(request).await,
        None => image_archives::import(request).await,
    }
}

/// Handles `GET /images/{name}/json`.
pub async fn inspect(request: Request) -> Result<Answer> {
    check_platform(&request, &request.name, "platform")?;
    let description = request.engine.images.describe(&request.name)?;
    let image = &description.image;
    let config = &image.config;
    Ok(response::json(&ImageDetails {
        model: ImageInspect {
            id: Some(image.id.to_string()),
            repo_tags: Some(repo_tags(&description)),
            repo_digests: Some(repo_digests(&description)),
            parent: Some(parent_id(image)),
            comment: Some(config.comment.clone()),
            created: Some(format::time(image.created())),
            docker_version: Some(config.docker_version.clone()),
            author: Some(config.author.clone()),
            architecture: Some(config.architecture.clone()),
            variant: Some(config.variant.clone()),
            os: Some(config.os.clone()),
            size: Some(int64(description.size)),
            virtual_size: Some(int64(description.size)),
            graph_driver: Some(graph_driver()),
            root_fs: Some(ImageInspectRootFs {
                typ: "layers".to_owned(),
                layers: Some(strings(&config.rootfs.diff_ids)),
            }),
            metadata: Some(ImageInspectMetadata {
                last_tag_time: Some(format::time(image.tagged())),
            }),
            ..Default::default()
        },
        config: &config.config,
    }))
}

/// Handles `GET /images/{name}/history`.
pub async fn history(request: Request) -> Result<Answer> {
    check_platform(&request, &request.name, "platform")?;
    let entries = request.engine.images.history(&request.name)?;
    let items = entries.into_iter().map(|entry| HistoryItem {
        id: entry
            .image
            .map_or_else(|| "<missing>".to_owned(), String::from),
        created: entry.created.map_or(0, format::unix_seconds),
        created_by: entry.step.created_by,
        tags: non_empty(entry.tags.iter().map(Reference::familiar).collect()),
        size: entry.size,
        comment: entry.step.comment,
    });
    Ok(response::json(&items.collect::<Vec<_>>()))
}

/// Parses the name that the query's `repo` and `tag` give to an image, for tag, commit and import.
pub fn new_name(request: &Request) -> Result<Option<Reference>> {
    let Some(mut name) = request.parsed::<Reference>("repo")? else {
        return Ok(None);
    };
    name.version = request.parsed::<Version>("tag")?.unwrap_or(name.version);
    name.require_tag()?;
    Ok(Some(name))
}

/// Handles `POST /images/{name}/tag`.
pub async fn tag(request: Request) -> Result<Answer> {
    let name = new_name(&request)?
        .ok_or_else(|| Error::invalid("repository name must have at least one component"))?;
    request.engine.images.tag(&request.name, &name)?;
    Ok(response::empty(StatusCode::CREATED))
}

fn render_removals(removals: Vec<Removal>) -> Vec<ImageDeleteResponseItem> {
    let render = |removal| match removal {
        Removal::Untagged(reference) => ImageDeleteResponseItem {
            untagged: Some(reference.familiar()),
            deleted: None,
        },
        Removal::Deleted(digest) => ImageDeleteResponseItem {
            untagged: None,
            deleted: Some(digest.to_string()),
        },
    };
    removals.into_iter().map(render).collect()
}

/// Handles `DELETE /images/{name}`.
pub async fn remove(request: Request) -> Result<Answer> {
    check_platform(&request, &request.name, "platforms")?;
    let options = RemoveOptions {
        force: request.flag("force"),
        prune_parents: !request.flag("noprune"),
    };
    let users = request.engine.containers.image_users();
    let removals = request
        .engine
        .images
        .remove_image(&request.name, options, &users)?;
    Ok(response::json(&render_removals(removals)))
}

/// Handles `POST /images/prune`.
pub async fn prune(request: Request) -> Result<Answer> {
    let users = request.engine.containers.image_users();
    let (removals, reclaimed) = request.engine.images.prune(&request.filters()?, &users)?;
    Ok(response::json(&ImagePruneResponse {
        images_deleted: Some(render_removals(removals)),
        space_reclaimed: Some(int64(reclaimed)),
    }))
}
