//! How a supervisor starts one run of the workload, stops it, and decides what follows its end.

use std::io;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use bulkhead_protocol::warm::WarmRequest;
use bulkhead_protocol::{Exit, FailureKind, Reply, Request};

use super::timers::Timer;
use super::{Message, SYNC_CLOCK_INTERVAL, Supervisor};
use crate::runner::protocol::Intent;
use crate::runner::streams::RunEnd;
use crate::runner::suspension::{ROOM_CHECK_INTERVAL, Reserve};
use crate::task::{Cause, Health, Phase, Status, StopReason};

/// The exit code of a workload whose VM was ended on purpose: 128 plus SIGKILL, as a shell reports it.
const EXIT_CODE_KILLED: u8 = 137;
/// The exit code of a workload whose VM ended by itself.
const EXIT_CODE_VM_LOST: u8 = 255;

/// What is known of the current run beyond its [`Status`].
#[derive(Default)]
pub struct RunState {
    /// Whether the supervisor has sent SIGKILL.
    pub is_killed: bool,
    /// Why policy is stopping the run, if it is.
    pub stop_reason: Option<StopReason>,
    /// Whether a probe is under way.
    pub is_probing: bool,
}

impl RunState {
    /// Returns the error of a run that has ended, which is empty unless policy stopped it.
    fn explain_stop(&self) -> String {
        self.stop_reason
            .map(|reason| reason.to_string())
            .unwrap_or_default()
    }
}

impl Supervisor {
    /// Has init execute the workload, or resume it if it came from a checkpoint.
    pub(super) fn start_run(&mut self) -> Reply<()> {
        let request = if self
            .container
            .guest
            .has_restored_workload
            .swap(false, Ordering::SeqCst)
        {
            Request::Warm(WarmRequest::Resume(self.task.workload.limits.clone()))
        } else {
            Request::Run(Box::new(self.task.workload.clone()))
        };
        let connection = self.container.open(&request)?;
        connection.set_read_timeout(None)?;
        self.container.streams.set_input(connection.try_clone()?);
        let container = self.container.clone();
        let handle = self.handle.clone();
        crate::spawn("output", move || {
            handle.post(Message::RunEnded(
                container.streams.relay_output(&connection),
            ));
        })?;

        let probes = self.status.health.take().unwrap_or_default().probes;
        self.status = Status {
            phase: Phase::Running,
            started_at: Some(SystemTime::now()),
            finished_at: self.status.finished_at,
            restart_count: self.status.restart_count,
            back_off: self.status.back_off,
            health: self.task.health_check.as_ref().map(|_| Health {
                probes,
                ..Health::default()
            }),
            ..Status::default()
        };
        self.run = RunState::default();
        self.record(Cause::Started);
        tracing::info!("the workload started");
        self.schedule_expiry();
        self.schedule_probe();
        self.timers.set(Timer::SyncClock, SYNC_CLOCK_INTERVAL);
        Ok(())
    }

    /// Makes the next exit the last, and has SIGKILL follow after `kill_after`. The caller sends the first signal.
    pub(super) fn begin_stop(
        &mut self,
        intent: Intent,
        kill_after: Option<Duration>,
        reason: Option<StopReason>,
    ) {
        self.is_stopping = true;
        self.run.stop_reason = reason.or(self.run.stop_reason);
        self.status.stopped_by_user |= intent == Intent::Stop;
        if self.status.phase == Phase::Restarting {
            self.status.phase = Phase::Exited;
            self.status.error = self.run.explain_stop();
        } else if let Some(delay) = kill_after {
            self.timers.set(Timer::Kill, delay);
        }
        self.record(Cause::Other);
    }

    pub(super) fn handle_run_end(&mut self, end: RunEnd) {
        self.timers
            .cancel_all_except(&[Timer::SyncClock, Timer::Expire]);
        match end.exit {
            Ok(exit) => self.handle_exit(&exit, end.output_bytes),
            Err(error) => self.handle_lost_guest(&error, end.output_bytes),
        }
    }

    fn handle_exit(&mut self, exit: &Exit, output_bytes: u64) {
        // SIGKILL reaches a frozen process, and what follows needs a guest that runs.
        if self.status.phase == Phase::Paused
            && let Err(failure) = self.container.set_paused(false)
        {
            tracing::warn!("resume the guest after its workload's exit: {failure}");
        }
        self.status.set_exited(exit.code, self.run.explain_stop());
        self.status.out_of_memory = exit.out_of_memory;
        // To the restart policy, a run that was stopped for its health has failed even if it exits with zero.
        let mut for_policy = self.status.clone();
        if self.run.stop_reason == Some(StopReason::Unhealthy) {
            for_policy.exit_code = exit.code.max(1);
        }
        if !self.is_stopping
            && !self.container.is_closed()
            && self.task.restart.restarts(&for_policy)
        {
            self.status.set_restarting();
            self.timers.set(Timer::Restart, self.status.back_off);
        }
        tracing::info!("the workload exited with code {}", exit.code);
        self.record(Cause::Exited(output_bytes));
    }

    /// Handles a run whose connection broke before init had reported an exit.
    fn handle_lost_guest(&mut self, error: &io::Error, output_bytes: u64) {
        let failure = self.container.guest.explain(error);
        self.container.guest.end(&failure.message);
        let exit_code =
            if self.run.is_killed || self.container.is_shutting_down.load(Ordering::SeqCst) {
                EXIT_CODE_KILLED
            } else {
                EXIT_CODE_VM_LOST
            };
        let error = match self.run.stop_reason {
            Some(reason) => format!("{reason}; {failure}"),
            None => failure.message,
        };
        self.status.set_exited(exit_code, error);
        self.record(if self.is_stopping {
            Cause::Exited(output_bytes)
        } else {
            Cause::MachineLost
        });
    }

    pub(super) fn restart(&mut self) {
        // Another container may have had the VM suspended, and the host may have no room for it yet.
        if self.container.guest.wake(Reserve::Keep).is_err() {
            return self.timers.set(Timer::Restart, ROOM_CHECK_INTERVAL);
        }
        match self.start_run() {
            Ok(()) => {}
            Err(failure) if failure.kind == FailureKind::NotRunning => {
                self.status.phase = Phase::Exited;
                // The daemon counts this restart again.
                self.status.restart_count = self.status.restart_count.saturating_sub(1);
                self.record(Cause::Displaced);
            }
            Err(failure) => {
                tracing::warn!("restart the workload: {failure}");
                self.status.set_exited(failure.exit_code(), failure.message);
                self.record(Cause::Other);
            }
        }
    }
}
