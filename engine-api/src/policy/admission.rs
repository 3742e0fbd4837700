//! Admission: whether the host has room for one more running container, by `max-running` and `min-free-memory`.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use crate::digest::Id;
use crate::error::{Error, Result};
use crate::lock;
use crate::procfs::available_memory;
use crate::settings::{AdmissionSettings, Size};

/// The containers that have been admitted and do not run yet, with the memory that each may take.
type Starting = Arc<Mutex<HashMap<Id, u64>>>;

/// The limits, and the starts that are under way.
pub struct Admission {
    max_running: Option<usize>,
    min_free_memory: Option<Size>,
    starting: Starting,
}

/// Counts a starting container against the limits. It is held until the container runs, or has failed to start.
pub struct AdmissionPermit {
    starting: Starting,
    container: Id,
}

impl Drop for AdmissionPermit {
    fn drop(&mut self) {
        lock(&self.starting).remove(&self.container);
    }
}

impl Admission {
    pub fn new(settings: &AdmissionSettings) -> Self {
        Self {
            max_running: settings.max_running,
            min_free_memory: settings.min_free_memory,
            starting: Starting::default(),
        }
    }

    /// Admits the container `id`, whose memory limit is `memory` bytes, or refuses it. `running` lists the containers
    /// that are running, paused or restarting; it is called under the lock, so that no start is missed.
    pub fn admit(
        &self,
        id: &Id,
        memory: u64,
        running: impl FnOnce() -> Vec<Id>,
    ) -> Result<AdmissionPermit> {
        let mut starting = lock(&self.starting);
        if let Some(limit) = self.max_running {
            let others = running()
                .iter()
                .filter(|other| *other != id && !starting.contains_key(*other))
                .count();
            if others + starting.len() >= limit {
                return Err(Error::refused(
                    "max-running",
                    format_args!("at most {limit} containers may run at once"),
                ));
            }
        }
        if let Some(reserve) = self.min_free_memory {
            let promised = starting
                .values()
                .fold(memory, |sum, other| sum.saturating_add(*other));
            let left = available_memory().saturating_sub(promised);
            if left < reserve.0 {
                return Err(Error::refused(
                    "min-free-memory",
                    format_args!(
                        "the host would have {} MiB left, which is less than {reserve}",
                        left >> 20
                    ),
                ));
            }
        }
        starting.insert(id.clone(), memory);
        Ok(AdmissionPermit {
            starting: self.starting.clone(),
            container: id.clone(),
        })
    }
}
