//! Saving a running container as a checkpoint or for forks, and starting a container from either.

use std::time::Duration;

use bulkhead_vmm::client::{Ability, Intent, Kill};
use bulkhead_vmm::task::Phase;
use tokio::task::block_in_place;

use super::Lifecycle;
use crate::containers::{CheckpointRequest, linux};
use crate::error::{Error, Result};
use crate::sandboxes::{Checkpoint, PendingCheckpoint, SaveRequest};
use crate::store::create_private_directory;

impl Lifecycle {
    /// Makes a checkpoint, and returns the pid of the runner whose VM was saved.
    pub(super) async fn checkpoint(&mut self, request: &CheckpointRequest) -> Result<u32> {
        let to_save = self.save_request("checkpoint")?;
        if !request.leave_running && self.record.options.auto_remove {
            return Err(self.cannot(
                "checkpoint",
                "--rm would remove the checkpoint with it: use --leave-running",
            ));
        }
        let runner_pid = to_save.sandbox.runner.pid();
        self.without_back_pressure(self.save_checkpoint(to_save, request))
            .await?;
        self.container.emit_event("checkpoint", []);
        Ok(runner_pid)
    }

    /// Saves the container, which goes on, and returns what forks of it start from.
    pub(super) async fn save_for_forks(&self) -> Result<Checkpoint> {
        let (to_save, services) = (self.save_request("fork")?, &self.containers.services);
        to_save.sandbox.runner.require(Ability::Forks).await?;
        services.store.raise_format()?;
        self.without_back_pressure(services.sandboxes.save_for_forks(to_save))
            .await
    }

    /// Before it is saved the guest sends all its output so far, which a client that does not read must not hold up.
    async fn without_back_pressure<T>(&self, save: impl Future<Output = T>) -> T {
        self.container.console.lift_back_pressure();
        let saved = save.await;
        self.container.console.restore_back_pressure();
        saved
    }

    pub(super) fn cannot(&self, verb: &str, reason: &str) -> Error {
        Error::Conflict(format!(
            "cannot {verb} container {}: {reason}",
            self.record.name.as_str()
        ))
    }

    /// Describes the container's sandbox, unless that cannot be saved. `verb` says what for.
    fn save_request(&self, verb: &str) -> Result<SaveRequest<'_>> {
        self.containers.services.host.check_can_save_vms()?;
        let runner = self.container.runner()?;
        let reason = if self.record.status.phase == Phase::Paused {
            "it is paused"
        } else if self.record.options.is_joiner() || runner.is_shared() {
            "it shares its VM with another container"
        } else if self.record.is_on_host_network() {
            "its ports on the host's network cannot be saved"
        } else if self.record.is_temporary {
            "it is a build's step"
        } else {
            return Ok(SaveRequest {
                sandbox: (self.state.active_sandbox())
                    .ok_or_else(|| self.container.not_running())?,
                directory: &self.container.directory,
                has_file_server: self.record.has_shares(),
            });
        };
        Err(self.cannot(verb, reason))
    }

    async fn save_checkpoint(
        &self,
        to_save: SaveRequest<'_>,
        request: &CheckpointRequest,
    ) -> Result<()> {
        let sandbox = to_save.sandbox;
        let checkpoints = self.container.checkpoints_directory();
        let destination = checkpoints.join(request.name.as_str());
        if block_in_place(|| destination.exists()) {
            return Err(Error::Conflict(format!(
                "checkpoint with name {} already exists for container {}",
                request.name.as_str(),
                self.record.name
            )));
        }
        create_private_directory(&checkpoints)?;
        let sandboxes = &self.containers.services.sandboxes;
        let PendingCheckpoint { files, frozen } = sandboxes.begin_checkpoint(to_save).await?;
        if request.leave_running {
            frozen.thaw().await;
            return files.keep(&destination);
        }
        // The workload is killed only once the checkpoint is on the disk. After a failure it goes on.
        let kept = files.keep(&destination);
        if kept.is_ok() {
            let kill = Kill {
                signal: linux::SIGKILL,
                intent: Intent::Stop,
                deadline: Some(Duration::ZERO),
                reason: None,
            };
            if let Err(failure) = sandbox.runner.kill(kill).await {
                // Either the workload has ended already, or the runner's deadline will end it.
                tracing::debug!(
                    "kill container {} after its checkpoint: {failure}",
                    self.record.id
                );
            }
        }
        frozen.thaw().await;
        kept
    }

    /// `docker start --checkpoint`, or a fork's first start. Returns false if the container was running already.
    pub(super) async fn start_from(&mut self, checkpoint: &Checkpoint) -> Result<bool> {
        if !self.record.status.is_active() {
            if self.is_being_copied() {
                return Err(Error::Conflict(
                    "cannot start from a checkpoint while the container's files are being copied"
                        .to_owned(),
                ));
            }
            self.end_idle_sandbox().await;
            // A start that will be refused is refused before the restore. The start itself is admitted anew.
            drop(self.containers.launcher.admit(&self.record)?);
            let restored = self.boot(&self.record, Some(checkpoint)).await?;
            self.state.keep_standby(restored);
        }
        self.start().await
    }
}
