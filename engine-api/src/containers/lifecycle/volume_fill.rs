//! Copies the image's files into a container's empty volumes, as Docker does when a volume is first mounted. Only a
//! guest can read the image, so this takes the container's first VM.

use bulkhead_protocol::Request;

use super::Lifecycle;
use crate::error::Result;
use crate::keyed_mutex::KeyGuard;
use crate::mounts::Mount;
use crate::sandboxes::Sandbox;

impl Lifecycle {
    /// Does nothing if that has been done. The sandbox that did it is kept on standby, if the workload can run in it.
    pub(super) async fn fill_volumes(&mut self) -> Result<()> {
        if !self.record.mounts.iter().any(Mount::awaits_copy) {
            return Ok(());
        }
        let _locks = self.lock_volumes_to_fill().await;

        // A volume that is mounted read-only has to be writable for the copy. The workload must not get that sandbox.
        let mut writable = self.record.clone();
        let mut has_lifted_read_only = false;
        let mut targets = Vec::new();
        for mount in &mut writable.mounts {
            if self.containers.mounter.needs_copy(mount) {
                has_lifted_read_only |= std::mem::take(&mut mount.read_only);
                targets.push(mount.target.clone());
            }
        }
        if !targets.is_empty() {
            let sandbox = self.boot(&writable, None).await?;
            let copied = copy_into_mounts(&sandbox, targets).await;
            if copied.is_ok() && !has_lifted_read_only {
                self.state.keep_standby(sandbox);
            } else {
                sandbox.runner.discard().await;
            }
            copied.map_err(|error| error.prefixed("copy the image's files to a volume"))?;
        }
        self.record.mounts.iter_mut().for_each(Mount::clear_copy);
        self.save_and_publish();
        Ok(())
    }

    /// Keeps two containers from filling one volume at once.
    async fn lock_volumes_to_fill(&self) -> Vec<KeyGuard> {
        let mounts = self
            .record
            .mounts
            .iter()
            .filter(|mount| mount.awaits_copy());
        let mut names: Vec<_> = mounts.filter_map(Mount::volume).collect();
        // Everyone locks in the same order, so that two containers never wait for each other.
        names.sort();
        names.dedup();
        let mut locks = Vec::new();
        for name in names {
            locks.push(self.containers.services.volumes.filling.lock(name).await);
        }
        locks
    }
}

async fn copy_into_mounts(sandbox: &Sandbox, targets: Vec<String>) -> Result<()> {
    for target in targets {
        sandbox
            .runner
            .call_init::<()>(&Request::FillMount(target))
            .await?;
    }
    Ok(())
}
