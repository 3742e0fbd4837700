//! What this machine offers: the programs and the kernel that we need, the CPU engine, and the size of a VM.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use bulkhead_vmm::engines::{QEMU_MAX_GROWN_MEMORY_MIB, QEMU_PROGRAM, check_kvm};
use bulkhead_vmm::jail::{has_landlock, has_landlock_for_mounts};
use bulkhead_vmm::machine::{Engine, MAX_CPUS, MachineConfig, Qemu, memory_mib_for};

use crate::cpu_set::CpuSet;
use crate::error::{Context, Error, Result};
use crate::settings::{EngineChoice, Settings};

const EMULATION_WARNING: &str = "containers run under software emulation: CPU-bound work is about ten times \
    slower, and QEMU does not treat its emulator as a security boundary";

const BUILDER_MEMORY_MIB: u32 = 1024;

/// The facts about this machine, and the operator's settings. Both are fixed for as long as the daemon runs.
pub struct Host {
    pub engine: Engine,
    kernel: PathBuf,
    /// Why that engine was chosen.
    pub engine_reason: String,
    pub mke2fs: PathBuf,
    /// How many CPUs the daemon may run on.
    pub cpus: u32,
    /// Which those are.
    pub cpu_set: CpuSet,
    /// The machine's memory in bytes.
    pub memory: u64,
    pub settings: Settings,
    /// The path of the API socket. It is empty until `serve` sets it.
    pub socket: PathBuf,
}

/// Looks on `PATH`, and in the directories that an ordinary user's `PATH` leaves out.
pub fn find_program(name: &str, package: &str) -> Result<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let directories = std::env::split_paths(&path).chain(["/usr/sbin", "/sbin"].map(PathBuf::from));
    let is_program = |path: &PathBuf| {
        path.metadata()
            .is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o111 != 0)
    };
    let found = directories
        .map(|directory| directory.join(name))
        .find(is_program)
        .and_then(|path| std::path::absolute(path).ok());
    found.ok_or_else(|| {
        Error::NotFound(format!(
            "{name} is not installed; on Debian or Ubuntu: sudo apt-get install {package}"
        ))
    })
}

pub fn find_mke2fs() -> Result<PathBuf> {
    find_program("mke2fs", "e2fsprogs")
}

/// Returns the CPU engine to use, and the reason for it in words for the user.
pub fn choose_engine(choice: EngineChoice) -> Result<(Engine, String)> {
    let engine_reason = match choice {
        EngineChoice::Qemu => "--engine qemu was given".to_owned(),
        EngineChoice::Auto | EngineChoice::Kvm => match check_kvm() {
            Ok(()) => {
                let reason = "the CPU has hardware virtualization, and /dev/kvm works";
                return Ok((Engine::Kvm, reason.to_owned()));
            }
            Err(cause) if choice == EngineChoice::Kvm => {
                return Err(Error::Unsupported(format!(
                    "the KVM engine cannot run: {cause}"
                )));
            }
            Err(cause) => cause.to_string(),
        },
    };
    let program = find_program(QEMU_PROGRAM, "qemu-system-x86")
        .map_err(|error| error.prefixed(&engine_reason))?;
    let qemu = Qemu::new(program.clone()).context(format_args!("run {}", program.display()))?;
    Ok((Engine::Qemu(qemu), engine_reason))
}

pub fn engine_name(engine: &Engine) -> &'static str {
    match engine {
        Engine::Kvm => "kvm",
        Engine::Qemu(_) => "qemu",
    }
}

/// The warnings that the user should see about running `engine` on this machine.
pub fn warnings(engine: &Engine) -> Vec<&'static str> {
    let emulation = matches!(engine, Engine::Qemu(_)).then_some(EMULATION_WARNING);
    emulation
        .into_iter()
        .chain(landlock_warning(has_landlock(), has_landlock_for_mounts()))
        .collect()
}

fn landlock_warning(has_landlock: bool, confines_mounts: bool) -> Option<&'static str> {
    match (has_landlock, confines_mounts) {
        (false, _) => Some(
            "this kernel lacks Landlock (Linux 5.13, and in the lsm= list), \
                            so nothing keeps QEMU or a file server from the user's files",
        ),
        (true, false) => Some(
            "this kernel's Landlock is from before Linux 5.19, \
                               so nothing keeps a file server that is taken over from the user's files",
        ),
        (true, true) => None,
    }
}

/// Returns where `bulkhead proxy` listens for the daemon on `socket`.
pub fn proxy_socket(socket: &Path) -> PathBuf {
    socket.with_added_extension("proxy")
}

