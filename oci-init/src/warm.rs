//! Readies a guest that waits in the pool, or that has been restored from a checkpoint.
//!
//! A *rehearsal* is a trial start of a container on empty disks, which is then undone. An emulator translates code when
//! it first meets it, and a kernel fills its caches on first use, so the real start is faster afterwards.

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_protocol::warm::{REHEARSAL_PROGRAM, Rehearsal};
use bulkhead_protocol::{Interfaces, Preparation, Reply, frame};
use rustix::mount::MountFlags;
use rustix::process::{Pid, WaitOptions, waitpid};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use tokio_vsock::VsockStream;

use crate::container::{Container, etc_directory};
use crate::disks::{self, IMAGE_TREE};
use crate::error::{Context, check};
use crate::{balloon, cgroup, clock, kernel, launch, lock, namespaces, prepare, root, runtime};

/// Readies the guest to be saved as a template. Work that the kernel still has queued would be done again by every
/// clone, so this waits for it to dismantle a rehearsal's control group. No event tells of that.
pub fn become_template() -> Reply<()> {
    const POLL_INTERVAL: Duration = Duration::from_millis(10);
    const MAX_POLLS: usize = 20;
    balloon::detach()?;
    for _ in (0..MAX_POLLS).take_while(|_| cgroup::has_dying_groups()) {
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok(())
}

/// Replaces what a restored guest has kept from the time of its checkpoint.
pub fn finish_restore(container: &Container, preparation: &Preparation) -> Reply<()> {
    clock::advance_to(preparation.time)?;
    kernel::add_entropy(preparation.entropy)?;
    let files = &preparation.files;
    let saved_id = std::mem::replace(&mut *lock(&container.id), files.container_id.clone());
    if saved_id != files.container_id {
        fs::rename(etc_directory(&saved_id), etc_directory(&files.container_id))
            .context("rename the files for /etc")?;
        namespaces::set_hostname(container, files.hostname.trim_end())?;
    }
    root::write_etc_files(container, files)
}

/// Runs a rehearsal. A forked child does the work, so that its mounts and its changes to init's own state end with it.
pub fn rehearse(container: &Arc<Container>, rehearsal: Rehearsal) -> Reply<()> {
    let (result_reader, result_writer) = io::pipe()?;
    // SAFETY: glibc keeps its allocator usable after `fork`, and no other request is under way to hold a lock.
    let pid = unsafe { libc::fork() };
    check(pid).context("fork")?;
    let Some(child) = Pid::from_raw(pid) else {
        // If this fails, the parent finds the pipe closed, and fails the request.
        let _ = frame::send(result_writer, &start_trial_container(container, rehearsal));
        // SAFETY: ends the child without running the parent's exit handlers.
        unsafe { libc::_exit(0) }
    };
    drop(result_writer);
    frame::receive::<Reply<()>>(result_reader)??;
    waitpid(Some(child), WaitOptions::empty()).context("end the rehearsal")?;
    disks::check_unmounted()?;
    container.group.recreate()
}

/// Does what the requests of a real start would do, and waits for the workload to exit.
fn start_trial_container(container: &Arc<Container>, rehearsal: Rehearsal) -> Reply<()> {
    // SAFETY: the descriptor table is not unshared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.context("make a mount namespace")?;
    container.mount_directories()?;
    kernel::mount("tmpfs", "/var", "tmpfs", MountFlags::empty(), "")?;
    make_image()?;
    prepare::mount_root(container, &rehearsal.preparation)?;
    let files = rehearsal.network.files.clone();
    prepare::set_network(container, &rehearsal.network)?;
    // A unix socket stands in for the host. `VsockStream` only reads and writes it, so the same code runs as for a
    // real start. The runtime is a new one, since the parent's shares its epoll instance with this process.
    let (ours, _unread) = UnixStream::pair()?;
    runtime::block_on(async {
        let host = VsockStream::from(OwnedFd::from(ours));
        Ok(launch::run(container, host, Box::new(rehearsal.workload)).await?)
    })?;
    let interfaces = Vec::new();
    prepare::set_network(container, &Interfaces { interfaces, files })
}

/// Writes an image whose only file is a copy of init.
fn make_image() -> Reply<()> {
    disks::with_image(|| {
        fs::create_dir(format!("{IMAGE_TREE}/sbin"))
            .and_then(|()| fs::copy("/init", format!("{IMAGE_TREE}{REHEARSAL_PROGRAM}")))
            .map(drop)
            .context("write the rehearsal's image")
    })
}
