//! `docker builder prune`: removes the images that only the build cache needs, which are those of earlier stages and
//! of failed builds.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::CacheKey;
use super::record::{self, CacheRecord};
use crate::build::Services;
use crate::digest::Digest;
use crate::error::Result;
use crate::filters::Filters;
use crate::images::{Image, ImageUser, Images, Removal, RemoveOptions};

/// The options of `docker builder prune`.
pub struct PruneRequest<'a> {
    /// Whether also to forget the steps whose images stay.
    pub all: bool,
    /// Selects steps by `until` (or its older name `unused-for`) and by `id`, which is a prefix of a key.
    pub filters: &'a Filters,
    /// Pruning stops once the steps' layers take no more than this many bytes.
    pub keep_storage: u64,
}

/// What a prune has done.
pub struct Pruned {
    /// The keys of the steps that are no longer in the cache.
    pub keys: Vec<String>,
    /// The size of the steps' layers that were deleted.
    pub bytes: u64,
}

struct CachedStep {
    key: CacheKey,
    record: CacheRecord,
    image: Arc<Image>,
}

/// Removes the selected steps' images, except for builds' results and those that have a name or are in use.
pub fn prune_cache(services: &Services, request: &PruneRequest) -> Result<Pruned> {
    let filters = request.filters;
    filters.allow_only(&["until", "unused-for", "id"])?;
    let until = filters.time("until")?.or(filters.time("unused-for")?);

    let images = &services.images;
    let steps = steps_in_removal_order(services)?;
    let results: HashSet<_> = steps
        .iter()
        .filter(|step| step.record.is_result)
        .map(|step| &step.image.id)
        .collect();
    let layer_sizes: HashMap<_, _> = steps
        .iter()
        .filter_map(|step| added_layer(&step.image))
        .map(|diff_id| (diff_id, images.size_of([diff_id])))
        .collect();
    let total_bytes: u64 = layer_sizes.values().sum();
    let users = services.containers.image_users();

    let mut forgotten = Vec::new();
    let mut bytes = 0;
    for CachedStep { key, record, image } in &steps {
        if request.keep_storage > 0 && total_bytes.saturating_sub(bytes) <= request.keep_storage {
            break;
        }
        let is_selected = until.is_none_or(|until| record.last_used < until)
            && filters.any("id", |id| key.0.starts_with(id));
        if !is_selected {
            continue;
        }
        if !results.contains(&image.id) {
            for deleted in remove_if_unneeded(images, &image.id, &users) {
                bytes += layer_sizes.get(&deleted).unwrap_or(&0);
            }
        }
        if request.all || images.get(&image.id).is_none() {
            forgotten.push(key);
        }
    }
    let deletions = forgotten.iter().map(|key| record::delete(key));
    services.store.commit(deletions)?;
    let keys = forgotten.iter().map(|key| key.0.clone()).collect();
    Ok(Pruned { keys, bytes })
}

/// Returns the cache's steps with children before their parents, since an image that has a child cannot be removed.
/// Among steps of the same depth, the one that was used longest ago comes first.
fn steps_in_removal_order(services: &Services) -> Result<Vec<CachedStep>> {
    let mut steps = Vec::new();
    for (key, record) in record::load_live(services)? {
        if let Some(image) = services.images.get(&record.image) {
            steps.push(CachedStep { key, record, image });
        }
    }
    steps.sort_by_key(|step| {
        let depth = step.image.config.history.len();
        (Reverse(depth), step.record.last_used)
    });
    Ok(steps)
}

/// Returns the diff id of the layer that the image's last step added, if it added one.
fn added_layer(image: &Image) -> Option<&Digest> {
    if image.config.history.last()?.empty_layer {
        return None;
    }
    image.config.rootfs.diff_ids.last()
}

/// Removes an image unless it has a name, a container or a child. Returns the digests of the image and the layers
/// that were deleted.
fn remove_if_unneeded(images: &Images, id: &Digest, users: &[ImageUser]) -> Vec<Digest> {
    let name = id.to_string();
    let is_unnamed = images
        .describe(&name)
        .is_ok_and(|description| description.references.is_empty());
    if !is_unnamed {
        return Vec::new();
    }
    let removals = match images.remove_image(&name, RemoveOptions::default(), users) {
        Ok(removals) => removals,
        Err(error) => {
            // This is usually a conflict, which means that a container or another image needs it.
            tracing::debug!("keep the build cache's image {id}: {error}");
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
