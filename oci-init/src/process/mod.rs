//! Runs the workload, which is the container's main process, and the processes of `docker exec`, from the host's
//! request to the exit code. [`launch`] forks a process, [`child_setup`] and [`isolation`] run in the child, and
//! [`streams`] relays its input and output.

mod child_setup;
mod endpoint;
mod isolation;
mod launch;
mod streams;

use std::collections::BTreeMap;

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bulkhead_protocol::{
    ExecRequest, Exit, Failure, Limits, ProcessName, Reply, TerminalSize, Workload,
};
use rustix::process::{Pid, WaitStatus};
use tokio_vsock::VsockStream;

use self::endpoint::Endpoint;
use self::launch::Role;
use self::streams::Streams;
use crate::error::{Context, check};
use crate::{affinity, cgroup, connection, network, runtime};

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

/// The workload and the execs, from their start until their exit is about to be sent.
static RUNNING: Mutex<BTreeMap<ProcessName, Running>> = Mutex::new(BTreeMap::new());
/// Is notified when a process has left [`RUNNING`] and its exit has been sent.
static PROCESS_FINISHED: Condvar = Condvar::new();
/// Whether the container's workload has ever started in this VM.
pub static HAS_RUN: AtomicBool = AtomicBool::new(false);

fn running() -> MutexGuard<'static, BTreeMap<ProcessName, Running>> {
    RUNNING.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns a process's exit status or, as a shell does, 128 plus the signal that ended it.
pub fn exit_code(status: WaitStatus) -> u8 {
    let code = status
        .exit_status()
        .or(status.terminating_signal().map(|signal| 128 + signal));
    code.and_then(|code| code.try_into().ok())
        .unwrap_or(u8::MAX)
}

/// Serves a `Run` request, until the workload has ended.
pub async fn run(host: VsockStream, mut workload: Box<Workload>) -> io::Result<()> {
    crate::mounts::step::add_secrets(&mut workload.process.environment);
    supervise(host, ProcessName::Workload, Role::Workload(workload), None).await
}

/// Serves an `Exec` request, until its process has ended.
pub async fn exec(host: VsockStream, request: ExecRequest) -> io::Result<()> {
    let role = match workload_pid() {
        Ok(workload) => Role::Exec {
            process: request.process,
            workload,
        },
        Err(failure) => return refuse(host, failure).await,
    };
    supervise(host, ProcessName::Exec(request.id), role, request.timeout).await
}

/// Answers a request with `failure`, and closes its connection.
async fn refuse(mut host: VsockStream, failure: Failure) -> io::Result<()> {
    connection::send(&mut host, &Reply::<()>::Err(failure)).await
}

/// Starts a process and tells `host` whether that worked. It then relays the process's streams over that connection,
/// and ends by sending its exit code.
async fn supervise(
    host: VsockStream,
    name: ProcessName,
    role: Role,
    timeout: Option<Duration>,
) -> io::Result<()> {
    let is_workload = name == ProcessName::Workload;
    let kills_before = is_workload.then(cgroup::out_of_memory_kills);
    let mut child = match launch::launch(role).await {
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
    running().insert(name.clone(), entry);
    HAS_RUN.fetch_or(is_workload, Ordering::SeqCst);
    // The process runs on, and its output must be read, even if the host has gone.
    let _ = streams.send(&Reply::Ok(())).await;

    let exit = streams::relay(&streams, &mut child, timeout).await;
    if is_workload {
        // The host may end the VM once it has the exit, which would lose what closed TCP sockets have yet to send.
        network::wait_until_sent().await;
    }
    let out_of_memory = kills_before.is_some_and(|before| cgroup::out_of_memory_kills() > before);
    // The host may answer the exit with the next run, which must find the name free.
    running().remove(&name);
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
    PROCESS_FINISHED.notify_all();
    streams.stop_input();
    sent
}

/// Returns the workload's id in init's PID namespace, or fails if it is not running.
pub fn workload_pid() -> Reply<Pid> {
    running()
        .get(&ProcessName::Workload)
        .map(|workload| workload.pid)
        .ok_or_else(Failure::not_running)
}

fn workload_streams() -> Reply<Arc<Streams>> {
    running()
        .get(&ProcessName::Workload)
        .map(|workload| workload.streams.clone())
        .ok_or_else(Failure::not_running)
}

/// Freezes the workload, and waits until its output has been sent. Output that a snapshot held would be delivered
/// twice: by this guest, and by the restored one.
pub async fn prepare_checkpoint() -> Reply<()> {
    runtime::unblock(|| cgroup::set_frozen(true)).await?;
    workload_streams()?.flush().await;
    Ok(())
}

/// Continues a workload that was restored from a checkpoint: applies `limits`, moves its streams to the connection
/// `host`, and thaws it.
pub async fn resume(host: VsockStream, limits: Limits) -> io::Result<()> {
    let limited = runtime::unblock(move || cgroup::set_limits(&limits)).await;
    match limited.and_then(|()| workload_streams()) {
        Ok(streams) => streams.reconnect(host).await?,
        Err(failure) => return refuse(host, failure).await,
    }
    runtime::unblock(|| cgroup::set_frozen(false))
        .await
        .map_err(io::Error::other)
}

/// Sends the workload the signal with this number.
pub fn signal_workload(signal: i32) -> Reply<()> {
    // SAFETY: `kill` takes no pointer.
    match check(unsafe { libc::kill(workload_pid()?.as_raw_pid(), signal) }) {
        Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Err(Failure::not_running()),
        sent => sent.context("send the signal"),
    }
}

/// Resizes a process's terminal. For a process without one it does nothing.
pub fn resize(name: &ProcessName, size: TerminalSize) -> Reply<()> {
    let terminal = match running().get(name) {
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
pub fn wait_for_streams() {
    // The VM ends next, whether or not the wait timed out.
    drop(
        PROCESS_FINISHED
            .wait_timeout_while(running(), DRAIN_TIMEOUT, |running| !running.is_empty()),
    );
}
