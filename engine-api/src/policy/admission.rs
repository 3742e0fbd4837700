//! Whether the host has room for one more running container.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};

use tokio::sync::{Semaphore, SemaphorePermit};

use crate::digest::Id;
use crate::error::{Error, Result};
use crate::lock;
use crate::settings::{AdmissionSettings, Size};

/// The containers that have been admitted and do not run yet, with the memory that each may take.
type Starting = Arc<Mutex<HashMap<Id, u64>>>;

pub struct Admission {
    max_running: Option<usize>,
    min_free_memory: Option<Size>,
    starting: Starting,
    boots: Semaphore,
}

/// Held until the container counts as running, or has failed to start.
pub struct Ticket(Starting, Id);

impl Drop for Ticket {
    fn drop(&mut self) {
        lock(&self.0).remove(&self.1);
    }
}

pub fn available_memory() -> u64 {
    let text = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let kibibytes = text.lines().find_map(|line| {
        line.strip_prefix("MemAvailable:")?
            .split_whitespace()
            .next()?
            .parse::<u64>()
            .ok()
    });
    kibibytes.unwrap_or(0) << 10
}

impl Admission {
    pub fn new(settings: &AdmissionSettings) -> Self {
        let boots = settings
            .concurrent_boots
            .map_or(usize::MAX, NonZeroUsize::get)
            .min(Semaphore::MAX_PERMITS);
        Self {
            max_running: settings.max_running,
            min_free_memory: settings.min_free_memory,
            starting: Starting::default(),
            boots: Semaphore::new(boots),
        }
    }

    /// `running` lists the containers that are running, paused or restarting.
    pub fn admit(&self, id: &Id, memory: u64, running: impl FnOnce() -> Vec<Id>) -> Result<Ticket> {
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
            let left = starting
                .values()
                .fold(available_memory().saturating_sub(memory), |left, taken| {
                    left.saturating_sub(*taken)
                });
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
        Ok(Ticket(self.starting.clone(), id.clone()))
    }

    /// Turns are given in the order that they were asked for.
    pub async fn turn_to_boot(&self) -> Option<SemaphorePermit<'_>> {
        self.boots.acquire().await.ok()
    }
}
