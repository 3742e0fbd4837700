//! Passes work to the CPU engine that a VM uses. Nothing else names `kvm` or `qemu`.

use std::fs::File;
use std::io::{self, Cursor};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::Context;
use rustix::fs::{MemfdFlags, memfd_create};

pub use crate::kvm::{Unusable as KvmUnusable, check as check_kvm, processor as kvm_processor};
use crate::machine::{Engine, Launch, MachineConfig, Parts, Snapshot, Termination};
pub use crate::qemu::{MAX_GROWN_MEMORY_MIB as QEMU_MAX_GROWN_MEMORY_MIB, PROGRAM as QEMU_PROGRAM};
use crate::virtio::Device;
use crate::{kvm, qemu};

impl Engine {
    /// Returns whether a VM that boots `kernel` can be saved. Under QEMU, one with the first release's kernel cannot.
    pub fn can_save(&self, kernel: &Path) -> io::Result<bool> {
        match self {
            Self::Kvm => Ok(true),
            Self::Qemu(_) => Ok(qemu::is_kernel_for_snapshots(&File::open(kernel)?)),
        }
    }

    /// Reads the part of a template that its clones can share only as a file in memory, if this engine has one. Clones
    /// on KVM share the template's own file.
    pub fn shared_memory(&self, template: &Path) -> anyhow::Result<Option<File>> {
        match self {
            Self::Kvm => Ok(None),
            Self::Qemu(_) => qemu::shared_page_array(&File::open(template)?).map(Some),
        }
    }
}

/// Does the first half of starting a VM: it opens and spawns what the jail will forbid, and starts no thread.
pub(crate) fn prepare(
    config: &MachineConfig,
    shared_memory: Option<File>,
    init: &[u8],
    devices: Vec<Arc<Mutex<dyn Device>>>,
    network: Option<UnixStream>,
    termination: Arc<Termination>,
) -> anyhow::Result<Launch> {
    let open = |path: &Path| File::open(path).with_context(|| format!("open {}", path.display()));
    let snapshot = config.snapshot.as_deref().map(open).transpose()?;
    // A restored guest has its init already.
    let init = if snapshot.is_some() { &[] } else { init };
    let parts = Parts {
        kernel: open(&config.kernel)?,
        initramfs: initramfs(init).context("make the initramfs")?,
        snapshot: snapshot.map(|file| Snapshot {
            file,
            shared_memory,
        }),
        devices,
        network,
        termination,
    };
    match &config.engine {
        Engine::Kvm => kvm::prepare(config, parts),
        Engine::Qemu(settings) => qemu::prepare(config, settings, parts),
    }
}

/// Makes an initramfs that holds `/init`. The kernel's built-in one adds `/dev/console`.
fn initramfs(init: &[u8]) -> io::Result<File> {
    let file = File::from(memfd_create("initramfs", MemfdFlags::CLOEXEC)?);
    let entry = (
        cpio::NewcBuilder::new("init").mode(libc::S_IFREG | 0o755),
        Cursor::new(init),
    );
    cpio::write_cpio([entry].into_iter(), file)
}
