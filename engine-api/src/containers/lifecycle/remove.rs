//! Removing a container.

use bulkhead_vmm::task::Phase;

use super::{Command, Lifecycle, send_reply};
use crate::containers::signals::removal_in_progress;
use crate::containers::{AnonymousVolumes, Force, linux};
use crate::error::{Error, Result};
use crate::sandboxes::Sandbox;

impl Lifecycle {
    /// Removes a `--rm` container that has exited. After a failure, the lifecycle tries again at its next command.
    pub(super) async fn remove_automatically(&mut self) {
        if self.container.is_removed() {
            return;
        }
        if let Err(error) = self.remove(Force::Yes, AnonymousVolumes::Remove).await {
            tracing::warn!("remove container {}: {error}", self.record.id);
        }
    }

    pub(super) async fn remove(
        &mut self,
        force: Force,
        mut volumes: AnonymousVolumes,
    ) -> Result<()> {
        if self.record.options.auto_remove {
            volumes = AnonymousVolumes::Remove;
        }
        if self.record.status.is_active() {
            if force == Force::No {
                return Err(self.still_active());
            }
            self.container
                .emit_event("kill", [("signal", linux::SIGKILL.to_string())]);
        }
        let sandbox = self.abandon_sandbox().await;
        self.state.begin_removal();
        self.publish();
        if let Err(error) = self.containers.records.delete(&self.record, volumes) {
            self.state.cancel_removal();
            self.publish();
            return Err(error);
        }

        let containers = self.containers.clone();
        containers
            .services
            .sandboxes
            .tear_down(&self.container.directory, sandbox);
        containers.mounter.release_volumes(&self.record);
        if volumes == AnonymousVolumes::Remove {
            containers.mounter.remove_anonymous_volumes(&self.record);
        }
        containers.index.remove(&self.record.id, &self.record.name);
        containers.execs.remove_all_of(&self.record.id);
        self.refuse_queued_commands();
        self.container.console.close_clients();
        self.container.emit_event("destroy", []);
        self.notify_waiters();
        Ok(())
    }

    /// Docker's refusal to remove a container that has not stopped.
    fn still_active(&self) -> Error {
        let state = match self.record.status.phase {
            Phase::Paused => "paused and must be unpaused first",
            Phase::Restarting => "restarting: stop the container before removing or force remove",
            _ => "running: stop the container before removing or force remove",
        };
        Error::Conflict(format!(
            "cannot remove container \"{}\": container is {state}",
            self.record.name
        ))
    }

    /// Closes any run, and returns the sandbox for the caller to dispose of.
    async fn abandon_sandbox(&mut self) -> Option<Sandbox> {
        if let Some(sandbox) = self.state.sandbox_mut() {
            sandbox.tmpfs.clear();
        }
        let Some((run, end)) = self.state.take_run() else {
            if self.record.status.phase == Phase::Restarting {
                self.record.status.phase = Phase::Exited;
            }
            return self.state.take_standby();
        };
        if self.record.status.is_active() {
            // The disk is about to go, so the VM is ended without asking the guest, which may be hung.
            run.sandbox.runner.discard().await;
        }
        self.close_run(run.journal, end, "").await;
        Some(run.sandbox)
    }

    /// Takes no more commands. A removal that was waiting gets Docker's answer for one in progress, and every other
    /// command finds its reply dropped, which its sender reports as "No such container".
    fn refuse_queued_commands(&mut self) {
        self.commands.close();
        while let Ok(command) = self.commands.try_recv() {
            if let Command::Remove { reply, .. } = command {
                send_reply(reply, Err(removal_in_progress(&self.record.id)));
            }
        }
    }
}
