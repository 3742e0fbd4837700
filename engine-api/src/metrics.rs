//! The daemon's Prometheus metrics: the counters that it keeps, and their rendering beside the current gauges.

use std::time::{Duration, SystemTime};

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::error::{Context, Result};

/// A family of metrics with one label, given as its name and value.
type Labelled<M> = Family<[(&'static str, &'static str); 1], M>;

/// The metrics that accumulate while the daemon runs.
pub struct Metrics {
    start_phases: Labelled<Histogram>,
    refusals: Labelled<Counter>,
    /// Counts the VMs that came from the warm pool.
    pub pool_hits: Counter,
    /// Counts the VMs that had to be booted or restored on demand.
    pub pool_misses: Counter,
    /// Counts the times that a container was suspended.
    pub suspensions: Counter,
    /// Counts the times that one could not be.
    pub suspension_failures: Counter,
    /// Counts the times that one was woken.
    pub resumes: Counter,
    /// When the counting began.
    pub since: SystemTime,
}

/// The values that are measured anew for each scrape.
pub struct Gauges {
    /// How many containers are in each state, by the state's name.
    pub containers: Vec<(&'static str, usize)>,
    /// How many of them are suspended.
    pub suspended_containers: u64,
    /// The bytes of host memory that the running containers' VMs take.
    pub container_memory: u64,
    /// The bytes of memory that the host has left.
    pub host_available_memory: u64,
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            // From a millisecond to about half a minute.
            start_phases: Family::new_with_constructor(|| {
                Histogram::new(exponential_buckets(0.001, 2.0, 16))
            }),
            refusals: Family::default(),
            pool_hits: Counter::default(),
            pool_misses: Counter::default(),
            suspensions: Counter::default(),
            suspension_failures: Counter::default(),
            resumes: Counter::default(),
            since: SystemTime::now(),
        }
    }
}

impl Metrics {
    /// Records how long one phase of a container's start took.
    pub fn observe_start_phase(&self, phase: &'static str, time: Duration) {
        self.start_phases
            .get_or_create(&[("phase", phase)])
            .observe(time.as_secs_f64());
    }

    /// Counts a refusal by the setting or label that `limit` names.
    pub fn count_refusal(&self, limit: &'static str) {
        self.refusals.get_or_create(&[("limit", limit)]).inc();
    }

    /// Renders every metric in the OpenMetrics text format.
    pub fn render(&self, gauges: &Gauges) -> Result<String> {
        let pool_claims = Labelled::<Counter>::default();
        for (result, count) in [("hit", &self.pool_hits), ("miss", &self.pool_misses)] {
            pool_claims
                .get_or_create(&[("result", result)])
                .inc_by(count.get());
        }
        let containers = Labelled::<Gauge>::default();
        for &(state, count) in &gauges.containers {
            containers
                .get_or_create(&[("state", state)])
                .set(count.try_into().unwrap_or(i64::MAX));
        }

        let mut registry = Registry::with_prefix("bulkhead");
        registry.register(
            "start_phase_seconds",
            "The time that starts spend in each phase",
            self.start_phases.clone(),
        );
        registry.register(
            "pool_claims",
            "VMs that came from the warm pool, and those that did not",
            pool_claims,
        );
        registry.register("containers", "Containers in each state", containers);
        registry.register(
            "suspended_containers",
            "Containers that are suspended",
            ConstGauge::new(gauges.suspended_containers),
        );
        for (name, help, counter) in [
            (
                "suspensions",
                "Times that a container was suspended",
                &self.suspensions,
            ),
            (
                "suspension_failures",
                "Times that a container could not be suspended",
                &self.suspension_failures,
            ),
            (
                "resumes",
                "Times that a suspended container was woken",
                &self.resumes,
            ),
        ] {
            registry.register(name, help, counter.clone());
        }
        registry.register(
            "container_memory_bytes",
            "What the running VMs take of the host",
            ConstGauge::new(gauges.container_memory),
        );
        registry.register(
            "host_available_memory_bytes",
            "What the host has left",
            ConstGauge::new(gauges.host_available_memory),
        );
        registry.register(
            "refusals",
            "Requests and destinations that policy refused",
            self.refusals.clone(),
        );
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry)
            .context("encode the metrics")?;
        Ok(text)
    }
}
