//! Where a VM comes from: the warm pool if one waits there, otherwise a template, otherwise a cold boot.

use std::path::Path;
use std::sync::Arc;

use bulkhead_vmm::client::{Runner, Watch};
use bulkhead_vmm::machine::MachineConfig;
use tokio::sync::watch;

use super::Origin;
use super::disks::Disks;
use super::pool::Pool;
use super::scratch::Scratch;
use super::templates::Templates;
use crate::error::{Context, Result};
use crate::host::Host;
use crate::store::Store;

/// The cores that a refill leaves to each start with priority: one for its VM, and one for its client and the daemon.
const CORES_PER_START: u32 = 2;

/// A VM that knows nothing of any container yet.
pub struct BlankVm {
    pub runner: Runner,
    /// Until the runner has a task, dropping this ends it.
    pub watch: Watch,
}

/// Hands out blank VMs.
pub struct VmSource {
    /// One for VMs with a network device, and one for those without.
    pools: [Pool; 2],
    /// `None` if templates are turned off, or the engine cannot make them.
    templates: Option<Templates>,
    disks: Arc<Disks>,
    pub scratch: Scratch,
    host_cpus: u32,
    /// How many [`StartPriority`] guards there are.
    priority_starts: watch::Sender<u32>,
}

/// While this lives, refilling the pool leaves cores free for one start.
pub struct StartPriority(watch::Sender<u32>);

impl Drop for StartPriority {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

/// Starts a runner, with its socket in `directory`. It boots its VM, or restores it if `machine` names a snapshot.
pub async fn spawn(directory: &Path, machine: &MachineConfig) -> Result<BlankVm> {
    let (runner, watch) = Runner::spawn(directory, machine)
        .await
        .context("start a runner")?;
    Ok(BlankVm { runner, watch })
}

impl VmSource {
    pub fn new(
        host: &Host,
        store: &Store,
        disks: Arc<Disks>,
        usual_machine: &MachineConfig,
    ) -> Result<Self> {
        let settings = &host.settings.start;
        let with_network = MachineConfig {
            network: true,
            ..usual_machine.clone()
        };
        let without_network = MachineConfig {
            network: false,
            ..usual_machine.clone()
        };
        let templates = if settings.templates && host.can_save_vms() {
            Some(Templates::new(store)?)
        } else {
            Templates::delete_all(store);
            None
        };
        Ok(Self {
            pools: [
                Pool::new(with_network, settings.pool_size),
                Pool::new(without_network, settings.pool_size_without_network),
            ],
            templates,
            disks,
            scratch: Scratch::new(store)?,
            host_cpus: host.cpus,
            priority_starts: watch::Sender::new(0),
        })
    }

    /// Starts a task for each pool that refills it for ever.
    pub fn keep_pools_full(self: &Arc<Self>) {
        for index in 0..self.pools.len() {
            let source = self.clone();
            tokio::spawn(async move { source.pools[index].keep_full(&source).await });
        }
    }

    /// How many VMs the pools hold when they are full.
    pub fn pool_size(&self) -> usize {
        self.pools.iter().map(Pool::size).sum()
    }

    /// How many VMs in the pools have booted and warmed up.
    pub fn ready(&self) -> usize {
        self.pools.iter().map(Pool::ready).sum()
    }

    pub fn prioritize_start(&self) -> StartPriority {
        self.priority_starts.send_modify(|count| *count += 1);
        StartPriority(self.priority_starts.clone())
    }

    /// Waits until the starts with priority leave a core for a refill. A refill cannot run at a low priority instead,
    /// since its VM could not get the normal one back when a container claims it.
    pub async fn wait_for_spare_core(&self) {
        let mut starts = self.priority_starts.subscribe();
        // This fails only once the sender is gone, and `self` has it.
        let _ = starts
            .wait_for(|count| count * CORES_PER_START < self.host_cpus)
            .await;
    }

    /// Returns the quickest VM to be had, with its runner's socket in `directory`.
    pub async fn take(
        &self,
        directory: &Path,
        machine: &MachineConfig,
    ) -> Result<(BlankVm, Origin)> {
        let Some(pool) = self.pools.iter().find(|pool| pool.serves(machine)) else {
            // There are too many other sizes to keep a template of each.
            return Ok((spawn(directory, machine).await?, Origin::Cold));
        };
        match pool.claim(directory) {
            Some(vm) => Ok((vm, Origin::Pool)),
            None => self.clone_or_boot(directory, machine).await,
        }
    }

    /// Returns a clone of the template for `machine`, or failing that a VM that boots.
    pub async fn clone_or_boot(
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

    /// Has a guest go through a start on two empty disks and undo it. That brings in the pages, and under emulation
    /// the translated code, that a real start needs.
    pub async fn warm_up(&self, runner: &Runner) -> Result<()> {
        let disks = [self.disks.in_memory().await?, self.disks.in_memory().await?];
        Ok(runner.warm_up(disks).await?)
    }
}
