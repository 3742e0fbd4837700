//! Suspends a container by hand or after its `suspend-after`. Its runner does the work, and wakes it without the daemon.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use bulkhead_vmm::task::Phase;

use super::index::Index;
use super::lifecycle::Command;
use super::{Container, View};
use crate::error::Result;

/// A container that uses more than this share of a CPU, or of its quota if that is less, is not idle.
const BUSY_SHARE: f64 = 0.1;
/// The use of CPU is looked at this many times in a `suspend-after`, within the bounds below.
const SAMPLES: u32 = 4;
const MIN_SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
const MAX_SAMPLE_INTERVAL: Duration = Duration::from_secs(15);

impl Container {
    /// Suspends the container's VM, with any others in it. Returns false if it was suspended already.
    pub async fn suspend(&self) -> Result<bool> {
        self.send(|reply| Command::SetSuspended {
            suspended: true,
            reply,
        })
        .await
    }

    /// Wakes the container's VM. Returns false if it was not suspended.
    pub async fn resume(&self) -> Result<bool> {
        self.send(|reply| Command::SetSuspended {
            suspended: false,
            reply,
        })
        .await
    }

    /// Whether it has been idle for as long as its `suspend-after` says. It never has if there is none.
    async fn is_due_for_suspension(&self) -> bool {
        let Some(after) = self.view().policy.suspend_after else {
            return false;
        };
        self.activity.time_since_work().min(self.idle_time().await) >= after.0
    }
}

/// The CPU time that a container had used at one moment.
struct Sample {
    time: SystemTime,
    taken: Instant,
    cpu: Duration,
}

impl Sample {
    async fn take(container: &Container) -> Option<Self> {
        let microseconds = *container.usage().await?.cpu.get("usage_usec")?;
        Some(Self {
            time: SystemTime::now(),
            taken: Instant::now(),
            cpu: Duration::from_micros(microseconds),
        })
    }

    /// Whether the container has been computing since `earlier`. Its health check's probes do not count.
    fn shows_work_since(&self, earlier: &Self, view: &View) -> bool {
        let probes = view.status.health.iter().flat_map(|health| &health.probes);
        let probing: Duration = (probes.filter(|probe| probe.end > earlier.time))
            .filter_map(|probe| probe.end.duration_since(probe.start).ok())
            .sum();
        let allowed =
            (self.taken - earlier.taken).mul_f64(BUSY_SHARE * view.resources.cpus().min(1.0));
        self.cpu.saturating_sub(earlier.cpu).saturating_sub(probing) > allowed
    }
}

/// Suspends the container whenever it has been idle for `after`, and so have all others in its VM.
pub(super) async fn suspend_when_idle(
    container: Arc<Container>,
    index: Arc<Index>,
    after: Duration,
) {
    let interval = (after / SAMPLES).clamp(MIN_SAMPLE_INTERVAL, MAX_SAMPLE_INTERVAL);
    let is_awake = |view: &Arc<View>| {
        matches!(view.status.phase, Phase::Running | Phase::Paused) && !view.status.is_suspended
    };
    let mut views = container.views.clone();
    while views.wait_for(is_awake).await.is_ok() {
        let earlier = Sample::take(&container).await;
        tokio::time::sleep(interval).await;
        let samples = earlier.zip(Sample::take(&container).await);
        if samples.is_none_or(|(earlier, now)| now.shows_work_since(&earlier, &container.view())) {
            container.activity.note_work();
            continue;
        }
        let sharers = index.in_vm_of(&container);
        if let Err(error) = suspend_if_all_are_due(&container, &sharers).await {
            tracing::warn!("suspend container {}: {error}", container.id.short());
            container.activity.note_work();
        }
    }
}

async fn suspend_if_all_are_due(container: &Container, sharers: &[Arc<Container>]) -> Result<()> {
    for sharer in sharers {
        if !sharer.is_due_for_suspension().await {
            return Ok(());
        }
    }
    let began = Instant::now();
    container.suspend().await?;
    // What came just before the runner froze the workload has no further input to wake it.
    for sharer in sharers {
        if sharer.idle_time().await <= began.elapsed() + MIN_SAMPLE_INTERVAL / 2 {
            return container.resume().await.map(drop);
        }
    }
    Ok(())
}
