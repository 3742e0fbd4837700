//! The commands that change a container's settings: rename, update, a new policy, and keeping a build's container.

use bulkhead_vmm::client::Ability;
use bulkhead_vmm::task::RestartPolicy;

use super::Lifecycle;
use crate::containers::{Name, PolicyChange, Record, Resources, Restart};
use crate::error::{Error, Result};

impl Lifecycle {
    pub(super) async fn rename(&mut self, name: Name) -> Result<()> {
        if name == self.record.name {
            return Err(Error::invalid(
                "Renaming a container with the same name as its current name",
            ));
        }
        let index = &self.containers.index;
        index
            .reserve_name(&name, &self.record.id)
            .map_err(|error| error.prefixed("Error when allocating new name"))?;
        let renamed = Record {
            name,
            ..self.record.clone()
        };
        self.save(&renamed)
            .inspect_err(|_| index.release_name(&renamed.name))?;
        let old_name = std::mem::replace(&mut self.record, renamed).name;
        self.publish();
        index.release_name(&old_name);
        self.container
            .emit_event("rename", [("oldName", old_name.to_string())]);
        self.send_names_to_networks().await;
        Ok(())
    }

    /// Applies the limits that `resources` sets, and the restart policy if `restart` names one.
    pub(super) async fn update(&mut self, resources: Resources, restart: Restart) -> Result<()> {
        let host = &self.containers.services.host;
        let mut updated = self.record.clone();
        updated.resources = self.record.resources.updated(resources);
        updated.resources.check(host)?;
        updated.resources.check_within(updated.policy.max)?;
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
        // The next start sees whether a sandbox on standby still fits.
        if let Some(sandbox) = self.state.active_sandbox() {
            let (runner, machine) = (&sandbox.runner, &sandbox.machine);
            let needed = updated.machine(host);
            let can_grow = needed.memory_mib > machine.memory_mib
                && runner.require(Ability::GrowingMemory).await.is_ok();
            if !sandbox.is_large_enough_for(&needed, can_grow) {
                return Err(Error::Conflict(format!(
                    "the container's VM has {} MiB and {} CPUs, and cannot grow that far while it runs: stop it, then update",
                    machine.memory_mib, machine.cpus
                )));
            }
            runner
                .update(updated.resources.limits_in(machine), policy)
                .await?;
            self.containers.launcher.pin(runner, &updated)?;
        }
        self.record.resources = updated.resources;
        self.record.options = updated.options;
        self.publish();
        self.save(&self.record)?;
        self.container.emit_event("update", []);
        Ok(())
    }

    /// The record is saved first, since a later daemon sends the runner its policy anew.
    pub(super) async fn change_policy(&mut self, change: &PolicyChange) -> Result<()> {
        self.record.policy.check_not_expired()?;
        let runner = self
            .state
            .active_sandbox()
            .map(|sandbox| sandbox.runner.clone());
        if let Some(runner) = &runner {
            runner.require(Ability::PolicyChanges).await?;
        }
        let changed = change.applied_to(&self.record);
        self.save(&changed)?;
        self.record = changed;
        self.publish();
        if let Some((runner, expires)) = runner.zip(change.expires) {
            runner.set_expiry(expires).await?;
        }
        self.send_gateway_settings().await?;
        self.container.emit_event("update", []);
        Ok(())
    }

    pub(super) fn keep(&mut self) -> Result<()> {
        self.record.is_temporary = false;
        self.publish();
        self.save(&self.record)
    }
}
