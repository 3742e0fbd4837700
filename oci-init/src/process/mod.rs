//! Runs the workload, which is the container's main process, and the processes of `docker exec`, from the host's
//! request to the exit code. [`launch`] forks a process, [`child_setup`] and [`isolation`] run in the child, and
//! [`streams`] relays its input and output.

mod child_setup;
mod endpoint;
mod isolation;
mod launch;
pub mod namespaces;
mod orphans;
mod streams;

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, RwLock};
use std::time::Duration;

use bulkhead_protocol::{
    ExecRequest, Exit, Failure, Limits, ProcessName, Reply, TerminalSize, Workload,
};
use rustix::process::{Pid, WaitStatus};
use tokio_vsock::VsockStream;

use self::endpoint::Endpoint;
use self::launch::Role;
pub use self::namespaces::set_hostname;
use self::streams::Streams;
use crate::container::Container;
use crate::error::{Context, check};
use crate::{affinity, connection, lock, runtime};

/// How long a shutdown waits for the host to read the last output of processes that have ended.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

/// What other requests need of a process whose exit has not been reported yet.
struct Running {
    /// The process may already have been reaped. The guest has four million pids, so this one is not reused while the
    /// entry lingers.
    pid: Pid,
    terminal: Option<Arc<Endpoint>>,
    streams: Arc<Streams>,
}

/// One container's workload and execs.
#[derive(Default)]
pub struct Processes {
    /// Each process, from its start until its exit is about to be sent.
    running: Mutex<BTreeMap<ProcessName, Running>>,
    /// Is notified when a process has left `running` and its exit has been sent.
    finished: Condvar,
    /// The thread that forks and reaps a process holds this for reading, until it has let go of the container's mounts.
    parents: RwLock<()>,
    /// Whether the container is being released, so that no process may start.
    is_closed: AtomicBool,
}

/// Returns a process's exit status or, as a shell does, 128 plus the signal that ended it.
pub fn exit_code(status: WaitStatus) -> u8 {
    let code = status
        .exit_status()
        .or(status.terminating_signal().map(|signal| 128 + signal));
    code.and_then(|code| code.try_into().ok())
        .unwrap_or(u8::MAX)
}

/// Calls `kill`, for which a negative `target` is a process group.
fn send_signal(target: i32, signal: i32) -> Reply<()> {
    // SAFETY: `kill` takes no pointer.
    match check(unsafe { libc::kill(target, signal) }) {
        Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Err(Failure::not_running()),
        sent => sent.context("send the signal"),
    }
}

/// Signals a process, with its process group if it still leads one.
fn signal_group(pid: Pid, signal: i32) -> Reply<()> {
    send_signal(-pid.as_raw_pid(), signal).or_else(|_| send_signal(pid.as_raw_pid(), signal))
}

/// Serves a `Run` request, until the workload has ended.
pub async fn run(
    container: &Arc<Container>,
    host: VsockStream,
    mut workload: Box<Workload>,
) -> io::Result<()> {
    crate::mounts::step::add_secrets(&mut workload.process.environment);
    *lock(&container.tmpfs_paths) = workload.tmpfs.iter().map(|one| one.path.clone()).collect();
    let role = Role::Workload(workload);
    supervise(container, host, ProcessName::Workload, role, None).await
}

/// Serves an `Exec` request, until its process has ended.
pub async fn exec(
    container: &Arc<Container>,
    host: VsockStream,
    request: ExecRequest,
) -> io::Result<()> {
    let role = container.processes.workload_pid().and_then(|workload| {
        Ok(Role::Exec {
            process: Box::new(request.process),
            workload,
            pidfd: namespaces::open_workload(container)?,
        })
    });
    let name = ProcessName::Exec(request.id);
    match role {
        Ok(role) => supervise(container, host, name, role, request.timeout).await,
        Err(failure) => refuse(host, failure).await,
    }
}

/// Answers a request with `failure`, and closes its connection.
async fn refuse(mut host: VsockStream, failure: Failure) -> io::Result<()> {
    connection::send(&mut host, &Reply::<()>::Err(failure)).await
}

