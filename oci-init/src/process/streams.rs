//! Relays a process's standard streams, or its terminal, to and from its connection to the host.

use std::fs::File;
use std::io::{self, Read, Write};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use bulkhead_protocol::frame::{self, Kind, MAX_DATA};
use bulkhead_protocol::{Exit, ProcessName};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Signal, kill_process, kill_process_group};
use socket2::Socket;

use super::DRAIN_TIMEOUT;
use super::launch::Child;

/// A process's streams and the connection that carries them. A guest that is restored from a checkpoint has lost its
/// connections, and the host gives the workload a new one.
pub struct Streams {
    /// The connection. It is locked while output has been read from the process and is not yet sent.
    host: Mutex<Arc<Socket>>,
    /// Is notified whenever output has been sent.
    forwarded: Condvar,
    /// Where input is written, until it has ended.
    stdin: Mutex<Option<Arc<File>>>,
    outputs: Vec<Arc<File>>,
    /// Whether the input stays open when the connection breaks, for a new connection to continue.
    can_reconnect: bool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Streams {
    /// Takes over the streams of `child`. Nothing flows until [`relay`] is called.
    pub fn new(host: &Arc<Socket>, child: &mut Child, name: &ProcessName) -> Arc<Self> {
        Arc::new(Self {
            host: Mutex::new(host.clone()),
            forwarded: Condvar::new(),
            stdin: Mutex::new(child.stdin.take()),
            outputs: child.outputs.clone(),
            can_reconnect: *name == ProcessName::Workload,
        })
    }

    /// Returns the current connection.
    pub fn host(&self) -> Arc<Socket> {
        lock(&self.host).clone()
    }

    /// Moves the streams to a new connection.
    pub fn reconnect(self: &Arc<Self>, host: &Arc<Socket>) -> io::Result<()> {
        *lock(&self.host) = host.clone();
        self.start_input()
    }

    /// Returns once all that a frozen process has written has been sent.
    pub fn flush(&self) {
        let has_output = |_: &mut Arc<Socket>| {
            let mut watched: Vec<_> = self
                .outputs
                .iter()
                .map(|file| PollFd::new(file, PollFlags::IN))
                .collect();
            // If this fails, no flag is set, and the checkpoint goes ahead rather than wait for ever.
            let _ = poll(&mut watched, Some(&Timespec::default()));
            watched
                .iter()
                .any(|watched| watched.revents().contains(PollFlags::IN))
        };
        drop(self.forwarded.wait_while(lock(&self.host), has_output));
    }

    /// Starts a thread that forwards the connection's input. When the input ends, a pipe is closed, but a terminal
    /// stays open, as on Docker.
    fn start_input(self: &Arc<Self>) -> io::Result<()> {
        let Some(stdin) = lock(&self.stdin).clone() else {
            return Ok(());
        };
        let streams = self.clone();
        let host = self.host();
        let forward = move || {
            if forward_input(&host, &stdin).is_ok() || !streams.can_reconnect {
                *lock(&streams.stdin) = None;
            }
        };
        thread::Builder::new().spawn(forward).map(drop)
    }
}

/// Relays until the process has ended and all that it wrote is sent.
pub fn relay(
    streams: &Arc<Streams>,
    mut child: Child,
    timeout: Option<Duration>,
) -> io::Result<Exit> {
    streams.start_input()?;
    let mut outputs = Outputs {
        streams,
        open: [Kind::Stdout, Kind::Stderr]
            .into_iter()
            .zip(child.outputs)
            .collect(),
        buffer: vec![0; MAX_DATA],
    };
    let mut deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let mut timed_out = false;
    while !outputs.forward(Some(&child.exit), deadline)? {
        if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            deadline = None;
            timed_out = true;
            // Both fail only if the process has just ended by itself.
            let _ = kill_process_group(child.pid, Signal::KILL)
                .or_else(|_| kill_process(child.pid, Signal::KILL));
        }
    }
    let mut code = [0];
    child.exit.read_exact(&mut code)?;
    outputs.drain()?;
    Ok(Exit {
        code: code[0],
        timed_out,
        out_of_memory: false,
    })
}

/// Writes the host's data frames to `stdin`, up to the end frame. Fails if the connection breaks before that.
fn forward_input(host: &Socket, mut stdin: &File) -> io::Result<()> {
    while let frame::Frame {
        kind: Kind::Data,
        payload,
    } = frame::read(host)?
    {
        // What a process refuses is discarded, so that its client is not left blocked.
        let _ = stdin.write_all(&payload);
    }
    Ok(())
}

/// The output side of [`relay`].
struct Outputs<'a> {
    streams: &'a Streams,
    /// The outputs that have not ended, each with the kind of frame that carries it.
    open: Vec<(Kind, Arc<File>)>,
    buffer: Vec<u8>,
}

impl Outputs<'_> {
    /// Waits for output or the deadline, forwards what there is, and says whether `exit` is ready.
    fn forward(
        &mut self,
        exit: Option<&io::PipeReader>,
        deadline: Option<Instant>,
    ) -> io::Result<bool> {
        let mut watched: Vec<_> = self
            .open
            .iter()
            .map(|(_, file)| PollFd::new(file, PollFlags::IN))
            .collect();
        watched.extend(exit.map(|exit| PollFd::new(exit, PollFlags::IN)));
        let left = deadline.and_then(|deadline| {
            Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok()
        });
        rustix::io::retry_on_intr(|| poll(&mut watched, left.as_ref()))?;
        let mut ready = watched
            .iter()
            .map(|watched| !watched.revents().is_empty())
            .collect::<Vec<_>>()
            .into_iter();
        let host = lock(&self.streams.host);
        self.open.retain(|(kind, file)| {
            if ready.next() != Some(true) {
                return true;
            }
            // A terminal reports its end as an error.
            let count = (&**file).read(&mut self.buffer).unwrap_or(0);
            if count > 0 {
                // With no host to hear it, output is discarded and the process runs on.
                let _ = frame::write(&**host, *kind, &self.buffer[..count]);
            }
            count > 0
        });
        self.streams.forwarded.notify_all();
        Ok(ready.next() == Some(true))
    }

    /// Forwards the output that is left after the process has exited. A background process may hold the streams open
    /// for ever, so it gets only a short while. What was written before the exit is sent however long the host takes.
    fn drain(&mut self) -> io::Result<()> {
        // A pipe holds at most 1 MiB, and a terminal's 64 KiB or so come in reads of 4 KiB.
        const ROUNDS_TO_EMPTY: usize = 32;
        let deadline = Instant::now() + DRAIN_TIMEOUT;
        let mut late_rounds = 0;
        while !self.open.is_empty() && late_rounds < ROUNDS_TO_EMPTY {
            self.forward(None, Some(deadline))?;
            late_rounds += usize::from(Instant::now() >= deadline);
        }
        Ok(())
    }
}
