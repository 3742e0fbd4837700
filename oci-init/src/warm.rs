//! Readies a guest that waits for a container, or one that is saved or restored.

use std::fs::{self, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;

use bulkhead_protocol::warm::{Rehearsal, STAND_IN, Warming};
use bulkhead_protocol::{Interfaces, Preparation, Reply, frame};
use rustix::mount::MountFlags;
use rustix::process::{Pid, WaitOptions, waitpid};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use socket2::{Domain, Socket, Type};

use crate::disks::{self, IMAGE_TREE};
use crate::error::{Context, check};
use crate::{balloon, boot, cgroup, network, process, root, server};

const DRIVES: [&str; 2] = ["/dev/vda", "/dev/vdb"];

pub fn handle(host: &Arc<Socket>, warming: Warming) -> io::Result<()> {
    let reply = match warming {
        Warming::Rehearse(rehearsal) => rehearse(*rehearsal),
        Warming::BecomeTemplate => balloon::detach(),
        Warming::Suspend => process::suspend(),
        Warming::Wake(preparation) => wake(&preparation),
        Warming::Resume(limits) => return process::resume(host, &limits),
    };
    frame::send(&**host, &reply)
}

fn wake(preparation: &Preparation) -> Reply<()> {
    boot::set_clock(preparation.time)?;
    boot::add_entropy(preparation.entropy)?;
    root::write_etc_files(&preparation.files)
}

/// An emulator translates code when it first meets it, and a kernel fills its caches on first use. A child does the
/// work, so that its mounts and its changes to our own state end with it.
fn rehearse(rehearsal: Rehearsal) -> Reply<()> {
    let (outcome, report) = io::pipe()?;
    // SAFETY: glibc keeps its allocator usable after `fork`, and no other request is under way to hold a lock.
    let pid = unsafe { libc::fork() };
    check(pid).context("fork")?;
    let Some(child) = Pid::from_raw(pid) else {
        let _ = frame::send(report, &play(rehearsal));
        // SAFETY: ends the child without running the parent's exit handlers.
        unsafe { libc::_exit(0) }
    };
    drop(report);
    frame::receive::<Reply<()>>(outcome)??;
    waitpid(Some(child), WaitOptions::empty()).context("end the rehearsal")?;
    // This fails while anything has the drive mounted, and the host is about to change its disk.
    for drive in DRIVES {
        OpenOptions::new()
            .read(true)
            .custom_flags(libc::O_EXCL)
            .open(drive)
            .context(format_args!("release {drive}"))?;
    }
    cgroup::renew()
}

fn play(rehearsal: Rehearsal) -> Reply<()> {
    // SAFETY: the descriptor table is not unshared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.context("make a mount namespace")?;
    for directory in ["/disks", "/container"] {
        boot::mount("tmpfs", directory, "tmpfs", MountFlags::empty(), "")?;
    }
    make_image()?;
    server::prepare(&rehearsal.preparation)?;
    let files = rehearsal.network.files.clone();
    network::configure(rehearsal.network)?;
    let (ours, _unread) = Socket::pair(Domain::UNIX, Type::STREAM, None)?;
    process::run(&Arc::new(ours), Box::new(rehearsal.workload))?;
    network::configure(Interfaces {
        interfaces: Vec::new(),
        files,
    })
}

fn make_image() -> Reply<()> {
    disks::with_image(|| {
        fs::create_dir(format!("{IMAGE_TREE}/sbin"))
            .and_then(|()| fs::copy("/init", format!("{IMAGE_TREE}{STAND_IN}")))
            .map(drop)
            .context("write the rehearsal's image")
    })
}
