//! Starting a container, and booting the sandbox that a start or a copy needs.

use std::time::Duration;

use bulkhead_vmm::client::TaskFiles;
use bulkhead_vmm::task::{Phase, Task};
use tokio::time::Instant;

use super::Lifecycle;
use super::state::Run;
use crate::containers::Record;
use crate::error::{Error, Result};
use crate::sandboxes::{Checkpoint, Lease, Sandbox, StartPhase};

/// The exit code that inspect shows after a start has failed before the workload's program was looked for.
const EXIT_FAILED_TO_START: u8 = 128;

/// How often a container that is due for a restart looks whether the one that it joins has been restarted.
const OWNER_CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// Why a start failed, with the exit code that inspect will show.
struct StartFailure {
    error: Error,
    exit_code: u8,
}

impl From<Error> for StartFailure {
    fn from(error: Error) -> Self {
        Self {
            error,
            exit_code: EXIT_FAILED_TO_START,
        }
    }
}

impl Lifecycle {
    /// `docker start`. Returns false if the container was running already.
    pub(super) async fn start(&mut self) -> Result<bool> {
        match self.record.status.phase {
            Phase::Paused => {
                return Err(Error::Conflict(
                    "cannot start a paused container, try unpause instead".to_owned(),
                ));
            }
            Phase::Running | Phase::Restarting => return Ok(false),
            Phase::Created | Phase::Exited => {}
        }
        self.wait_for_finishing_runner().await;
        self.record.status.restart_count = 0;
        self.record.status.back_off = Duration::ZERO;
        self.launch().await?;
        Ok(true)
    }

    /// Carries out the restart that the state has scheduled.
    pub(super) async fn restart_by_policy(&mut self) {
        if self.containers.index.awaits_owner(&self.record) {
            return self
                .state
                .postpone_restart(Instant::now() + OWNER_CHECK_INTERVAL);
        }
        self.state.cancel_restart();
        // A failure is in the log and in the container's status, and no client waits for it.
        let _ = self.launch().await;
    }

    /// Starts a run. After a failure the container has no sandbox, and its status says why.
    async fn launch(&mut self) -> Result<()> {
        let Err(StartFailure { error, exit_code }) = self.try_launch().await else {
            return Ok(());
        };
        tracing::warn!("start container {}: {error}", self.record.id.short());
        if let Some(sandbox) = self.state.take_standby() {
            sandbox.runner.shut_down().await;
        }
        self.leave_networks();
        let status = &mut self.record.status;
        status.exit_code = exit_code;
        status.error = error.to_string();
        if status.is_active() {
            status.phase = Phase::Exited;
        }
        self.save_and_publish();
        self.container.console.close_clients();
        if self.record.options.auto_remove {
            self.remove_automatically().await;
        }
        Err(error)
    }

    /// After a failure, any sandbox is left on standby for the caller to end.
    async fn try_launch(&mut self) -> std::result::Result<(), StartFailure> {
        let _permit = self.containers.launcher.admit(&self.record)?;
        let _owners_in_use = self.containers.index.use_owners_of(&self.record);
        let mut sandbox = if self.record.options.is_joiner() {
            self.join_owner().await?
        } else {
            self.end_unfit_standby().await;
            self.take_or_boot_standby().await?
        };
        if let Err(failure) = self.start_workload(&mut sandbox).await {
            self.state.keep_standby(sandbox);
            return Err(failure);
        }
        self.containers
            .services
            .sandboxes
            .report_start(&sandbox, self.record.id.short());
        let journal = self.open_journal();
        self.state.begin_run(Run { sandbox, journal });
        self.follow_journal().await;
        Ok(())
    }

    /// Returns a sandbox in the VM of the container whose namespaces this one joins. One that was booted for a copy is
    /// in a VM of its own, and so of no use.
    async fn join_owner(&mut self) -> Result<Sandbox> {
        self.fill_volumes().await?;
        if let Some(sandbox) = self.state.take_standby() {
            sandbox.runner.shut_down().await;
        }
        let containers = &self.containers;
        self.record.options.name_owners_by_id(&containers.index);
        if let Some(owner) = containers.index.network_owner_of(&self.record) {
            self.record.config.hostname = owner.config.hostname.clone();
            self.record.config.domainname = owner.config.domainname.clone();
        }
        (containers
            .launcher
            .join(&self.record, &self.container.directory, &self.layers))
        .await
    }

