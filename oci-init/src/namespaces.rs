//! Chooses a workload's namespaces: new ones, the guest's, or those of another container.

use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Mutex;

use bulkhead_protocol::{Failure, IpcMode, Namespaces, PidMode, Reply, Workload};
use rustix::mount::{MountFlags, UnmountFlags, unmount};
use rustix::process::{PidfdFlags, pidfd_open};
use rustix::thread::{
    ThreadNameSpaceType, UnshareFlags, move_into_thread_name_spaces, unshare_unsafe,
};

use crate::container::Container;
use crate::error::Context;
use crate::process::orphans;
use crate::{cgroup, kernel, lock, runtime};

/// Where init's tree has a container's `/dev/shm`, if others may join it.
const SHARED_MEMORY: &str = "/container/shm";
/// The `/dev/shm` of all containers with `--ipc host`.
const GUEST_SHARED_MEMORY: &str = "/shm";

/// Returns a handle on the container's running workload, through which its namespaces can be entered.
pub fn open_workload(container: &Container) -> Reply<OwnedFd> {
    pidfd_open(container.processes.workload_pid()?, PidfdFlags::empty())
        .map_err(|_| Failure::not_running())
}

/// Moves the calling thread into these namespaces of `process`.
pub fn enter(process: &OwnedFd, kinds: ThreadNameSpaceType) -> Reply<()> {
    move_into_thread_name_spaces(process.as_fd(), kinds).map_err(|_| Failure::not_running())
}

/// Changes the host name of the container's running workload.
pub fn set_hostname(container: &Container, name: &str) -> Reply<()> {
    let workload = open_workload(container)?;
    runtime::on_own_thread(|| {
        enter(
            &workload,
            ThreadNameSpaceType::HOST_NAME_AND_NIS_DOMAIN_NAME,
        )?;
        rustix::system::sethostname(name.as_bytes()).context("set the host name")
    })
}

/// Puts the thread that is about to fork `workload` into the namespaces that it shares. The thread can start no other
/// afterwards.
pub fn enter_shared(container: &Container, workload: &Workload) -> Reply<()> {
    let wanted = &workload.namespaces;
    if let Some(id) = &wanted.network {
        container.join_network_of(&*Container::find_running(id)?)?;
    }
    container.network()?.enter()?;
    prepare_shared_memory(container, workload)?;
    if let IpcMode::Container(id) = &wanted.ipc {
        let owner = open_workload(&*Container::find_running(id)?)?;
        enter(&owner, ThreadNameSpaceType::INTER_PROCESS_COMMUNICATION)?;
    }
    if wanted.has_guest_cgroups {
        cgroup::enter_guard_namespace()?;
    }
    match &wanted.pid {
        PidMode::Private => {
            // SAFETY: the descriptor table is not unshared.
            unsafe { unshare_unsafe(UnshareFlags::NEWPID) }.context("make a PID namespace")
        }
        PidMode::Guest => {
            orphans::start_reaper();
            Ok(())
        }
        PidMode::Container(id) => {
            let owner = open_workload(&*Container::find_running(id)?)?;
            enter(&owner, ThreadNameSpaceType::PROCESS_ID)
        }
    }
}

/// Returns the namespaces that the forked workload has yet to make for itself.
pub fn private(wanted: &Namespaces) -> UnshareFlags {
    let mut kinds = UnshareFlags::NEWNS;
    let shares_ipc = matches!(wanted.ipc, IpcMode::Guest | IpcMode::Container(_));
    kinds.set(UnshareFlags::NEWIPC, !shares_ipc);
    kinds.set(UnshareFlags::NEWUTS, !wanted.has_guest_uts);
    kinds.set(UnshareFlags::NEWCGROUP, !wanted.has_guest_cgroups);
    kinds
}

/// Mounts a new `/dev/shm` of `size` bytes at `path`.
pub fn mount_shared_memory(path: &str, size: u64) -> Reply<()> {
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    kernel::mount(
        "shm",
        path,
        "tmpfs",
        flags,
        &format!("mode=1777,size={size}"),
    )
}

/// Returns where init's tree has the container's `/dev/shm`, if that is not the workload's alone.
pub fn shared_memory_path(container: &Container, mode: &IpcMode) -> Option<String> {
    match mode {
        IpcMode::Private | IpcMode::NoSharedMemory => None,
        _ => Some(container.path(SHARED_MEMORY)),
    }
}

/// Puts the file system for this run at [`shared_memory_path`].
fn prepare_shared_memory(container: &Container, workload: &Workload) -> Reply<()> {
    let mode = &workload.namespaces.ipc;
    let Some(path) = shared_memory_path(container, mode) else {
        return Ok(());
    };
    // This fails at the first run, which finds nothing there.
    let _ = unmount(&path, UnmountFlags::DETACH);
    let source = match mode {
        IpcMode::Container(id) => Container::find_running(id)?.path(SHARED_MEMORY),
        IpcMode::Guest => {
            static MOUNTING: Mutex<()> = Mutex::new(());
            let _mounting = lock(&MOUNTING);
            if !Path::new(GUEST_SHARED_MEMORY).exists() {
                mount_shared_memory(GUEST_SHARED_MEMORY, workload.shared_memory_size)?;
            }
            GUEST_SHARED_MEMORY.to_owned()
        }
        _ => return mount_shared_memory(&path, workload.shared_memory_size),
    };
    fs::create_dir_all(&path)
        .and_then(|()| Ok(rustix::mount::mount_bind(source, &path)?))
        .context("share /dev/shm")
}