impl Host {
    pub fn probe(settings: Settings) -> Result<Self> {
        let (engine, engine_reason) = choose_engine(settings.engine.unwrap_or_default())?;
        let cpu_set = CpuSet::of_this_process().context("count the CPUs")?;
        let memory = rustix::system::sysinfo().totalram;
        Ok(Self {
            engine,
            engine_reason,
            kernel: crate::kernel::find()?,
            mke2fs: find_mke2fs()?,
            cpus: cpu_set.0.len().try_into().unwrap_or(u32::MAX),
            cpu_set,
            memory,
            settings,
            socket: PathBuf::new(),
        })
    }

    pub fn engine_name(&self) -> &'static str {
        engine_name(&self.engine)
    }

    /// The level of x86-64, from 1 to 4, that guests' CPUs have.
    pub fn x86_64_level(&self) -> u8 {
        macro_rules! has {
            ($($feature:tt)*) => { true $(&& std::arch::is_x86_feature_detected!($feature))* };
        }
        match self.engine {
            // The emulator has had AVX2 since QEMU 7.2, and lacks AVX-512.
            Engine::Qemu(_) => 3,
            Engine::Kvm if !has!("cmpxchg16b" "popcnt" "ssse3" "sse4.1" "sse4.2") => 1,
            Engine::Kvm if !has!("avx2" "bmi1" "bmi2" "f16c" "fma" "lzcnt" "movbe") => 2,
            Engine::Kvm if !has!("avx512f" "avx512bw" "avx512cd" "avx512dq" "avx512vl") => 3,
            Engine::Kvm => 4,
        }
    }

    /// Fails unless the engine can make templates and checkpoints.
    pub fn check_can_save_vms(&self) -> Result<()> {
        let can_save = tokio::task::block_in_place(|| self.engine.can_save(&self.kernel));
        if can_save.context("read the guest kernel")? {
            return Ok(());
        }
        Err(Error::Unsupported(format!(
            "QEMU cannot save a VM that has the guest kernel {}; `bulkhead setup` builds this release's",
            self.kernel.display()
        )))
    }

    pub fn warnings(&self) -> Vec<&'static str> {
        warnings(&self.engine)
    }

    /// The default VM, or a larger one if the workload is allowed `memory` bytes and `cpus` that would not fit in it.
    /// It can grow to the size of the host.
    pub fn machine(&self, memory: u64, cpus: u32) -> MachineConfig {
        let host_mib = u32::try_from(self.memory >> 20).unwrap_or(u32::MAX);
        let usual = self.settings.start.memory_mib.min(host_mib);
        let memory_mib = memory_mib_for(memory.min(self.memory)).max(usual.next_multiple_of(2));
        let max_memory_mib = match self.engine {
            Engine::Kvm => host_mib,
            Engine::Qemu(_) => host_mib.min(QEMU_MAX_GROWN_MEMORY_MIB),
        };
        let cpus = cpus
            .max(self.settings.start.cpus.get().into())
            .min(self.cpus);
        MachineConfig {
            engine: self.engine.clone(),
            kernel: self.kernel.clone(),
            memory_mib,
            max_memory_mib: max_memory_mib.max(memory_mib),
            cpus: cpus
                .try_into()
                .map_or(MAX_CPUS, |cpus: u8| cpus.min(MAX_CPUS)),
            network: true,
            snapshot: None,
        }
    }

    /// The VM that unpacks layers.
    pub fn builder_machine(&self) -> MachineConfig {
        MachineConfig {
            memory_mib: BUILDER_MEMORY_MIB,
            max_memory_mib: BUILDER_MEMORY_MIB,
            cpus: 1,
            network: false,
            ..self.machine(0, 0)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn size(host_gib: u64, host_cpus: u32, gib: u64, cpus: u32) -> (u32, u8) {
        let (kernel, engine_reason, mke2fs) = Default::default();
        let host = Host {
            engine: Engine::Kvm,
            kernel,
            engine_reason,
            mke2fs,
            cpus: host_cpus,
            cpu_set: CpuSet::default(),
            memory: host_gib << 30,
            settings: Settings::default(),
            socket: PathBuf::new(),
        };
        let machine = host.machine(gib << 30, cpus);
        (machine.memory_mib, machine.cpus)
    }

    #[test]
    fn a_vm_has_the_default_size_unless_the_request_needs_more() {
        assert_eq!(size(64, 64, 1, 1), (4096, 8));
        assert_eq!(size(64, 64, 8, 12), (8192 + 512, 12));
        assert_eq!(size(64, 64, 0, 64), (4096, 32));
        assert_eq!(size(2, 2, 0, 0), (2048, 2));
    }

    #[test]
    fn a_kernel_without_landlock_is_reported() {
        assert!(
            landlock_warning(false, false)
                .unwrap()
                .contains("lacks Landlock")
        );
        assert!(
            landlock_warning(true, false)
                .unwrap()
                .contains("before Linux 5.19")
        );
        assert_eq!(landlock_warning(true, true), None);
    }
}
