//! What the two CPU engines have in common: how one is chosen, what it is given, and what it can do.

use std::fs::File;
use std::io::{self, Cursor};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::Context;
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};

pub(crate) use crate::console::{Console, Termination, with_console_tail};
pub use crate::kvm::{Unusable as KvmUnusable, check as check_kvm, processor as kvm_processor};
pub use crate::qemu::{PROGRAM as QEMU_PROGRAM, Qemu};
use crate::virtio::Device;
use crate::{kvm, qemu};

/// The most CPUs that the guest kernel is built for.
pub const MAX_CPUS: u8 = 32;

/// The part of the kernel's command line that both engines use. `reboot=t panic=-1` turn a panic into a triple fault,
/// which ends the VM. Expedited RCU makes mounts and namespaces quick to undo. Nothing that a user typed is ever added.
pub(crate) const KERNEL_ARGUMENTS: &str =
    "console=ttyS0 quiet reboot=t panic=-1 no_timer_check rcupdate.rcu_expedited=1 swiotlb=noforce";

/// What executes the guest's instructions.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Engine {
    /// Our own VMM, inside the runner.
    Kvm,
    /// Software emulation, in a child of the runner.
    Qemu(Qemu),
}

/// All that a VM knows when it boots.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MachineConfig {
    /// The CPU engine that runs the VM.
    pub engine: Engine,
    /// The guest kernel, as an uncompressed `vmlinux`.
    pub kernel: PathBuf,
    /// The size of the VM's memory, which takes room on the host only once touched.
    pub memory_mib: u32,
    /// The number of vCPUs, at most [`MAX_CPUS`].
    pub cpus: u8,
    /// Whether the VM has a network device.
    pub network: bool,
    /// A snapshot to restore in place of booting the kernel, on KVM. The VM is halted until it is resumed.
    #[serde(default)]
    pub snapshot: Option<PathBuf>,
}

/// A running VM, as each CPU engine provides it.
pub(crate) trait Machine: Send + Sync {
    /// Stops or restarts the VM's CPUs.
    fn set_paused(&self, paused: bool);
    /// Ends the VM for good. No guest code runs once this returns.
    fn stop(&self);
    /// Writes a snapshot to an empty file. Whether or not that works, the CPUs and devices may be left halted.
    fn save(&self, _file: &File) -> anyhow::Result<()> {
        anyhow::bail!("only the KVM engine can save a VM")
    }
    /// Records which pages the VM has touched, in the template that it was restored from.
    fn record_working_set(&self, _template: &File) -> anyhow::Result<()> {
        anyhow::bail!("only the KVM engine has templates")
    }
    /// Lets a VM that has been saved or restored run.
    fn resume_clone(&self) -> anyhow::Result<()> {
        Ok(())
    }
}

/// What an engine builds a VM from.
pub(crate) struct Parts {
    /// The open `vmlinux`.
    pub kernel: File,
    /// The archive that holds `/init`.
    pub initramfs: File,
    /// The devices that both engines have, in the order in which the guest finds them.
    pub devices: Vec<Arc<Mutex<dyn Device>>>,
    /// The network device's end of the socket to the gateway, in the format of [`crate::frames`].
    pub network: Option<UnixStream>,
    /// Where the engine reports the VM's end, and writes its console.
    pub termination: Arc<Termination>,
}

/// The second half of starting a VM, after [`prepare`]. It starts threads, and works inside the jail.
pub(crate) type Launch = Box<dyn FnOnce() -> anyhow::Result<Box<dyn Machine>>>;

/// Does the first half of starting a VM: it opens and spawns what the jail will forbid, and starts no thread.
pub(crate) fn prepare(
    config: &MachineConfig,
    init: &[u8],
    devices: Vec<Arc<Mutex<dyn Device>>>,
    network: Option<UnixStream>,
    termination: Arc<Termination>,
) -> anyhow::Result<Launch> {
    let kernel =
        File::open(&config.kernel).with_context(|| format!("open {}", config.kernel.display()))?;
    let parts = Parts {
        kernel,
        initramfs: initramfs(init).context("make the initramfs")?,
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