/// Starts a process and tells `host` whether that worked. It then relays the process's streams over that connection,
/// and ends by sending its exit code.
async fn supervise(
    container: &Arc<Container>,
    host: VsockStream,
    name: ProcessName,
    role: Role,
    timeout: Option<Duration>,
) -> io::Result<()> {
    let Container {
        processes, group, ..
    } = &**container;
    let is_workload = name == ProcessName::Workload;
    let kills_before = is_workload.then(|| group.out_of_memory_kills());
    let mut child = match launch::launch(container, role).await {
        Ok(child) => child,
        Err(failure) => return refuse(host, failure).await,
    };
    // Init stays on one CPU only to make the start quick, and the start is over.
    affinity::unpin();
    let streams = Streams::new(host, &mut child, &name);
    let entry = Running {
        pid: child.pid,
        terminal: child.terminal.clone(),
        streams: streams.clone(),
    };
    lock(&processes.running).insert(name.clone(), entry);
    container.has_run.fetch_or(is_workload, Ordering::SeqCst);
    // The process runs on, and its output must be read, even if the host has gone.
    let _ = streams.send(&Reply::Ok(())).await;

    let exit = streams::relay(&streams, &mut child, timeout).await;
    if is_workload && let Some(network) = container.present_network() {
        // The host may end the VM once it has the exit, which would lose what closed TCP sockets have yet to send.
        network.tables.wait_until_sent().await;
    }
    let out_of_memory = kills_before.is_some_and(|before| group.out_of_memory_kills() > before);
    // The host may answer the exit with the next run, which must find the name free.
    lock(&processes.running).remove(&name);
    let sent = match exit {
        Ok(exit) => {
            streams
                .send(&Exit {
                    out_of_memory,
                    ..exit
                })
                .await
        }
        Err(error) => Err(error),
    };
    processes.finished.notify_all();
    streams.stop_input();
    sent
}

/// Freezes the workload, and waits until its output has been sent. Output that a snapshot held would be delivered
/// twice: by this guest, and by the restored one.
pub async fn prepare_checkpoint(container: &Arc<Container>) -> Reply<()> {
    let frozen = container.clone();
    runtime::unblock(move || frozen.group.set_frozen(true)).await?;
    container.processes.workload_streams()?.flush().await;
    Ok(())
}

/// Continues a workload that was restored from a checkpoint: applies `limits`, moves its streams to the connection
/// `host`, and thaws it.
pub async fn resume(
    container: Arc<Container>,
    host: VsockStream,
    limits: Limits,
) -> io::Result<()> {
    let limited = container.clone();
    let limited = runtime::unblock(move || limited.group.set_limits(&limits)).await;
    match limited.and_then(|()| container.processes.workload_streams()) {
        Ok(streams) => streams.reconnect(host).await?,
        Err(failure) => return refuse(host, failure).await,
    }
    runtime::unblock(move || container.group.set_frozen(false))
        .await
        .map_err(io::Error::other)
}

impl Processes {
    fn of_workload<T>(&self, read: impl FnOnce(&Running) -> T) -> Reply<T> {
        let running = lock(&self.running);
        let workload = running.get(&ProcessName::Workload);
        workload.map(read).ok_or_else(Failure::not_running)
    }

    /// Returns the workload's id in init's PID namespace, or fails if it is not running.
    pub fn workload_pid(&self) -> Reply<Pid> {
        self.of_workload(|workload| workload.pid)
    }

    fn workload_streams(&self) -> Reply<Arc<Streams>> {
        self.of_workload(|workload| workload.streams.clone())
    }

    /// Sends the workload the signal with this number.
    pub fn signal_workload(&self, signal: i32) -> Reply<()> {
        send_signal(self.workload_pid()?.as_raw_pid(), signal)
    }

    /// Sends that signal to the process group of the exec with this id.
    pub fn signal_exec(&self, id: String, signal: i32) -> Reply<()> {
        let running = lock(&self.running);
        let exec = running.get(&ProcessName::Exec(id));
        signal_group(exec.ok_or_else(Failure::not_running)?.pid, signal)
    }

    /// Resizes a process's terminal. For a process without one it does nothing.
    pub fn resize(&self, name: &ProcessName, size: TerminalSize) -> Reply<()> {
        let terminal = match lock(&self.running).get(name) {
            Some(process) => process.terminal.clone(),
            None => return Err(Failure::not_running()),
        };
        match terminal {
            Some(terminal) => launch::set_terminal_size(&*terminal, size),
            None => Ok(()),
        }
    }

    /// Gives execs that died with the workload a moment to deliver their output. This blocks, so it must not be
    /// called on the async runtime.
    pub fn wait_for_streams(&self) {
        let running = lock(&self.running);
        // The container leaves next, whether or not the wait timed out.
        drop(
            (self.finished)
                .wait_timeout_while(running, DRAIN_TIMEOUT, |running| !running.is_empty()),
        );
    }

    fn check_open(&self) -> Reply<()> {
        if self.is_closed.load(Ordering::SeqCst) {
            return Err(Failure::not_running());
        }
        Ok(())
    }

    /// Lets no further process start, has `kill` end those that there are, and waits for their parents. This blocks.
    pub fn close(&self, kill: impl Fn() -> Reply<()>) -> Reply<()> {
        self.is_closed.store(true, Ordering::SeqCst);
        kill()?;
        // A workload that was starting has entered its group once this lock is free.
        drop(crate::container::STARTS.write());
        kill()?;
        drop(self.parents.write());
        Ok(())
    }
}
