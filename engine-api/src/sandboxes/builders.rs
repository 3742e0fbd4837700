//! Builder VMs, which unpack layers and do a build's file steps.

use std::sync::Arc;

use bulkhead_vmm::client::Runner;
use bulkhead_vmm::machine::MachineConfig;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::factory::{self, BlankVm, VmFactory};
use super::scratch::ScratchDirectory;
use super::{Origin, answer_of_warm_vm};
use crate::error::Result;
use crate::host::Host;
use crate::images::{BuilderVm, BuilderVms};

/// Starts builder VMs. It is apart from [`Sandboxes`](super::Sandboxes) because that needs the images, and the images
/// need this.
pub struct Builders {
    machine: MachineConfig,
    factory: Arc<VmFactory>,
}

struct Builder {
    vm: BlankVm,
    /// Holds the runner's socket.
    _directory: ScratchDirectory,
}

impl Builders {
    pub fn new(host: &Host, factory: Arc<VmFactory>) -> Self {
        Self {
            machine: host.builder_machine(),
            factory,
        }
    }

    /// Returns a VM whose guest has the time and entropy of its own.
    async fn fresh_vm(&self, directory: &ScratchDirectory) -> Result<BlankVm> {
        let (directory, machine) = (directory.path(), &self.machine);
        let (mut vm, origin) = self.factory.clone_or_boot(directory, machine).await?;
        if origin == Origin::Template {
            let Err(error) = answer_of_warm_vm(vm.runner.refresh()).await else {
                return Ok(vm);
            };
            tracing::warn!("a builder falls back to a cold boot: {error}");
            vm.runner.discard().await;
            self.factory.distrust_template(machine);
            vm = factory::spawn(directory, machine).await?;
        }
        vm.runner.refresh().await?;
        Ok(vm)
    }
}

impl BuilderVms for Builders {
    fn start(&self) -> BoxFuture<'_, Result<Box<dyn BuilderVm>>> {
        async {
            let directory = self.factory.scratch.new_directory()?;
            Ok(Box::new(Builder {
                vm: self.fresh_vm(&directory).await?,
                _directory: directory,
            }) as Box<dyn BuilderVm>)
        }
        .boxed()
    }
}

impl BuilderVm for Builder {
    fn runner(&self) -> &Runner {
        &self.vm.runner
    }
}
