//! The states of a container's life, and every transition between them.
//!
//! ```text
//!               keep_standby                       begin_run
//!     Stopped ───────────────► Standby     Stopped ─────────► Running ──────────────► Stopping
//!        ▲ ◄─────────────────                                  │  ▲     request_stop      │
//!        │      take_standby                       note_status ▼  │                       │ note_status
//!        │                                                   Finishing ◄──────────────────┘
//!        │ ◄──── take_run: from Running, Stopping or Finishing, once the runner has gone
//!        │
//!        │ ────► AwaitingRestart   by schedule_restart; back by cancel_restart, which request_stop calls too
//!        │
//!        └─────► Removing          by begin_removal; back by cancel_removal
//! ```
//!
//! These states say what the daemon holds for the container. What users see (created, running, paused, restarting,
//! exited) is the [`Phase`](bulkhead_vmm::task::Phase) in its record. While there is a runner, that runner decides the
//! phase: a pause, or a restart within the same VM, is no transition here.
//!
//! Nothing in this file does any I/O. The rest of `lifecycle` does the work, and calls a transition to say so.

use std::mem;

use bulkhead_vmm::client::Intent;
use bulkhead_vmm::records::JournalReader;
use tokio::time::Instant;

use super::Reply;
use crate::sandboxes::Sandbox;

/// A container's state. It is changed only by the methods here. `S` is [`Sandbox`] except in tests.
pub struct StateMachine<S = Sandbox>(State<S>);

enum State<S> {
    /// The container is created or has exited, and has no sandbox.
    Stopped,
    /// The container does not run, and has a sandbox that was booted to copy its files. A start uses that one.
    Standby(S),
    /// A runner has the container's task: the workload runs, is paused, or waits to be restarted in the same VM.
    Running(Run<S>),
    /// As `Running`, but the workload has been told to end. The request is kept here too, because the runner may die
    /// before it has put it in its journal.
    Stopping(Run<S>, StopRequest),
    /// The workload has ended for good. The runner is still there, writing the guest's cache to the disk.
    Finishing(Run<S>, RunEnd),
    /// The restart policy wants another run, and that needs a new VM: the last one was lost, or the host has rebooted.
    AwaitingRestart {
        at: Instant,
        /// A sandbox that was booted to copy files meanwhile.
        standby: Option<S>,
    },
    /// The record is being deleted, or has been.
    Removing,
}

/// A sandbox whose runner has been given the container's task.
pub struct Run<S = Sandbox> {
    pub sandbox: S,
    /// `None` if the journal could not be opened. The run's end is then noticed only when its runner goes.
    pub journal: Option<JournalReader>,
}

/// A request that the workload end.
pub struct StopRequest {
    pub intent: Intent,
    /// The `docker restart` calls that wait for the container to be started again.
    restarts: Vec<Reply<()>>,
}

/// Why a run ended.
pub enum RunEnd {
    /// The workload exited, and its runner did not restart it.
    Exited,
    /// The VM or the runner died under the workload, or the workload cannot be restarted in that VM. The restart policy
    /// applies.
    VmLost,
    /// It was told to end. The restart policy does not apply, however it ended.
    Requested(StopRequest),
}

impl<S> StateMachine<S> {
    pub fn new() -> Self {
        Self(State::Stopped)
    }

    fn transition(&mut self, next: impl FnOnce(State<S>) -> State<S>) {
        self.0 = next(mem::replace(&mut self.0, State::Stopped));
    }

    /// Keeps a sandbox that has been booted for a container with no run and no other sandbox.
    pub fn keep_standby(&mut self, sandbox: S) {
        self.transition(|state| match state {
            State::AwaitingRestart { at, .. } => State::AwaitingRestart {
                at,
                standby: Some(sandbox),
            },
            State::Stopped => State::Standby(sandbox),
            other => other,
        });
    }

    /// Takes the sandbox that has no task, if there is one: to run the workload in it, or to end it.
    pub fn take_standby(&mut self) -> Option<S> {
        let mut taken = None;
        self.transition(|state| match state {
            State::Standby(sandbox) => {
                taken = Some(sandbox);
                State::Stopped
            }
            State::AwaitingRestart { at, standby } => {
                taken = standby;
                State::AwaitingRestart { at, standby: None }
            }
            other => other,
        });
        taken
    }

    /// A runner has been given the task, or has been taken over from an earlier daemon.
    pub fn begin_run(&mut self, run: Run<S>) {
        self.0 = State::Running(run);
    }

