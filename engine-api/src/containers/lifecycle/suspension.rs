//! The lifecycle's part in suspending a container and waking it.

use std::fs::File;

use bulkhead_vmm::client::Runner;
use tokio::task::block_in_place;

use super::Lifecycle;
use crate::error::{Context, Result};
use crate::procfs::MEMINFO;

impl Lifecycle {
    /// Returns false if the container was as wanted already.
    pub(super) async fn set_suspended(&mut self, suspended: bool) -> Result<bool> {
        let runner = self.container.runner()?;
        let was_suspended = self.record.status.is_suspended;
        if suspended {
            // The runner is asked even if it was suspended, since it may have woken the VM just now.
            self.check_can_be_suspended()?;
            self.suspend(&runner).await.inspect_err(|error| {
                self.containers.services.metrics.suspension_failures.inc();
                self.container
                    .emit_event("suspend_failed", [("error", error.to_string())]);
            })?;
        } else if was_suspended {
            runner.wake().await?;
        }
        self.follow_journal().await;
        Ok(was_suspended != suspended)
    }

    fn check_can_be_suspended(&self) -> Result<()> {
        let sharers = self.containers.index.in_vm_of(&self.container);
        let reason = if self.is_being_copied() {
            "its files are being copied"
        } else if sharers.iter().any(|sharer| sharer.activity.is_copying()) {
            "the files of another container in its VM are being copied"
        } else if self.state.is_stopping() {
            "it is being stopped"
        } else if self.record.is_temporary {
            "it is a build's step"
        } else {
            return Ok(());
        };
        Err(self.cannot("suspend", reason))
    }

    async fn suspend(&self, runner: &Runner) -> Result<()> {
        let services = &self.containers.services;
        let file = services.store.temporary_file("the container's memory")?;
        let meminfo =
            block_in_place(|| File::open(MEMINFO)).context(format_args!("open {MEMINFO}"))?;
        let min_free_memory = services.host.settings.admission.min_free_memory;
        Ok(runner
            .suspend(file, meminfo, min_free_memory.map_or(0, |size| size.0))
            .await?)
    }
}
