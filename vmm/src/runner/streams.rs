//! The workload's streams on their way between the guest, the log and the daemon.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use bulkhead_protocol::frame::{self, Kind};
use bulkhead_protocol::{Exit, Reply};
use rustix::net::SendFlags;

use crate::lock;
use crate::records::{LogWriter, Stream};

#[derive(Default)]
pub struct Streams {
    watcher: Mutex<Option<UnixStream>>,
    output: Mutex<Output>,
    /// The current run's connection. The inner lock keeps the frames of several clients whole.
    input: Mutex<Option<Arc<Mutex<UnixStream>>>>,
}

#[derive(Default)]
struct Output {
    log: Option<LogWriter>,
    daemon: Option<UnixStream>,
    bytes: u64,
}

impl Streams {
    pub fn set_watcher(&self, daemon: UnixStream) {
        *lock(&self.watcher) = Some(daemon);
    }

    /// If the socket is full, the daemon has plenty of reminders already.
    pub fn tell_watcher(&self) {
        if let Some(watcher) = &*lock(&self.watcher) {
            let _ = rustix::net::send(watcher, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }

    pub fn set_log(&self, log: Option<LogWriter>) {
        lock(&self.output).log = log;
    }

    pub fn send_output_to(&self, daemon: UnixStream) -> io::Result<()> {
        let mut output = lock(&self.output);
        frame::send(&daemon, &Reply::Ok(output.bytes))?;
        output.daemon = Some(daemon);
        Ok(())
    }

    pub fn set_input(&self, run: UnixStream) {
        *lock(&self.input) = Some(Arc::new(Mutex::new(run)));
    }

    pub fn take_input_from(&self, daemon: &UnixStream) -> io::Result<()> {
        let run = lock(&self.input)
            .clone()
            .ok_or(io::ErrorKind::NotConnected)?;
        loop {
            let frame = frame::read(daemon)?;
            frame::write(&*lock(&run), frame.kind, &frame.payload)?;
        }
    }

    /// Relays one run's output to its end. Returns how it ended, and the bytes of all runs so far.
    pub fn relay_output(&self, run: &UnixStream) -> (io::Result<Exit>, u64) {
        let exit = self.relay_until_exit(run);
        let mut output = lock(&self.output);
        let _ = output.log.as_mut().map(LogWriter::finish);
        (exit, output.bytes)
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
            let _ = output
                .log
                .as_mut()
                .map(|log| log.write(stream, &frame.payload));
            output.bytes += frame.payload.len() as u64;
            // This blocks while an attached client is slow, which slows the workload, as on Docker.
            output
                .daemon
                .take_if(|daemon| frame::write(daemon, frame.kind, &frame.payload).is_err());
        }
    }
}
