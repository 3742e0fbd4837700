//! The build cache, which both builders share. It maps a step to the image that it gave before, and holds the cache
//! mounts and the copies of clients' folders.
//!
//! The images of classic steps are ordinary ones, which go when the user removes the image that they lead to. Those of
//! BuildKit's steps are hidden, and stay until they are pruned or the cache is over its limit.

mod key;
mod mounts;
mod prune;
mod record;
mod usage;
mod view;

use std::collections::HashSet;
use std::sync::{Arc, Mutex, Weak};

pub use self::key::{CacheKey, KeyInputs, StepKeys};
use self::mounts::CacheMounts;
pub use self::mounts::{CacheMount, LockedMount};
pub use self::prune::{PruneRequest, prune_cache};
use self::record::Records;
pub use self::usage::{CacheEntry, EntryKind, EntrySelector, cache_usage};
pub use self::view::{CacheHit, CacheView};
use super::context::Folders;
use crate::digest::Digest;
use crate::error::Result;
use crate::keyed_mutex::KeyedMutex;
use crate::lock;
use crate::settings::{Settings, Size};
use crate::store::Store;

/// The ids of the images that one build has used.
type UsedImages = Arc<Mutex<HashSet<Digest>>>;

/// The daemon's one build cache.
pub struct Cache {
    records: Records,
    mounts: CacheMounts,
    pub folders: Folders,
    /// Locked by a step's key while a BuildKit build runs that step.
    running: KeyedMutex<CacheKey>,
    /// What each build that is under way has used.
    builds: Mutex<Vec<Weak<Mutex<HashSet<Digest>>>>>,
    limit: Size,
}

impl Cache {
    pub fn load(store: &Arc<Store>, settings: &Settings) -> Result<Self> {
        Ok(Self {
            records: Records::load(store)?,
            mounts: CacheMounts::new(store.root()),
            folders: Folders::default(),
            running: KeyedMutex::default(),
            builds: Mutex::default(),
            limit: settings.build.cache_size,
        })
    }

    /// Returns a set whose images are not pruned while it lives.
    fn begin_use(&self) -> UsedImages {
        let used = UsedImages::default();
        let mut builds = lock(&self.builds);
        builds.retain(|build| build.strong_count() > 0);
        builds.push(Arc::downgrade(&used));
        used
    }

    fn images_in_use(&self) -> HashSet<Digest> {
        let builds = lock(&self.builds);
        let builds = builds.iter().filter_map(Weak::upgrade);
        builds.flat_map(|used| lock(&used).clone()).collect()
    }
}
