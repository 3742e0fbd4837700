//! Admits a container's start, and has its sandbox booted. This is where a record becomes a request to `sandboxes`.

use std::sync::Arc;

use bulkhead_protocol::{EtcFiles, Request};
use bulkhead_vmm::client::Runner;
use bulkhead_vmm::machine::MachineConfig;

use super::index::Index;
use super::mounting::Mounter;
use super::{Record, Resources, Services, policy};
use crate::cpu_set::CpuSet;
use crate::error::Result;
use crate::host::Host;
use crate::images::LayerLease;
use crate::networks::Networks;
use crate::policy::{Admission, AdmissionPermit, Quota, Quotas};
use crate::sandboxes::{self, BootRequest, Checkpoint, Sandbox, SandboxDirectory, Sandboxes};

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

    /// Refuses the start if the container has expired, may no longer have the host's network or its egress list, or finds no room.
    pub fn admit(&self, record: &Record) -> Result<AdmissionPermit> {
        policy::check_host_network(record, &self.host)?;
        record.policy.check_not_expired()?;
        self.index.check_within_ancestors(record)?;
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
            checkpoint,
            ..self.request(record, directory, layers)
        };
        self.boot_with_mounts(record, &request).await
    }

    /// Does as [`boot`](Self::boot), in the VM of the container whose namespaces this one joins.
    pub async fn join(
        &self,
        record: &Record,
        directory: &SandboxDirectory,
        layers: &LayerLease,
    ) -> Result<Sandbox> {
        let runner = self.index.runner_to_join(record)?;
        let mut request = BootRequest {
            joins: runner.as_deref(),
            ..self.request(record, directory, layers)
        };
        if let Some(owner) = self.index.network_owner_of(record) {
            request.etc_files = EtcFiles {
                container_id: record.id.to_string(),
                shared_with: Some(owner.id.to_string()),
                ..owner.etc_files(&self.networks)
            };
        }
        self.boot_with_mounts(record, &request).await
    }

    /// Keeps the VM of `runner` to the host's CPUs that its containers may use, of which `record` is one.
    pub fn pin(&self, runner: &Runner, record: &Record) -> Result<()> {
        let mut sets = vec![record.resources.cpu_set()];
        if runner.is_shared() {
            let mut others = self.index.under_runner(runner.pid());
            others.retain(|other| other.id != record.id);
            sets.extend(others.iter().map(|other| other.view().resources.cpu_set()));
        }
        if sets.iter().all(Option::is_none) {
            return Ok(());
        }
        let cpus = sets
            .into_iter()
            .flat_map(|set| set.unwrap_or_else(|| self.host.cpu_set.clone()).0);
        sandboxes::pin(runner.pid(), &CpuSet(cpus.collect()))
    }

    fn request<'a>(
        &self,
        record: &Record,
        directory: &'a SandboxDirectory,
        layers: &'a LayerLease,
    ) -> BootRequest<'a> {
        BootRequest {
            directory,
            machine: record.machine(&self.host),
            layers,
            disk_size: record.policy.disk,
            etc_files: record.etc_files(&self.networks),
            checkpoint: None,
            joins: None,
        }
    }

    async fn boot_with_mounts(
        &self,
        record: &Record,
        request: &BootRequest<'_>,
    ) -> Result<Sandbox> {
        let tmpfs = self.mounter.lease_tmpfs(record).await?;
        let leases = &tmpfs;
        let attach = |runner: Arc<Runner>| async move {
            if record.has_workspace() && request.checkpoint.is_none() {
                let prepare = Request::PrepareWorkspace(record.workspace_request());
                runner.call_init::<()>(&prepare).await?;
            }
            Mounter::give_tmpfs(&runner, leases).await?;
            self.mounter
                .attach(&runner, record, request.checkpoint)
                .await
        };
        let mut sandbox = self.sandboxes.boot(request, attach).await?;
        sandbox.tmpfs = tmpfs;
        Ok(sandbox)
    }
}
