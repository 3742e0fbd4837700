//! Carries a process's streams to and from the host.

use std::fs::File;
use std::io::{self, Read, Write};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use bulkhead_protocol::Exit;
use bulkhead_protocol::frame::{self, Kind, MAX_DATA};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Signal, kill_process, kill_process_group};
use socket2::Socket;

use super::STREAM_GRACE;
use super::launch::Child;

/// Relays until the process has ended and all that it wrote is sent.
pub fn relay(host: &Arc<Socket>, mut child: Child, timeout: Option<Duration>) -> io::Result<Exit> {
    if let Some(stdin) = child.stdin.take() {
        let host = host.clone();
        thread::Builder::new().spawn(move || feed(&host, &stdin))?;
    }
    let mut outputs = Outputs {
        host,
        open: [Kind::Stdout, Kind::Stderr]
            .into_iter()
            .zip(child.outputs)
            .collect(),
        buffer: vec![0; MAX_DATA],
    };
    let mut deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let mut timed_out = false;
    while !outputs.forward(Some(&child.exit), deadline)? {
        if deadline
            .take_if(|deadline| *deadline <= Instant::now())
            .is_some()
        {
            timed_out = true;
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

/// Dropping `stdin` closes a pipe. A terminal stays open, as on Docker.
fn feed(host: &Socket, mut stdin: &File) {
    while let Ok(frame::Frame {
        kind: Kind::Data,
        payload,
    }) = frame::read(host)
    {
        // What a process refuses is discarded, so that its client is not left blocked.
        let _ = stdin.write_all(&payload);
    }
}

struct Outputs<'a> {
    host: &'a Socket,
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
        self.open.retain(|(kind, file)| {
            if ready.next() != Some(true) {
                return true;
            }
            // A terminal reports its end as an error.
            let count = (&**file).read(&mut self.buffer).unwrap_or(0);
            if count > 0 {
                // With no host to hear it, output is discarded and the process runs on.
                let _ = frame::write(self.host, *kind, &self.buffer[..count]);
            }
            count > 0
        });
        Ok(ready.next() == Some(true))
    }

    /// A background process may hold the streams open for ever, so it gets only a short while. What was written
    /// before the exit is sent however long the host takes.
    fn drain(&mut self) -> io::Result<()> {
        // A pipe holds at most 1 MiB, and a terminal's 64 KiB or so come in reads of 4 KiB.
        const ROUNDS_TO_EMPTY: usize = 32;
        let deadline = Instant::now() + STREAM_GRACE;
        let mut late_rounds = 0;
        while !self.open.is_empty() && late_rounds < ROUNDS_TO_EMPTY {
            self.forward(None, Some(deadline))?;
            late_rounds += usize::from(Instant::now() >= deadline);
        }
        Ok(())
    }
}
