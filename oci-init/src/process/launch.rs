//! Forks a process into the container, and learns whether it got as far as its program.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, PipeReader, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::thread;

use bulkhead_protocol::{Failure, Process, Reply, TerminalSize, Workload, frame};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use rustix::process::{Pid, PidfdFlags, WaitOptions, pidfd_open, waitpid};
use rustix::termios::{Winsize, tcsetwinsize};
use rustix::thread::{
    ThreadNameSpaceType, UnshareFlags, move_into_thread_name_spaces, unshare_unsafe,
};

use super::{become_process, exit_code};
use crate::error::{Context, check};

pub enum Role {
    Workload(Box<Workload>),
    Exec { process: Process, beside: Pid },
}

impl Role {
    pub fn process(&self) -> &Process {
        match self {
            Self::Workload(workload) => &workload.process,
            Self::Exec { process, .. } => process,
        }
    }
}

pub struct Child {
    pub pid: Pid,
    pub terminal: Option<Arc<File>>,
    pub stdin: Option<Arc<File>>,
    /// Standard output and then standard error, or the terminal alone.
    pub outputs: Vec<Arc<File>>,
    /// Gives one byte, the exit code, once the process is reaped.
    pub exit: PipeReader,
}

/// The child's line to init. It sends init's ends of its streams, then a failure or, by closing on exec, nothing.
pub struct Report(UnixStream);

impl Report {
    pub fn send_streams(&self, streams: &[OwnedFd]) -> Reply<()> {
        let borrowed: Vec<_> = streams.iter().map(AsFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&borrowed));
        sendmsg(
            &self.0,
            &[IoSlice::new(&[0])],
            &mut control,
            SendFlags::empty(),
        )
        .map(drop)
        .context("pass the streams")
    }

    fn receive(mut self) -> Reply<Vec<Arc<File>>> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut first = [0];
        let received = recvmsg(
            &self.0,
            &mut [IoSliceMut::new(&mut first)],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )
        .context("hear from the new process")?;
        let (streams, mut failure) = match control.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(streams)) => {
                (streams.map(File::from).map(Arc::new).collect(), Vec::new())
            }
            _ if received.bytes == 0 => {
                return Err(Failure::other("the process was killed while it started"));
            }
            _ => (Vec::new(), first.to_vec()),
        };
        self.0.read_to_end(&mut failure)?;
        if failure.is_empty() {
            Ok(streams)
        } else {
            Err(frame::receive(&failure[..])?)
        }
    }
}

pub fn set_terminal_size(terminal: impl AsFd, size: TerminalSize) -> Reply<()> {
    let size = Winsize {
        ws_row: size.rows,
        ws_col: size.columns,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    tcsetwinsize(terminal, size).context("resize the terminal")
}

pub fn launch(role: Role) -> Reply<Child> {
    let (has_terminal, has_stdin) = (role.process().terminal.is_some(), role.process().stdin);
    let (ours, theirs) = UnixStream::pair()?;
    let (exit, mut exit_writer) = io::pipe()?;
    let (forked, fork_result) = mpsc::channel();
    // A thread that has changed its PID namespace can start no other, so this one only forks and reaps. It reaps at
    // once whatever happens to the streams, because a namespace cannot end while it has a zombie.
    thread::Builder::new().spawn(move || {
        let pid = fork(&role, Report(theirs));
        let _ = forked.send(pid.clone());
        if let Ok(Ok(Some((_, status)))) = pid.map(|pid| waitpid(Some(pid), WaitOptions::empty())) {
            let _ = exit_writer.write_all(&[exit_code(status)]);
        }
    })?;
    let pid = fork_result.recv().map_err(Failure::other)??;
    let mut outputs = Report(ours).receive()?;
    let first = if has_terminal {
        outputs[0].clone()
    } else {
        outputs.remove(0)
    };
    Ok(Child {
        pid,
        terminal: has_terminal.then(|| first.clone()),
        stdin: has_stdin.then_some(first),
        outputs,
        exit,
    })
}

fn fork(role: &Role, report: Report) -> Reply<Pid> {
    match role {
        Role::Workload(_) => {
            // SAFETY: the descriptor table is not unshared.
            unsafe { unshare_unsafe(UnshareFlags::NEWPID) }.context("make a PID namespace")?
        }
        Role::Exec { beside, .. } => enter_namespaces(*beside, ThreadNameSpaceType::PROCESS_ID)?,
    }
    // SAFETY: glibc keeps its allocator usable after `fork`, and the child takes no other lock that a thread may hold.
    let pid = unsafe { libc::fork() };
    check(pid).context("fork")?;
    if let Some(pid) = Pid::from_raw(pid) {
        return Ok(pid);
    }
    close_all_but(&report);
    let Err(failure) = become_process::run(role, &report);
    let _ = frame::send(&report.0, &failure);
    // SAFETY: ends the child without running the parent's exit handlers.
    unsafe { libc::_exit(1) }
}

pub fn enter_namespaces(of: Pid, kinds: ThreadNameSpaceType) -> Reply<()> {
    pidfd_open(of, PidfdFlags::empty())
        .and_then(|process| move_into_thread_name_spaces(process.as_fd(), kinds))
        .map_err(|_| Failure::not_running())
}

/// Until it execs, the child would hold other processes' pipes open, and it may be frozen before that.
fn close_all_but(report: &Report) {
    let kept = report.0.as_raw_fd();
    // SAFETY: the owners of these descriptors are in frames and threads that this child never returns to.
    unsafe {
        libc::syscall(libc::SYS_close_range, 3, kept - 1, 0);
        libc::syscall(libc::SYS_close_range, kept + 1, u32::MAX, 0);
    }
}
