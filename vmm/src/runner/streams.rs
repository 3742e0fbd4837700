//! The workload's standard streams on their way between the guest, the container's log and the daemon, and the
//! connection on which the daemon hears of new journal entries.

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use bulkhead_protocol::frame::{self, Kind};
use bulkhead_protocol::{Exit, Reply};
use rustix::net::SendFlags;

use super::protocol::{JOURNAL_CHANGED, LEFT_VM};
use crate::lock;
use crate::records::{LogWriter, Stream};

/// The connections that outlast a request. A daemon that adopts the runner replaces those of the last one.
#[derive(Default)]
pub struct Streams {
    /// The connection of the daemon's `Watch` request.
    watcher: Mutex<Option<UnixStream>>,
    /// Whether the container has left a VM that goes on.
    is_closed: AtomicBool,
    output: Mutex<Output>,
    /// The current run's connection to init. The inner lock keeps the frames of several clients whole.
    input: Mutex<Option<Arc<Mutex<UnixStream>>>>,
}

/// Where the workload's output goes.
#[derive(Default)]
struct Output {
    log: Option<LogWriter>,
    daemon: Option<UnixStream>,
    /// The bytes that all runs in this VM have written.
    bytes: u64,
}

/// How a run ended.
pub struct RunEnd {
    /// The exit that init reported, or the error that broke the connection first.
    pub exit: io::Result<Exit>,
    /// The bytes that all runs in this VM had written by then.
    pub output_bytes: u64,
}

impl Streams {
    /// Makes `daemon` the connection that [`notify_watcher`](Self::notify_watcher) writes to.
    pub fn set_watcher(&self, daemon: UnixStream) {
        *lock(&self.watcher) = Some(daemon);
        if self.is_closed.load(Ordering::SeqCst) {
            self.close();
        }
    }

    /// Tells the daemon that the container has left its VM, and ends the connections as the process's exit would.
    pub fn close(&self) {
        self.is_closed.store(true, Ordering::SeqCst);
        let watcher = lock(&self.watcher).take();
        // Each of these fails only if the daemon is away, and the next one finds the container's socket closed.
        if let Some(watcher) = watcher {
            let _ = rustix::net::send(&watcher, &[LEFT_VM], SendFlags::NOSIGNAL);
            let _ = watcher.shutdown(Shutdown::Both);
        }
        *lock(&self.input) = None;
        *lock(&self.output) = Output::default();
    }

    /// Tells the daemon that the journal has a new entry.
    pub fn notify_watcher(&self) {
        if let Some(watcher) = &*lock(&self.watcher) {
            // A full socket already holds notifications, and a daemon that is away reads the journal when it is back.
            let _ = rustix::net::send(
                watcher,
                &[JOURNAL_CHANGED],
                SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
            );
        }
    }

    /// Has the output written to `log` from now on.
    pub fn set_log(&self, log: LogWriter) {
        lock(&self.output).log = Some(log);
    }

    /// Replies to `daemon` with the bytes of output so far, and sends it all that follows.
    pub fn send_output_to(&self, daemon: UnixStream) -> io::Result<()> {
        let mut output = lock(&self.output);
        frame::send(&daemon, &Reply::Ok(output.bytes))?;
        output.daemon = Some(daemon);
        Ok(())
    }

    /// Makes `run`, the connection of a new run, the one that later input goes to.
    pub fn set_input(&self, run: UnixStream) {
        *lock(&self.input) = Some(Arc::new(Mutex::new(run)));
    }

    /// Passes frames from `daemon` to the current run, until either hangs up.
    pub fn take_input_from(&self, daemon: &UnixStream) -> io::Result<()> {
        let run = lock(&self.input)
            .clone()
            .ok_or(io::ErrorKind::NotConnected)?;
        loop {
            let frame = frame::read(daemon)?;
            frame::write(&*lock(&run), frame.kind, &frame.payload)?;
        }
    }

    /// Relays one run's output to the log and the daemon, until the run ends.
    pub fn relay_output(&self, run: &UnixStream) -> RunEnd {
        let exit = self.relay_until_exit(run);
        let mut output = lock(&self.output);
        if let Some(log) = &mut output.log
            && let Err(error) = log.finish()
        {
            tracing::warn!("write the container's log: {error}");
        }
        RunEnd {
            exit,
            output_bytes: output.bytes,
        }
    }

    fn relay_until_exit(&self, run: &UnixStream) -> io::Result<Exit> {
        loop {
            let frame = frame::read(run)?;
            let stream = match frame.kind {
                Kind::Stdout => Stream::Stdout,
                Kind::Stderr => Stream::Stderr,
                _ => return frame.message(),
            };
            let mut output = lock(&self.output);
            // A full disk costs log lines, and not the workload its life.
            if let Some(log) = &mut output.log
                && let Err(error) = log.write(stream, &frame.payload)
            {
                tracing::warn!("write the container's log: {error}");
            }
            output.bytes += frame.payload.len() as u64;
            // This blocks while an attached client is slow, which slows the workload, as on Docker.
            if let Some(daemon) = &output.daemon
                && let Err(error) = frame::write(daemon, frame.kind, &frame.payload)
            {
                tracing::debug!("the daemon no longer takes the output: {error}");
                output.daemon = None;
            }
        }
    }
}
