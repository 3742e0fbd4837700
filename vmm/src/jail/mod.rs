//! Confines the processes that a hostile guest talks to: the runner, QEMU, the file server and the binder. Each loses its
//! capabilities, its access to files (Landlock) and most system calls (seccomp).
//!
//! Each is confined before it has threads, because seccomp and Landlock act on one thread and on those that it starts.

mod system_calls;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::path::Path;

use landlock::{
    ABI, Access, AccessFs, AccessNet, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset,
    RulesetAttr, RulesetCreated, RulesetCreatedAttr, RulesetError, Scope, path_beneath_rules,
};
use rustix::fs::FileType;
use rustix::thread::{CapabilitySet, CapabilitySets};

/// The newest Landlock that these rules were written for. An older kernel enforces the part that it knows.
const LANDLOCK_ABI: ABI = ABI::V6;
/// The dynamic loader, which the kernel executes along with QEMU.
const LOADER: &str = "/lib64/ld-linux-x86-64.so.2";
/// What QEMU may read of the host: libraries, firmware and the CPUs' topology.
const SYSTEM_FILES: [&str; 8] = [
    "/etc/ld.so.cache",
    "/lib",
    "/lib64",
    "/usr/lib",
    "/usr/lib64",
    "/usr/share/qemu",
    "/usr/share/seabios",
    "/sys/devices/system/cpu",
];

/// Why a process could not be confined.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("drop capabilities")]
    Capabilities(#[from] rustix::io::Errno),
    #[error("apply Landlock")]
    Landlock(#[from] RulesetError),
    #[error("build the seccomp filter")]
    Filter(#[from] seccompiler::BackendError),
    #[error("apply seccomp")]
    Seccomp(#[from] seccompiler::Error),
}

/// Whether the host's kernel has Landlock. Without it, nothing keeps QEMU from the user's files.
pub fn has_landlock() -> bool {
    supports(AccessFs::ReadFile)
}

/// Whether the host's Landlock is recent enough for the file server. Its first version forbids every move between
/// directories, which a mount cannot do without.
pub fn has_landlock_for_mounts() -> bool {
    supports(AccessFs::Refer)
}

fn supports(access: AccessFs) -> bool {
    let required = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    required
        .handle_access(access)
        .and_then(Ruleset::create)
        .is_ok()
}

/// What a runner may do on the host's network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Network {
    /// It can make no socket but a connected pair.
    None,
    /// It may connect to IP addresses, as its gateway does for the guest.
    Outbound,
}

/// Leaves the caller its descriptors, and no way to get others but to receive them or as `network` allows.
pub(crate) fn confine_runner(network: Network) -> Result<(), Error> {
    confine(no_access()?, &system_calls::for_runner(network)?)
}

/// Leaves the caller able to run `program`, and that able to read its libraries, its firmware and any `kernel`.
pub(crate) fn confine_emulator(program: &Path, kernel: Option<&File>) -> Result<(), Error> {
    // A QEMU in `PREFIX/bin` has its libraries and firmware under `PREFIX`.
    let prefix = program.ancestors().nth(2).unwrap_or(program);
    let own_files = ["lib", "share/qemu"].map(|directory| prefix.join(directory));
    let readable = own_files
        .iter()
        .map(AsRef::as_ref)
        .chain(SYSTEM_FILES.map(Path::new));
    let rules = no_access()?
        .add_rules(path_beneath_rules(
            readable,
            AccessFs::ReadFile | AccessFs::ReadDir,
        ))?
        .add_rules(path_beneath_rules(
            [program, LOADER.as_ref()],
            AccessFs::ReadFile | AccessFs::Execute,
        ))?
        .add_rules(
            kernel
                .map(|kernel| Ok::<_, RulesetError>(PathBeneath::new(kernel, AccessFs::ReadFile))),
        )?;
    confine(rules, &system_calls::for_emulator()?)
}

/// A file or directory that a file server may use.
pub(crate) struct SharedPath<'a> {
    pub root: &'a File,
    pub is_read_only: bool,
}

/// Leaves the caller able to open what is in `shares`, and to change those that are writable. It can make no special
/// file and no setuid one.
pub(crate) fn confine_file_server(shares: &[SharedPath]) -> Result<(), Error> {
    let mut ruleset = no_access()?;
    for share in shares {
        if let Some(access) = access_to(share)? {
            ruleset = ruleset.add_rule(PathBeneath::new(share.root, access))?;
        }
    }
    let ruleset = has_landlock_for_mounts().then_some(ruleset);
    // A daemon that is root can use any user's files, and so can its containers where they are bound.
    let kept = rustix::thread::capabilities(None)?.permitted
        & (CapabilitySet::DAC_OVERRIDE | CapabilitySet::FOWNER);
    confine_keeping(kept, ruleset, &system_calls::for_file_server()?)
}

/// Leaves the caller able to bind IP sockets and listen on them, and to connect nowhere. A daemon that may bind low ports
/// passes that on.
pub(crate) fn confine_binder() -> Result<(), Error> {
    let rules = Ruleset::default()
        .handle_access(AccessFs::from_all(LANDLOCK_ABI))?
        .create()?;
    let kept = rustix::thread::capabilities(None)?.permitted & CapabilitySet::NET_BIND_SERVICE;
    confine_keeping(kept, Some(rules), &system_calls::for_binder()?)
}

/// Returns what a file server may do in `share`, or `None` if that is neither a directory nor a regular file.
fn access_to(share: &SharedPath) -> Result<Option<BitFlags<AccessFs>>, Error> {
    use AccessFs::*;
    let is_read_only = share.is_read_only;
    let access = match FileType::from_raw_mode(rustix::fs::fstat(share.root)?.st_mode) {
        FileType::Directory if is_read_only => ReadFile | ReadDir,
        FileType::Directory => {
            ReadFile
                | ReadDir
                | WriteFile
                | Truncate
                | MakeReg
                | MakeDir
                | MakeSym
                | RemoveFile
                | RemoveDir
                | Refer
        }
        FileType::RegularFile if is_read_only => ReadFile.into(),
        FileType::RegularFile => ReadFile | WriteFile | Truncate,
        _ => return Ok(None),
    };
    Ok(Some(access))
}

/// Returns a ruleset that allows no file, no listening TCP port and no abstract unix socket of another process.
fn no_access() -> Result<RulesetCreated, RulesetError> {
    Ruleset::default()
        .handle_access(AccessFs::from_all(LANDLOCK_ABI))?
        .handle_access(AccessNet::BindTcp)?
        .scope(Scope::AbstractUnixSocket)?
        .create()
}

/// Confines the calling thread, which keeps no capability.
fn confine(rules: RulesetCreated, filter: &seccompiler::BpfProgram) -> Result<(), Error> {
    confine_keeping(CapabilitySet::empty(), Some(rules), filter)
}

/// Confines the calling thread, which keeps only the capabilities in `kept`. Both Landlock and seccomp set
/// `no_new_privs`, so not even root regains the others by an exec.
fn confine_keeping(
    kept: CapabilitySet,
    rules: Option<RulesetCreated>,
    filter: &seccompiler::BpfProgram,
) -> Result<(), Error> {
    rustix::thread::set_capabilities(
        None,
        CapabilitySets {
            effective: kept,
            permitted: kept,
            inheritable: CapabilitySet::empty(),
        },
    )?;
    if let Some(rules) = rules {
        rules.restrict_self()?;
    }
    Ok(seccompiler::apply_filter(filter)?)
}
