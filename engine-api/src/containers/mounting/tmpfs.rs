//! A container's volumes with `type=tmpfs`: their memory, and the leases that keep them mounted while it runs.

use std::collections::BTreeMap;
use std::time::Duration;

use bulkhead_vmm::client::Runner;
use bulkhead_vmm::tmpfs::{self, Options};
use tokio::task::block_in_place;

use super::Mounter;
use crate::containers::Record;
use crate::error::{Context, Error, Result};
use crate::mounts::Mount;
use crate::settings::Size;
use crate::volumes::{TmpfsLease, VolumeName, counted_size};

/// How long a runner that is taken over may take to hand back its volumes. One that has been stopped by a signal must
/// not keep the daemon from starting.
const ADOPT_TIMEOUT: Duration = Duration::from_secs(10);

impl Mounter {
    /// The container's tmpfs volumes, each once however often it is mounted.
    fn tmpfs_volumes(&self, record: &Record) -> Result<BTreeMap<VolumeName, Options>> {
        let mut found = BTreeMap::new();
        for name in record.mounts.iter().filter_map(Mount::volume) {
            // A volume that does not exist fails the start when it is opened.
            if let Ok(volume) = self.volumes.find(name.as_str())
                && let Some(options) = volume.tmpfs_options()?
            {
                found.insert(name.clone(), options);
            }
        }
        Ok(found)
    }

    /// Refuses tmpfs volumes that together may hold more than the container's `max-memory`. They are the host's memory,
    /// so the size of its VM does not bound them.
    pub(super) fn admit_tmpfs(&self, record: &Record) -> Result<()> {
        let Some(max) = record.policy.max.memory else {
            return Ok(());
        };
        let mut total = Size(0);
        for (name, options) in self.tmpfs_volumes(record)? {
            let size = counted_size(&options).ok_or_else(|| {
                let reason =
                    format!("tmpfs volume {name} needs a limited size and nr_inodes, within {max}");
                Error::refused("max-memory", reason)
            })?;
            total = Size(total.0.saturating_add(size));
        }
        if total > max {
            let reason = format!("tmpfs volumes of {total} are more than {max}");
            return Err(Error::refused("max-memory", reason));
        }
        Ok(())
    }

    /// The bytes of the tmpfs volumes that a start of the container would mount. One with no size counts as nothing,
    /// like a container with no memory limit.
    pub(in crate::containers) fn unmounted_tmpfs_size(&self, record: &Record) -> Result<u64> {
        let mut volumes = self.tmpfs_volumes(record)?;
        volumes.retain(|name, _| self.volumes.tmpfs.find(name).is_none());
        Ok(volumes
            .values()
            .filter_map(counted_size)
            .fold(0, u64::saturating_add))
    }

    /// Mounts those of the container's tmpfs volumes that no other container has mounted, and leases them all.
    pub(in crate::containers) async fn lease_tmpfs(
        &self,
        record: &Record,
    ) -> Result<Vec<TmpfsLease>> {
        let mut leases = Vec::new();
        for (name, options) in self.tmpfs_volumes(record)? {
            leases.push(self.volumes.tmpfs.mount(&name, options).await?);
        }
        Ok(leases)
    }

    /// Leaves the leased volumes with the runner, for [`adopt_tmpfs`](Self::adopt_tmpfs).
    pub(in crate::containers) async fn give_tmpfs(
        runner: &Runner,
        leases: &[TmpfsLease],
    ) -> Result<()> {
        if leases.is_empty() {
            return Ok(());
        }
        let roots: std::io::Result<Vec<_>> = leases.iter().map(TmpfsLease::open).collect();
        Ok(runner
            .hold_tmpfs(&roots.context("open a tmpfs volume")?)
            .await?)
    }

    /// Leases the tmpfs volumes that an earlier daemon mounted for a container whose runner is still there.
    pub(in crate::containers) async fn adopt_tmpfs(
        &self,
        runner: &Runner,
        record: &Record,
    ) -> Result<Vec<TmpfsLease>> {
        let wanted = self.tmpfs_volumes(record)?;
        if wanted.is_empty() {
            return Ok(Vec::new());
        }
        let held = tokio::time::timeout(ADOPT_TIMEOUT, runner.held_tmpfs()).await;
        let roots = held.context("ask the runner")??;
        // Each tmpfs says which volume it is, so that a runner cannot pass one off as another.
        let lease = |root| {
            let marked = block_in_place(|| tmpfs::name(&root)).ok()?;
            let name = wanted.keys().find(|name| name.as_str() == marked)?;
            Some(self.volumes.tmpfs.insert(name.clone(), root))
        };
        Ok(roots.into_iter().filter_map(lease).collect())
    }
}