    /// The workload is about to be told to end. `restart` waits for the start that is to follow, and is handed back if
    /// there is no run to wait for.
    pub fn request_stop(
        &mut self,
        intent: Intent,
        restart: Option<Reply<()>>,
    ) -> Option<Reply<()>> {
        self.cancel_restart();
        let request = StopRequest {
            intent,
            restarts: Vec::new(),
        };
        self.transition(|state| match state {
            State::Running(run) => State::Stopping(run, request),
            // The user's stop outranks the daemon's shutdown, whichever came first.
            State::Stopping(run, earlier) if intent == Intent::Stop => {
                State::Stopping(run, StopRequest { intent, ..earlier })
            }
            State::Finishing(run, RunEnd::VmLost) => {
                State::Finishing(run, RunEnd::Requested(request))
            }
            other => other,
        });
        match &mut self.0 {
            State::Stopping(_, request) => {
                request.restarts.extend(restart);
                None
            }
            _ => restart,
        }
    }

    /// Follows the runner's journal. `ended` is `None` while the workload is active, and otherwise says why it is not.
    pub fn note_status(&mut self, ended: Option<RunEnd>) {
        self.transition(|state| match (state, ended) {
            (State::Running(run), Some(end)) => State::Finishing(run, end),
            (State::Stopping(run, request), Some(_)) => {
                State::Finishing(run, RunEnd::Requested(request))
            }
            // A runner that is taken over in the middle of a start has not written its first entry yet.
            (State::Finishing(run, RunEnd::Exited), None) => State::Running(run),
            (other, _) => other,
        });
    }

    /// Takes the run, whose runner has gone or is about to. A run that was still active counts as lost.
    pub fn take_run(&mut self) -> Option<(Run<S>, RunEnd)> {
        let mut taken = None;
        self.transition(|state| {
            taken = Some(match state {
                State::Running(run) => (run, RunEnd::VmLost),
                State::Stopping(run, request) => (run, RunEnd::Requested(request)),
                State::Finishing(run, end) => (run, end),
                other => return other,
            });
            State::Stopped
        });
        taken
    }

    /// Takes the `docker restart` calls that wait for this run's end.
    pub fn take_restarts(&mut self) -> Vec<Reply<()>> {
        match &mut self.0 {
            State::Stopping(_, request) | State::Finishing(_, RunEnd::Requested(request)) => {
                mem::take(&mut request.restarts)
            }
            _ => Vec::new(),
        }
    }

    /// The restart policy wants a stopped container started again at this time.
    pub fn schedule_restart(&mut self, at: Instant) {
        self.0 = State::AwaitingRestart { at, standby: None };
    }

    /// The scheduled restart has to wait until this time.
    pub fn postpone_restart(&mut self, until: Instant) {
        if let State::AwaitingRestart { at, .. } = &mut self.0 {
            *at = until;
        }
    }

    /// The scheduled restart is called off, or is being carried out now.
    pub fn cancel_restart(&mut self) {
        self.transition(|state| match state {
            State::AwaitingRestart { standby, .. } => {
                standby.map_or(State::Stopped, State::Standby)
            }
            other => other,
        });
    }

    /// The removal begins. Any run has been taken, and a standby sandbox too.
    pub fn begin_removal(&mut self) {
        self.0 = State::Removing;
    }

    /// The record could not be deleted, so the container stays.
    pub fn cancel_removal(&mut self) {
        self.0 = State::Stopped;
    }
}

/// Questions about the state, none of which changes it.
impl<S> StateMachine<S> {
    /// The run, for as long as its runner is there.
    pub fn run(&self) -> Option<&Run<S>> {
        match &self.0 {
            State::Running(run) | State::Stopping(run, _) | State::Finishing(run, _) => Some(run),
            _ => None,
        }
    }

    pub fn run_mut(&mut self) -> Option<&mut Run<S>> {
        match &mut self.0 {
            State::Running(run) | State::Stopping(run, _) | State::Finishing(run, _) => Some(run),
            _ => None,
        }
    }

    /// The sandbox whose workload is running, paused or about to be restarted in it.
    pub fn active_sandbox(&self) -> Option<&S> {
        match &self.0 {
            State::Running(run) | State::Stopping(run, _) => Some(&run.sandbox),
            _ => None,
        }
    }

