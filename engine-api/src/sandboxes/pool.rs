//! The warm pool: booted VMs of one size that wait for a container. They have no task, so they end with the daemon.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bulkhead_vmm::client::{Runner, Watch};
use bulkhead_vmm::machine::{Engine, MachineConfig};
use futures_util::future::select_all;
use tokio::sync::Notify;
use tokio::task::block_in_place;

use super::Origin;
use super::factory::BlankVm;
use super::scratch::ScratchDirectory;
use super::source::VmSource;
use crate::error::Result;
use crate::lock;

/// The wait after a refill fails. It doubles with each failure in a row.
const FIRST_BACK_OFF: Duration = Duration::from_secs(1);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(300);

/// Keeps `size` VMs of the kind `machine` booted, and replaces those that containers claim.
pub struct Pool {
    machine: MachineConfig,
    size: usize,
    /// The VMs, oldest first. The last one may still be booting; a container that claims it still saves time.
    spares: Mutex<VecDeque<Spare>>,
    claimed: Notify,
}

struct Spare {
    runner: Arc<Runner>,
    watch: Watch,
    /// Whether it has booted and warmed up.
    is_ready: bool,
    /// Holds the runner's socket until a container claims the VM.
    _directory: ScratchDirectory,
}

impl Pool {
    pub fn new(machine: MachineConfig, size: u8) -> Self {
        Self {
            machine,
            size: size.into(),
            spares: Mutex::default(),
            claimed: Notify::new(),
        }
    }

    /// How many VMs the pool holds when it is full.
    pub fn size(&self) -> usize {
        self.size
    }

    /// How many of its VMs have booted and warmed up.
    pub fn ready(&self) -> usize {
        lock(&self.spares)
            .iter()
            .filter(|spare| spare.is_ready)
            .count()
    }

    /// Whether the pool's VMs are of the kind that is wanted.
    pub fn serves(&self, wanted: &MachineConfig) -> bool {
        let shape = |machine: &MachineConfig| {
            (
                machine.memory_mib,
                machine.max_memory_mib,
                machine.cpus,
                machine.network,
            )
        };
        shape(wanted) == shape(&self.machine)
    }

    /// Takes the oldest VM, if there is one, and moves its runner's socket to `directory`.
    pub fn claim(&self, directory: &Path) -> Option<BlankVm> {
        let spare = lock(&self.spares).pop_front()?;
        self.claimed.notify_one();
        match block_in_place(|| spare.runner.move_to(directory)) {
            Ok(runner) => Some(BlankVm {
                runner,
                watch: spare.watch,
            }),
            Err(error) => {
                tracing::warn!("take a VM from the warm pool: {error}");
                None
            }
        }
    }

    /// Refills the pool for ever, one VM at a time.
    pub async fn keep_full(&self, source: &VmSource) {
        let mut back_off = FIRST_BACK_OFF;
        if self.size == 0 {
            return;
        }
        loop {
            if lock(&self.spares).len() == self.size {
                self.await_vacancy().await;
                continue;
            }
            source.wait_for_spare_core().await;
            match self.add(source).await {
                Ok(()) => back_off = FIRST_BACK_OFF,
                Err(error) => {
                    tracing::warn!("refill the warm pool: {error}");
                    tokio::time::sleep(back_off).await;
                    back_off = LONGEST_BACK_OFF.min(back_off * 2);
                }
            }
        }
    }

    /// Waits until a VM is claimed or ends by itself.
    async fn await_vacancy(&self) {
        let runners: Vec<_> = lock(&self.spares)
            .iter()
            .map(|spare| spare.runner.clone())
            .collect();
        if runners.is_empty() {
            return;
        }
        tokio::select! {
            () = self.claimed.notified() => {}
            ((), index, _) = select_all(runners.iter().map(|runner| Box::pin(runner.ended()))) => {
                self.remove(&runners[index]);
            }
        }
    }

    /// Takes a VM out of the pool, unless a container has claimed it. The caller drops it, outside the lock.
    fn remove(&self, runner: &Arc<Runner>) -> Option<Spare> {
        let mut spares = lock(&self.spares);
        let index = spares
            .iter()
            .position(|spare| Arc::ptr_eq(&spare.runner, runner))?;
        spares.remove(index)
    }

    async fn add(&self, source: &VmSource) -> Result<()> {
        let factory = &source.factory;
        let directory = factory.scratch.new_directory()?;
        let (BlankVm { runner, watch }, origin) = factory
            .clone_or_boot(directory.path(), &self.machine)
            .await?;
        let runner = Arc::new(runner);
        lock(&self.spares).push_back(Spare {
            runner: runner.clone(),
            watch,
            is_ready: false,
            _directory: directory,
        });
        // A clone on KVM already has the pages that warming up would touch. One on QEMU has no translated code yet.
        if origin != Origin::Template || !matches!(self.machine.engine, Engine::Kvm) {
            // A container may have begun to start meanwhile.
            source.wait_for_spare_core().await;
            let is_spare = lock(&self.spares)
                .iter()
                .any(|spare| Arc::ptr_eq(&spare.runner, &runner));
            if is_spare && let Err(error) = factory.warm_up(&runner).await {
                // If a container has claimed the VM by now, the failure is that container's to deal with.
                return self.remove(&runner).map_or(Ok(()), |_| Err(error));
            }
        }
        lock(&self.spares)
            .iter_mut()
            .for_each(|spare| spare.is_ready = true);
        Ok(())
    }
}
