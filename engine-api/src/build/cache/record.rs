//! The build cache's table in the database.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::CacheKey;
use crate::digest::Digest;
use crate::error::Result;
use crate::images::Images;
use crate::lock;
use crate::store::{Store, Table, Write};

/// The stored form of one cached step, which is kept as JSON under the step's key. Later releases read what this one
/// writes: a field keeps its stored name, and a new one needs a default.
#[derive(Clone, Serialize, Deserialize)]
pub struct CacheRecord {
    /// The id of the image that the step gave.
    pub image: Digest,
    /// When a build last ran the step, or succeeded after reusing it.
    #[serde(rename = "used")]
    pub last_used: SystemTime,
    /// Whether the image has been a build's result. Such an image is the user's even if it has no name, so pruning the
    /// cache does not remove it.
    pub is_result: bool,
}

/// The table, with a copy of it in memory. Each change returns once it is on disk.
pub struct Records {
    store: Arc<Store>,
    records: Mutex<HashMap<CacheKey, CacheRecord>>,
}

impl Records {
    pub fn load(store: &Arc<Store>) -> Result<Self> {
        let records = store.load_with(Table::BuildCache, |key, record| {
            Ok((CacheKey(key.to_owned().try_into()?), record))
        })?;
        Ok(Self {
            store: store.clone(),
            records: Mutex::new(records.into_iter().collect()),
        })
    }

    pub fn get(&self, key: &CacheKey) -> Option<CacheRecord> {
        lock(&self.records).get(key).cloned()
    }

    pub fn all(&self) -> HashMap<CacheKey, CacheRecord> {
        lock(&self.records).clone()
    }

    pub fn put(&self, records: Vec<(CacheKey, CacheRecord)>) -> Result<()> {
        let mut writes = Vec::new();
        for (key, record) in &records {
            writes.push(Write::put(Table::BuildCache, key.id(), record)?);
        }
        self.store.commit(writes)?;
        lock(&self.records).extend(records);
        Ok(())
    }

    pub fn delete(&self, keys: &[CacheKey]) -> Result<()> {
        let delete = |key: &CacheKey| Write::delete(Table::BuildCache, key.id());
        self.store.commit(keys.iter().map(delete))?;
        let mut records = lock(&self.records);
        for key in keys {
            records.remove(key);
        }
        Ok(())
    }

    /// Deletes the records whose images have been removed.
    pub fn delete_dead(&self, images: &Images) -> Result<()> {
        let mut dead = self.all();
        dead.retain(|_, record| images.get(&record.image).is_none());
        self.delete(&dead.into_keys().collect::<Vec<_>>())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_of_the_first_release_is_read_and_written_unchanged() {
        let stored = serde_json::json!({
            "image": Digest::of(b"image"),
            "used": {"secs_since_epoch": 1, "nanos_since_epoch": 2},
            "is_result": true,
        });
        let record: CacheRecord = serde_json::from_value(stored.clone()).unwrap();
        assert_eq!(serde_json::json!(record), stored);
    }
}
