//! The lifecycle's part in signals, `docker restart` and pauses. `containers::signals` sends the signals themselves.

use bulkhead_vmm::client::Intent;
use bulkhead_vmm::task::Phase;

use super::{Lifecycle, Reply, SignalTarget, send_reply};
use crate::error::{Error, Result};

impl Lifecycle {
    /// Notes that a signal is on its way, and replies with where to send it. `restart` is the reply of a
    /// `docker restart`, which is carried out now if nothing runs, and otherwise after the exit.
    pub(super) async fn prepare_signal(
        &mut self,
        intent: Intent,
        restart: Option<Reply<()>>,
        reply: Reply<SignalTarget>,
    ) {
        let awaits_restart = self.state.restart_time().is_some();
        let target = match self.state.active_sandbox() {
            Some(sandbox) => SignalTarget::Runner(sandbox.runner.clone()),
            None if awaits_restart => SignalTarget::PendingRestart,
            None => SignalTarget::NotRunning,
        };
        if intent == Intent::Notify {
            return send_reply(reply, Ok(target));
        }
        let restart_now = self.state.request_stop(intent, restart);
        if awaits_restart {
            self.record.status.phase = Phase::Exited;
            self.record.status.stopped_by_user = intent == Intent::Stop;
            self.save_and_publish();
        }
        send_reply(reply, Ok(target));
        if let Some(restart) = restart_now {
            if awaits_restart {
                self.container.emit_event("stop", []);
            }
            self.start_for_restarts(vec![restart]).await;
        }
    }

    /// Waits for the runner to go, and then starts the container again if a `docker restart` stopped it.
    pub(super) async fn finish_run_and_restart(&mut self) {
        let restarts = self.state.take_restarts();
        self.finish_run().await;
        if !restarts.is_empty() {
            self.container.emit_event("stop", []);
            self.start_for_restarts(restarts).await;
        }
    }

    /// One start serves all the `docker restart` calls that waited for the same exit.
    async fn start_for_restarts(&mut self, restarts: Vec<Reply<()>>) {
        let started = self.start().await.map(drop);
        for reply in restarts {
            if started.is_ok() {
                self.container.emit_event("restart", []);
            }
            send_reply(reply, started.clone());
        }
    }

    pub(super) async fn set_paused(&mut self, paused: bool) -> Result<()> {
        if paused == (self.record.status.phase == Phase::Paused) {
            let state = if paused {
                "already paused"
            } else {
                "not paused"
            };
            return Err(Error::Conflict(format!(
                "Container {} is {state}",
                self.record.id
            )));
        }
        self.container.runner()?.set_paused(paused).await?;
        self.follow_journal().await;
        Ok(())
    }
}
