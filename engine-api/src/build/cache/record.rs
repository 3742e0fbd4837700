//! The build cache's table in the database.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::CacheKey;
use crate::build::Services;
use crate::digest::Digest;
use crate::error::Result;
use crate::store::{Table, Write};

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

/// Returns the write that stores `record`.
pub fn put(key: &CacheKey, record: &CacheRecord) -> Result<Write> {
    Write::put(Table::BuildCache, &key.0, record)
}

/// Returns the write that deletes the record of `key`.
pub fn delete(key: &CacheKey) -> Write {
    Write::delete(Table::BuildCache, &key.0)
}

/// Returns the records whose images still exist, and deletes the others.
pub fn load_live(services: &Services) -> Result<Vec<(CacheKey, CacheRecord)>> {
    let mut live = Vec::new();
    let mut deletions = Vec::new();
    for (key, record) in services.store.load::<CacheRecord>(Table::BuildCache)? {
        let key = CacheKey(key);
        match services.images.get(&record.image) {
            Some(_) => live.push((key, record)),
            None => deletions.push(delete(&key)),
        }
    }
    services.store.commit(deletions)?;
    Ok(live)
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
