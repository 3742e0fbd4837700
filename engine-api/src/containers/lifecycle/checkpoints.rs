//! Saving a running container as a checkpoint, and starting a stopped one from a checkpoint.

use std::time::Duration;

use bulkhead_vmm::client::{Intent, Kill};
use bulkhead_vmm::task::Phase;
use tokio::task::block_in_place;

use super::Lifecycle;
use crate::containers::{CheckpointRequest, linux};
use crate::error::{Error, Result};
use crate::mounts::Source;
use crate::sandboxes::{Checkpoint, PendingCheckpoint, Sandbox};
use crate::store::create_private_directory;

impl Lifecycle {
    /// Makes a checkpoint, and returns the pid of the runner whose VM was saved.
    pub(super) async fn checkpoint(&mut self, request: &CheckpointRequest) -> Result<u32> {
        self.containers.services.host.check_can_save_vms()?;
        let runner = self.container.runner()?;
        let sandbox = self
            .state
            .active_sandbox()
            .ok_or_else(|| self.container.not_running())?;
        self.check_can_be_saved(sandbox, request)?;
        // The guest first sends all its output so far, which a client that does not read must not hold up.
        self.container.console.lift_back_pressure();
        let saved = self.save_checkpoint(sandbox, request).await;
        self.container.console.restore_back_pressure();
        saved?;
        self.container.emit_event("checkpoint", []);
        Ok(runner.pid())
    }

    fn check_can_be_saved(&self, sandbox: &Sandbox, request: &CheckpointRequest) -> Result<()> {
        let mut mounts = self.record.mounts.iter();
        let reason = if self.record.status.phase == Phase::Paused {
            "it is paused"
        } else if mounts.any(|mount| !matches!(mount.source, Source::Tmpfs(_))) {
            "it has volumes or binds, whose open files cannot be saved"
        } else if self.record.options.is_joiner() || sandbox.runner.is_shared() {
            "it shares its VM with another container"
        } else if self.record.is_on_host_network() {
            "its ports on the host's network cannot be saved"
        } else if !request.leave_running && self.record.options.auto_remove {
            "--rm would remove the checkpoint with it: use --leave-running"
        } else {
            return Ok(());
        };
        Err(Error::Conflict(format!(
            "cannot checkpoint container {}: {reason}",
            self.record.name.as_str()
        )))
    }

    async fn save_checkpoint(&self, sandbox: &Sandbox, request: &CheckpointRequest) -> Result<()> {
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
        let PendingCheckpoint { files, frozen } = sandboxes
            .begin_checkpoint(sandbox, &self.container.directory)
            .await?;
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

    /// `docker start --checkpoint`. Returns false if the container was running already.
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
