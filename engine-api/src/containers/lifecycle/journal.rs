//! Follows the journal in which a runner records each change of its workload's status, and closes a run when its
//! runner has gone. A new daemon reads the same journal from its start, so taking a container over is no special case.

use std::time::{Duration, SystemTime};

use bulkhead_vmm::client::{Intent, Runner};
use bulkhead_vmm::records::JournalReader;
use bulkhead_vmm::secrets::SecretUse;
use bulkhead_vmm::task::{Cause, HealthStatus, JournalEntry, Phase, RestartPolicy, Status};
use tokio::task::block_in_place;
use tokio::time::Instant;

use super::Lifecycle;
use super::state::{Run, RunEnd};
use crate::audit::{Action, Who};
use crate::containers::linux::EXIT_KILLED;
use crate::digest::Id;
use crate::error::Error;
use crate::sandboxes::Sandbox;

/// How long a runner that is taken over may take to answer. One that has been stopped by a signal must not keep the
/// daemon from starting.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Reads the entries that have been written since the last call.
fn read_new_entries(journal: &mut JournalReader, container: &Id) -> Vec<JournalEntry> {
    let next = || {
        journal.next_change().unwrap_or_else(|error| {
            tracing::warn!("read the journal of container {container}: {error}");
            None
        })
    };
    block_in_place(|| std::iter::from_fn(next).collect())
}

/// Why the run has ended, if `status` says that it has.
fn run_end(status: &Status, cause: Cause) -> Option<RunEnd> {
    match cause {
        _ if status.is_active() => None,
        Cause::MachineLost | Cause::Displaced => Some(RunEnd::VmLost),
        _ => Some(RunEnd::Exited),
    }
}

impl Lifecycle {
    /// Takes the container over from an earlier daemon, or from before the host's last boot. `runner_pid` is from its
    /// stored record.
    pub async fn recover(&mut self, runner_pid: Option<u32>) {
        if let Some(pid) = runner_pid {
            let machine = self.record.machine(&self.containers.services.host);
            let journal = self.open_journal();
            match Sandbox::adopt(&self.container.directory, pid, &machine).await {
                Some(sandbox) => self.resume_run(Run { sandbox, journal }).await,
                None => self.handle_end_of_run(journal, RunEnd::Exited).await,
            }
        }
        // As on Docker, `always` starts a container with the daemon even if the user had stopped it.
        let policy = self.restart_policy();
        let status = &mut self.record.status;
        let is_wanted = status.phase == Phase::Restarting
            || (status.phase == Phase::Exited
                && (policy == RestartPolicy::Always || policy.restarts(status)));
        if is_wanted && self.state.run().is_none() {
            status.phase = Phase::Restarting;
            self.state.schedule_restart(Instant::now());
        }
        self.publish();
    }

    async fn resume_run(&mut self, mut run: Run) {
        let runner = run.sandbox.runner.clone();
        // This comes before the journal, whose record of an exit releases the volumes again.
        match self
            .containers
            .mounter
            .adopt_tmpfs(&runner, &self.record)
            .await
        {
            Ok(leases) => run.sandbox.tmpfs = leases,
            Err(error) => tracing::warn!(
                "take over the tmpfs volumes of container {}: {error}",
                self.record.id
            ),
        }
        self.state.begin_run(run);
        self.follow_journal().await;
        self.rejoin_networks(&runner);
        if tokio::time::timeout(RECONNECT_TIMEOUT, self.reconnect(&runner))
            .await
            .is_err()
        {
            tracing::warn!("the runner of container {} does not answer", self.record.id);
        }
    }

    /// Opens again the streams that ended with the earlier daemon.
    async fn reconnect(&self, runner: &Runner) {
        self.container.console.connect(runner).await;
        if let Some(expires) = self.record.policy.expires {
            // The earlier daemon may have died while it moved this. It cannot have for a runner that refuses.
            let _ = runner.set_expiry(expires).await;
        }
        if let Err(error) = self
            .containers
            .mounter
            .start_relays(runner, &self.record)
            .await
        {
            tracing::warn!("relay the sockets of container {}: {error}", self.record.id);
        }
    }

