//! The directories of `RUN --mount=type=cache`.
//!
//! Each is an ext4 in a sparse file, as a container's own disk is, in `cache-mounts/KEY/` of the data root. Only guests
//! mount it, and one at a time: a step waits for a cache that another has, or gets a further one if its mount is private.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use bulkhead_dockerfile::Access;
use serde_json::json;
use tokio::task::block_in_place;

use super::usage::{CacheEntry, EntryKind};
use crate::build::Build;
use crate::digest::{Digest, Id};
use crate::error::{Context, Result};
use crate::keyed_mutex::{KeyGuard, KeyedMutex};
use crate::sandboxes::SandboxDirectory;
use crate::settings::Size;
use crate::store::delete_directory;

/// The file in a cache's directory that has its id. It is written at each use, so its time is that of the last one.
const ID_FILE: &str = "id";
/// The build argument that keeps a project's caches apart from others with the same ids.
const NAMESPACE_ARGUMENT: &str = "BUILDKIT_CACHE_MOUNT_NS";

/// All cache mounts.
pub struct CacheMounts {
    /// It is created with the first cache.
    directory: PathBuf,
    /// Locked by the name of a cache's directory, for as long as a step has it.
    in_use: KeyedMutex<Id>,
}

/// A cache as a step names it.
pub struct CacheMount {
    id: String,
    /// As in BuildKit, mounts with another owner or mode are other caches.
    key: Digest,
    is_private: bool,
}

/// A cache that no other step can get while this lives.
pub struct LockedMount {
    directory: PathBuf,
    _guard: KeyGuard,
}

impl CacheMount {
    pub fn new(build: &Build, id: &str, access: Access, is_private: bool) -> Self {
        let namespace = build.request.arguments.get(NAMESPACE_ARGUMENT);
        let key = json!([namespace, id, access.owner, access.mode]).to_string();
        Self {
            id: id.to_owned(),
            key: Digest::of(key.as_bytes()),
            is_private,
        }
    }

    pub fn key(&self) -> &Digest {
        &self.key
    }

    /// Locks the cache, and opens its disk. `size` is the limit on the step's own disk, which the cache gets too.
    pub async fn open(&self, build: &Build, size: Option<Size>) -> Result<(LockedMount, File)> {
        let mounts = &build.services.cache.mounts;
        let name_of = |copy: u32| {
            let name = json!([self.key, size, copy]).to_string();
            Digest::of(name.as_bytes()).id().clone()
        };
        let try_copy = |name: Id| Some((mounts.in_use.try_lock(&name)?, name));
        let free_copy = || (0..u32::MAX).map(name_of).find_map(try_copy);
        let (guard, name) = match self.is_private.then(free_copy).flatten() {
            Some(locked) => locked,
            None => (mounts.in_use.lock(&name_of(0)).await, name_of(0)),
        };
        let locked = mounts.locked(&name, guard);
        if build.cache.must_empty_mount(&name) {
            locked.delete();
        }
        let directory = SandboxDirectory::new(locked.directory.clone());
        let disk = build.services.sandboxes.open_disk(&directory, size).await?;
        block_in_place(|| fs::write(locked.directory.join(ID_FILE), &self.id))
            .context("record the use of a cache mount")?;
        Ok((locked, disk))
    }
}

impl LockedMount {
    /// Deletes the cache, so that the next step finds an empty one.
    pub fn delete(&self) {
        delete_directory(&self.directory);
    }
}

impl CacheMounts {
    pub fn new(data_root: &Path) -> Self {
        Self {
            directory: data_root.join("cache-mounts"),
            in_use: KeyedMutex::default(),
        }
    }

    fn locked(&self, name: &Id, guard: KeyGuard) -> LockedMount {
        LockedMount {
            directory: self.directory.join(name.as_str()),
            _guard: guard,
        }
    }

    pub fn list(&self) -> Vec<CacheEntry> {
        block_in_place(|| {
            // There is no directory before the first cache.
            let directories = fs::read_dir(&self.directory)
                .into_iter()
                .flatten()
                .flatten();
            directories
                .filter_map(|directory| self.describe(&directory.path()))
                .collect()
        })
    }

    /// Returns `None` for a cache that is being deleted, and for anything that is no cache.
    fn describe(&self, directory: &Path) -> Option<CacheEntry> {
        let name: Id = directory
            .file_name()?
            .to_str()?
            .to_owned()
            .try_into()
            .ok()?;
        let created = directory
            .metadata()
            .and_then(|found| found.modified())
            .ok()?;
        let id_file = directory.join(ID_FILE);
        let last_used = id_file.metadata().and_then(|found| found.modified());
        let id = fs::read_to_string(id_file).unwrap_or_default();
        Some(CacheEntry {
            kind: EntryKind::Mount,
            description: format!("cached mount with id {id:?}"),
            size: SandboxDirectory::new(directory.to_owned()).disk_usage(),
            created,
            last_used: last_used.unwrap_or(created),
            is_in_use: self.in_use.try_lock(&name).is_none(),
            is_shared: false,
            id: name,
        })
    }

    /// Deletes the cache with this [`CacheEntry::id`] unless a step has it, and returns whether it did.
    pub fn delete(&self, name: &Id) -> bool {
        let guard = self.in_use.try_lock(name);
        guard
            .map(|guard| self.locked(name, guard).delete())
            .is_some()
    }
}
