//! Builder VMs, which unpack layers and do a build's file steps.

use std::path::PathBuf;

use bulkhead_vmm::client::{Runner, Watch};
use bulkhead_vmm::machine::MachineConfig;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tempfile::TempDir;

use crate::error::{Context, Result};
use crate::host::Host;
use crate::images::{BuilderVm, BuilderVms};
use crate::store::Store;

pub struct Builders {
    machine: MachineConfig,
    partial: PathBuf,
}

struct Builder {
    runner: Runner,
    /// A runner that has no task ends when this is dropped.
    _watch: Watch,
    _directory: TempDir,
}

impl Builders {
    pub fn new(host: &Host, store: &Store) -> Result<Self> {
        Ok(Self {
            machine: host.builder_machine(),
            partial: store.partial()?,
        })
    }
}

impl BuilderVms for Builders {
    fn start(&self) -> BoxFuture<'_, Result<Box<dyn BuilderVm>>> {
        async {
            let directory =
                TempDir::new_in(&self.partial).context("create the builder's directory")?;
            let (runner, watch) = Runner::spawn(directory.path(), &self.machine)
                .await
                .context("start a builder")?;
            Ok(Box::new(Builder {
                runner,
                _watch: watch,
                _directory: directory,
            }) as Box<dyn BuilderVm>)
        }
        .boxed()
    }
}

impl BuilderVm for Builder {
    fn runner(&self) -> &Runner {
        &self.runner
    }
}
