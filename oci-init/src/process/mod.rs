//! Runs the workload and its execs, from the request to the exit code. [`launch`] forks a process, [`child_setup`] and
//! [`isolation`] run in the child, and [`streams`] relays its input and output.

mod child_setup;
mod isolation;
mod launch;
mod streams;

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bulkhead_protocol::{
    ExecRequest, Exit, Failure, Limits, ProcessName, Reply, TerminalSize, Workload, frame,
};
use rustix::process::{Pid, WaitStatus};
use socket2::Socket;

use self::launch::Role;
use self::streams::Streams;
use crate::error::{Context, check};
use crate::{affinity, cgroup, network};

/// How long the host may take to read what ended processes have left.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

/// What other requests need of a process whose exit has not been reported yet.
struct Running {
    /// The process may already have been reaped. The guest has four million pids, so this one is not reused while the
    /// entry lingers.
    pid: Pid,
    terminal: Option<Arc<File>>,
    streams: Arc<Streams>,
}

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
pub fn run(host: &Arc<Socket>, workload: Box<Workload>) -> io::Result<()> {
    let role = cgroup::set_limits(&workload.limits).map(|()| Role::Workload(workload));
    supervise(host, ProcessName::Workload, role, None)
}

/// Serves an `Exec` request, until its process has ended.
pub fn exec(host: &Arc<Socket>, request: ExecRequest) -> io::Result<()> {
    let role = workload_pid().map(|workload| Role::Exec {
        process: request.process,
        workload,
    });
    supervise(host, ProcessName::Exec(request.id), role, request.timeout)
}

/// Starts a process, replies, relays its streams and sends its exit. If `role` is a failure, that is the reply.
fn supervise(
    host: &Arc<Socket>,
    name: ProcessName,
    role: Reply<Role>,
    timeout: Option<Duration>,
) -> io::Result<()> {
    let is_workload = name == ProcessName::Workload;
    let kills_before = is_workload.then(cgroup::out_of_memory_kills);
    let mut child = match role.and_then(launch::launch) {
        Ok(child) => child,
        Err(failure) => return frame::send(&**host, &Reply::<()>::Err(failure)),
    };
    affinity::unpin();
    // This keeps the mount namespace alive until the exit is sent. The namespace's last process would otherwise undo
    // all its mounts before it could be reaped, with the client waiting.
    let _mount_namespace = is_workload.then(|| File::open(format!("/proc/{}/ns/mnt", child.pid)));
    let streams = Streams::new(host, &mut child, &name);
    let entry = Running {
        pid: child.pid,
        terminal: child.terminal.clone(),
        streams: streams.clone(),
    };
    running().insert(name.clone(), entry);
    HAS_RUN.fetch_or(is_workload, Ordering::SeqCst);
    // The process runs on, and must be reaped, even if the host has gone.
    let _ = frame::send(&**host, &Reply::Ok(()));

    let exit = streams::relay(&streams, child, timeout);
    if is_workload {
        network::wait_until_sent();
    }
    let out_of_memory = kills_before.is_some_and(|before| cgroup::out_of_memory_kills() > before);
    // The host may answer the exit with the next run, which must find the name free.
    running().remove(&name);
    let host = streams.host();
    let sent = exit.and_then(|exit| {
        frame::send(
            &*host,
            &Exit {
                out_of_memory,
                ..exit
            },
        )
    });
    PROCESS_FINISHED.notify_all();
    // This ends the thread that waits for input. It fails only if the connection is gone, which ends that thread too.
    let _ = host.shutdown(std::net::Shutdown::Both);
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
pub fn prepare_checkpoint() -> Reply<()> {
    cgroup::set_frozen(true)?;
    workload_streams().map(|streams| streams.flush())
}

/// Moves a restored workload's streams to the connection `host`, and thaws it.
pub fn resume(host: &Arc<Socket>, limits: &Limits) -> io::Result<()> {
    let moved = cgroup::set_limits(limits).and_then(|()| Ok(workload_streams()?.reconnect(host)?));
    // The reply must come before any output.
    frame::send(&**host, &moved)?;
    moved
        .and_then(|()| cgroup::set_frozen(false))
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

/// Gives execs that died with the workload a moment to deliver their output.
pub fn wait_for_streams() {
    // The VM ends next, whether or not the wait timed out.
    drop(
        PROCESS_FINISHED
            .wait_timeout_while(running(), DRAIN_TIMEOUT, |running| !running.is_empty()),
    );
}
