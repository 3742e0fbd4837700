//! The workload and its execs, from the request to the exit code.

mod become_process;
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
use self::streams::Line;
use crate::error::{Context, check};
use crate::{affinity, cgroup, network};

/// How long the host may take to read what ended processes have left.
const STREAM_GRACE: Duration = Duration::from_secs(2);

struct Running {
    /// The guest has four million pids, so this one is not reused while the entry lingers.
    pid: Pid,
    terminal: Option<Arc<File>>,
    line: Arc<Line>,
}

static RUNNING: Mutex<BTreeMap<ProcessName, Running>> = Mutex::new(BTreeMap::new());
static ONE_FINISHED: Condvar = Condvar::new();
/// Whether the container's workload has ever started in this VM.
pub static HAS_RUN: AtomicBool = AtomicBool::new(false);

fn running() -> MutexGuard<'static, BTreeMap<ProcessName, Running>> {
    RUNNING.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn exit_code(status: WaitStatus) -> u8 {
    let code = status
        .exit_status()
        .or(status.terminating_signal().map(|signal| 128 + signal));
    code.and_then(|code| code.try_into().ok())
        .unwrap_or(u8::MAX)
}

pub fn run(host: &Arc<Socket>, workload: Box<Workload>) -> io::Result<()> {
    let role = cgroup::set_limits(&workload.limits).map(|()| Role::Workload(workload));
    supervise(host, ProcessName::Workload, role, None)
}

pub fn exec(host: &Arc<Socket>, request: ExecRequest) -> io::Result<()> {
    let role = workload_pid().map(|beside| Role::Exec {
        process: request.process,
        beside,
    });
    supervise(host, ProcessName::Exec(request.id), role, request.timeout)
}

fn supervise(
    host: &Arc<Socket>,
    name: ProcessName,
    role: Reply<Role>,
    timeout: Option<Duration>,
) -> io::Result<()> {
    let kills_before = (name == ProcessName::Workload).then(cgroup::out_of_memory_kills);
    let mut child = match role.and_then(launch::launch) {
        Ok(child) => child,
        Err(failure) => return frame::send(&**host, &Reply::<()>::Err(failure)),
    };
    affinity::widen();
    // The last process would otherwise undo all its mounts before it could be reaped, with the client waiting.
    let _mounts =
        (name == ProcessName::Workload).then(|| File::open(format!("/proc/{}/ns/mnt", child.pid)));
    let line = Line::new(host, &mut child, name == ProcessName::Workload);
    running().insert(
        name.clone(),
        Running {
            pid: child.pid,
            terminal: child.terminal.clone(),
            line: line.clone(),
        },
    );
    HAS_RUN.fetch_or(name == ProcessName::Workload, Ordering::SeqCst);
    // The process runs on, and must be reaped, even if the host has gone.
    let _ = frame::send(&**host, &Reply::Ok(()));
    let exit = streams::relay(&line, child, timeout);
    let host = &line.host();
    if name == ProcessName::Workload {
        network::wait_until_sent();
    }
    let out_of_memory = kills_before.is_some_and(|before| cgroup::out_of_memory_kills() > before);
    // The host may answer the exit with the next run, which must find the name free.
    running().remove(&name);
    let sent = exit.and_then(|exit| {
        frame::send(
            &**host,
            &Exit {
                out_of_memory,
                ..exit
            },
        )
    });
    ONE_FINISHED.notify_all();
    // Ends the thread that waits for input.
    let _ = host.shutdown(std::net::Shutdown::Both);
    sent
}

pub fn workload_pid() -> Reply<Pid> {
    running()
        .get(&ProcessName::Workload)
        .map(|workload| workload.pid)
        .ok_or_else(Failure::not_running)
}

fn workload_line() -> Reply<Arc<Line>> {
    running()
        .get(&ProcessName::Workload)
        .map(|workload| workload.line.clone())
        .ok_or_else(Failure::not_running)
}

/// Output that a snapshot held would be delivered twice: by this guest, and by the restored one.
pub fn suspend() -> Reply<()> {
    cgroup::set_frozen(true)?;
    workload_line().map(|line| line.flush())
}

pub fn resume(host: &Arc<Socket>, limits: &Limits) -> io::Result<()> {
    let moved = cgroup::set_limits(limits).and_then(|()| Ok(workload_line()?.move_to(host)?));
    // The reply must come before any output.
    frame::send(&**host, &moved)?;
    moved
        .and_then(|()| cgroup::set_frozen(false))
        .map_err(io::Error::other)
}

pub fn signal_workload(signal: i32) -> Reply<()> {
    // SAFETY: `kill` takes no pointer.
    match check(unsafe { libc::kill(workload_pid()?.as_raw_pid(), signal) }) {
        Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Err(Failure::not_running()),
        sent => sent.context("send the signal"),
    }
}

pub fn resize(name: &ProcessName, size: TerminalSize) -> Reply<()> {
    let terminal = running()
        .get(name)
        .ok_or_else(Failure::not_running)?
        .terminal
        .clone();
    terminal.map_or(Ok(()), |terminal| {
        launch::set_terminal_size(&*terminal, size)
    })
}

/// Gives execs that died with the workload a moment to deliver their output.
pub fn wait_for_streams() {
    drop(ONE_FINISHED.wait_timeout_while(running(), STREAM_GRACE, |running| !running.is_empty()));
}
