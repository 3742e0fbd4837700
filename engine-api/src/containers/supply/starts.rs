//! Where the VMs of containers came from, and where the time of a start went.

use std::fmt::Write;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use crate::digest::Id;
use crate::metrics::Metrics;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Pool,
    Template,
    Cold,
    Checkpoint,
}

#[derive(Default)]
pub struct Starts {
    pub pool_hits: AtomicU64,
    pub pool_misses: AtomicU64,
}

/// The phases of one start, by name.
pub struct Stopwatch {
    pub source: Source,
    laps: Vec<(&'static str, Duration)>,
    since: Instant,
}

impl Stopwatch {
    pub fn start() -> Self {
        Self {
            source: Source::Cold,
            laps: Vec::new(),
            since: Instant::now(),
        }
    }

    /// Ends a phase, and begins the next.
    pub fn lap(&mut self, phase: &'static str) {
        self.laps.push((phase, self.since.elapsed()));
        self.skip();
    }

    /// Leaves out the time since the last phase.
    pub fn skip(&mut self) {
        self.since = Instant::now();
    }
}

impl Starts {
    /// A VM has been given a container's files.
    pub fn note_boot(&self, source: Source) {
        let counter = if source == Source::Pool {
            &self.pool_hits
        } else {
            &self.pool_misses
        };
        counter.fetch_add(1, Ordering::Relaxed);
    }

    /// A workload runs. `make bench` reads this line.
    pub fn note_start(
        &self,
        container: &Id,
        Stopwatch { source, laps, .. }: &Stopwatch,
        metrics: &Metrics,
    ) {
        let mut line = format!("source={source:?}").to_lowercase();
        for (phase, time) in laps {
            metrics.time_phase(phase, *time);
            let _ = write!(line, " {phase}={:.1}ms", time.as_secs_f64() * 1e3);
        }
        tracing::info!("started container {}: {line}", container.short());
    }
}
