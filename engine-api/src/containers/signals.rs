//! The commands that end a container's workload: stop, kill, restart and remove.
//!
//! A signal is sent from the caller's task, and not from the container's lifecycle. A guest that hangs then holds up
//! only that caller, and a later `docker rm --force` still gets through.

use std::sync::Arc;
use std::time::Duration;

use bulkhead_protocol::FailureKind;
use bulkhead_vmm::client::{Intent, Kill, Runner};
use bulkhead_vmm::task::StopReason;
use tokio::sync::oneshot;

use super::lifecycle::{Command, Reply, SignalTarget};
use super::record::DEFAULT_STOP_TIMEOUT;
use super::{AnonymousVolumes, Container, Force, View, linux, no_such_container};
use crate::digest::Id;
use crate::error::{Error, Result};

/// How long after SIGKILL was due the daemon ends the VM itself. The runner does that sooner, unless it hangs too, or
/// the command is queued behind one that waits for a hung guest.
const LAST_RESORT_TIMEOUT: Duration = Duration::from_secs(20);

/// How to stop a container. What is `None` is taken from the container's own settings.
#[derive(Clone, Default)]
pub struct Stop {
    pub signal: Option<String>,
    /// The time until SIGKILL. If it is negative, SIGKILL never follows.
    pub seconds: Option<i64>,
    /// Why policy stops it, if no user does.
    pub reason: Option<StopReason>,
}

pub(super) fn removal_in_progress(id: &Id) -> Error {
    Error::Conflict(format!("removal of container {id} is already in progress"))
}

impl Stop {
    fn to_kill(&self, view: &View, intent: Intent) -> Result<Kill> {
        let signal = match &self.signal {
            Some(name) => linux::signal(name)?,
            None => view.stop_signal()?,
        };
        let seconds = self
            .seconds
            .or(view.config.stop_timeout)
            .unwrap_or(DEFAULT_STOP_TIMEOUT);
        Ok(Kill {
            signal,
            intent,
            deadline: seconds.try_into().ok().map(Duration::from_secs),
            reason: self.reason,
        })
    }
}

impl Container {
    /// Stops the container and waits for its exit. Returns false if it was not running.
    pub async fn stop(&self, stop: &Stop) -> Result<bool> {
        // Another container in its VM must not have that suspended while this one shuts down.
        let _busy = self.activity.begin();
        let kill = stop.to_kill(&self.view(), Intent::Stop)?;
        let was_running = self.signal_and_wait(kill, None).await?;
        if was_running {
            self.emit_event("stop", []);
        }
        Ok(was_running)
    }

    /// Stops the container if it runs, and starts it again. `--rm` does not remove it in between.
    pub async fn restart(&self, stop: &Stop) -> Result<()> {
        let kill = stop.to_kill(&self.view(), Intent::Stop)?;
        let (reply, restarted) = oneshot::channel();
        self.signal_and_wait(kill, Some(reply)).await?;
        restarted.await.map_err(|_| no_such_container(&self.id))?
    }

    /// Stops the container because the daemon shuts down, and returns when its VM has gone too.
    pub(super) async fn shut_down(&self) {
        let stopped = async {
            let kill = Stop::default().to_kill(&self.view(), Intent::EngineShutdown)?;
            self.signal_and_wait(kill, None).await?;
            self.send(|reply| Command::EndSandbox { reply }).await
        };
        if let Err(error) = stopped.await
            && !self.is_removed()
        {
            tracing::warn!("stop container {}: {error}", self.id);
        }
    }

    /// Sends the workload a signal, which is SIGKILL unless another is named. Only for SIGKILL does this wait for the
    /// exit.
    pub async fn kill(&self, signal: Option<&str>) -> Result<()> {
        let signal = signal.map_or(Ok(linux::SIGKILL), linux::signal)?;
        let was_running = if signal == linux::SIGKILL {
            let kill = Kill {
                signal,
                intent: Intent::Stop,
                deadline: Some(Duration::ZERO),
                reason: None,
            };
            self.signal_and_wait(kill, None).await?
        } else {
            self.signal(signal).await?
        };
        if was_running {
            Ok(())
        } else {
            Err(self.not_running())
        }
    }

