//! Where a VM comes from: the warm pool if one waits there, otherwise a template, otherwise a cold boot.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_vmm::machine::MachineConfig;
use tokio::sync::{Semaphore, oneshot, watch};

use super::Origin;
use super::factory::{BlankVm, VmFactory};
use super::pool::Pool;
use crate::error::Result;
use crate::host::Host;

/// The cores that a refill leaves to each start with priority: one for its VM, and one for its client and the daemon.
const CORES_PER_START: u32 = 2;

/// How long a start keeps its turn at most. One that takes longer is probably waiting for something other than a core.
const LONGEST_TURN: Duration = Duration::from_secs(1);

/// Hands out blank VMs for containers.
pub struct VmSource {
    /// One for VMs with a network device, and one for those without.
    pools: [Pool; 2],
    pub factory: Arc<VmFactory>,
    host_cpus: u32,
    /// Has a permit for each of the host's cores.
    turns: Arc<Semaphore>,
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

impl VmSource {
    pub fn new(host: &Host, factory: Arc<VmFactory>, usual_machine: &MachineConfig) -> Self {
        let settings = &host.settings.start;
        let with_network = MachineConfig {
            network: true,
            ..usual_machine.clone()
        };
        let without_network = MachineConfig {
            network: false,
            ..usual_machine.clone()
        };
        Self {
            pools: [
                Pool::new(with_network, settings.pool_size),
                Pool::new(without_network, settings.pool_size_without_network),
            ],
            factory,
            host_cpus: host.cpus,
            turns: Arc::new(Semaphore::new(host.cpus as usize)),
            priority_starts: watch::Sender::new(0),
        }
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

    /// Waits until fewer VMs are starting than the host has cores. With more, a guest's CPUs spin while they wait for
    /// each other, and a burst takes longer. The turn ends when the result is dropped, or after `LONGEST_TURN`.
    pub async fn take_turn(&self) -> oneshot::Sender<()> {
        let permit = self.turns.clone().acquire_owned().await;
        let (turn, ended) = oneshot::channel();
        tokio::spawn(async move {
            // Either outcome ends the turn.
            let _ = tokio::time::timeout(LONGEST_TURN, ended).await;
            drop(permit);
        });
        turn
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
        let pool = self.pools.iter().find(|pool| pool.serves(machine));
        match pool.and_then(|pool| pool.claim(directory)) {
            Some(vm) => Ok((vm, Origin::Pool)),
            None => self.factory.clone_or_boot(directory, machine).await,
        }
    }
}
