//! What the build cache holds, for `docker buildx du`, `docker system df` and pruning.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::SystemTime;

use super::CacheKey;
use crate::build::Services;
use crate::digest::{Digest, Id};
use crate::error::Result;
use crate::filters::Filters;
use crate::images::Image;

/// A step or a cache mount.
#[derive(Clone)]
pub struct CacheEntry {
    pub id: Id,
    pub kind: EntryKind,
    pub description: String,
    /// The length of a step's layer, or what a cache mount takes on disk.
    pub size: u64,
    pub created: SystemTime,
    pub last_used: SystemTime,
    /// Whether a build that is under way has it.
    pub is_in_use: bool,
    /// Whether one of the user's images has its layer too, so that pruning it would free nothing.
    pub is_shared: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EntryKind {
    Step,
    Mount,
}

impl EntryKind {
    /// BuildKit's name for it, which filters use too.
    pub fn name(self) -> &'static str {
        match self {
            Self::Step => "regular",
            Self::Mount => "exec.cachemount",
        }
    }
}

/// Selects entries by the filters `until` (or its older name `unused-for`), `type`, and `id`, which is the start of one.
pub struct EntrySelector<'a> {
    filters: &'a Filters,
    until: Option<SystemTime>,
}

impl<'a> EntrySelector<'a> {
    pub fn new(filters: &'a Filters) -> Result<Self> {
        filters.allow_only(&["until", "unused-for", "id", "type"])?;
        let until = filters.time("until")?.or(filters.time("unused-for")?);
        Ok(Self { filters, until })
    }

    pub fn selects(&self, entry: &CacheEntry) -> bool {
        self.until.is_none_or(|until| entry.last_used < until)
            && self
                .filters
                .any("id", |id| entry.id.as_str().starts_with(id))
            && self.filters.any("type", |kind| kind == entry.kind.name())
    }
}

/// An image that the cache has under one or more keys.
pub(super) struct CachedImage {
    pub entry: CacheEntry,
    pub image: Arc<Image>,
    pub keys: Vec<CacheKey>,
    /// Whether it has been the result of a classic build.
    pub is_result: bool,
}

/// Lists what only the build cache keeps: cache mounts, and the steps of BuildKit builds that have a layer. The steps of
/// classic builds are among the images.
pub fn cache_usage(services: &Services) -> Vec<CacheEntry> {
    let mut steps = cached_images(services);
    steps.retain(|step| step.image.is_cached_step() && step.entry.size > 0);
    let steps = steps.into_iter().map(|step| step.entry);
    steps.chain(services.cache.mounts.list()).collect()
}

/// Lists the cache's images, each before its parent. An image counts as used whenever one of its descendants was.
pub(super) fn cached_images(services: &Services) -> Vec<CachedImage> {
    let images = &services.images;
    let layers_of_images = images.layer_uses();
    let in_use = services.cache.images_in_use();
    let mut by_id = HashMap::<Digest, CachedImage>::new();
    for (key, record) in services.cache.records.all() {
        let Some(image) = images.get(&record.image) else {
            continue;
        };
        let step = by_id.entry(record.image).or_insert_with(|| {
            let layer = added_layer(&image);
            let history = image.config.history.last();
            let entry = CacheEntry {
                id: key.id().clone(),
                kind: EntryKind::Step,
                description: history
                    .map(|step| step.created_by.clone())
                    .unwrap_or_default(),
                size: images.size_of(layer),
                created: image.created().unwrap_or(record.last_used),
                last_used: record.last_used,
                is_in_use: in_use.contains(&image.id),
                is_shared: image.is_cached_step()
                    && layer.is_some_and(|layer| layers_of_images.contains_key(layer)),
            };
            CachedImage {
                entry,
                image,
                keys: Vec::new(),
                is_result: false,
            }
        });
        step.keys.push(key);
        step.is_result |= record.is_result;
        step.entry.last_used = step.entry.last_used.max(record.last_used);
    }

    let mut steps: Vec<_> = by_id.into_values().collect();
    steps.sort_by_key(|step| Reverse(step.image.config.history.len()));
    let mut last_use_of_children = HashMap::<Digest, SystemTime>::new();
    for CachedImage { entry, image, .. } in &mut steps {
        if let Some(time) = last_use_of_children.get(&image.id) {
            entry.last_used = entry.last_used.max(*time);
        }
        if let Some(parent) = image.parent() {
            let time = last_use_of_children.entry(parent.clone());
            let time = time.or_insert(entry.last_used);
            *time = entry.last_used.max(*time);
        }
    }
    steps
}

/// Returns the diff id of the layer that the image's last step added, if it added one.
pub(super) fn added_layer(image: &Image) -> Option<&Digest> {
    if image.config.history.last()?.empty_layer {
        return None;
    }
    image.config.rootfs.diff_ids.last()
}
