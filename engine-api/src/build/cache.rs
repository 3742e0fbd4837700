//! Which image a step gave before. The images are ordinary ones, so removing them is what empties the cache.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::bases::Origin;
use crate::digest::Digest;
use crate::engine::Engine;
use crate::error::Result;
use crate::filters::Filters;
use crate::images::{Image, Images, Pin, Removal, Step};
use crate::lock;
use crate::store::{Store, Table, Write};

pub enum CacheUse {
    Off,
    On,
    /// Only the steps in the histories of these images, which may have been built elsewhere.
    Only(Vec<String>),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key(String);

impl Key {
    pub fn of(inputs: &impl Serialize) -> Self {
        Self(
            Digest::of(serde_json::json!(inputs).to_string().as_bytes())
                .id()
                .to_string(),
        )
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct Entry {
    image: Digest,
    /// When a build last made it, or succeeded with it.
    used: SystemTime,
    /// A build's result is the user's, even without a name, and pruning the cache spares it.
    is_result: bool,
}

pub enum Hit {
    Local(Origin),
    /// A step from another image's history, for which there is no image yet.
    Foreign {
        step: Step,
        layer: Option<Digest>,
        _held: Pin,
    },
}

/// One build's view of the cache.
pub struct Cache {
    store: Arc<Store>,
    images: Arc<Images>,
    entries: Mutex<HashMap<Key, Entry>>,
    used: Mutex<HashSet<Key>>,
    /// `None` if every entry counts.
    sources: Option<Vec<(Arc<Image>, Pin)>>,
}

/// Forgets those whose image has gone.
fn live_entries(Engine { store, images, .. }: &Engine) -> Result<Vec<(String, Entry)>> {
    let all = store.load::<Entry>(Table::BuildCache)?.into_iter();
    let (live, dead): (Vec<_>, Vec<_>) =
        all.partition(|(_, entry)| images.get(&entry.image).is_some());
    store
        .commit(
            dead.iter()
                .map(|(key, _)| Write::delete(Table::BuildCache, key)),
        )
        .map(|()| live)
}

/// The step that `source` took after those of `parent`, if it has come the same way.
fn next_step<'a>(
    source: &'a Image,
    parent: Option<&Image>,
) -> Option<(&'a Step, Option<&'a Digest>)> {
    let (history, layers) = parent.map_or((&[][..], &[][..]), |parent| {
        (&parent.config.history, &parent.config.rootfs.diff_ids)
    });
    // A base image may have layers that its history does not mention; its descendants have blank steps for them.
    let blanks = layers
        .len()
        .saturating_sub(history.iter().filter(|step| !step.empty_layer).count());
    let step = source
        .config
        .history
        .get(blanks..)?
        .strip_prefix(history)?
        .first()?;
    let rest = source.config.rootfs.diff_ids.strip_prefix(layers)?;
    Some((
        step,
        if step.empty_layer {
            None
        } else {
            Some(rest.first()?)
        },
    ))
}

impl Cache {
    pub fn load(engine: &Engine, wanted: &CacheUse) -> Result<Self> {
        let sources = match wanted {
            CacheUse::On => None,
            CacheUse::Off => Some(Vec::new()),
            // As on Docker, one that is not here is passed over: the first run of a pipeline has none yet.
            CacheUse::Only(names) => Some(
                names
                    .iter()
                    .filter_map(|name| engine.images.find_and_pin(name).ok())
                    .collect(),
            ),
        };
        let entries = live_entries(engine)?
            .into_iter()
            .map(|(key, entry)| (Key(key), entry))
            .collect();
        Ok(Self {
            store: engine.store.clone(),
            images: engine.images.clone(),
            entries: Mutex::new(entries),
            used: Mutex::default(),
            sources,
        })
    }

    pub fn find(&self, key: &Key, parent: Option<&Image>, created_by: &str) -> Option<Hit> {
        let id = lock(&self.entries)
            .get(key)
            .map(|entry| entry.image.to_string());
        let local = id.and_then(|id| self.images.find_and_pin(&id).ok());
        let leads_to_source = |image: &Image, source: &Image| {
            source.config.history.starts_with(&image.config.history)
                && source
                    .config
                    .rootfs
                    .diff_ids
                    .starts_with(&image.config.rootfs.diff_ids)
        };
        if let Some((image, layers)) = local
            && self.sources.as_ref().is_none_or(|sources| {
                sources
                    .iter()
                    .any(|(source, _)| leads_to_source(&image, source))
            })
        {
            lock(&self.used).insert(key.clone());
            return Some(Hit::Local(Origin {
                image: Some(image),
                layers,
            }));
        }
        self.sources.iter().flatten().find_map(|(source, held)| {
            let (step, layer) =
                next_step(source, parent).filter(|(step, _)| step.created_by == created_by)?;
            Some(Hit::Foreign {
                step: step.clone(),
                layer: layer.cloned(),
                _held: held.clone(),
            })
        })
    }

