//! QEMU's process, which is a child of the runner in a jail of its own.

use std::io::{self, PipeReader};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use anyhow::Context;
use rustix::io::{Errno, FdFlags, fcntl_setfd, retry_on_intr};
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, pidfd_open, pidfd_send_signal,
    set_parent_process_death_signal, waitid,
};

use super::command::{Invocation, Start};
use crate::machine::{Console, Termination};
use crate::{jail, lock};

/// A QEMU that has been started, and that no thread watches yet.
pub struct Spawned {
    child: Child,
    pidfd: OwnedFd,
    /// Carries both the guest's console and QEMU's own errors.
    console: PipeReader,
}

/// A running QEMU.
pub struct Process {
    pidfd: OwnedFd,
    /// The thread that reads the console, and ends once it has reaped QEMU.
    reaper: Mutex<Option<JoinHandle<()>>>,
}

/// Starts QEMU. The runner must have no other thread yet.
pub fn spawn(invocation: &Invocation) -> anyhow::Result<Spawned> {
    let (mut command, inherited) = invocation.command();
    let (console, console_writer) = io::pipe()?;
    let program = invocation.qemu.program.clone();
    let kernel = match &invocation.start {
        Start::Boot { kernel, .. } => Some(kernel.try_clone()?),
        Start::Restore => None,
    };
    command
        .stdin(Stdio::null())
        .stdout(console_writer.try_clone()?)
        .stderr(console_writer);
    // SAFETY: the runner has one thread, so the child may do anything, and the inherited descriptors are still open.
    unsafe {
        command.pre_exec(move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            for descriptor in &inherited {
                fcntl_setfd(BorrowedFd::borrow_raw(*descriptor), FdFlags::empty())?;
            }
            jail::confine_emulator(&program, kernel.as_ref()).map_err(io::Error::other)
        });
    }
    let child = command
        .spawn()
        .with_context(|| format!("start {}", invocation.qemu.program.display()))?;
    let pidfd = pidfd_open(Pid::from_child(&child), PidfdFlags::empty()).context("watch QEMU")?;
    Ok(Spawned {
        child,
        pidfd,
        console,
    })
}

impl Spawned {
    /// Starts the thread that reads the console, and reports QEMU's end to `termination`.
    pub fn watch(self, termination: Arc<Termination>) -> io::Result<Process> {
        let reaper = crate::spawn("console", move || {
            wait_for_exit(self.child, self.console, &termination)
        })?;
        Ok(Process {
            pidfd: self.pidfd,
            reaper: Mutex::new(Some(reaper)),
        })
    }
}

impl Process {
    fn signal(&self, signal: Signal) {
        match pidfd_send_signal(&self.pidfd, signal) {
            // A QEMU that has already ended runs no guest code either.
            Ok(()) | Err(Errno::SRCH) => {}
            Err(error) => tracing::warn!("send QEMU {signal:?}: {error}"),
        }
    }

    /// Stops or continues the whole process, which works even on a QEMU that has been taken over.
    pub fn set_paused(&self, paused: bool) {
        self.signal(if paused { Signal::STOP } else { Signal::CONT });
    }

    /// Returns once every thread of a process that has been paused has stopped, or the process has ended.
    pub fn wait_until_stopped(&self) -> io::Result<()> {
        let options = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        retry_on_intr(|| waitid(WaitId::PidFd(self.pidfd.as_fd()), options))?;
        Ok(())
    }

    /// Returns once the process is gone.
    pub fn kill(&self) {
        self.signal(Signal::KILL);
        // The lock is held during the join, so that a second caller also waits for QEMU to be gone.
        let mut reaper = lock(&self.reaper);
        if let Some(thread) = reaper.take() {
            // This fails only after a panic, which ends the runner first.
            let _ = thread.join();
        }
    }
}

/// Reads the console to its end, and only then reports why QEMU exited, so that the report has the last lines.
fn wait_for_exit(mut child: Child, mut console: PipeReader, termination: &Arc<Termination>) {
    if let Err(error) = io::copy(&mut console, &mut Console(termination.clone())) {
        tracing::warn!("read the guest's console: {error}");
    }
    match child.wait() {
        // With `-no-reboot`, a triple fault makes QEMU exit normally.
        Ok(status) if status.success() => termination.report("the guest panicked or reset"),
        Ok(status) => termination.report(format!("QEMU ended with {status}")),
        Err(error) => termination.report(format!("QEMU was lost: {error}")),
    }
}