    fn restart_policy(&self) -> RestartPolicy {
        // It was checked when it was set.
        self.record
            .options
            .restart_policy
            .policy()
            .unwrap_or_default()
    }

    pub(super) fn open_journal(&self) -> Option<JournalReader> {
        self.container
            .directory
            .read_journal()
            .inspect_err(|error| tracing::warn!("container {}: {error}", self.record.id))
            .ok()
    }

    /// Applies what the runner has added to its journal.
    pub(super) async fn follow_journal(&mut self) {
        let Some(run) = self.state.run_mut() else {
            return;
        };
        let entries = run
            .journal
            .as_mut()
            .map(|journal| read_new_entries(journal, &self.record.id));
        for entry in entries.unwrap_or_default() {
            self.state.note_status(run_end(&entry.status, entry.cause));
            self.apply(entry).await;
        }
        // A journal with no entry yet leaves the status from before the start.
        self.state
            .note_status(run_end(&self.record.status, Cause::Other));
    }

    /// Applies one entry. Clients rely on the order: all output has been passed on before the new status can be
    /// inspected, and it can be inspected before its event is sent.
    async fn apply(&mut self, entry: JournalEntry) {
        if let Cause::Exited(output_bytes) = entry.cause {
            self.container.console.drain(output_bytes).await;
        }
        let before = std::mem::replace(&mut self.record.status, entry.status);
        if !self.record.status.is_active() {
            self.leave_networks();
            // Whoever hears of the exit and starts another container must not find this one's files.
            if let Some(run) = self.state.run_mut() {
                run.sandbox.tmpfs.clear();
            }
        }
        self.publish();

        let short_id = self.record.id.short();
        let metrics = &self.containers.services.metrics;
        let is_new = entry.time >= metrics.since;
        let emit = |action| self.container.emit_event_at(entry.time, action, []);
        let health = |status: &Status| status.health.as_ref().map(|health| health.verdict);
        match entry.cause {
            Cause::Started => {
                self.container.activity.touch();
                self.containers
                    .mounter
                    .emit_volume_events(&self.record, "mount");
                emit("start");
            }
            Cause::Paused => emit("pause"),
            Cause::Resumed => emit("unpause"),
            Cause::Suspended => {
                metrics.suspensions.inc_by(is_new.into());
                emit("suspend");
            }
            Cause::Woken => {
                self.container.activity.note_work();
                metrics.resumes.inc_by(is_new.into());
                emit("resume");
            }
            Cause::Probed => match health(&self.record.status) {
                now if now == health(&before) => {}
                Some(HealthStatus::Healthy) => emit("health_status: healthy"),
                Some(HealthStatus::Unhealthy) => emit("health_status: unhealthy"),
                Some(HealthStatus::Starting) | None => {}
            },
            Cause::Exited(_) | Cause::MachineLost => self.report_exit(entry.time),
            Cause::Refused => self.report_refused_egress(entry.time, entry.subject),
            Cause::SecretUsed => {
                if let Some(used) = entry.secret_use {
                    self.report_secret_use(entry.time, used);
                }
            }
            Cause::DiskFull => {
                tracing::warn!("the disk is full: container {short_id} waits with its writes");
                emit("disk_full");
            }
            Cause::DiskHasRoom => {
                tracing::info!("the disk has room again: container {short_id} goes on");
                emit("disk_has_room");
            }
            Cause::WritesLost => {
                tracing::warn!("container {short_id}: {}", self.record.status.error)
            }
            Cause::Displaced | Cause::Other => {}
        }
    }

    /// Returns the maker of what the guest did at `time`, unless that is in the audit log already. Each daemon reads the
    /// journal from its start, and an earlier one has audited the older entries.
    fn guest_to_audit(&self, time: SystemTime) -> Option<Who> {
        let audit = &self.containers.services.audit;
        (time > audit.last_written_before_start).then(|| Who::Guest {
            container: self.record.id.clone(),
        })
    }

    fn report_refused_egress(&self, time: SystemTime, destination: String) {
        if let Some(who) = self.guest_to_audit(time) {
            let error = Error::refused("egress", format_args!("{destination} may not be reached"));
            (self.containers.services.audit).record_if_refusal(&who, &destination, &error);
        }
        self.container
            .emit_event_at(time, "egress_refused", [("destination", destination)]);
    }

