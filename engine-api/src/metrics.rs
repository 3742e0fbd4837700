//! What Prometheus is told.

use std::sync::atomic::Ordering;
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::engine::Engine;
use crate::error::{Context, Result};
use crate::policy::available_memory;

type By<M> = Family<[(&'static str, &'static str); 1], M>;

pub struct Metrics {
    phases: By<Histogram>,
    refusals: By<Counter>,
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            phases: Family::new_with_constructor(|| {
                Histogram::new(exponential_buckets(0.001, 2.0, 16))
            }),
            refusals: Family::default(),
        }
    }
}

impl Metrics {
    pub fn time_phase(&self, phase: &'static str, time: Duration) {
        self.phases
            .get_or_create(&[("phase", phase)])
            .observe(time.as_secs_f64());
    }

    pub fn count_refusal(&self, limit: &'static str) {
        self.refusals.get_or_create(&[("limit", limit)]).inc();
    }
}

/// The proportional set size of a process and its children, which for a runner is all that its VM takes.
fn memory_of(pid: u32) -> u64 {
    let read =
        |name: &str| std::fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap_or_default();
    let own = read("smaps_rollup").lines().find_map(|line| {
        line.strip_prefix("Pss:")?
            .split_whitespace()
            .next()?
            .parse::<u64>()
            .ok()
    });
    let children: u64 = read(&format!("task/{pid}/children"))
        .split_whitespace()
        .filter_map(|child| child.parse().ok())
        .map(memory_of)
        .sum();
    (own.unwrap_or(0) << 10) + children
}

/// In the OpenMetrics text format.
pub fn render(engine: &Engine) -> Result<String> {
    let (metrics, starts) = (&engine.audit.metrics, &engine.containers.supply.starts);
    let views: Vec<_> = engine
        .containers
        .all()
        .iter()
        .map(|container| container.view())
        .collect();
    let (claims, states) = (By::<Counter>::default(), By::<Gauge>::default());
    for (result, count) in [("hit", &starts.pool_hits), ("miss", &starts.pool_misses)] {
        claims
            .get_or_create(&[("result", result)])
            .inc_by(count.load(Ordering::Relaxed));
    }
    for state in ["created", "running", "paused", "restarting", "exited"] {
        let count = views
            .iter()
            .filter(|view| view.state_name() == state)
            .count();
        states
            .get_or_create(&[("state", state)])
            .set(count.try_into().unwrap_or(i64::MAX));
    }
    let runners = views.iter().filter_map(|view| view.runner.as_ref());
    let memory: u64 =
        tokio::task::block_in_place(|| runners.map(|runner| memory_of(runner.pid())).sum());
    let mut registry = Registry::with_prefix("bulkhead");
    registry.register(
        "start_phase_seconds",
        "The time that starts spend in each phase",
        metrics.phases.clone(),
    );
    registry.register(
        "pool_claims",
        "VMs that came from the warm pool, and those that did not",
        claims,
    );
    registry.register("containers", "Containers in each state", states);
    registry.register(
        "container_memory_bytes",
        "What the running VMs take of the host",
        ConstGauge::new(memory),
    );
    registry.register(
        "host_available_memory_bytes",
        "What the host has left",
        ConstGauge::new(available_memory()),
    );
    registry.register(
        "refusals",
        "Requests and destinations that policy refused",
        metrics.refusals.clone(),
    );
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry)
        .context("encode the metrics")
        .map(|()| text)
}
