//! Keeps track of a container's running processes, so that other requests can signal them, resize their terminals and wait
//! for them. [`streams`] relays their input and output.

mod child;
mod endpoint;
pub mod orphans;
pub mod streams;

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, RwLock};
use std::time::Duration;

use bulkhead_protocol::{Failure, ProcessName, Reply, TerminalSize};
use rustix::process::{Pid, WaitStatus};
use rustix::termios::{Winsize, tcsetwinsize};

pub use self::child::Child;
use self::endpoint::Endpoint;
use self::streams::Streams;
use crate::error::{Context, check};
use crate::lock;

/// How long a shutdown waits for the host to read the last output of processes that have ended.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

/// Is held for reading while a workload or a copy starts, since its new mount namespace has every container's mounts until it has
/// entered its root.
pub static STARTS: RwLock<()> = RwLock::new(());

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
    pub parents: RwLock<()>,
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

impl Processes {
    /// Adds a process that has just started.
    pub fn insert(&self, name: ProcessName, child: &Child, streams: Arc<Streams>) {
        let entry = Running {
            pid: child.pid,
            terminal: child.terminal.clone(),
            streams,
        };
        lock(&self.running).insert(name, entry);
    }

    /// Frees the name of a process that has ended. [`note_exit_sent`](Self::note_exit_sent) must follow.
    pub fn remove(&self, name: &ProcessName) {
        lock(&self.running).remove(name);
    }

    /// Wakes those who [wait for the streams](Self::wait_for_streams).
    pub fn note_exit_sent(&self) {
        self.finished.notify_all();
    }

    fn of_workload<T>(&self, read: impl FnOnce(&Running) -> T) -> Reply<T> {
        let running = lock(&self.running);
        let workload = running.get(&ProcessName::Workload);
        workload.map(read).ok_or_else(Failure::not_running)
    }

    /// Returns the workload's id in init's PID namespace, or fails if it is not running.
    pub fn workload_pid(&self) -> Reply<Pid> {
        self.of_workload(|workload| workload.pid)
    }

    /// Returns the workload's streams, or fails if it is not running.
    pub fn workload_streams(&self) -> Reply<Arc<Streams>> {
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
            Some(terminal) => set_terminal_size(&*terminal, size),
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

    /// Fails once the container is being released.
    pub fn check_open(&self) -> Reply<()> {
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
        drop(STARTS.write());
        kill()?;
        drop(self.parents.write());
        Ok(())
    }
}
