//! What the two CPU engines have in common: what each is given, and what it can do.

use std::fs::File;
use std::io;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::ensure;
use bulkhead_protocol::memory::Grant;
use serde::{Deserialize, Serialize};

pub(crate) use crate::console::{Console, Termination, with_console_tail};
use crate::virtio::Device;

/// The most CPUs that the guest kernel is built for.
pub const MAX_CPUS: u8 = 32;
/// How long a guest may take to boot or to answer. It is generous, for many emulated VMs on a busy host.
pub(crate) const GUEST_TIMEOUT: Duration = Duration::from_secs(180);

/// The fixed part of the kernel's command line. `reboot=t panic=-1` turn a panic into a triple fault,
/// which ends the VM. Expedited RCU makes mounts and namespaces quick to undo. Nothing that a user typed is ever added.
const KERNEL_ARGUMENTS: &str =
    "console=ttyS0 quiet reboot=t panic=-1 no_timer_check rcupdate.rcu_expedited=1 swiotlb=noforce";
/// Linux on x86-64 divides memory into sections of this size, and can add no less.
pub(crate) const SECTION_MIB: u32 = 128;
const PAGES_PER_MIB: u64 = 256;

/// Returns the part of the kernel's command line that both engines use, for a VM that can grow to `max_memory_mib`.
pub(crate) fn kernel_arguments(max_memory_mib: u32) -> String {
    let pages = u64::from(max_memory_mib) * PAGES_PER_MIB;
    format!("{KERNEL_ARGUMENTS} max_ram_pages={pages}")
}

/// The MiB that a VM needs to hold workloads of `memory` bytes beside its kernel, its page metadata and init.
pub fn memory_mib_for(memory: u64) -> u32 {
    let needed = memory.saturating_add(memory / 32).saturating_add(256 << 20);
    (needed >> 20)
        .next_multiple_of(2)
        .try_into()
        .unwrap_or(u32::MAX)
}

/// What executes the guest's instructions.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Engine {
    /// Our own VMM, inside the runner.
    Kvm,
    /// Software emulation, in a child of the runner.
    Qemu(Qemu),
}

/// What the QEMU engine needs to know of the host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Qemu {
    pub(crate) program: PathBuf,
    pub(crate) major_version: u32,
    pub(crate) tsc_khz: u64,
}

/// All that a VM knows when it boots.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MachineConfig {
    /// The CPU engine that runs the VM.
    pub engine: Engine,
    /// The guest kernel, as an uncompressed `vmlinux`.
    pub kernel: PathBuf,
    /// The memory that the guest boots with, which takes room on the host only once touched.
    pub memory_mib: u32,
    /// The most memory that it can grow to. What the guest has not added yet costs it no page metadata.
    pub max_memory_mib: u32,
    /// The number of vCPUs, at most [`MAX_CPUS`].
    pub cpus: u8,
    /// Whether the VM has a network device.
    pub network: bool,
    /// A snapshot to restore in place of booting the kernel. The VM is halted until it is resumed.
    #[serde(default)]
    pub snapshot: Option<PathBuf>,
}

impl MachineConfig {
    /// Returns how much memory the guest can add, in whole sections.
    pub fn growth_mib(&self) -> u32 {
        self.max_memory_mib.saturating_sub(self.memory_mib) / SECTION_MIB * SECTION_MIB
    }
}

/// A running VM, as each CPU engine provides it.
pub(crate) trait Machine: Send + Sync {
    /// Stops or restarts the VM's CPUs.
    fn set_paused(&self, paused: bool);
    /// Ends the VM for good. No guest code runs once this returns.
    fn stop(&self);
    /// Writes a snapshot to an empty file. Whether or not that works, the CPUs and devices may be left halted.
    fn save(&self, file: &File) -> anyhow::Result<()>;
    /// Records which pages the VM has touched, in the template that it was restored from, if the engine has a use for
    /// that.
    fn record_working_set(&self, _template: &File) -> anyhow::Result<()> {
        Ok(())
    }
    /// Lets a VM that has been saved or restored run.
    fn resume_clone(&self) -> anyhow::Result<()>;
    /// Stops or restarts the devices of a paused VM. Once they have stopped, nothing touches its memory.
    fn set_devices_paused(&self, paused: bool) -> anyhow::Result<()>;
    /// Writes the pages that [`discard_memory`](Self::discard_memory) would lose to the empty `file`, or to one that an
    /// earlier call was given, and syncs that. Returns how many bytes of memory the guest will want back.
    fn write_memory(&self, file: &File) -> io::Result<u64>;
    /// Gives the guest's memory back to the host.
    fn discard_memory(&self) -> io::Result<()>;
    /// Lets the guest have the pages again that [`write_memory`](Self::write_memory) has written.
    fn read_memory(&self, file: &File) -> io::Result<()>;
    /// Returns the memory that the guest booted with.
    fn boot_memory_mib(&self) -> u32;
    /// Lets the guest have this much memory beyond that, or as much as the VM has, and returns where it is.
    fn grow(&self, mebibytes: u32) -> anyhow::Result<Grant>;
}

/// Fails unless a saved VM that can grow to this size has at least the memory and the CPUs that `config` asks for.
pub(crate) fn check_saved_size(
    config: &MachineConfig,
    memory_mib: u32,
    cpus: usize,
) -> anyhow::Result<()> {
    ensure!(
        memory_mib >= config.memory_mib && cpus >= config.cpus.into(),
        "its VM has {memory_mib} MiB and {cpus} CPUs, and {} MiB and {} are needed now",
        config.memory_mib,
        config.cpus
    );
    Ok(())
}

/// A snapshot that a VM is restored from.
pub(crate) struct Snapshot {
    pub file: File,
    /// What [`Engine::shared_memory`] made of it, if it is a template.
    pub shared_memory: Option<File>,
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
    pub snapshot: Option<Snapshot>,
}

/// The second half of starting a VM, after [`crate::engines::prepare`]. It starts threads, and works inside the jail.
pub(crate) type Launch = Box<dyn FnOnce() -> anyhow::Result<Box<dyn Machine>>>;
