//! Builder VMs, which unpack layers and do a build's file steps.

use bulkhead_vmm::client::Runner;
use bulkhead_vmm::machine::MachineConfig;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::scratch::{Scratch, ScratchDirectory};
use super::source::{self, BlankVm};
use crate::error::Result;
use crate::host::Host;
use crate::images::{BuilderVm, BuilderVms};
use crate::store::Store;

/// Starts builder VMs. It is apart from [`Sandboxes`](super::Sandboxes) because that needs the images, and the images
/// need this.
pub struct Builders {
    machine: MachineConfig,
    scratch: Scratch,
}

struct Builder {
    vm: BlankVm,
    /// Holds the runner's socket.
    _directory: ScratchDirectory,
}

impl Builders {
    pub fn new(host: &Host, store: &Store) -> Result<Self> {
        Ok(Self {
            machine: host.builder_machine(),
            scratch: Scratch::new(store)?,
        })
    }
}

impl BuilderVms for Builders {
    fn start(&self) -> BoxFuture<'_, Result<Box<dyn BuilderVm>>> {
        async {
            let directory = self.scratch.new_directory()?;
            Ok(Box::new(Builder {
                vm: source::spawn(directory.path(), &self.machine).await?,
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