    /// The sandbox that has no task.
    pub fn standby(&self) -> Option<&S> {
        match &self.0 {
            State::Standby(sandbox) => Some(sandbox),
            State::AwaitingRestart { standby, .. } => standby.as_ref(),
            _ => None,
        }
    }

    /// The sandbox, with a task or without.
    pub fn sandbox_mut(&mut self) -> Option<&mut S> {
        match &mut self.0 {
            State::Running(run) | State::Stopping(run, _) | State::Finishing(run, _) => {
                Some(&mut run.sandbox)
            }
            State::Standby(sandbox) => Some(sandbox),
            State::AwaitingRestart { standby, .. } => standby.as_mut(),
            State::Stopped | State::Removing => None,
        }
    }

    /// When the scheduled restart is due.
    pub fn restart_time(&self) -> Option<Instant> {
        match self.0 {
            State::AwaitingRestart { at, .. } => Some(at),
            _ => None,
        }
    }

    /// Whether the workload has ended, and its runner has not.
    pub fn is_finishing(&self) -> bool {
        matches!(self.0, State::Finishing(..))
    }

    /// Whether the workload has ended, and a `docker restart` waits for its next start.
    pub fn is_restart_requested(&self) -> bool {
        matches!(&self.0, State::Finishing(_, RunEnd::Requested(request)) if !request.restarts.is_empty())
    }

    pub fn is_stopping(&self) -> bool {
        matches!(self.0, State::Stopping(..))
    }

    pub fn is_removing(&self) -> bool {
        matches!(self.0, State::Removing)
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot;

    use super::*;

    fn running() -> StateMachine<&'static str> {
        let mut state = StateMachine::new();
        state.begin_run(Run {
            sandbox: "vm",
            journal: None,
        });
        state
    }

    fn requested_intent(mut state: StateMachine<&'static str>) -> Option<Intent> {
        match state.take_run()? {
            (_, RunEnd::Requested(request)) => Some(request.intent),
            _ => None,
        }
    }

    #[test]
    fn a_runner_that_dies_under_its_workload_counts_as_a_lost_vm() {
        assert!(matches!(running().take_run(), Some((_, RunEnd::VmLost))));
    }

    #[test]
    fn a_stop_holds_whether_the_vm_is_lost_before_or_after_it() {
        let mut stopped_first = running();
        stopped_first.request_stop(Intent::Stop, None);
        stopped_first.note_status(Some(RunEnd::VmLost));
        assert_eq!(requested_intent(stopped_first), Some(Intent::Stop));

        let mut lost_first = running();
        lost_first.note_status(Some(RunEnd::VmLost));
        lost_first.request_stop(Intent::Stop, None);
        assert_eq!(requested_intent(lost_first), Some(Intent::Stop));
    }

    #[test]
    fn a_users_stop_outranks_a_shutdown_in_either_order() {
        for intents in [
            [Intent::Stop, Intent::EngineShutdown],
            [Intent::EngineShutdown, Intent::Stop],
        ] {
            let mut state = running();
            for intent in intents {
                state.request_stop(intent, None);
            }
            assert_eq!(requested_intent(state), Some(Intent::Stop));
        }
    }

    #[test]
    fn restarts_wait_for_the_exit_and_are_handed_back_if_nothing_runs() {
        let mut state = running();
        for _ in 0..2 {
            assert!(
                state
                    .request_stop(Intent::Stop, Some(oneshot::channel().0))
                    .is_none()
            );
        }
        assert!(!state.is_restart_requested());
        state.note_status(Some(RunEnd::Exited));
        assert!(state.is_restart_requested());
        assert_eq!(state.take_restarts().len(), 2);

        state.take_run();
        assert!(
            state
                .request_stop(Intent::Stop, Some(oneshot::channel().0))
                .is_some()
        );
    }

    #[test]
    fn a_stop_calls_off_a_restart_and_keeps_the_sandbox_of_a_copy() {
        let mut state = StateMachine::new();
        state.schedule_restart(Instant::now());
        state.keep_standby("vm");
        assert!(state.restart_time().is_some());
        state.request_stop(Intent::Stop, None);
        assert_eq!(
            (state.restart_time(), state.take_standby()),
            (None, Some("vm"))
        );
    }

    #[test]
    fn a_runner_that_is_taken_over_before_its_first_entry_runs_after_it() {
        let mut state = running();
        state.note_status(Some(RunEnd::Exited));
        assert_eq!(state.active_sandbox(), None);
        state.note_status(None);
        assert_eq!(state.active_sandbox(), Some(&"vm"));
    }
}
