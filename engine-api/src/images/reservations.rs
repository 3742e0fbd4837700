//! Marks the objects that somebody is changing on disk, so that others wait for those objects alone.
//!
//! Unlike a `KeyedMutex`, it takes several keys at once, and can be tried while a mutex is held. That lets a writer
//! decide and reserve under a lock, and then do its I/O without the lock.

use std::collections::BTreeSet;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use tokio::task::block_in_place;

use crate::lock;

/// The set of keys that are reserved.
pub struct Reservations<K> {
    reserved: Mutex<BTreeSet<K>>,
    released: Condvar,
}

/// Holds some keys until it is dropped. It must not be held across an `await`, since those who wait block a thread.
pub struct Reservation<'a, K: Ord> {
    owner: &'a Reservations<K>,
    keys: BTreeSet<K>,
}

impl<K> Default for Reservations<K> {
    fn default() -> Self {
        Self {
            reserved: Mutex::default(),
            released: Condvar::new(),
        }
    }
}

impl<K: Ord + Clone> Reservations<K> {
    /// Reserves `key`, after waiting for whoever has it.
    pub fn reserve(&self, key: K) -> Reservation<'_, K> {
        let keys = BTreeSet::from([key]);
        loop {
            if let Some(reservation) = self.try_reserve_all(&keys) {
                return reservation;
            }
            self.wait_until_free(&keys);
        }
    }

    /// Reserves all of `keys`, or none if any is taken. It never waits.
    pub fn try_reserve_all(&self, keys: &BTreeSet<K>) -> Option<Reservation<'_, K>> {
        let mut reserved = lock(&self.reserved);
        if !reserved.is_disjoint(keys) {
            return None;
        }
        reserved.extend(keys.iter().cloned());
        Some(Reservation {
            owner: self,
            keys: keys.clone(),
        })
    }

    /// Reserves those of `keys` that are free. It never waits.
    pub fn reserve_available(&self, keys: impl IntoIterator<Item = K>) -> Reservation<'_, K> {
        let mut reserved = lock(&self.reserved);
        let keys = keys
            .into_iter()
            .filter(|key| reserved.insert(key.clone()))
            .collect();
        Reservation { owner: self, keys }
    }

    /// Waits until none of `keys` is reserved. The runtime's other tasks move to another thread meanwhile.
    pub fn wait_until_free(&self, keys: &BTreeSet<K>) {
        let is_taken = |reserved: &mut BTreeSet<K>| !reserved.is_disjoint(keys);
        if !is_taken(&mut lock(&self.reserved)) {
            return;
        }
        block_in_place(|| {
            let _free: MutexGuard<_> = self
                .released
                .wait_while(lock(&self.reserved), is_taken)
                .unwrap_or_else(PoisonError::into_inner);
        });
    }
}

impl<K: Ord> Reservation<'_, K> {
    /// Returns the keys that this reservation holds.
    pub fn keys(&self) -> &BTreeSet<K> {
        &self.keys
    }
}

impl<K: Ord> Drop for Reservation<'_, K> {
    fn drop(&mut self) {
        lock(&self.owner.reserved).retain(|key| !self.keys.contains(key));
        self.owner.released.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn several_keys_are_taken_together_or_not_at_all() {
        let reservations = Reservations::default();
        let first = reservations.reserve(1);
        assert!(reservations.try_reserve_all(&[1, 2].into()).is_none());
        assert!(reservations.try_reserve_all(&[2, 3].into()).is_some());
        drop(first);
        assert!(reservations.try_reserve_all(&[1, 2].into()).is_some());
    }

    #[test]
    fn taking_what_is_available_leaves_the_rest_with_its_holder() {
        let reservations = Reservations::default();
        let _first = reservations.reserve(1);
        assert_eq!(*reservations.reserve_available([1, 2]).keys(), [2].into());
        assert!(reservations.try_reserve_all(&[1].into()).is_none());
    }
}
