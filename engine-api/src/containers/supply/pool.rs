//! VMs of one size that wait for a container. They have no task, so they end with the daemon.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bulkhead_vmm::client::{Runner, Watch};
use bulkhead_vmm::machine::MachineConfig;
use futures_util::future::select_all;
use tempfile::TempDir;
use tokio::sync::Notify;

use super::{Source, Supply};
use crate::error::Result;
use crate::lock;

const FIRST_BACK_OFF: Duration = Duration::from_secs(1);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(300);

pub struct Pool {
    machine: MachineConfig,
    size: usize,
    /// Oldest first. The last may still be booting, and is then still a better start than none.
    spares: Mutex<VecDeque<Spare>>,
    claimed: Notify,
}

struct Spare {
    runner: Arc<Runner>,
    watch: Watch,
    is_ready: bool,
    _directory: TempDir,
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

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn ready(&self) -> usize {
        lock(&self.spares)
            .iter()
            .filter(|spare| spare.is_ready)
            .count()
    }

    pub fn serves(&self, wanted: &MachineConfig) -> bool {
        let shape = |machine: &MachineConfig| (machine.memory_mib, machine.cpus, machine.network);
        shape(wanted) == shape(&self.machine)
    }

    pub fn claim(&self, directory: &Path) -> Option<(Runner, Watch)> {
        let spare = lock(&self.spares).pop_front()?;
        self.claimed.notify_one();
        Some((spare.runner.move_to(directory).ok()?, spare.watch))
    }

    /// Makes one VM at a time, for ever.
    pub async fn keep_full(&self, supply: &Supply) {
        let mut back_off = FIRST_BACK_OFF;
        if self.size == 0 {
            return;
        }
        loop {
            if lock(&self.spares).len() == self.size {
                self.await_vacancy().await;
                continue;
            }
            supply.spare_core().await;
            match self.add(supply).await {
                Ok(()) => back_off = FIRST_BACK_OFF,
                Err(error) => {
                    tracing::warn!("refill the warm pool: {error}");
                    tokio::time::sleep(back_off).await;
                    back_off = LONGEST_BACK_OFF.min(back_off * 2);
                }
            }
        }
    }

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

    /// Says whether it was still here.
    fn remove(&self, runner: &Arc<Runner>) -> bool {
        let mut spares = lock(&self.spares);
        let index = spares
            .iter()
            .position(|spare| Arc::ptr_eq(&spare.runner, runner));
        index.and_then(|index| spares.remove(index)).is_some()
    }

    async fn add(&self, supply: &Supply) -> Result<()> {
        let directory = supply.scratch_directory()?;
        let ((runner, watch), source) = supply.make(directory.path(), &self.machine).await?;
        let runner = Arc::new(runner);
        lock(&self.spares).push_back(Spare {
            runner: runner.clone(),
            watch,
            is_ready: false,
            _directory: directory,
        });
        // A clone already has the pages that a rehearsal would touch.
        if source != Source::Template
            && let Err(error) = supply.rehearse(&runner).await
        {
            return if self.remove(&runner) {
                Err(error)
            } else {
                Ok(())
            };
        }
        lock(&self.spares)
            .iter_mut()
            .for_each(|spare| spare.is_ready = true);
        Ok(())
    }
}
