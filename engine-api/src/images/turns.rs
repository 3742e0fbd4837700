//! One lock for each digest, so that requests for the same thing wait for one of them to make it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};

use crate::digest::Digest;
use crate::lock;

#[derive(Default)]
pub struct Turns(Mutex<HashMap<Digest, Weak<AsyncMutex<()>>>>);

impl Turns {
    pub async fn take(&self, key: &Digest) -> OwnedMutexGuard<()> {
        let turn = {
            let mut turns = lock(&self.0);
            turns.retain(|_, turn| turn.strong_count() > 0);
            let turn = turns.get(key).and_then(Weak::upgrade).unwrap_or_default();
            turns.insert(key.clone(), Arc::downgrade(&turn));
            turn
        };
        turn.lock_owned().await
    }
}
