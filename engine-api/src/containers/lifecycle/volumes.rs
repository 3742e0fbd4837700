//! A container's first VM gives its empty volumes the image's files.

use bulkhead_protocol::Request;

use super::Lifecycle;
use crate::containers::vm::Vm;
use crate::error::Result;
use crate::mounts::Mount;

impl Lifecycle {
    /// Leaves the container the VM that did it, if that one is fit to run it.
    pub(super) async fn fill_volumes(&mut self) -> Result<()> {
        let awaited = self
            .record
            .mounts
            .iter()
            .filter(|mount| mount.awaits_copy());
        let mut names: Vec<_> = awaited.filter_map(Mount::volume).cloned().collect();
        if names.is_empty() {
            return Ok(());
        }
        // In one order, so that two containers never wait for each other.
        names.sort();
        names.dedup();
        let mut turns = Vec::new();
        for name in names {
            turns.push(
                self.containers
                    .volumes
                    .find(name.as_str())?
                    .filling
                    .clone()
                    .lock_owned()
                    .await,
            );
        }
        let (mut filler, mut targets, mut is_fit) = (self.record.clone(), Vec::new(), true);
        for mount in filler
            .mounts
            .iter_mut()
            .filter(|mount| self.containers.needs_copy(mount))
        {
            is_fit &= !std::mem::take(&mut mount.read_only);
            targets.push(mount.target.clone());
        }
        if !targets.is_empty() {
            let vm = Vm::boot(
                &self.containers,
                &self.container.directory,
                &filler,
                &self.layers,
                None,
            )
            .await?;
            let fill = async {
                for target in targets {
                    vm.runner.ask::<()>(&Request::FillMount(target)).await?;
                }
                Result::Ok(())
            };
            match fill.await {
                Ok(()) if is_fit => self.vm = Some(vm),
                filled => {
                    vm.runner.discard().await;
                    filled.map_err(|error| error.prefixed("copy the image's files to a volume"))?;
                }
            }
        }
        self.record.mounts.iter_mut().for_each(Mount::forgo_copy);
        self.store_and_publish();
        Ok(())
    }
}
