//! Admits a container's start, and has its sandbox booted. This is where a record becomes a request to `sandboxes`.

use std::sync::Arc;
use std::time::SystemTime;

use bulkhead_vmm::client::Runner;
use bulkhead_vmm::machine::MachineConfig;

use super::index::Index;
use super::mounting::Mounter;
use super::{Record, Resources, Services};
use crate::error::{Error, Result};
use crate::host::Host;
use crate::images::LayerLease;
use crate::networks::Networks;
use crate::policy::{Admission, AdmissionPermit, Quota, Quotas};
use crate::sandboxes::{BootRequest, Checkpoint, Sandbox, SandboxDirectory, Sandboxes};

/// Owns the count of starts under way, which admission goes by.
pub struct Launcher {
    admission: Admission,
    host: Arc<Host>,
    networks: Arc<Networks>,
    sandboxes: Arc<Sandboxes>,
    index: Arc<Index>,
    mounter: Arc<Mounter>,
}

/// The VM that a container gets if neither it nor its image asks for any resources.
pub fn usual_machine(host: &Host) -> MachineConfig {
    let quotas = Quotas::for_image(&host.settings.resources, &[], Quota::default());
    let mut resources = Resources::default();
    resources.apply_defaults(quotas.default, host);
    quotas.max.limit_machine(resources.machine(host))
}

impl Launcher {
    pub fn new(services: &Services, index: Arc<Index>, mounter: Arc<Mounter>) -> Self {
        Self {
            admission: Admission::new(&services.host.settings.admission),
            host: services.host.clone(),
            networks: services.networks.clone(),
            sandboxes: services.sandboxes.clone(),
            index,
            mounter,
        }
    }

    /// Refuses the start if the container has expired, or the host has no room for it.
    pub fn admit(&self, record: &Record) -> Result<AdmissionPermit> {
        if record
            .policy
            .expires
            .is_some_and(|expires| expires <= SystemTime::now())
        {
            return Err(Error::refused("ttl", "the container's time is up"));
        }
        let running = || {
            self.index
                .all()
                .iter()
                .filter(|other| other.view().status.is_active())
                .map(|other| other.id.clone())
                .collect()
        };
        let memory = record.resources.limits().memory.unwrap_or(0);
        let memory = memory.saturating_add(self.mounter.unmounted_tmpfs_size(record)?);
        self.admission.admit(&record.id, memory, running)
    }

    /// Boots a sandbox that has the container's root and mounts, and does not run its workload yet.
    pub async fn boot(
        &self,
        record: &Record,
        directory: &SandboxDirectory,
        layers: &LayerLease,
        checkpoint: Option<&Checkpoint>,
    ) -> Result<Sandbox> {
        let request = BootRequest {
            directory,
            machine: record.machine(&self.host),
            layers,
            disk_size: record.policy.disk,
            etc_files: record.etc_files(&self.networks),
            checkpoint,
        };
        let tmpfs = self.mounter.lease_tmpfs(record).await?;
        let leases = &tmpfs;
        let attach = |runner: Arc<Runner>| async move {
            Mounter::give_tmpfs(&runner, leases).await?;
            self.mounter.attach(&runner, record).await
        };
        let mut sandbox = self.sandboxes.boot(&request, attach).await?;
        sandbox.tmpfs = tmpfs;
        Ok(sandbox)
    }
}
