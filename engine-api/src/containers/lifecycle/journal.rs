//! What the runner's doings mean for a container: those as they happen, and those that a daemon has missed.

use std::time::{Duration, SystemTime};

use bulkhead_vmm::client::Intent;
use bulkhead_vmm::task::{Cause, Change, Phase, RestartPolicy, Status, Verdict};
use tokio::time::Instant;

use super::Lifecycle;
use crate::audit::Who;
use crate::containers::vm::{self, Vm};
use crate::error::Error;

const KILLED: u8 = 137;
/// A runner that has been stopped by a signal must not keep the daemon from starting.
const ADOPTION_PATIENCE: Duration = Duration::from_secs(10);

impl Lifecycle {
    /// Takes over from an earlier daemon, or from before the host's last boot.
    pub async fn recover(&mut self) {
        if let Some(pid) = self.record.runner {
            self.journal = vm::read_journal(&self.container.directory);
            self.vm = Vm::adopt(
                &self.container.directory,
                pid,
                &self.record.machine(&self.containers.host),
            )
            .await;
            self.follow_journal().await;
            self.resume_membership();
            match self.vm.as_ref().map(|vm| vm.runner.clone()) {
                Some(runner) => {
                    let reconnect = async {
                        self.container.console.connect(&runner).await;
                        if let Err(error) =
                            self.containers.start_relays(&runner, &self.record).await
                        {
                            tracing::warn!(
                                "relay the sockets of container {}: {error}",
                                self.record.id
                            );
                        }
                    };
                    let _ = tokio::time::timeout(ADOPTION_PATIENCE, reconnect).await;
                }
                None => self.note_vm_gone().await,
            }
        }
        let (policy, status) = (self.policy(), &mut self.record.status);
        let is_wanted = status.phase == Phase::Exited
            && (policy == RestartPolicy::Always || policy.restarts(status));
        if self.vm.is_none() && (is_wanted || status.phase == Phase::Restarting) {
            status.phase = Phase::Restarting;
            self.deadline = Some(Instant::now());
        }
        self.publish();
    }

    fn policy(&self) -> RestartPolicy {
        self.record
            .options
            .restart_policy
            .policy()
            .unwrap_or_default()
    }

    pub(super) async fn follow_journal(&mut self) {
        while let Some(journal) = &mut self.journal {
            match journal.next_change() {
                Ok(Some(change)) => self.apply(change).await,
                Ok(None) => return,
                Err(error) => {
                    return tracing::warn!(
                        "read the journal of container {}: {error}",
                        self.record.id
                    );
                }
            }
        }
    }

    /// The new state can be inspected before its event is heard, and all output has been passed on before either.
    async fn apply(
        &mut self,
        Change {
            time,
            cause,
            subject,
            status,
        }: Change,
    ) {
        if let Cause::Exited(output) = cause {
            self.container.console.drain(output).await;
        }
        let before = std::mem::replace(&mut self.record.status, status);
        if !self.record.status.is_active() {
            self.leave_networks();
        }
        self.publish();
        let verdict = |status: &Status| status.health.as_ref().map(|health| health.verdict);
        let announce = |action| self.container.announce_at(time, action, []);
        match (cause, verdict(&self.record.status)) {
            (Cause::Started, _) => {
                drop(self.container.activity.begin());
                self.containers.announce_volumes(&self.record, "mount");
                announce("start");
            }
            (Cause::Paused, _) => announce("pause"),
            (Cause::Resumed, _) => announce("unpause"),
            (Cause::Probed, now) if now == verdict(&before) => {}
            (Cause::Probed, Some(Verdict::Healthy)) => announce("health_status: healthy"),
            (Cause::Probed, Some(Verdict::Unhealthy)) => announce("health_status: unhealthy"),
            (Cause::Exited(_), _) => self.announce_exit(time),
            (Cause::MachineLost, _) => {
                self.vm_was_lost = true;
                self.announce_exit(time);
            }
            (Cause::Refused, _) => self.announce_refusal(time, subject),
            (Cause::Probed | Cause::Other, _) => {}
        }
    }

    fn announce_refusal(&self, time: SystemTime, destination: String) {
        // Each daemon reads the journal from its start.
        if time > self.containers.audit.inherited_until {
            let (who, error) = (
                Who::Guest {
                    container: self.record.id.clone(),
                },
                Error::refused("egress", format_args!("{destination} may not be reached")),
            );
            self.containers
                .audit
                .note_failure(&who, &destination, &error);
        }
        self.container
            .announce_at(time, "egress_refused", [("destination", destination)]);
    }

    fn announce_exit(&self, time: SystemTime) {
        let Status {
            exit_code,
            started_at,
            out_of_memory,
            ..
        } = self.record.status;
        self.containers.announce_volumes(&self.record, "unmount");
        if out_of_memory {
            self.container.announce_at(time, "oom", []);
        }
        let seconds = started_at
            .and_then(|start| time.duration_since(start).ok())
            .unwrap_or_default()
            .as_secs();
        self.container.announce_at(
            time,
            "die",
            [
                ("exitCode", exit_code.to_string()),
                ("execDuration", seconds.to_string()),
            ],
        );
        self.container.console.close_clients();
        self.tell_waiters(false);
    }

    /// With the runner gone, reads the rest of its journal, and ends a run that it left open.
    pub(super) async fn close_run(&mut self, error: String) {
        self.follow_journal().await;
        self.leave_networks();
        (self.record.runner, self.journal) = (None, None);
        let (status, told_to_end) = (&mut self.record.status, self.told_to_end.take());
        status.stopped_by_user |= told_to_end == Some(Intent::Stop);
        self.vm_was_lost = told_to_end.is_none() && (self.vm_was_lost || status.is_active());
        if matches!(status.phase, Phase::Running | Phase::Paused) {
            status.note_exit(KILLED, error);
            self.publish();
            self.announce_exit(SystemTime::now());
        } else if status.phase == Phase::Restarting {
            status.phase = Phase::Exited;
            self.publish();
        }
    }

    /// The runner restarts a workload in place. One that lost its VM needs a new one, which only we can give it.
    pub(super) async fn note_vm_gone(&mut self) {
        if let Some(vm) = self.vm.take() {
            vm.runner.ended().await;
        }
        if self.record.runner.is_none() {
            return;
        }
        self.close_run("the container's runner ended unexpectedly".to_owned())
            .await;
        if std::mem::take(&mut self.vm_was_lost) && self.policy().restarts(&self.record.status) {
            self.record.status.note_restart();
            self.deadline = Some(Instant::now() + self.record.status.back_off);
        }
        self.store_and_publish();
    }
}
