//! What a runner is asked to run ([`Task`]), and what it reports about that ([`Status`], [`JournalEntry`]).
//!
//! These types are sent to runners and stored in journals, so their serialized form must stay readable.

use std::time::{Duration, SystemTime};

use bulkhead_protocol::{Process, Workload};
use serde::{Deserialize, Serialize};

use crate::secrets::SecretUse;

/// The first delay before a restart. As on Docker, it doubles up to [`MAX_BACK_OFF`].
const MIN_BACK_OFF: Duration = Duration::from_millis(100);
const MAX_BACK_OFF: Duration = Duration::from_secs(60);
/// A run that lasts this long makes the back-off start over.
const BACK_OFF_RESET_AFTER: Duration = Duration::from_secs(10);

/// A workload and the rules for keeping it running.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Task {
    /// What the guest runs.
    pub workload: Workload,
    /// When the workload is run again after an exit.
    pub restart: RestartPolicy,
    /// How the workload's health is probed, if it is.
    pub health_check: Option<HealthCheck>,
    /// How many bytes of output the log keeps. With `None`, there is no log.
    pub log_limit: Option<u64>,
    /// The status that an earlier VM left off with, from which restart counts and back-off go on.
    pub status: Status,
    /// When the runner stops the workload without being asked to.
    #[serde(default)]
    pub oversight: StopPolicy,
}

/// How long a workload has to end by itself once its time is up.
pub const EXPIRY_GRACE: Duration = Duration::from_secs(5);

/// The reasons for which a runner stops a workload, and how it does.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct StopPolicy {
    /// The time at which the workload is stopped for good, whatever its restart policy.
    pub expires: Option<SystemTime>,
    /// Whether an unhealthy run is stopped, and counts as failed.
    pub stop_unhealthy: bool,
    /// The signal that asks the workload to stop.
    pub stop_signal: i32,
    /// How long after that signal an unhealthy run gets SIGKILL. An expired one gets [`EXPIRY_GRACE`].
    pub stop_timeout: Duration,
}

/// Why policy has stopped a workload. Its text becomes the status's error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum StopReason {
    /// Its `ttl` is over.
    #[error("stopped by policy (ttl): the container's time is up")]
    Expired,
    /// It has gone unused for its `idle-timeout`.
    #[error("stopped by policy (idle-timeout): the container was not used for that long")]
    Idle,
    /// It has `restart-unhealthy`, and is unhealthy.
    #[error("stopped by policy (restart-unhealthy): the container's health check failed")]
    Unhealthy,
}

/// When a workload that has exited is run again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum RestartPolicy {
    /// It is never restarted.
    #[default]
    No,
    /// It is restarted after a non-zero exit, at most this many times. Zero is no limit.
    OnFailure(u32),
    /// It is restarted after every exit, and also when the daemon starts.
    Always,
    /// It is restarted after every exit, and when the daemon starts unless the user had stopped it.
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

/// A health check: the command that probes a workload, and its timing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HealthCheck {
    /// The process to run, which exits with zero if the workload is healthy.
    pub probe: Process,
    /// The time from the end of one probe to the start of the next.
    pub interval: Duration,
    /// How long a probe may take.
    pub timeout: Duration,
    /// Failures this soon after the start do not count, until a probe has passed.
    pub start_period: Duration,
    /// The interval between probes during the start period.
    pub start_interval: Duration,
    /// The number of failures in a row that make the workload unhealthy.
    pub retries: u32,
}

/// Where a workload is in its life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// It has never run.
    #[default]
    Created,
    /// Its process is running.
    Running,
    /// Its processes are frozen, and its VM's CPUs are stopped unless another container needs them.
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
    /// Where the workload is in its life.
    pub phase: Phase,
    /// The code of the last exit. It is zero while the workload runs.
    pub exit_code: u8,
    /// Whether the last run had a process killed for want of memory.
    pub out_of_memory: bool,
    /// Why the workload did not start, why policy stopped it, why its VM ended, or why its writes were lost.
    /// It is empty otherwise.
    pub error: String,
    /// When the last run began.
    pub started_at: Option<SystemTime>,
    /// When the workload last exited.
    pub finished_at: Option<SystemTime>,
    /// The number of restarts by policy since the user started the workload.
    pub restart_count: u32,
    /// The delay before the latest restart by policy.
    pub back_off: Duration,
    /// Whether the user stopped the workload, which overrides the restart policy.
    pub stopped_by_user: bool,
    /// Whether its VM is suspended, which is no phase: to clients it is still running or paused.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_suspended: bool,
    /// What the health check has found, once one has been started.
    pub health: Option<Health>,
}