    pub fn keep(&self, key: &Key, image: &Digest) -> Result<()> {
        let entry = Entry {
            image: image.clone(),
            used: SystemTime::now(),
            is_result: false,
        };
        self.store
            .commit([Write::put(Table::BuildCache, &key.0, &entry)?])?;
        lock(&self.entries).insert(key.clone(), entry);
        lock(&self.used).insert(key.clone());
        Ok(())
    }

    pub fn note_result(&self, result: &Digest) -> Result<()> {
        let (entries, used) = (lock(&self.entries), lock(&self.used));
        let renew = |(key, entry): (&Key, &Entry)| {
            let is_result = entry.is_result || entry.image == *result;
            Write::put(
                Table::BuildCache,
                &key.0,
                &Entry {
                    used: SystemTime::now(),
                    is_result,
                    ..entry.clone()
                },
            )
        };
        self.store.commit(
            entries
                .iter()
                .filter(|(key, _)| used.contains(key))
                .map(renew)
                .collect::<Result<Vec<_>>>()?,
        )
    }
}

/// Removes the images that only the cache needs: those of earlier stages and of failed builds. With `all`, it also
/// forgets the steps of the images that stay. It stops once the steps' layers take no more than `keep` bytes.
/// Returns the keys that went, and the bytes.
pub fn prune(
    engine: &Engine,
    all: bool,
    filters: &Filters,
    keep: u64,
) -> Result<(Vec<String>, u64)> {
    filters.allow_only(&["until", "unused-for", "id"])?;
    let (images, until) = (
        &engine.images,
        filters.time("until")?.or(filters.time("unused-for")?),
    );
    let with_image = |(key, entry): (String, Entry)| Some((key, images.get(&entry.image)?, entry));
    let mut entries: Vec<_> = live_entries(engine)?
        .into_iter()
        .filter_map(with_image)
        .collect();
    // Children first, since an image that has one cannot go.
    entries.sort_by_key(|(_, image, entry)| (Reverse(image.config.history.len()), entry.used));
    let results: HashSet<_> = entries
        .iter()
        .filter(|(.., entry)| entry.is_result)
        .map(|(_, image, _)| &image.id)
        .collect();
    let own_layer = |image: &Arc<Image>| {
        let has_layer = image
            .config
            .history
            .last()
            .is_some_and(|step| !step.empty_layer);
        let diff_id = image.config.rootfs.diff_ids.last().filter(|_| has_layer)?;
        Some((diff_id.clone(), images.size_of([diff_id])))
    };
    let sizes: HashMap<_, _> = entries
        .iter()
        .filter_map(|(_, image, _)| own_layer(image))
        .collect();
    let (total, users) = (sizes.values().sum::<u64>(), engine.containers.image_users());
    let (mut forgotten, mut reclaimed) = (Vec::new(), 0);
    for (key, image, entry) in &entries {
        let is_chosen = until.is_none_or(|until| entry.used < until)
            && filters.any("id", |id| key.starts_with(id));
        if !is_chosen || keep > 0 && total.saturating_sub(reclaimed) <= keep {
            continue;
        }
        let name = image.id.to_string();
        if !results.contains(&image.id)
            && images
                .describe(&name)
                .is_ok_and(|found| found.references.is_empty())
        {
            // A conflict means that a container or another image needs it.
            for removal in images
                .remove(&name, false, false, &users)
                .unwrap_or_default()
            {
                if let Removal::Deleted(layer) = removal {
                    reclaimed += sizes.get(&layer).unwrap_or(&0);
                }
            }
        }
        forgotten.extend((all || images.get(&image.id).is_none()).then(|| key.clone()));
    }
    engine.store.commit(
        forgotten
            .iter()
            .map(|key| Write::delete(Table::BuildCache, key)),
    )?;
    Ok((forgotten, reclaimed))
}
