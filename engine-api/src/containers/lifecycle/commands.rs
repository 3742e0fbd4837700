//! What the user's commands do to a container.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use bulkhead_vmm::client::{Intent, Runner};
use bulkhead_vmm::task::{Phase, RestartPolicy};

use super::{Lifecycle, Target};
use crate::containers::files::Lease;
use crate::containers::supply::Stopwatch;
use crate::containers::vm::{self, Vm};
use crate::containers::{Name, Record, Resources, Restart, linux};
use crate::error::{Error, Result};
use crate::lock;
use crate::policy::Ticket;
use crate::store::{Table, Write};

const FAILED_TO_START: u8 = 128;

impl Lifecycle {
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
        self.await_spent_runner().await;
        self.record.status.restart_count = 0;
        self.record.status.back_off = Duration::ZERO;
        self.launch().await.map(|()| true)
    }

    pub(super) async fn launch(&mut self) -> Result<()> {
        self.deadline = None;
        let Err((error, exit_code)) = self.try_launch().await else {
            return Ok(());
        };
        if let Some(vm) = self.vm.take() {
            vm.runner.save_and_end().await;
        }
        self.leave_networks();
        (self.record.runner, self.journal) = (None, None);
        let status = &mut self.record.status;
        (status.exit_code, status.error) = (exit_code, error.to_string());
        if status.is_active() {
            status.phase = Phase::Exited;
        }
        self.store_and_publish();
        self.container.console.close_clients();
        if self.record.options.auto_remove {
            self.remove_automatically().await;
        }
        Err(error)
    }

    /// A failure comes with the exit code that inspect will show.
    async fn try_launch(&mut self) -> std::result::Result<(), (Error, u8)> {
        let other = |error| (error, FAILED_TO_START);
        let _ticket = self.admit().map_err(other)?;
        let runner = self.running_vm().await.map_err(other)?;
        self.time(Stopwatch::skip);
        self.join_networks(&runner).await.map_err(other)?;
        self.time(|stopwatch| stopwatch.lap("network"));
        let directory = &self.container.directory;
        let files =
            vm::new_journal(directory).and_then(|journal| Ok((journal, vm::open_log(directory)?)));
        let (journal, log) = files.map_err(other)?;
        // Stored first, so that whatever happens to us, the next daemon knows of this runner.
        (self.record.runner, self.journal) = (Some(runner.pid()), vm::read_journal(directory));
        let task = self
            .store(&self.record)
            .and_then(|()| self.record.task())
            .map_err(other)?;
        self.vm
            .iter_mut()
            .try_for_each(|vm| vm.keep_restored_disk(&self.container.directory))
            .map_err(other)?;
        self.time(|stopwatch| stopwatch.lap("record"));
        self.container.console.connect(&runner).await;
        runner.start(task, journal, log).await.map_err(|failure| {
            let exit_code = failure.exit_code();
            (
                Error::from(failure).prefixed("unable to start container process"),
                exit_code,
            )
        })?;
        self.follow_journal().await;
        if let Some(Vm { stopwatch, .. }) = &mut self.vm {
            stopwatch.lap("process");
            self.containers.supply.starts.note_start(
                &self.record.id,
                stopwatch,
                &self.containers.audit.metrics,
            );
        }
        Ok(())
    }

    pub(super) fn admit(&self) -> Result<Ticket> {
        if self
            .record
            .policy
            .expires
            .is_some_and(|expires| expires <= SystemTime::now())
        {
            return Err(Error::refused("ttl", "the container's time is up"));
        }
        let running = || {
            self.containers
                .all()
                .iter()
                .filter(|other| other.view().status.is_active())
                .map(|other| other.id.clone())
                .collect()
        };
        self.containers.admission.admit(
            &self.record.id,
            self.record.resources.limits().memory.unwrap_or(0),
            running,
        )
    }

    fn time(&mut self, note: impl FnOnce(&mut Stopwatch)) {
        if let Some(vm) = &mut self.vm {
            note(&mut vm.stopwatch);
        }
    }

    /// A runner whose task has ended goes on for a moment, to write the guest's cache to disk.
    async fn await_spent_runner(&mut self) {
        if self.record.runner.is_some() && !self.record.status.is_active() {
            self.note_vm_gone().await;
        }
    }

    async fn running_vm(&mut self) -> Result<Arc<Runner>> {
        self.fill_volumes().await?;
        let vm = match self.vm.take() {
            Some(vm) => vm,
            None => {
                Vm::boot(
                    &self.containers,
                    &self.container.directory,
                    &self.record,
                    &self.layers,
                    None,
                )
                .await?
            }
        };
        Ok(self.vm.insert(vm).runner.clone())
    }

    pub(super) async fn lend(&mut self) -> Result<Lease> {
        self.await_spent_runner().await;
        let runner = self.running_vm().await?;
        self.leases += 1;
        Ok(Lease {
            runner,
            commands: self.container.commands.clone(),
            busy: None,
        })
    }

    pub(super) async fn end_idle_vm(&mut self) {
        self.await_spent_runner().await;
        // Each copy has reached the disk before it was acknowledged.
        if let Some(vm) = self.vm.take_if(|_| self.record.runner.is_none()) {
            vm.runner.discard().await;
        }
    }

    pub(super) fn prepare_signal(&mut self, intent: Intent) -> Target {
        let may_run_again = self.record.status.is_active() || self.vm_was_lost;
        if intent != Intent::Notify && self.record.runner.is_some() && may_run_again {
            self.told_to_end = self
                .told_to_end
                .filter(|earlier| *earlier == Intent::Stop)
                .or(Some(intent));
        }
        match &self.vm {
            _ if !self.record.status.is_active() => Target::Nothing,
            Some(vm) if self.record.runner.is_some() => Target::Runner(vm.runner.clone()),
            _ => {
                if intent != Intent::Notify {
                    (self.record.status.phase, self.record.status.stopped_by_user) =
                        (Phase::Exited, intent == Intent::Stop);
                    self.store_and_publish();
                }
                Target::PendingRestart
            }
        }
    }

    pub(super) async fn set_paused(&mut self, paused: bool) -> Result<()> {
        let complaint = if paused {
            "already paused"
        } else {
            "not paused"
        };
        if paused == (self.record.status.phase == Phase::Paused) {
            return Err(Error::Conflict(format!(
                "Container {} is {complaint}",
                self.record.id
            )));
        }
        self.container.runner()?.set_paused(paused).await?;
        self.follow_journal().await;
        Ok(())
    }

    pub(super) async fn rename(&mut self, name: Name) -> Result<()> {
        self.take_name(name)?;
        self.spread_new_name().await;
        Ok(())
    }

    fn take_name(&mut self, name: Name) -> Result<()> {
        if name == self.record.name {
            return Err(Error::invalid(
                "Renaming a container with the same name as its current name",
            ));
        }
        let mut index = lock(&self.containers.index);
        index
            .check_free(&name)
            .map_err(|error| error.prefixed("Error when allocating new name"))?;
        self.store(&Record {
            name: name.clone(),
            ..self.record.clone()
        })?;
        let old = std::mem::replace(&mut self.record.name, name.clone());
        index.names.remove(&old);
        index.names.insert(name, self.record.id.clone());
        self.publish();
        self.container
            .announce("rename", [("oldName", old.to_string())]);
        Ok(())
    }

    pub(super) async fn update(&mut self, resources: Resources, restart: Restart) -> Result<()> {
        let (host, mut updated) = (&self.containers.host, self.record.clone());
        updated.resources = self.record.resources.updated(resources);
        updated.resources.check(host)?;
        updated.resources.check_within(updated.policy.ceiling)?;
        if !restart.name.is_empty() {
            updated.options.restart_policy = restart;
        }
        let policy = updated.options.restart_policy.policy()?;
        if updated.options.auto_remove && policy != RestartPolicy::No {
            return Err(Error::Conflict(
                "Restart policy cannot be updated because AutoRemove is enabled for the container"
                    .to_owned(),
            ));
        }
        let needed = updated.machine(host);
        let outgrown = |vm: &Vm| needed.memory_mib > vm.memory_mib || needed.cpus > vm.cpus;
        match self
            .vm
            .as_ref()
            .filter(|_| self.record.runner.is_some() && self.record.status.is_active())
        {
            Some(vm) if outgrown(vm) => {
                return Err(Error::Conflict(format!(
                    "the container's VM has {} MiB and {} CPUs, and cannot grow while it runs: stop it, then update",
                    vm.memory_mib, vm.cpus
                )));
            }
            Some(vm) => vm.runner.update(updated.resources.limits(), policy).await?,
            None => self.end_idle_vm().await,
        }
        (self.record.resources, self.record.options) = (updated.resources, updated.options);
        self.publish();
        self.store(&self.record)
            .map(|()| self.container.announce("update", []))
    }

    pub(super) async fn remove_automatically(&mut self) {
        self.container.removing.store(true, Ordering::SeqCst);
        if let Err(error) = self.remove(true).await {
            tracing::warn!("remove container {}: {error}", self.record.id);
            self.container.removing.store(false, Ordering::SeqCst);
        }
    }

    pub(super) async fn remove(&mut self, force: bool) -> Result<()> {
        let obstacle = match self.record.status.phase {
            Phase::Running => Some("running: stop the container before removing or force remove"),
            Phase::Restarting => {
                Some("restarting: stop the container before removing or force remove")
            }
            Phase::Paused => Some("paused and must be unpaused first"),
            Phase::Created | Phase::Exited => None,
        };
        if let Some(obstacle) = obstacle {
            if !force {
                return Err(Error::Conflict(format!(
                    "cannot remove container \"{}\": container is {obstacle}",
                    self.record.name
                )));
            }
            self.container
                .announce("kill", [("signal", linux::SIGKILL.to_string())]);
        }
        // The disk is about to go, so the VM is ended without asking the guest, which may be hung.
        let vm = self.vm.take();
        if let Some(vm) = vm.as_ref().filter(|_| self.record.status.is_active()) {
            vm.runner.discard().await;
        }
        self.close_run(String::new()).await;
        self.containers
            .store
            .commit([Write::delete(Table::Containers, &self.record.id)])?;
        vm::tear_down(&self.containers, &self.container.directory, vm);
        self.containers.release_volumes(&self.record);
        if self.record.options.auto_remove {
            self.containers.remove_anonymous_volumes(&self.record);
        }

        let mut index = lock(&self.containers.index);
        index.by_id.remove(self.record.id.as_str());
        index.names.remove(&self.record.name);
        lock(&self.containers.execs).retain(|_, exec| exec.container.id != self.record.id);
        self.commands.close();
        self.container.console.close_clients();
        self.container.announce("destroy", []);
        self.tell_waiters(true);
        Ok(())
    }
}
