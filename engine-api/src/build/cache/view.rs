//! One build's use of the cache: which steps it may reuse, and which it has used.

use std::collections::HashSet;
use std::sync::Mutex;
use std::time::SystemTime;

use super::key::{CacheKey, StepKeys};
use super::record::CacheRecord;
use super::usage::added_layer;
use super::{UsedImages, prune};
use crate::build::{CacheUse, PinnedImage, Services};
use crate::digest::{Digest, Id};
use crate::error::Result;
use crate::images::derive::Derivation;
use crate::images::{HistoryStep, Image, Platform, RunConfig};
use crate::keyed_mutex::KeyGuard;
use crate::lock;

/// What one build knows of the cache. Dropping that of a BuildKit build brings the cache back under its limit.
pub struct CacheView {
    services: Services,
    is_buildkit: bool,
    is_off: bool,
    /// Whether only steps that lead to one of `imports` may be reused, as with the classic builder's `--cache-from`.
    is_limited: bool,
    /// The images of `--cache-from`, whose histories are searched too.
    imports: Mutex<Vec<PinnedImage>>,
    /// The steps that this build has run or reused.
    used_keys: Mutex<HashSet<CacheKey>>,
    used_images: UsedImages,
    /// The cache mounts that this build has emptied.
    emptied_mounts: Mutex<HashSet<Id>>,
}

/// A step that need not be run.
pub enum CacheHit {
    /// An earlier build on this daemon made this image for it.
    Image(PinnedImage),
    /// Another image has its layer. The caller has yet to make an image for it.
    Layer {
        step: HistoryStep,
        /// The layer's diff id, or `None` if the step changed no file.
        layer: Option<Digest>,
        /// That other image, which keeps the layer on disk.
        _source: PinnedImage,
    },
}

impl CacheView {
    pub fn new(services: &Services, cache_use: &CacheUse, is_buildkit: bool) -> Self {
        let mut imports = Vec::new();
        if let CacheUse::Only(names) = cache_use {
            // As on Docker, an image that is not here is skipped: the first run of a pipeline has none yet.
            let found = names
                .iter()
                .map(|name| services.images.find_and_lease(name));
            imports.extend(
                found
                    .flatten()
                    .map(|(image, layers)| PinnedImage::new(image, layers)),
            );
        }
        Self {
            services: services.clone(),
            is_buildkit,
            is_off: matches!(cache_use, CacheUse::Off),
            is_limited: matches!(cache_use, CacheUse::Only(_)),
            imports: Mutex::new(imports),
            used_keys: Mutex::default(),
            used_images: services.cache.begin_use(),
            emptied_mounts: Mutex::default(),
        }
    }

    /// Lets the build reuse the steps in the history of `image`.
    pub fn import(&self, image: PinnedImage) {
        lock(&self.imports).push(image);
    }

    /// Waits while another BuildKit build runs the same step, which can then be reused. Others wait for this one in turn,
    /// until it drops the guard.
    pub async fn claim(&self, keys: &StepKeys) -> Option<KeyGuard> {
        let key = keys.by_layers.as_ref()?;
        Some(self.services.cache.running.lock(key).await)
    }

    /// Looks a step up by its keys. Failing that, it looks in the `--cache-from` images for a step that follows the
    /// history of `parent` and has the same `created_by`.
    pub fn find(
        &self,
        keys: &StepKeys,
        parent: Option<&Image>,
        created_by: &str,
    ) -> Option<CacheHit> {
        if self.is_off {
            return None;
        }
        if let Some(image) = self.find_by_key(&keys.by_image) {
            return Some(CacheHit::Image(image));
        }
        if let Some(source) = keys
            .by_layers
            .as_ref()
            .and_then(|key| self.find_by_key(key))
        {
            let image = source.image.clone()?;
            return Some(CacheHit::Layer {
                step: image.config.history.last()?.clone(),
                layer: added_layer(&image).cloned(),
                _source: source,
            });
        }
        lock(&self.imports).iter().find_map(|source| {
            let (step, layer) = step_after(parent, source.image.as_ref()?)?;
            (step.created_by == created_by).then(|| CacheHit::Layer {
                step,
                layer,
                _source: source.clone(),
            })
        })
    }

