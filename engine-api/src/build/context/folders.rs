//! The daemon's copies of clients' folders, so that a file which has not changed is not sent again.
//!
//! A copy is one temporary file that only grows, and a table of where each file's bytes are in it. A context that was
//! made from it therefore never changes. Copies last until the daemon ends, or until the room is needed.

use std::collections::HashMap;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use bulkhead_tar::{Entry, EntryType};
use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};

use super::index::Index;
use super::{BuildContext, Contents, MAX_BYTES, Node, XATTR_NAME_CAPS};
use crate::error::{Context, Error, Result};
use crate::lock;
use crate::store::Store;

/// How many folders have a copy. Each holds a descriptor.
const MAX_FOLDERS: usize = 64;
/// How much the copies may take together, apart from the one that was used last.
const MAX_KEPT_BYTES: u64 = 4 << 30;
/// A copy is begun anew once it has more than this in old versions of files, and more of them than of current ones.
const MAX_STALE_BYTES: u64 = 64 << 20;
/// What an entry of a copy's table is counted as, beside its file's bytes.
const BYTES_PER_ENTRY: u64 = 4096;

/// The copies, with the one that was used last at the end.
#[derive(Default)]
pub struct Folders(Mutex<Vec<Slot>>);

struct Slot {
    key: String,
    copy: Arc<AsyncMutex<Option<FolderCopy>>>,
    /// What the copy counts as. It can be read while a transfer has the copy.
    size: Arc<AtomicU64>,
}

struct FolderCopy {
    contents: Arc<Contents>,
    /// Where the next file goes.
    end: u64,
    files: HashMap<PathBuf, Version>,
}

/// A file as it was when it was sent. As for Docker, it counts as unchanged while its size and time are.
#[derive(Clone, Copy)]
struct Version {
    size: u64,
    modified_nanos: i64,
    offset: u64,
}

/// One transfer from a folder, which builds a context. Others from the same folder wait for it.
pub struct FolderTransfer {
    slot: OwnedMutexGuard<Option<FolderCopy>>,
    size: Arc<AtomicU64>,
    /// It goes back to its slot only if the transfer succeeds, since until then its table has files that it lacks.
    copy: FolderCopy,
    index: Index,
    listed_bytes: u64,
}

impl Folders {
    /// Begins a transfer. `key` has to tell the folder from any other, and its client from all who may not read it.
    pub async fn begin(&self, store: &Store, key: String) -> Result<FolderTransfer> {
        let (copy, size) = self.use_slot(key);
        let mut slot = copy.lock_owned().await;
        let copy = match slot.take().filter(|copy| !copy.is_mostly_stale()) {
            Some(copy) => copy,
            None => FolderCopy {
                contents: Contents::new(store.temporary_file("the build's context")?),
                end: 0,
                files: HashMap::new(),
            },
        };
        Ok(FolderTransfer {
            slot,
            size,
            copy,
            index: Index::new(),
            listed_bytes: 0,
        })
    }

    /// Finds or makes the slot for `key`, and forgets the oldest ones that are over the limits.
    fn use_slot(&self, key: String) -> (Arc<AsyncMutex<Option<FolderCopy>>>, Arc<AtomicU64>) {
        let mut slots = lock(&self.0);
        let known = slots.extract_if(.., |slot| slot.key == key).next();
        let slot = known.unwrap_or_else(|| Slot {
            key,
            copy: Arc::default(),
            size: Arc::default(),
        });
        let mut forgotten = Vec::new();
        let size = |slot: &Slot| slot.size.load(Ordering::Relaxed);
        while slots.len() >= MAX_FOLDERS || slots.iter().map(size).sum::<u64>() > MAX_KEPT_BYTES {
            forgotten.push(slots.remove(0));
        }
        let handles = (slot.copy.clone(), slot.size.clone());
        slots.push(slot);
        // Freeing the files takes time, so it happens without the lock.
        drop(slots);
        handles
    }

    /// Forgets every copy.
    pub fn clear(&self) {
        let forgotten = std::mem::take(&mut *lock(&self.0));
        drop(forgotten);
    }
}

impl FolderCopy {
    fn is_mostly_stale(&self) -> bool {
        let current: u64 = self.files.values().map(|file| file.size).sum();
        let is_over_limit = self.size() > MAX_BYTES;
        is_over_limit || self.end - current > current.max(MAX_STALE_BYTES)
    }

    fn size(&self) -> u64 {
        self.end + self.files.len() as u64 * BYTES_PER_ENTRY
    }
}

impl FolderTransfer {
    /// Adds the next entry of the client's list. If its bytes have to be fetched, this returns the offset for them.
    pub fn add(&mut self, mut entry: Entry, modified_nanos: i64) -> Result<Option<u64>> {
        let path = std::mem::take(&mut entry.path);
        let size = entry.size;
        self.listed_bytes = self.listed_bytes.saturating_add(size);
        if self.listed_bytes > MAX_BYTES {
            return Err(Error::Invalid(format!(
                "the context's files are over the limit of {MAX_BYTES} bytes"
            )));
        }
        let copy = &mut self.copy;
        let mut offset = 0;
        let mut is_missing = false;
        if entry.kind == EntryType::Regular {
            match copy.files.get(&path) {
                Some(old) if (old.size, old.modified_nanos) == (size, modified_nanos) => {
                    offset = old.offset;
                }
                _ => {
                    offset = copy.end;
                    is_missing = size > 0;
                    // A byte separates the files, so that each has an offset of its own even if it is empty.
                    copy.end += size + 1;
                    let version = Version {
                        size,
                        modified_nanos,
                        offset,
                    };
                    copy.files.insert(path.clone(), version);
                }
            }
        }
        entry.xattrs.retain(|(name, _)| name == XATTR_NAME_CAPS);
        let added = self.index.add(&path, Node { entry, offset });
        added.map_err(Error::invalid)?;
        Ok(is_missing.then_some(offset))
    }

    /// Stores bytes of a file that had to be fetched. This blocks.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let written = self.copy.contents.file.write_all_at(bytes, offset);
        written.context("store the build's context")
    }

    /// Returns the context, once every file has been written.
    pub fn finish(mut self) -> BuildContext {
        let contents = self.copy.contents.clone();
        self.size.store(self.copy.size(), Ordering::Relaxed);
        *self.slot = Some(self.copy);
        BuildContext {
            contents,
            index: self.index,
        }
    }
}