impl Status {
    /// Whether the workload has, or is about to have again, a process.
    pub fn is_active(&self) -> bool {
        matches!(
            self.phase,
            Phase::Running | Phase::Paused | Phase::Restarting
        )
    }

    /// Records an exit. As on Docker, a workload that has exited counts as unhealthy.
    pub fn set_exited(&mut self, code: u8, error: String) {
        self.phase = Phase::Exited;
        self.is_suspended = false;
        self.exit_code = code;
        self.error = error;
        self.finished_at = Some(SystemTime::now());
        if let Some(health) = &mut self.health {
            health.verdict = HealthStatus::Unhealthy;
        }
    }

    /// Records that the exit will be followed by a restart, and works out the back-off before it.
    pub fn set_restarting(&mut self) {
        let ran = self
            .finished_at
            .zip(self.started_at)
            .and_then(|(end, start)| end.duration_since(start).ok());
        let previous = if ran >= Some(BACK_OFF_RESET_AFTER) {
            Duration::ZERO
        } else {
            self.back_off
        };
        self.back_off = previous.saturating_mul(2).clamp(MIN_BACK_OFF, MAX_BACK_OFF);
        self.restart_count = self.restart_count.saturating_add(1);
        self.phase = Phase::Restarting;
    }
}

/// What a health check's probes have found.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Health {
    /// What the probes so far amount to.
    pub verdict: HealthStatus,
    /// The number of probes in a row that have failed.
    pub failing_streak: u32,
    /// The last few probes, oldest first.
    pub probes: Vec<ProbeResult>,
}

/// Whether a workload is healthy, in Docker's terms.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum HealthStatus {
    /// No probe has decided yet.
    #[default]
    Starting,
    /// A probe has passed, and too few have failed since to change that.
    Healthy,
    /// Too many probes in a row have failed.
    Unhealthy,
}

/// The result of one run of a health check.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProbeResult {
    /// When the probe began.
    pub start: SystemTime,
    /// When the probe ended.
    pub end: SystemTime,
    /// The probe's exit code, or `None` if it could not run or timed out.
    pub exit_code: Option<u8>,
    /// The first 4 KiB of the probe's output, or why it has no exit code.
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
    /// The workload was paused.
    Paused,
    /// The workload was resumed.
    Resumed,
    /// The VM was suspended.
    Suspended,
    /// The VM was woken.
    Woken,
    /// A probe ended.
    Probed,
    /// The gateway refused the destination that the entry's subject names.
    Refused,
    /// A request has carried a secret, as the entry's `secret_use` says.
    SecretUsed,
    /// The host's disk is full, and the container's writes are held back.
    DiskFull,
    /// The writes that were held back have been made.
    DiskHasRoom,
    /// After the last exit, writes of the container's turned out to be lost. The status's error says why.
    WritesLost,
    /// The workload is due for a restart, and a container whose namespaces it joins no longer runs in this VM. The daemon
    /// starts it wherever that runs now.
    Displaced,
    /// Anything that is no event for clients, and any cause that a newer runner adds.
    #[serde(other)]
    Other,
}

/// One entry of a journal. Each holds the whole status, so old entries can be dropped.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JournalEntry {
    /// When the status changed.
    pub time: SystemTime,
    /// What changed it.
    pub cause: Cause,
    /// The destination of a [`Cause::Refused`]. It is empty for other causes.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub subject: String,
    /// The request of a [`Cause::SecretUsed`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_use: Option<SecretUse>,
    /// The status afterwards.
    pub status: Status,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after_a_run_of(seconds: u64, status: &mut Status) -> u128 {
        status.started_at = Some(SystemTime::now() - Duration::from_secs(seconds));
        status.set_exited(1, String::new());
        status.set_restarting();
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
