//! Saving a running container, and starting one from what was saved.

use bulkhead_vmm::task::Phase;

use super::Lifecycle;
use crate::containers::checkpoints::{Checkpoint, CheckpointName};
use crate::containers::vm::Vm;
use crate::error::{Error, Result};
use crate::mounts::Source;

impl Lifecycle {
    fn require_kvm(&self) -> Result<()> {
        if self.containers.host.can_save_vms() {
            return Ok(());
        }
        Err(Error::Unsupported(
            "checkpoints need the KVM engine: QEMU cannot save a VM with Bulkhead's devices"
                .to_owned(),
        ))
    }

    /// Returns the pid of the runner that was saved.
    pub(super) async fn checkpoint(&mut self, name: &CheckpointName, stop: bool) -> Result<u32> {
        self.require_kvm()?;
        let runner = self.container.runner()?;
        let obstacle = if self.record.status.phase == Phase::Paused {
            Some("it is paused")
        } else if self
            .record
            .mounts
            .iter()
            .any(|mount| !matches!(mount.source, Source::Tmpfs(_)))
        {
            Some("it has volumes or binds, whose open files cannot be saved")
        } else if stop && self.record.options.auto_remove {
            Some("--rm would remove the checkpoint with it: use --leave-running")
        } else {
            None
        };
        if let Some(obstacle) = obstacle {
            return Err(Error::Conflict(format!(
                "cannot checkpoint container {}: {obstacle}",
                self.record.name.as_str()
            )));
        }
        // The guest first sends all output so far, which a client that does not read must not hold up.
        self.container.console.hurry();
        let saved = self
            .container
            .save_checkpoint(name, stop, &runner, &self.containers.supply)
            .await;
        self.container.console.drain(0).await;
        saved?;
        self.container.announce("checkpoint", []);
        Ok(runner.pid())
    }

    pub(super) async fn restore(&mut self, checkpoint: &Checkpoint) -> Result<bool> {
        self.require_kvm()?;
        if !self.record.status.is_active() {
            if self.leases > 0 {
                return Err(Error::Conflict(
                    "cannot start from a checkpoint while the container's files are being copied"
                        .to_owned(),
                ));
            }
            self.end_idle_vm().await;
            drop(self.admit()?);
            let directory = &self.container.directory;
            self.vm = Some(
                Vm::boot(
                    &self.containers,
                    directory,
                    &self.record,
                    &self.layers,
                    Some(checkpoint),
                )
                .await?,
            );
        }
        self.start().await
    }
}
