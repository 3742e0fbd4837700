//! The daemon's handle on one sandbox that has a container's root.

use std::sync::Arc;
use std::time::Duration;

use bulkhead_protocol::{PathStatus, Request};
use bulkhead_vmm::client::{Runner, Watch};
use bulkhead_vmm::machine::MachineConfig;
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio::time::Instant;

use super::directory::DISK;
use super::disk_stack::DiskStack;
use super::factory::BlankVm;
use super::scratch::ScratchDirectory;
use super::{SandboxDirectory, StartTimer};
use crate::error::{Context, Result};
use crate::volumes::TmpfsLease;

/// How long a sandbox that was booted for a copy is kept for the next copy, or for the start that often follows.
const LINGER: Duration = Duration::from_secs(3);

/// One container's place in a VM, and that VM's runner. If it has been given no task, dropping this gives the place up,
/// and a VM ends with its last.
pub struct Sandbox {
    pub runner: Arc<Runner>,
    watch: Watch,
    /// The VM is at least this large.
    pub machine: MachineConfig,
    /// Has the phases of the boot, and goes on with those of the workload's start.
    pub timer: StartTimer,
    /// Keeps the tmpfs volumes that the guest uses mounted. It is emptied when the workload has ended for good.
    pub tmpfs: Vec<TmpfsLease>,
    leases: watch::Sender<Leases>,
    /// After a restore, this holds the copy of the checkpoint's disk that the VM runs on, until that copy replaces
    /// the container's disk.
    pub(super) restored_disk: Option<ScratchDirectory>,
}

#[derive(Clone, Copy)]
struct Leases {
    count: usize,
    last_returned: Instant,
}

/// The use of a sandbox to read or write its container's files. A sandbox with no workload is kept while it is leased.
pub struct Lease {
    pub runner: Arc<Runner>,
    leases: watch::Sender<Leases>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.leases.send_modify(|leases| {
            leases.count -= 1;
            leases.last_returned = Instant::now();
        });
    }
}

impl Sandbox {
    pub(super) fn new(vm: BlankVm, machine: &MachineConfig, timer: StartTimer) -> Self {
        Self {
            runner: Arc::new(vm.runner),
            watch: vm.watch,
            machine: machine.clone(),
            timer,
            leases: watch::Sender::new(Leases {
                count: 0,
                last_returned: Instant::now(),
            }),
            tmpfs: Vec::new(),
            restored_disk: None,
        }
    }

    /// Takes over the sandbox that an earlier daemon started, if its runner, the process `pid`, is still there.
    pub async fn adopt(
        directory: &SandboxDirectory,
        pid: u32,
        machine: &MachineConfig,
    ) -> Option<Self> {
        match Runner::adopt(directory.path(), pid).await {
            Ok((runner, watch)) => Some(Self::new(
                BlankVm { runner, watch },
                machine,
                StartTimer::start(),
            )),
            Err(error) => {
                tracing::debug!(
                    "the runner of container {} has gone: {error}",
                    directory.short_name()
                );
                None
            }
        }
    }

    /// Waits until the runner has added to its journal, and returns false if it has ended instead. Safe to cancel.
    pub async fn wait_for_journal(&mut self) -> bool {
        self.watch.changed().await
    }

    /// Whether the guest still answers. A copy that fills the host's disk ends the VM, and leaves its runner.
    pub async fn is_responsive(&self) -> bool {
        let request = Request::StatPath("/".to_owned());
        self.runner.call_init::<PathStatus>(&request).await.is_ok()
    }

    /// Whether the VM has the memory and the CPUs of `needed`, or `can_grow` to have them.
    pub fn is_large_enough_for(&self, needed: &MachineConfig, can_grow: bool) -> bool {
        let memory_mib = if can_grow {
            self.machine.max_memory_mib
        } else {
            self.machine.memory_mib
        };
        needed.memory_mib <= memory_mib && needed.cpus <= self.machine.cpus
    }

    pub fn lease(&self) -> Lease {
        self.leases.send_modify(|leases| leases.count += 1);
        Lease {
            runner: self.runner.clone(),
            leases: self.leases.clone(),
        }
    }

    pub fn is_leased(&self) -> bool {
        self.leases.borrow().count > 0
    }

    /// Returns a future that ends once the sandbox has had no lease for [`LINGER`].
    pub fn until_unused(&self) -> impl Future<Output = ()> + use<> {
        let mut leases = self.leases.subscribe();
        async move {
            loop {
                let Leases {
                    count,
                    last_returned,
                } = *leases.borrow_and_update();
                tokio::select! {
                    () = tokio::time::sleep_until(last_returned + LINGER), if count == 0 => return,
                    changed = leases.changed() => if changed.is_err() { return },
                }
            }
        }
    }

    /// After a restore, replaces the container's disk with the one that the VM runs on. It is the last step before the
    /// workload resumes, so that a start which fails earlier leaves the container's disk as it was.
    pub fn keep_restored_disk(&mut self, directory: &SandboxDirectory) -> Result<()> {
        let Some(copy) = self.restored_disk.take() else {
            return Ok(());
        };
        block_in_place(|| DiskStack::list(directory.path())?.replace_with(&copy.path().join(DISK)))
            .context("replace the container's disk")
    }
}
