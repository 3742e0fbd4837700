//! What the two CPU engines have in common: how one is chosen, what it is given, and what it can do.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Cursor, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::Context;
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};

pub use crate::kvm::{Unusable as KvmUnusable, check as check_kvm, processor as kvm_processor};
pub use crate::qemu::{PROGRAM as QEMU_PROGRAM, Qemu};
use crate::virtio::Device;
use crate::{kvm, lock, qemu};

/// The most CPUs that the guest kernel is built for.
pub const MAX_CPUS: u8 = 32;

/// `reboot=t panic=-1` turn a panic into a triple fault, which ends the VM. Expedited RCU makes mounts and namespaces
/// quick to undo. Nothing that a user typed is ever added.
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
    /// What runs it.
    pub engine: Engine,
    /// An uncompressed `vmlinux`.
    pub kernel: PathBuf,
    /// Its memory, which takes room on the host only once touched.
    pub memory_mib: u32,
    /// At most [`MAX_CPUS`].
    pub cpus: u8,
    /// Whether it has a network device.
    pub network: bool,
    /// A snapshot to restore in place of booting the kernel, on KVM. The VM is halted until it is told to proceed.
    #[serde(default)]
    pub snapshot: Option<PathBuf>,
}

/// A running VM.
pub(crate) trait Machine: Send + Sync {
    /// Stops or restarts its CPUs.
    fn set_paused(&self, paused: bool);
    /// Ends it for good. No guest code runs once this returns.
    fn stop(&self);
    /// Writes a snapshot to an empty file. Whether or not that works, its CPUs and devices may be left halted.
    fn save(&self, _file: &File) -> anyhow::Result<()> {
        anyhow::bail!("only the KVM engine can save a VM")
    }
    /// Notes in the template that it came from which pages it has touched.
    fn record_working_set(&self, _template: &File) -> anyhow::Result<()> {
        anyhow::bail!("only the KVM engine has templates")
    }
    /// Lets a VM that has been saved or restored run.
    fn proceed(&self) -> anyhow::Result<()> {
        Ok(())
    }
}

/// What an engine builds a VM from.
pub(crate) struct Parts {
    pub kernel: File,
    pub initramfs: File,
    /// In the order in which the guest finds them.
    pub devices: Vec<Arc<Mutex<dyn Device>>>,
    /// For the network device: a stream of frames, each after its length.
    pub network: Option<UnixStream>,
    pub ending: Arc<Ending>,
}

/// The second half of starting a VM: it starts threads, and works inside the jail.
pub(crate) type Launch = Box<dyn FnOnce() -> anyhow::Result<Box<dyn Machine>>>;

/// The first half: it opens and spawns what the jail will forbid, and starts no thread.
pub(crate) fn prepare(
    config: &MachineConfig,
    init: &[u8],
    devices: Vec<Arc<Mutex<dyn Device>>>,
    network: Option<UnixStream>,
    ending: Arc<Ending>,
) -> anyhow::Result<Launch> {
    let kernel =
        File::open(&config.kernel).with_context(|| format!("open {}", config.kernel.display()))?;
    let parts = Parts {
        kernel,
        initramfs: initramfs(init).context("make the initramfs")?,
        devices,
        network,
        ending,
    };
    match &config.engine {
        Engine::Kvm => kvm::prepare(config, parts),
        Engine::Qemu(settings) => qemu::prepare(config, settings, parts),
    }
}

/// The kernel's built-in initramfs has `/dev/console`; ours adds `/init`.
fn initramfs(init: &[u8]) -> io::Result<File> {
    let file = File::from(memfd_create("initramfs", MemfdFlags::CLOEXEC)?);
    let entry = (
        cpio::NewcBuilder::new("init").mode(0o100_755),
        Cursor::new(init),
    );
    cpio::write_cpio([entry].into_iter(), file)
}

/// Why a VM ended by itself. The first report counts.
#[derive(Default)]
pub(crate) struct Ending {
    reason: OnceLock<String>,
    console: Mutex<VecDeque<u8>>,
}

impl Ending {
    const CONSOLE_TAIL: usize = 4096;

    pub fn report(&self, reason: impl Into<String>) {
        let _ = self.reason.set(reason.into());
    }

    /// Waits for the end, and gives its reason.
    pub fn wait(&self) -> String {
        self.reason.wait();
        self.explanation().unwrap_or_default()
    }

    /// The reason and the console's last lines, once there is a reason.
    pub fn explanation(&self) -> Option<String> {
        let reason = self.reason.get()?;
        let tail = String::from_utf8_lossy(lock(&self.console).make_contiguous()).into_owned();
        // It will be shown on terminals, and the guest chose it.
        let tail: String = tail
            .trim()
            .chars()
            .filter(|letter| *letter == '\n' || !letter.is_control())
            .collect();
        Some(if tail.is_empty() {
            reason.clone()
        } else {
            format!("{reason}; the console ended with:\n{tail}")
        })
    }
}

/// The guest's serial console, of which only the tail is kept.
pub(crate) struct Console(pub Arc<Ending>);

impl Write for Console {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut tail = lock(&self.0.console);
        for &byte in bytes {
            if tail.len() == Ending::CONSOLE_TAIL {
                tail.pop_front();
            }
            tail.push_back(byte);
            // With no ACPI to power it off, a guest that shuts down says so and then halts for ever.
            let says = |words: &[u8]| tail.iter().rev().take(words.len()).eq(words.iter().rev());
            if byte == b'\r'
                && (says(b"System halted\r") || says(b"halted instead\r") || says(b"Power down\r"))
            {
                self.0.report("the guest shut down");
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
