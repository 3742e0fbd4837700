//! `docker builder prune`, and the limit on the cache's size. Both remove what was used longest ago first.

use std::collections::HashMap;

use super::usage::{CacheEntry, CachedImage, EntrySelector, added_layer, cached_images};
use crate::build::Services;
use crate::digest::Digest;
use crate::error::Result;
use crate::filters::Filters;
use crate::images::{Image, ImageUser, Images, Removal, RemoveOptions};

/// The options of `docker builder prune`.
pub struct PruneRequest<'a> {
    /// Whether also to forget the steps whose layers stay, because an image has them.
    pub all: bool,
    /// See [`EntrySelector`].
    pub filters: &'a Filters,
    /// Pruning stops once the cache takes no more than this many bytes.
    pub keep_storage: u64,
}

/// What a prune has done.
#[derive(Default)]
pub struct Pruned {
    /// What is no longer in the cache, each with the size that its removal has freed.
    pub entries: Vec<CacheEntry>,
}

impl Pruned {
    pub fn bytes(&self) -> u64 {
        self.entries.iter().map(|entry| entry.size).sum()
    }
}

/// Removes the selected cache mounts and steps, except for those in use. A step's image stays if it has been a build's
/// result, or has a name, a container or a child.
pub fn prune_cache(services: &Services, request: &PruneRequest) -> Result<Pruned> {
    let pruned = prune(services, request, cached_images(services))?;
    if request.filters.0.is_empty() && request.keep_storage == 0 {
        services.cache.folders.clear();
    }
    Ok(pruned)
}

/// Prunes what BuildKit builds have left, as far as it is over the setting `cache-size`.
pub(super) fn enforce_limit(services: &Services) -> Result<Pruned> {
    let request = PruneRequest {
        all: false,
        filters: &Filters::default(),
        keep_storage: services.cache.limit.0,
    };
    let mut steps = cached_images(services);
    steps.retain(|step| step.image.is_cached_step());
    prune(services, &request, steps)
}

/// `steps` has each image before its parent, since an image that has a child cannot be removed.
fn prune(services: &Services, request: &PruneRequest, steps: Vec<CachedImage>) -> Result<Pruned> {
    let selector = EntrySelector::new(request.filters)?;

    let layer_sizes: HashMap<_, _> = steps
        .iter()
        .filter(|step| !step.entry.is_shared)
        .filter_map(|step| Some((added_layer(&step.image)?, step.entry.size)))
        .collect();
    let mounts = services.cache.mounts.list();
    let sizes = mounts.iter().map(|mount| &mount.size);
    let mut total_bytes: u64 = sizes.chain(layer_sizes.values()).sum();
    let mut candidates: Vec<_> = steps
        .iter()
        .map(|step| (&step.entry, Some(step)))
        .chain(mounts.iter().map(|mount| (mount, None)))
        .collect();
    // This keeps the order of equal times, and no step's time is later than its parent's.
    candidates.sort_by_key(|(entry, _)| entry.last_used);

    let images = &services.images;
    let users = services.containers.image_users();
    let mut pruned = Pruned::default();
    let mut forgotten = Vec::new();
    for (entry, step) in candidates {
        if request.keep_storage > 0 && total_bytes <= request.keep_storage {
            break;
        }
        if !selector.selects(entry) || entry.is_in_use || (entry.is_shared && !request.all) {
            continue;
        }
        let size = match step {
            None if services.cache.mounts.delete(&entry.id) => entry.size,
            None => continue,
            Some(step) => {
                let deleted =
                    (!step.is_result).then(|| remove_if_unneeded(images, &step.image, &users));
                if !request.all && images.get(&step.image.id).is_some() {
                    continue;
                }
                // An image that stays is from now on removed with its children.
                images.release_from_cache(&step.image.id)?;
                forgotten.extend(step.keys.iter().cloned());
                let deleted = deleted.iter().flatten();
                deleted.filter_map(|layer| layer_sizes.get(layer)).sum()
            }
        };
        total_bytes = total_bytes.saturating_sub(size);
        pruned.entries.push(CacheEntry {
            size,
            ..entry.clone()
        });
    }
    services.cache.records.delete(&forgotten)?;
    services.cache.records.delete_dead(images)?;
    Ok(pruned)
}

/// Removes an image unless it has a name, a container or a child. Returns the digests of the images and the layers
/// that were deleted.
fn remove_if_unneeded(images: &Images, image: &Image, users: &[ImageUser]) -> Vec<Digest> {
    let name = image.id.to_string();
    let is_unnamed = images
        .describe(&name)
        .is_ok_and(|description| description.references.is_empty());
    if !is_unnamed {
        return Vec::new();
    }
    let options = RemoveOptions {
        force: false,
        // The user may have removed a base image that then stayed only for the cache's sake.
        prune_parents: image.is_cached_step(),
    };
    let removals = match images.remove_image(&name, options, users) {
        Ok(removals) => removals,
        Err(error) => {
            // This is usually a conflict, which means that a container or another image needs it.
            tracing::debug!("keep the build cache's image {name}: {error}");
            return Vec::new();
        }
    };
    let mut deleted = Vec::new();
    for removal in removals {
        if let Removal::Deleted(digest) = removal {
            deleted.push(digest);
        }
    }
    deleted
}
