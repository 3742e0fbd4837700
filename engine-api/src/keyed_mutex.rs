//! A mutex for each key, so that work on one object waits for other work on that object and for nothing else.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};

use crate::lock;

/// Holds the mutex of one key.
pub type KeyGuard = OwnedMutexGuard<()>;

/// A key takes memory only while its mutex is held or waited for.
pub struct KeyedMutex<K>(Mutex<HashMap<K, Weak<AsyncMutex<()>>>>);

impl<K> Default for KeyedMutex<K> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Clone + Eq + Hash> KeyedMutex<K> {
    pub async fn lock(&self, key: &K) -> KeyGuard {
        self.mutex_of(key).lock_owned().await
    }

    /// Returns `None` if the key's mutex is held.
    pub fn try_lock(&self, key: &K) -> Option<KeyGuard> {
        self.mutex_of(key).try_lock_owned().ok()
    }

    /// For synchronous code. The runtime's other tasks move to another thread while this one waits.
    pub fn blocking_lock(&self, key: &K) -> KeyGuard {
        let mutex = self.mutex_of(key);
        tokio::task::block_in_place(|| mutex.blocking_lock_owned())
    }

    fn mutex_of(&self, key: &K) -> Arc<AsyncMutex<()>> {
        let mut mutexes = lock(&self.0);
        mutexes.retain(|_, mutex| mutex.strong_count() > 0);
        let mutex = mutexes.get(key).and_then(Weak::upgrade).unwrap_or_default();
        mutexes.insert(key.clone(), Arc::downgrade(&mutex));
        mutex
    }
}
