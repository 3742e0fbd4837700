//! The deadlines that a supervisor waits for.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// What is to be done when a deadline passes. Timers that are due at the same instant fire in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    /// Start the next run, since the restart policy's back-off is over.
    Restart,
    /// Send SIGKILL to a workload that has not acted on its stop signal.
    Kill,
    /// End the VM of a guest that has not acted on SIGKILL.
    EndVm,
    /// Run the health check's next probe.
    Probe,
    /// Correct the guest's clock.
    SyncClock,
    /// Stop a workload whose lifetime is over.
    Expire,
}

/// The timers that are set, each at most once.
#[derive(Default)]
pub struct Timers(BTreeMap<Timer, Instant>);

impl Timers {
    /// Makes `timer` due after `delay`, unless it is already due earlier. A delay too long to represent is never over.
    pub fn set(&mut self, timer: Timer, delay: Duration) {
        if let Some(due) = Instant::now().checked_add(delay) {
            let earliest = self.0.entry(timer).or_insert(due);
            *earliest = due.min(*earliest);
        }
    }

    /// Unsets `timer`.
    pub fn cancel(&mut self, timer: Timer) {
        self.0.remove(&timer);
    }

    /// Unsets every timer that is not among `kept`.
    pub fn cancel_all_except(&mut self, kept: &[Timer]) {
        self.0.retain(|timer, _| kept.contains(timer));
    }

    /// Returns the timer that is due first, and the time until then.
    pub fn next(&self) -> Option<(Timer, Duration)> {
        let (timer, due) = self.0.iter().min_by_key(|(_, due)| **due)?;
        Some((*timer, due.saturating_duration_since(Instant::now())))
    }
}
