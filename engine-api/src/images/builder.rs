//! The VMs that unpack layers. `sandboxes` owns every VM and lies above this module, so it provides them through
//! these traits.

use bulkhead_vmm::client::Runner;
use futures_util::future::BoxFuture;

use crate::error::Result;

/// A VM with no network device and no container, which ends when it is dropped.
pub trait BuilderVm: Send + Sync {
    /// Returns the client of the VM's runner, through which layers are sent.
    fn runner(&self) -> &Runner;
}

/// Starts builder VMs.
pub trait BuilderVms: Send + Sync {
    /// Starts a new builder VM.
    fn start(&self) -> BoxFuture<'_, Result<Box<dyn BuilderVm>>>;
}