    fn report_secret_use(&self, time: SystemTime, used: SecretUse) {
        if let Some(who) = self.guest_to_audit(time) {
            (self.containers.services.audit).record(&who, Action::SecretUse(&used));
        }
        let details = [
            ("secret", used.secret),
            ("host", used.host),
            ("method", used.method),
            ("path", used.path),
            ("unreported", used.unreported.to_string()),
        ];
        self.container.emit_event_at(time, "secret_use", details);
    }

    /// Sends the events of an exit, and ends the attached clients' streams and the waits.
    fn report_exit(&self, time: SystemTime) {
        let status = &self.record.status;
        self.containers
            .mounter
            .emit_volume_events(&self.record, "unmount");
        if status.out_of_memory {
            self.container.emit_event_at(time, "oom", []);
        }
        let ran = status
            .started_at
            .and_then(|start| time.duration_since(start).ok());
        self.container.emit_event_at(
            time,
            "die",
            [
                ("exitCode", status.exit_code.to_string()),
                (
                    "execDuration",
                    ran.unwrap_or_default().as_secs().to_string(),
                ),
            ],
        );
        self.container.console.close_clients();
        self.notify_waiters();
    }

    /// The runner has closed its connection, which it does only when it ends or the container has left its VM.
    pub(super) async fn handle_runner_exit(&mut self) {
        match self.state.take_standby() {
            Some(sandbox) => sandbox.runner.ended().await,
            None => self.finish_run_and_restart().await,
        }
    }

    /// After its workload's last exit, a runner stays for a moment to write the guest's cache to the disk. No other VM
    /// can have that disk until it has gone.
    pub(super) async fn wait_for_finishing_runner(&mut self) {
        if self.state.is_finishing() {
            self.finish_run().await;
        }
    }

    /// Waits for the runner's process to end, and then closes its run.
    pub(super) async fn finish_run(&mut self) {
        if let Some((mut run, end)) = self.state.take_run() {
            run.sandbox.tmpfs.clear();
            run.sandbox.runner.ended().await;
            self.handle_end_of_run(run.journal, end).await;
        }
    }

    /// A runner restarts its workload by policy within its own VM. Only if that VM was lost does the daemon have to.
    async fn handle_end_of_run(&mut self, journal: Option<JournalReader>, end: RunEnd) {
        let end = self
            .close_run(journal, end, "the container's runner ended unexpectedly")
            .await;
        if matches!(end, RunEnd::VmLost) && self.restart_policy().restarts(&self.record.status) {
            self.record.status.set_restarting();
            self.state
                .schedule_restart(Instant::now() + self.record.status.back_off);
        }
        self.save_and_publish();
    }

    /// Applies the rest of the journal of a runner that has gone, and returns why the run ended, as far as is now known.
    /// If the journal records no exit, the workload counts as killed, with `error` in its status.
    pub(super) async fn close_run(
        &mut self,
        journal: Option<JournalReader>,
        end: RunEnd,
        error: &str,
    ) -> RunEnd {
        let mut journal_end = None;
        let entries = journal.map(|mut journal| read_new_entries(&mut journal, &self.record.id));
        for entry in entries.unwrap_or_default() {
            journal_end = journal_end.or(run_end(&entry.status, entry.cause));
            self.apply(entry).await;
        }
        self.leave_networks();

        let status = &mut self.record.status;
        let end = match end {
            RunEnd::Requested(request) => {
                status.stopped_by_user |= request.intent == Intent::Stop;
                RunEnd::Requested(request)
            }
            _ if status.is_active() => RunEnd::VmLost,
            earlier => journal_end.unwrap_or(earlier),
        };
        match status.phase {
            Phase::Running | Phase::Paused => {
                status.set_exited(EXIT_KILLED, error.to_owned());
                self.publish();
                self.report_exit(SystemTime::now());
            }
            Phase::Restarting => {
                status.phase = Phase::Exited;
                self.publish();
            }
            Phase::Created | Phase::Exited => {}
        }
        end
    }
}
