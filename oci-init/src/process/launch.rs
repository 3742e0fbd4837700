//! Forks a process into the container, and learns whether it got as far as executing its program.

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

use super::{child_setup, exit_code};
use crate::error::{Context, check};

/// What a new process is to the container.
pub enum Role {
    /// The main process, which gets new namespaces.
    Workload(Box<Workload>),
    /// A process that joins the namespaces of the running workload.
    Exec { process: Process, workload: Pid },
}

impl Role {
    /// Returns the program to run and its credentials.
    pub fn process(&self) -> &Process {
        match self {
            Self::Workload(workload) => &workload.process,
            Self::Exec { process, .. } => process,
        }
    }
}

/// A process that has executed its program, with init's ends of its streams.
pub struct Child {
    /// The process's id in init's PID namespace.
    pub pid: Pid,
    /// The master side of the process's terminal, if it has one.
    pub terminal: Option<Arc<File>>,
    /// Where the process's input is written, if the host will send any.
    pub stdin: Option<Arc<File>>,
    /// Standard output and then standard error, or the terminal alone.
    pub outputs: Vec<Arc<File>>,
    /// A pipe that gives one byte, the exit code, once the process has been reaped.
    pub exit: PipeReader,
}

/// One end of the socket pair between init and a child that is being set up. The child sends init's ends of its
/// streams. Then it either sends a failure, or executes its program, which closes the socket.
pub struct SetupSocket(UnixStream);

impl SetupSocket {
    /// Passes init its ends of the child's streams.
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

    /// Waits until the child has executed its program or failed, and returns its streams or its failure.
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
        let mut streams = Vec::new();
        let mut failure = Vec::new();
        match control.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(passed)) => {
                streams.extend(passed.map(File::from).map(Arc::new));
            }
            _ if received.bytes == 0 => {
                return Err(Failure::other("the process was killed while it started"));
            }
            // The child failed before it had streams, so this byte is the start of its message.
            _ => failure.extend(first),
        }
        self.0.read_to_end(&mut failure)?;
        if failure.is_empty() {
            Ok(streams)
        } else {
            Err(frame::receive(&failure[..])?)
        }
    }
}

/// Resizes a terminal, which sends `SIGWINCH` to its foreground processes.
pub fn set_terminal_size(terminal: impl AsFd, size: TerminalSize) -> Reply<()> {
    let size = Winsize {
        ws_row: size.rows,
        ws_col: size.columns,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    tcsetwinsize(terminal, size).context("resize the terminal")
}

/// Starts a process, and returns once it has executed its program.
pub fn launch(role: Role) -> Reply<Child> {
    let has_terminal = role.process().terminal.is_some();
    let has_stdin = role.process().stdin;
    let (ours, theirs) = UnixStream::pair()?;
    let (exit, mut exit_writer) = io::pipe()?;
    let (forked, fork_result) = mpsc::channel();
    // A thread that has changed its PID namespace can start no other, so this one only forks and reaps. It reaps at
    // once whatever happens to the streams, because a namespace cannot end while it has a zombie.
    thread::Builder::new().spawn(move || {
        let pid = fork(&role, SetupSocket(theirs));
        // Neither send can matter if it fails: the receiver has then given up on the process.
        let _ = forked.send(pid.clone());
        if let Ok(pid) = pid
            && let Ok(Some((_, status))) = waitpid(Some(pid), WaitOptions::empty())
        {
            let _ = exit_writer.write_all(&[exit_code(status)]);
        }
    })?;
    let pid = fork_result.recv().map_err(Failure::other)??;
    let mut outputs = SetupSocket(ours).receive()?;
    // The first stream takes the input. A terminal is the output too.
    let input = if has_terminal {
        outputs[0].clone()
    } else {
        outputs.remove(0)
    };
    Ok(Child {
        pid,
        terminal: has_terminal.then(|| input.clone()),
        stdin: has_stdin.then_some(input),
        outputs,
        exit,
    })
}

/// Forks the child into the container's PID namespace. The calling thread's later children would be born there too.
fn fork(role: &Role, socket: SetupSocket) -> Reply<Pid> {
    match role {
        Role::Workload(_) => {
            // SAFETY: the descriptor table is not unshared.
            unsafe { unshare_unsafe(UnshareFlags::NEWPID) }.context("make a PID namespace")?
        }
        Role::Exec { workload, .. } => {
            enter_namespaces(*workload, ThreadNameSpaceType::PROCESS_ID)?
        }
    }
    // SAFETY: glibc keeps its allocator usable after `fork`, and the child takes no other lock that a thread may hold.
    let pid = unsafe { libc::fork() };
    check(pid).context("fork")?;
    if let Some(pid) = Pid::from_raw(pid) {
        return Ok(pid);
    }
    close_all_but(&socket);
    let Err(failure) = child_setup::run(role, &socket);
    // This fails only if init has stopped listening, and then it has a failure of its own to report.
    let _ = frame::send(&socket.0, &failure);
    // SAFETY: ends the child without running the parent's exit handlers.
    unsafe { libc::_exit(1) }
}

/// Moves the calling thread into these namespaces of the process `of`.
pub fn enter_namespaces(of: Pid, kinds: ThreadNameSpaceType) -> Reply<()> {
    pidfd_open(of, PidfdFlags::empty())
        .and_then(|process| move_into_thread_name_spaces(process.as_fd(), kinds))
        .map_err(|_| Failure::not_running())
}

/// Closes every descriptor but the standard streams and `socket`. Until it executes its program, the child would hold
/// other processes' pipes open, and it may be frozen before that.
fn close_all_but(socket: &SetupSocket) {
    let kept = socket.0.as_raw_fd();
    // SAFETY: the owners of these descriptors are in frames and threads that this child never returns to.
    unsafe {
        libc::syscall(libc::SYS_close_range, 3, kept - 1, 0);
        libc::syscall(libc::SYS_close_range, kept + 1, u32::MAX, 0);
    }
}
