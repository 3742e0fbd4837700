//! When a supervisor probes its workload's health, and what it does with the results.

use std::time::{Duration, SystemTime};

use super::timers::Timer;
use super::{Message, Supervisor, health};
use crate::task::{Cause, HealthStatus, Phase, ProbeResult, StopReason};

impl Supervisor {
    /// Returns how long the current run had lasted at `time`.
    fn since_start(&self, time: SystemTime) -> Duration {
        self.status
            .started_at
            .and_then(|start| time.duration_since(start).ok())
            .unwrap_or_default()
    }

    pub(super) fn schedule_probe(&mut self) {
        if !self.run.is_probing
            && self.status.phase == Phase::Running
            && !self.status.is_suspended
            && let Some(check) = &self.task.health_check
            && let Some(health) = &self.status.health
        {
            let delay = health::interval(check, health, self.since_start(SystemTime::now()));
            self.timers.set(Timer::Probe, delay);
        }
    }

    pub(super) fn start_probe(&mut self) {
        let Some(check) = self.task.health_check.clone() else {
            return;
        };
        let Some(awake) = self.container.guest.keep_awake() else {
            return self.schedule_probe();
        };
        let handle = self.handle.clone();
        let restart_count = self.status.restart_count;
        self.run.is_probing = self.in_background(move |container| {
            let _awake = awake;
            handle.post(Message::Probed {
                result: health::probe(container, &check),
                restart_count,
            });
        });
        self.schedule_probe();
    }

    pub(super) fn handle_probe_result(&mut self, result: ProbeResult) {
        self.run.is_probing = false;
        if self.status.phase != Phase::Running {
            return;
        }
        let since_start = self.since_start(result.start);
        let (Some(check), Some(health)) = (&self.task.health_check, &mut self.status.health) else {
            return;
        };
        health::apply_result(check, health, result, since_start);
        let policy = &self.task.oversight;
        if health.verdict == HealthStatus::Unhealthy
            && policy.stop_unhealthy
            && self.run.stop_reason.is_none()
        {
            self.run.stop_reason = Some(StopReason::Unhealthy);
            self.send_signal(policy.stop_signal);
            self.timers.set(Timer::Kill, policy.stop_timeout);
        }
        self.record(Cause::Probed);
        self.schedule_probe();
    }
}
