//! What this machine offers: the programs and the kernel that we need, the CPU engine, and the size of a VM.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use bulkhead_vmm::jail::{has_landlock, has_landlock_for_mounts};
use bulkhead_vmm::machine::{self, Engine, MAX_CPUS, MachineConfig, QEMU_PROGRAM, Qemu};

use crate::error::{Context, Error, Result};
use crate::settings::Settings;

const EMULATION_WARNING: &str = "containers run under software emulation: CPU-bound work is about ten times \
    slower, and QEMU does not treat its emulator as a security boundary";

const BUILDER_MEMORY_MIB: u32 = 1024;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum EngineChoice {
    /// KVM where it works, otherwise QEMU
    #[default]
    Auto,
    /// Hardware virtualization, or an error
    Kvm,
    /// Software emulation
    Qemu,
}

pub struct Host {
    engine: Engine,
    kernel: PathBuf,
    /// Why that engine was chosen.
    pub reason: String,
    pub mke2fs: PathBuf,
    pub cpus: u32,
    pub memory: u64,
    pub settings: Settings,
    /// The API's, once it is known.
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

/// The engine, and the reason for it.
pub fn choose_engine(choice: EngineChoice) -> Result<(Engine, String)> {
    let reason = match (
        choice,
        (choice != EngineChoice::Qemu).then(machine::check_kvm),
    ) {
        (_, Some(Ok(()))) => {
            return Ok((
                Engine::Kvm,
                "the CPU has hardware virtualization, and /dev/kvm works".to_owned(),
            ));
        }
        (EngineChoice::Kvm, Some(Err(cause))) => {
            return Err(Error::Unsupported(format!(
                "the KVM engine cannot run: {cause}"
            )));
        }
        (_, Some(Err(cause))) => cause.to_string(),
        (_, None) => "--engine qemu was given".to_owned(),
    };
    let program =
        find_program(QEMU_PROGRAM, "qemu-system-x86").map_err(|error| error.prefixed(&reason))?;
    Ok((Engine::Qemu(Qemu::new(program)), reason))
}

pub fn engine_name(engine: &Engine) -> &'static str {
    match engine {
        Engine::Kvm => "kvm",
        Engine::Qemu(_) => "qemu",
    }
}

/// What the user should know about running `engine` here.
pub fn warnings(engine: &Engine) -> Vec<&'static str> {
    let emulation = matches!(engine, Engine::Qemu(_)).then_some(EMULATION_WARNING);
    emulation
        .into_iter()
        .chain(landlock_warning(has_landlock(), has_landlock_for_mounts()))
        .collect()
}

fn landlock_warning(is_there: bool, serves_mounts: bool) -> Option<&'static str> {
    match (is_there, serves_mounts) {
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

/// The guest's kernel, its page metadata and init need room beside a workload of `memory` bytes.
pub fn mebibytes_for(memory: u64) -> u32 {
    let needed = memory + memory / 32 + (256 << 20);
    (needed >> 20)
        .next_multiple_of(2)
        .try_into()
        .unwrap_or(u32::MAX)
}

impl Host {
    pub fn probe(choice: EngineChoice, settings: Settings) -> Result<Self> {
        let (engine, reason) = choose_engine(choice)?;
        let cpus = rustix::thread::sched_getaffinity(None)
            .context("count the CPUs")?
            .count();
        let memory = rustix::system::sysinfo().totalram;
        Ok(Self {
            engine,
            reason,
            kernel: crate::kernel::find()?,
            mke2fs: find_mke2fs()?,
            cpus,
            memory,
            settings,
            socket: PathBuf::new(),
        })
    }

    pub fn engine_name(&self) -> &'static str {
        engine_name(&self.engine)
    }

    pub fn can_save_vms(&self) -> bool {
        matches!(self.engine, Engine::Kvm)
    }

    pub fn warnings(&self) -> Vec<&'static str> {
        warnings(&self.engine)
    }

    /// The default VM, or a larger one if the workload is allowed `memory` bytes and `cpus` that would not fit in it.
    pub fn machine(&self, memory: u64, cpus: u32) -> MachineConfig {
        let memory = memory.min(self.memory);
        let usual = self
            .settings
            .start
            .memory_mib
            .min(u32::try_from(self.memory >> 20).unwrap_or(u32::MAX));
        let cpus = cpus
            .max(self.settings.start.cpus.get().into())
            .min(self.cpus);
        MachineConfig {
            engine: self.engine.clone(),
            kernel: self.kernel.clone(),
            memory_mib: mebibytes_for(memory).max(usual.next_multiple_of(2)),
            cpus: cpus
                .try_into()
                .map_or(MAX_CPUS, |cpus: u8| cpus.min(MAX_CPUS)),
            network: true,
            snapshot: None,
        }
    }

    pub fn builder_machine(&self) -> MachineConfig {
        MachineConfig {
            memory_mib: BUILDER_MEMORY_MIB,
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
        let (kernel, reason, mke2fs) = Default::default();
        let host = Host {
            engine: Engine::Kvm,
            kernel,
            reason,
            mke2fs,
            cpus: host_cpus,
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
