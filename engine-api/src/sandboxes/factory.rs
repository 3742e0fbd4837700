//! Makes new VMs of any shape: clones of a template where that works, and otherwise by a cold boot.

use std::path::Path;

use bulkhead_vmm::client::{Runner, Watch};
use bulkhead_vmm::machine::MachineConfig;

use super::Origin;
use super::disks::Disks;
use super::scratch::Scratch;
use super::templates::Templates;
use crate::error::{Context, Result};
use crate::host::Host;
use crate::store::Store;

/// A VM that knows nothing of any container yet.
pub struct BlankVm {
    pub runner: Runner,
    /// Until the runner has a task, dropping this ends it.
    pub watch: Watch,
}

/// The source of every VM but a checkpoint's.
pub struct VmFactory {
    /// `None` if templates are turned off, or the engine cannot make them.
    templates: Option<Templates>,
    pub(super) disks: Disks,
    pub(super) scratch: Scratch,
}

/// Starts a runner, with its socket in `directory`. It boots its VM, or restores it if `machine` names a snapshot.
pub async fn spawn(directory: &Path, machine: &MachineConfig) -> Result<BlankVm> {
    let (runner, watch) = Runner::spawn(directory, machine)
        .await
        .context("start a runner")?;
    Ok(BlankVm { runner, watch })
}

impl VmFactory {
    pub fn new(host: &Host, store: &Store) -> Result<Self> {
        let is_wanted = host.settings.start.templates;
        let templates = match host.check_can_save_vms() {
            Ok(()) if is_wanted => Some(Templates::new(store, &host.engine)?),
            Err(error) if is_wanted => {
                tracing::warn!("every VM boots cold: {error}");
                None
            }
            _ => None,
        };
        if templates.is_none() {
            Templates::delete_all(store);
        }
        Ok(Self {
            templates,
            disks: Disks::new(host.mke2fs.clone()),
            scratch: Scratch::new(store)?,
        })
    }

    /// Returns a clone of the template for `machine`, or failing that a VM that boots. Its runner's socket is in
    /// `directory`.
    pub(super) async fn clone_or_boot(
        &self,
        directory: &Path,
        machine: &MachineConfig,
    ) -> Result<(BlankVm, Origin)> {
        if let Some(templates) = &self.templates
            && let Some(vm) = templates.clone_vm(self, directory, machine).await
        {
            return Ok((vm, Origin::Template));
        }
        Ok((spawn(directory, machine).await?, Origin::Cold))
    }

    /// Has the template for `machine` made anew, because its clone has failed where a cold boot has worked.
    pub(super) fn distrust_template(&self, machine: &MachineConfig) {
        if let Some(templates) = &self.templates {
            templates.distrust(machine);
        }
    }

    /// Has a guest go through a start on two empty disks and undo it. That brings in the pages, and under emulation
    /// the translated code, that a real start needs.
    pub(super) async fn warm_up(&self, runner: &Runner) -> Result<()> {
        let disks = [self.disks.in_memory().await?, self.disks.in_memory().await?];
        Ok(runner.warm_up(disks).await?)
    }
}