    /// Removes the container. Its named volumes stay.
    pub async fn remove(&self, force: Force, volumes: AnonymousVolumes) -> Result<()> {
        if self.view().is_being_removed {
            return Err(removal_in_progress(&self.id));
        }
        let deadline = (force == Force::Yes).then_some(Duration::ZERO);
        let removal = self.send(|reply| Command::Remove {
            force,
            volumes,
            reply,
        });
        self.with_last_resort(deadline, removal).await
    }

    /// Sends a signal without waiting for what it does. Returns false if the container was not running.
    async fn signal(&self, signal: i32) -> Result<bool> {
        let view = self.view();
        // Docker takes any signal as a request to stop, which turns the restart policy off, unless the container names
        // another as its stop signal.
        let is_stop = view.config.stop_signal.is_empty() || view.stop_signal() == Ok(signal);
        let kill = Kill {
            signal,
            reason: None,
            intent: if is_stop {
                Intent::Stop
            } else {
                Intent::Notify
            },
            deadline: None,
        };
        let runner = match self.prepare_signal(kill, None).await? {
            SignalTarget::NotRunning => return Ok(false),
            SignalTarget::PendingRestart => return Ok(true),
            SignalTarget::Runner(runner) => runner,
        };
        match runner.kill(kill).await {
            Err(failure)
                if failure.kind != FailureKind::NotRunning && !self.view().has_left(&runner) =>
            {
                Err(failure.into())
            }
            _ => Ok(true),
        }
    }

    /// Sends a signal, and waits until the workload has exited. Returns false if it was not running. With `restart`,
    /// the lifecycle starts the container again afterwards, and sends the result there.
    async fn signal_and_wait(&self, kill: Kill, restart: Option<Reply<()>>) -> Result<bool> {
        // It may exit by itself before the lifecycle gets to the command, and then still counts as stopped.
        let was_running = self.view().runner.is_some();
        let stop = async {
            let runner = match self.prepare_signal(kill, restart).await? {
                SignalTarget::NotRunning => return Ok(was_running),
                SignalTarget::PendingRestart => return Ok(true),
                SignalTarget::Runner(runner) => runner,
            };
            self.console.lift_back_pressure();
            if let Err(failure) = runner.kill(kill).await {
                // Either the workload has ended already, or the runner's deadline will end it.
                tracing::debug!("signal container {}: {failure}", self.id);
            }
            // This fails only if the container has been removed, and then its workload has ended too.
            let _ = self
                .views
                .clone()
                .wait_for(|view| view.has_left(&runner))
                .await;
            Ok(true)
        };
        self.with_last_resort(kill.deadline, stop).await
    }

    async fn prepare_signal(&self, kill: Kill, restart: Option<Reply<()>>) -> Result<SignalTarget> {
        self.activity.note_work();
        let target = self
            .send(|reply| Command::PrepareSignal {
                intent: kill.intent,
                restart,
                reply,
            })
            .await?;
        if matches!(target, SignalTarget::Runner(_)) {
            self.emit_event("kill", [("signal", kill.signal.to_string())]);
        }
        Ok(target)
    }

    /// Awaits `ending`, which needs the workload to end. If that takes much longer than `deadline`, the VM is ended by
    /// force.
    async fn with_last_resort<T>(
        &self,
        deadline: Option<Duration>,
        ending: impl Future<Output = T>,
    ) -> T {
        let mut ending = std::pin::pin!(ending);
        if let Some((runner, deadline)) = self.view().task_runner.clone().zip(deadline) {
            match tokio::time::timeout(deadline.saturating_add(LAST_RESORT_TIMEOUT), &mut ending)
                .await
            {
                Ok(outcome) => return outcome,
                Err(_) => runner.discard().await,
            }
        }
        ending.await
    }
}

impl View {
    /// Whether the container has exited for good, or runs under another runner than this one.
    fn has_left(&self, runner: &Arc<Runner>) -> bool {
        !self.status.is_active()
            || self
                .runner
                .as_ref()
                .is_some_and(|now| !Arc::ptr_eq(now, runner))
    }
}