    /// The last three phases of a start. It returns once the workload's program has been executed.
    async fn start_workload(
        &mut self,
        sandbox: &mut Sandbox,
    ) -> std::result::Result<(), StartFailure> {
        sandbox.timer.resume();
        let joined = self.join_networks(&sandbox.runner).await;
        sandbox.timer.end_phase(StartPhase::Network, joined)?;

        let recorded = self.record_start(sandbox);
        let (task, files) = sandbox.timer.end_phase(StartPhase::Record, recorded)?;

        self.container.console.connect(&sandbox.runner).await;
        let prepared = self.prepare_process(sandbox).await;
        if prepared.is_err() {
            return Ok(sandbox.timer.end_phase(StartPhase::Process, prepared)?);
        }
        let started = sandbox.runner.start(task, files).await;
        let exit_code = started
            .as_ref()
            .map_or_else(|failure| failure.exit_code(), |()| 0);
        sandbox
            .timer
            .end_phase(StartPhase::Process, started.map_err(Error::from))
            .map_err(|error| StartFailure { error, exit_code })
    }

    /// Keeps the VM to the container's CPUs, and gives its guest the emulator that it needs.
    async fn prepare_process(&self, sandbox: &Sandbox) -> Result<()> {
        self.containers
            .launcher
            .pin(&sandbox.runner, &self.record)?;
        if sandbox.timer.origin.is_restored() && self.record.has_shares() {
            // Shared files get the host's time, which must not be in the guest's future.
            sandbox.runner.sync_clock().await?;
        }
        match self.record.emulated_architecture() {
            Some(architecture) if !sandbox.timer.origin.is_restored() => {
                architecture.add_to(&sandbox.runner).await
            }
            _ => Ok(()),
        }
    }

    /// The runner's pid is saved before it gets the task, so that a later daemon knows of it whenever this one dies.
    fn record_start(&self, sandbox: &mut Sandbox) -> Result<(Task, TaskFiles)> {
        let directory = &self.container.directory;
        let files = directory.task_files()?;
        self.containers
            .records
            .save(&self.record, Some(sandbox.runner.pid()))?;
        let task = self.record.task(&self.containers.services.host)?;
        sandbox.keep_restored_disk(directory)?;
        Ok((task, files))
    }

    /// Leases the running container's sandbox, or else one on standby.
    pub(super) async fn lease_sandbox(&mut self) -> Result<Lease> {
        self.wait_for_finishing_runner().await;
        if let Some(sandbox) = self.state.active_sandbox() {
            return Ok(sandbox.lease());
        }
        let sandbox = self.take_or_boot_standby().await?;
        let lease = sandbox.lease();
        self.state.keep_standby(sandbox);
        Ok(lease)
    }

    /// Ends a sandbox that was booted for other limits or networks than the container has now. A copy that is under way
    /// in it finishes first, as on Docker.
    async fn end_unfit_standby(&mut self) {
        let needed = self.record.machine(&self.containers.services.host);
        let is_unfit = |sandbox: &Sandbox| {
            // A restored guest can be no other size, and grows if it has to.
            let can_grow = sandbox.timer.origin.is_restored();
            !sandbox.is_large_enough_for(&needed, can_grow)
                || sandbox.machine.network != needed.network
        };
        if self.state.standby().is_some_and(is_unfit)
            && let Some(sandbox) = self.state.take_standby()
        {
            sandbox.runner.shut_down().await;
        }
    }

    /// Returns a sandbox with no task, for a container that has no run.
    async fn take_or_boot_standby(&mut self) -> Result<Sandbox> {
        self.fill_volumes().await?;
        if let Some(sandbox) = self.state.take_standby() {
            if sandbox.is_responsive().await {
                return Ok(sandbox);
            }
            sandbox.runner.discard().await;
            if sandbox.timer.origin.is_restored() {
                // A new VM would start the workload from its beginning.
                return Err(Error::Internal(
                    "the restored VM does not answer".to_owned(),
                ));
            }
        }
        self.boot(&self.record, None).await
    }

    pub(super) async fn boot(
        &self,
        record: &Record,
        checkpoint: Option<&Checkpoint>,
    ) -> Result<Sandbox> {
        self.containers
            .launcher
            .boot(record, &self.container.directory, &self.layers, checkpoint)
            .await
    }

    /// Returns once a container that is not running has no sandbox.
    pub(super) async fn end_idle_sandbox(&mut self) {
        self.wait_for_finishing_runner().await;
        if let Some(sandbox) = self.state.take_standby() {
            // Nothing is lost: each copy reached the disk before it was acknowledged.
            sandbox.runner.discard().await;
        }
    }

    /// Whether a copy, an export or a commit is using the container's sandbox.
    pub(super) fn is_being_copied(&self) -> bool {
        let of_run = self.state.run().map(|run| &run.sandbox);
        of_run
            .or(self.state.standby())
            .is_some_and(Sandbox::is_leased)
    }
}
