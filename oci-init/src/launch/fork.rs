//! Forks a process into the container, and learns whether it got as far as executing its program.

use std::fs::File;
use std::io::{IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;

use bulkhead_protocol::{Failure, PidMode, Process, Reply, Workload, frame};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use rustix::process::{Pid, WaitOptions, waitpid};
use rustix::thread::ThreadNameSpaceType;
use tokio::sync::oneshot;

use super::child_setup;
use crate::container::Container;
use crate::error::{self, Context, check};
use crate::namespaces;
use crate::process::orphans::{self, Forking};
use crate::process::{Child, STARTS, exit_code};

/// What a new process is to the container.
pub enum Role {
    /// The main process, which gets new namespaces.
    Workload(Box<Workload>),
    /// A process that joins the namespaces of the running workload.
    Exec {
        process: Box<Process>,
        workload: Pid,
        /// The same workload, by which its namespaces are entered.
        pidfd: OwnedFd,
    },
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
    fn receive(mut self) -> Reply<Vec<File>> {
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
                streams.extend(passed.map(File::from));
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

/// Starts a process, and returns once it has executed its program.
pub async fn launch(container: &Arc<Container>, role: Role) -> Reply<Child> {
    let role = Arc::new(role);
    let (started_sender, started) = oneshot::channel();
    let (exit_sender, exit) = oneshot::channel();
    let (reported_sender, reported) = oneshot::channel();
    let parent = ParentThread {
        container: container.clone(),
        role: role.clone(),
        started: started_sender,
        exit: exit_sender,
        reported,
    };
    thread::Builder::new().spawn(|| parent.run())?;
    let Started { pid, streams } = started.await.map_err(Failure::other)??;
    let mut child = Child {
        pid,
        terminal: None,
        stdin: None,
        outputs: Vec::new(),
        exit,
        _reported: reported_sender,
    };
    if let Err(failure) = child
        .adopt_streams(streams, role.process())
        .context("watch the streams")
    {
        child.kill();
        return Err(failure);
    }
    Ok(child)
}

/// A process that has executed its program, as its [`ParentThread`] hands it over.
struct Started {
    pid: Pid,
    streams: Vec<File>,
}

/// The thread that forks one process and reaps it.
///
/// It can do nothing else, because a thread that has changed its PID namespace can start no other thread. It must live
/// as long as the process, which may have asked for a signal on its parent's death. It reaps at once whatever happens
/// to the streams, because a PID namespace cannot end while it has a zombie.
struct ParentThread {
    container: Arc<Container>,
    role: Arc<Role>,
    started: oneshot::Sender<Reply<Started>>,
    exit: oneshot::Sender<u8>,
    /// Is closed once the exit has been reported to the host.
    reported: oneshot::Receiver<()>,
}

impl ParentThread {
    /// No send here can matter if it fails: the receiver has then given up on the process.
    fn run(self) {
        let container = &*self.container;
        let workload = match &*self.role {
            Role::Workload(workload) => Some(workload),
            Role::Exec { .. } => None,
        };
        let _parent = container.processes.parents.read();
        let starting = workload.map(|_| STARTS.read());
        let (pid, socket) = match fork(container, &self.role) {
            Ok(forked) => forked,
            Err(failure) => {
                let _ = self.started.send(Err(failure));
                return;
            }
        };
        let streams = socket.receive();
        drop(starting);
        // This keeps the mount namespace alive until the exit is reported. The namespace's last process would
        // otherwise undo all its mounts before it could be reaped, with the client waiting.
        let _mount_namespace = workload.map(|_| File::open(format!("/proc/{pid}/ns/mnt")));
        let _ = self
            .started
            .send(streams.map(|streams| Started { pid, streams }));
        let reaped = waitpid(Some(pid), WaitOptions::empty());
        orphans::forget(pid);
        // The end of a namespace's PID 1 kills the rest. A workload that is no PID 1 has only its group.
        if workload.is_some_and(|workload| workload.namespaces.pid != PidMode::Private) {
            error::log_if_failed(container.group.kill());
        }
        if let Ok(Some((_, status))) = reaped {
            let _ = self.exit.send(exit_code(status));
            // This returns when the sender is dropped, and never with a value.
            let _ = self.reported.blocking_recv();
        }
    }
}

/// Forks the child into the container's PID namespace, where the calling thread's later children would be born too.
/// Returns its pid and init's end of its setup socket. For the workload, this first sets the container's limits.
fn fork(container: &Container, role: &Role) -> Reply<(Pid, SetupSocket)> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut kept = vec![theirs.as_raw_fd()];
    container.processes.check_open()?;
    match role {
        Role::Workload(workload) => {
            container.group.prepare_run(workload)?;
            container.set_limits(&workload.limits)?;
            namespaces::enter_shared(container, workload)?;
        }
        Role::Exec { pidfd, .. } => {
            kept.push(pidfd.as_raw_fd());
            namespaces::enter(pidfd, ThreadNameSpaceType::PROCESS_ID)?;
        }
    }
    let forking = Forking::begin();
    // SAFETY: glibc keeps its allocator usable after `fork`, and the child takes no other lock that a thread may hold.
    let pid = unsafe { libc::fork() };
    check(pid).context("fork")?;
    if let Some(pid) = Pid::from_raw(pid) {
        forking.end(pid);
        return Ok((pid, SetupSocket(ours)));
    }
    let socket = SetupSocket(theirs);
    close_all_but(kept);
    let Err(failure) = child_setup::run(container, role, &socket);
    // This fails only if init has stopped listening, and then it has a failure of its own to report.
    let _ = frame::send(&socket.0, &failure);
    // SAFETY: ends the child without running the parent's exit handlers.
    unsafe { libc::_exit(1) }
}

/// Closes every descriptor but the standard streams and `kept`. Until it executes its program, the child would hold
/// other processes' pipes open, and it may be frozen before that.
fn close_all_but(mut kept: Vec<RawFd>) {
    kept.sort_unstable();
    let mut first = libc::STDERR_FILENO + 1;
    for end in kept.into_iter().chain([RawFd::MAX]) {
        // SAFETY: the owners of these descriptors are in frames and threads that this child never returns to.
        unsafe { libc::syscall(libc::SYS_close_range, first, end - 1, 0) };
        first = end.saturating_add(1);
    }
}