    fn find_by_key(&self, key: &CacheKey) -> Option<PinnedImage> {
        let id = self.services.cache.records.get(key)?.image;
        // This comes first, so that no prune takes the image once it has been found.
        lock(&self.used_images).insert(id.clone());
        let (image, layers) = self.services.images.find_and_lease(&id.to_string()).ok()?;
        if self.is_limited {
            let imports = lock(&self.imports);
            let mut imports = imports.iter().filter_map(|source| source.image.as_ref());
            imports.find(|source| leads_to(&image, source))?;
        }
        lock(&self.used_keys).insert(key.clone());
        Some(PinnedImage::new(image, layers))
    }

    /// Stores that the step with these `keys` gave `image`.
    pub fn insert(&self, keys: &StepKeys, image: &Digest) -> Result<()> {
        lock(&self.used_images).insert(image.clone());
        lock(&self.used_keys).extend(keys.all().cloned());
        let record = CacheRecord {
            image: image.clone(),
            last_used: SystemTime::now(),
            is_result: false,
        };
        let records = keys.all().map(|key| (key.clone(), record.clone()));
        self.services.cache.records.put(records.collect())
    }

    /// Stores that the build has succeeded, and that its steps have just been used. `result` is the image of a classic
    /// build, which is the user's from now on.
    pub fn record_success(&self, result: Option<&Digest>) -> Result<()> {
        let records = &self.services.cache.records;
        let last_used = SystemTime::now();
        let renew = |key: &CacheKey| {
            let record = records.get(key)?;
            let renewed = CacheRecord {
                is_result: record.is_result || Some(&record.image) == result,
                image: record.image,
                last_used,
            };
            Some((key.clone(), renewed))
        };
        let renewed = lock(&self.used_keys).iter().filter_map(renew).collect();
        records.put(renewed)
    }

    /// Whether a cache mount has to be emptied before it is used. As in BuildKit, `--no-cache` does that once in a build.
    pub fn must_empty_mount(&self, name: &Id) -> bool {
        self.is_off && lock(&self.emptied_mounts).insert(name.clone())
    }

    /// Returns the id of an image that has no files.
    pub fn empty_image(&self) -> Result<Digest> {
        let image = self.services.images.derive_cached_step(Derivation {
            parent: None,
            below: &[],
            layer: None,
            platform: Platform::host(),
            config: RunConfig::default(),
            step: HistoryStep {
                created: jiff::Timestamp::UNIX_EPOCH.to_string(),
                ..HistoryStep::default()
            },
        })?;
        // With a record, it is pruned like any step.
        let keys = StepKeys {
            by_image: CacheKey(image.id.id().clone()),
            by_layers: None,
        };
        self.insert(&keys, &image.id)?;
        Ok(image.id.clone())
    }
}

impl Drop for CacheView {
    fn drop(&mut self) {
        lock(&self.used_images).clear();
        let services = self.services.clone();
        let is_buildkit = self.is_buildkit;
        tokio::task::spawn_blocking(move || {
            let tidied = if is_buildkit {
                prune::enforce_limit(&services).map(drop)
            } else {
                services.cache.records.delete_dead(&services.images)
            };
            if let Err(error) = tidied {
                tracing::warn!("prune the build cache: {error}");
            }
        });
    }
}

/// Whether `descendant` begins with all the steps and layers of `image`.
fn leads_to(image: &Image, descendant: &Image) -> bool {
    let start = &image.config;
    let whole = &descendant.config;
    whole.history.starts_with(&start.history)
        && whole.rootfs.diff_ids.starts_with(&start.rootfs.diff_ids)
}

/// Returns the step of `image` that comes after those of `parent`, with the diff id of any layer that it adds, if its
/// history and layers begin with `parent`'s.
fn step_after(parent: Option<&Image>, image: &Image) -> Option<(HistoryStep, Option<Digest>)> {
    let mut later_steps = &image.config.history[..];
    let mut later_layers = &image.config.rootfs.diff_ids[..];
    if let Some(parent) = parent {
        let history = &parent.config.history;
        let layers = &parent.config.rootfs.diff_ids;
        // A base image may have layers that its history does not mention. The histories of its descendants begin with
        // a blank step for each of those.
        let mentioned = history.iter().filter(|step| !step.empty_layer).count();
        let blank_steps = layers.len().saturating_sub(mentioned);
        later_steps = later_steps.get(blank_steps..)?.strip_prefix(&history[..])?;
        later_layers = later_layers.strip_prefix(&layers[..])?;
    }
    let step = later_steps.first()?.clone();
    let layer = if step.empty_layer {
        None
    } else {
        Some(later_layers.first()?.clone())
    };
    Some((step, layer))
}
