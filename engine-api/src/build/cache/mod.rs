//! The build cache, which maps a step to the image that it gave before. Those are ordinary images, so removing them
//! is what empties the cache.

mod key;
mod prune;
mod record;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

pub use self::key::{CacheKey, KeyInputs};
pub use self::prune::{PruneRequest, Pruned, prune_cache};
use self::record::CacheRecord;
use super::bases::PinnedImage;
use super::{CacheUse, Services};
use crate::digest::Digest;
use crate::error::Result;
use crate::images::{HistoryStep, Image, Images, LayerLease};
use crate::lock;
use crate::store::Store;

/// One build's view of the cache: the steps that were in it when the build began, and those that the build has added.
pub struct Cache {
    store: Arc<Store>,
    images: Arc<Images>,
    state: Mutex<State>,
    /// The images of `--cache-from`, whose steps alone may be reused. With `None`, any step may be.
    cache_from: Option<Vec<CacheFromImage>>,
}

struct State {
    records: HashMap<CacheKey, CacheRecord>,
    /// The steps that this build has run or reused.
    used: HashSet<CacheKey>,
}

/// An image that `--cache-from` names.
struct CacheFromImage {
    image: Arc<Image>,
    /// Keeps the image's layers on disk until the build ends.
    _layers: LayerLease,
}

/// A step that need not be run.
pub enum CacheHit {
    /// An earlier build on this daemon made this image for it.
    Image(PinnedImage),
    /// It is in the history of a `--cache-from` image. The caller has yet to make an image for it.
    History(CachedStep),
}

/// An entry of an image's history, with the layer that it added.
pub struct CachedStep {
    pub step: HistoryStep,
    /// The layer's diff id, or `None` if the step changed no file. The layer stays on disk while the [`Cache`] lives.
    pub layer: Option<Digest>,
}

impl Cache {
    pub fn load(services: &Services, cache_use: &CacheUse) -> Result<Self> {
        let cache_from = match cache_use {
            CacheUse::On => None,
            CacheUse::Off => Some(Vec::new()),
            CacheUse::Only(names) => {
                // As on Docker, an image that is not here is skipped: the first run of a pipeline has none yet.
                let found = names
                    .iter()
                    .filter_map(|name| services.images.find_and_lease(name).ok())
                    .map(|(image, _layers)| CacheFromImage { image, _layers });
                Some(found.collect())
            }
        };
        let state = State {
            records: record::load_live(services)?.into_iter().collect(),
            used: HashSet::new(),
        };
        Ok(Self {
            store: services.store.clone(),
            images: services.images.clone(),
            state: Mutex::new(state),
            cache_from,
        })
    }

    /// Looks a step up by its `key`. Failing that, it looks in the `--cache-from` images for a step that follows the
    /// history of `parent` and has the same `created_by`.
    pub fn find(
        &self,
        key: &CacheKey,
        parent: Option<&Image>,
        created_by: &str,
    ) -> Option<CacheHit> {
        if let Some(image) = self.find_by_key(key) {
            return Some(CacheHit::Image(image));
        }
        let sources = self.cache_from.as_ref()?;
        sources
            .iter()
            .filter_map(|source| step_after(parent, &source.image))
            .find(|next| next.step.created_by == created_by)
            .map(CacheHit::History)
    }

    fn find_by_key(&self, key: &CacheKey) -> Option<PinnedImage> {
        let id = lock(&self.state).records.get(key)?.image.to_string();
        // The image may have been removed since the build began.
        let (image, layers) = self.images.find_and_lease(&id).ok()?;
        if let Some(sources) = &self.cache_from
            && !sources.iter().any(|source| leads_to(&image, &source.image))
        {
            return None;
        }
        lock(&self.state).used.insert(key.clone());
        Some(PinnedImage::new(image, layers))
    }

    /// Stores that the step with this `key` gave `image`.
    pub fn insert(&self, key: &CacheKey, image: &Digest) -> Result<()> {
        let record = CacheRecord {
            image: image.clone(),
            last_used: SystemTime::now(),
            is_result: false,
        };
        self.store.commit([record::put(key, &record)?])?;
        let mut state = lock(&self.state);
        state.records.insert(key.clone(), record);
        state.used.insert(key.clone());
        Ok(())
    }

    /// Stores that the build has succeeded with the image `result`, and that its steps have just been used.
    pub fn record_success(&self, result: &Digest) -> Result<()> {
        let mut writes = Vec::new();
        let state = lock(&self.state);
        for (key, record) in &state.records {
            if state.used.contains(key) {
                let renewed = CacheRecord {
                    image: record.image.clone(),
                    last_used: SystemTime::now(),
                    is_result: record.is_result || record.image == *result,
                };
                writes.push(record::put(key, &renewed)?);
            }
        }
        drop(state);
        self.store.commit(writes)
    }
}

/// Whether `descendant` begins with all the steps and layers of `image`.
fn leads_to(image: &Image, descendant: &Image) -> bool {
    let start = &image.config;
    let whole = &descendant.config;
    whole.history.starts_with(&start.history)
        && whole.rootfs.diff_ids.starts_with(&start.rootfs.diff_ids)
}

/// Returns the step of `image` that comes after those of `parent`, if its history and layers begin with `parent`'s.
fn step_after(parent: Option<&Image>, image: &Image) -> Option<CachedStep> {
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
    Some(CachedStep { step, layer })
}
