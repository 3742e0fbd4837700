//! What a runner is asked to run, and what it says about it.

use std::time::{Duration, SystemTime};

use bulkhead_protocol::{Process, Workload};
use serde::{Deserialize, Serialize};

/// A workload and the rules for keeping it running.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Task {
    /// What the guest runs.
    pub workload: Workload,
    /// When it is run again.
    pub restart: RestartPolicy,
    /// How it is probed.
    pub health_check: Option<HealthCheck>,
    /// The bytes of output to keep; `None` keeps no log.
    pub log_limit: Option<u64>,
    /// Where an earlier VM left off.
    pub status: Status,
    /// When the runner stops it unasked.
    #[serde(default)]
    pub oversight: Oversight,
}

/// How long a workload has to end by itself once its time is up.
pub const EXPIRY_GRACE: Duration = Duration::from_secs(5);

/// The reasons for which a runner stops a workload, and how it does.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Oversight {
    /// When it is stopped for good.
    pub expires: Option<SystemTime>,
    /// Whether an unhealthy run is stopped, and counts as failed.
    pub stop_unhealthy: bool,
    /// The first signal.
    pub stop_signal: i32,
    /// When SIGKILL follows, for an unhealthy run.
    pub stop_timeout: Duration,
}

/// When a workload that has exited is run again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum RestartPolicy {
    /// Never.
    #[default]
    No,
    /// After a non-zero exit, at most this many times; zero is no limit.
    OnFailure(u32),
    /// Always, and also when the daemon starts.
    Always,
    /// Always, and when the daemon starts unless the user had stopped it.
    UnlessStopped,
}

impl RestartPolicy {
    /// Whether the exit that `status` records is followed by another run.
    pub fn restarts(self, status: &Status) -> bool {
        match self {
            _ if status.stopped_by_user => false,
            Self::No => false,
            Self::OnFailure(limit) => {
                status.exit_code != 0 && (limit == 0 || status.restart_count < limit)
            }
            Self::Always | Self::UnlessStopped => true,
        }
    }
}

/// A probe and its timing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HealthCheck {
    /// Exits with zero when all is well.
    pub probe: Process,
    /// From the end of one probe to the start of the next.
    pub interval: Duration,
    /// How long a probe may take.
    pub timeout: Duration,
    /// Failures this soon after the start do not count, until a probe has passed.
    pub start_period: Duration,
    /// The interval during that time.
    pub start_interval: Duration,
    /// The failures in a row that make it unhealthy.
    pub retries: u32,
}

/// Where a workload is in its life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// It has never run.
    #[default]
    Created,
    /// It runs.
    Running,
    /// It is frozen.
    Paused,
    /// It has exited, and waits out its back-off.
    Restarting,
    /// It has exited for good.
    Exited,
}

/// All that is known of a workload.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    /// Where it is.
    pub phase: Phase,
    /// Of the last exit; zero while it runs.
    pub exit_code: u8,
    /// Whether the last run had a process killed for want of memory.
    pub out_of_memory: bool,
    /// Why it did not start, or why its VM ended.
    pub error: String,
    /// Of the last run.
    pub started_at: Option<SystemTime>,
    /// Of the last exit.
    pub finished_at: Option<SystemTime>,
    /// Restarts by policy since the user started it.
    pub restart_count: u32,
    /// The wait before the latest of those.
    pub back_off: Duration,
    /// Whether the user stopped it, which overrides the policy.
    pub stopped_by_user: bool,
    /// Present once a health check has been started.
    pub health: Option<Health>,
}

impl Status {
    /// Whether it has, or is about to have again, a process.
    pub fn is_active(&self) -> bool {
        matches!(
            self.phase,
            Phase::Running | Phase::Paused | Phase::Restarting
        )
    }

    /// Records an exit.
    pub fn note_exit(&mut self, code: u8, error: String) {
        (self.phase, self.exit_code, self.error) = (Phase::Exited, code, error);
        self.finished_at = Some(SystemTime::now());
        if let Some(health) = &mut self.health {
            health.verdict = Verdict::Unhealthy;
        }
    }

    /// Records that the exit will be followed by a restart, after Docker's back-off: 100 ms, doubling up to a minute,
    /// and starting over after a run of ten seconds.
    pub fn note_restart(&mut self) {
        let ran = self
            .finished_at
            .zip(self.started_at)
            .and_then(|(end, start)| end.duration_since(start).ok());
        let previous = if ran >= Some(Duration::from_secs(10)) {
            Duration::ZERO
        } else {
            self.back_off
        };
        self.back_off = previous
            .saturating_mul(2)
            .clamp(Duration::from_millis(100), Duration::from_secs(60));
        self.restart_count = self.restart_count.saturating_add(1);
        self.phase = Phase::Restarting;
    }
}

/// What the probes have found.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Health {
    /// The conclusion.
    pub verdict: Verdict,
    /// Failures in a row.
    pub failing_streak: u32,
    /// The last few probes, oldest first.
    pub probes: Vec<Probe>,
}

/// Whether a workload is well.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verdict {
    /// No probe has decided yet.
    #[default]
    Starting,
    /// The latest conclusion is good.
    Healthy,
    /// Too many probes in a row have failed.
    Unhealthy,
}

/// One run of a health check.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Probe {
    /// When it began.
    pub start: SystemTime,
    /// When it ended.
    pub end: SystemTime,
    /// `None` if it could not run, or timed out.
    pub exit_code: Option<u8>,
    /// The first 4 KiB.
    pub output: String,
}

/// What changed a status.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    /// A run began.
    Started,
    /// A run ended, after this many bytes of output from all runs in this VM.
    Exited(u64),
    /// The VM ended under a run.
    MachineLost,
    /// It was paused.
    Paused,
    /// It was resumed.
    Resumed,
    /// A probe ended.
    Probed,
    /// The gateway refused the destination that the change names.
    Refused,
    /// Anything that is no event for clients.
    #[serde(other)]
    Other,
}

/// One entry of a journal. Each holds the whole status, so old entries can be dropped.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Change {
    /// When.
    pub time: SystemTime,
    /// Why.
    pub cause: Cause,
    /// What the cause is about, if it says so.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub subject: String,
    /// The status afterwards.
    pub status: Status,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after_a_run_of(seconds: u64, status: &mut Status) -> u128 {
        status.started_at = Some(SystemTime::now() - Duration::from_secs(seconds));
        status.note_exit(1, String::new());
        status.note_restart();
        status.back_off.as_millis()
    }

    #[test]
    fn the_back_off_doubles_to_a_minute_and_starts_over_after_a_long_run() {
        let mut status = Status::default();
        let waits: Vec<_> = (0..12).map(|_| after_a_run_of(9, &mut status)).collect();
        assert_eq!(
            waits,
            [
                100, 200, 400, 800, 1600, 3200, 6400, 12800, 25600, 51200, 60000, 60000
            ]
        );
        assert_eq!(after_a_run_of(11, &mut status), 100);
        assert_eq!(status.restart_count, 13);
    }

    #[test]
    fn on_failure_stops_at_success_or_at_its_limit() {
        let exit = |exit_code, restart_count| Status {
            exit_code,
            restart_count,
            ..Status::default()
        };
        assert!(RestartPolicy::OnFailure(2).restarts(&exit(1, 1)));
        assert!(!RestartPolicy::OnFailure(2).restarts(&exit(1, 2)));
        assert!(!RestartPolicy::OnFailure(0).restarts(&exit(0, 0)));
        assert!(RestartPolicy::OnFailure(0).restarts(&exit(1, 99)));
    }
}
