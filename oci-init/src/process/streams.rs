//! Relays a process's standard streams, or its terminal, to and from its connection to the host.
//!
//! Input and output are separate tasks, so that neither waits for the other. Each holds one frame at a time: a host that
//! is slow to read slows the process, and a process that is slow to read slows the host.

use std::future::{pending, poll_fn};
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;

use bulkhead_protocol::frame::{self, HEADER_LENGTH, Kind, MAX_DATA};
use bulkhead_protocol::{Exit, ProcessName, Reply};
use serde::Serialize;
use tokio::sync::Notify;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_vsock::VsockStream;

use super::endpoint::Endpoint;
use super::{Child, DRAIN_TIMEOUT, signal_group};
use crate::error::{self, Context};
use crate::{connection, lock};

/// A process's streams and the connection that carries them. A guest that is restored from a checkpoint has lost its
/// connections, and the host gives the workload a new one.
pub struct Streams {
    /// The connection. It is locked while output has been read from the process and is not yet sent.
    host: tokio::sync::Mutex<VsockStream>,
    /// Is notified whenever output has been sent.
    forwarded: Notify,
    /// Where input is written, until it has ended.
    stdin: Mutex<Option<Arc<Endpoint>>>,
    /// The tasks that forward input, one for each connection that the process has had.
    input_tasks: Mutex<Vec<AbortHandle>>,
    outputs: Vec<Arc<Endpoint>>,
    /// Whether the input stays open when the connection breaks, for a new connection to continue.
    can_reconnect: bool,
}

impl Streams {
    /// Takes over the streams of `child`, and starts forwarding its input. Output flows once [`relay`] is called.
    pub fn new(host: VsockStream, child: &mut Child, name: &ProcessName) -> Arc<Self> {
        let reader = child.stdin.is_some().then(|| connection::duplicate(&host));
        let streams = Arc::new(Self {
            host: host.into(),
            forwarded: Notify::new(),
            stdin: Mutex::new(child.stdin.take()),
            input_tasks: Mutex::default(),
            outputs: child.outputs.clone(),
            can_reconnect: *name == ProcessName::Workload,
        });
        match reader.transpose().context("forward the input") {
            Ok(Some(reader)) => streams.start_input(reader),
            Ok(None) => {}
            Err(failure) => {
                error::log(failure);
                *lock(&streams.stdin) = None;
            }
        }
        streams
    }

    /// Sends a message on the current connection, after any output that is on its way.
    pub async fn send(&self, message: &impl Serialize) -> io::Result<()> {
        connection::send(&mut *self.host.lock().await, message).await
    }

    /// Moves the streams to a new connection, and replies on it before any output.
    pub async fn reconnect(self: &Arc<Self>, host: VsockStream) -> io::Result<()> {
        let reader = connection::duplicate(&host)?;
        let mut current = self.host.lock().await;
        *current = host;
        self.start_input(reader);
        connection::send(&mut current, &Reply::Ok(())).await
    }

    /// Returns once all that a frozen process has written has been sent.
    pub async fn flush(&self) {
        loop {
            let host = self.host.lock().await;
            if !self.outputs.iter().any(|output| output.has_unread_data()) {
                return;
            }
            let forwarded = self.forwarded.notified();
            drop(host);
            forwarded.await;
        }
    }

    /// Ends the tasks that wait for input. They would otherwise keep the connection open.
    pub fn stop_input(&self) {
        for task in lock(&self.input_tasks).drain(..) {
            task.abort();
        }
    }

    /// Starts a task that forwards the connection's input. When the input ends, a pipe is closed, but a terminal stays
    /// open, as on Docker.
    fn start_input(self: &Arc<Self>, host: VsockStream) {
        let Some(stdin) = lock(&self.stdin).clone() else {
            return;
        };
        let streams = self.clone();
        let task = tokio::spawn(async move {
            if forward_input(host, &stdin).await.is_ok() || !streams.can_reconnect {
                *lock(&streams.stdin) = None;
            }
        });
        lock(&self.input_tasks).push(task.abort_handle());
    }
}

/// Writes the host's data frames to `stdin`, up to the end frame. Fails if the connection breaks before that.
async fn forward_input(mut host: VsockStream, stdin: &Endpoint) -> io::Result<()> {
    loop {
        let frame = connection::read_frame(&mut host).await?;
        if frame.kind != Kind::Data {
            return Ok(());
        }
        // What a process refuses is discarded, so that its client is not left blocked.
        let _ = stdin.write_all(&frame.payload).await;
    }
}

/// Relays output until the process has ended and all that it wrote is sent. Kills the process once `timeout` has passed.
pub async fn relay(
    streams: &Streams,
    child: &mut Child,
    timeout: Option<Duration>,
) -> io::Result<Exit> {
    let mut outputs = Outputs {
        streams,
        open: [Kind::Stdout, Kind::Stderr]
            .into_iter()
            .zip(child.outputs.clone())
            .collect(),
        frame: vec![0; HEADER_LENGTH + MAX_DATA],
    };
    let (pid, timed_out) = (child.pid, AtomicBool::new(false));
    // This goes on while the host is slow to take the output.
    let kill_when_due = async {
        if let Some(timeout) = timeout {
            sleep(timeout).await;
            timed_out.store(signal_group(pid, libc::SIGKILL).is_ok(), Ordering::Relaxed);
        }
        pending().await
    };
    let forward_until_exit = async {
        loop {
            // Output comes last, so that a process which never stops writing cannot hide its exit.
            tokio::select! {
                biased;
                code = &mut child.exit => break code.map_err(io::Error::other),
                () = outputs.readable() => outputs.forward().await?,
            }
        }
    };
    let code = tokio::select! {
        biased;
        never = kill_when_due => never,
        code = forward_until_exit => code?,
    };
    outputs.drain().await?;
    Ok(Exit {
        code,
        timed_out: timed_out.into_inner(),
        out_of_memory: false,
    })
}

/// The output side of [`relay`].
struct Outputs<'a> {
    streams: &'a Streams,
    /// The outputs that have not ended, each with the kind of frame that carries it.
    open: Vec<(Kind, Arc<Endpoint>)>,
    /// Room for one frame. Output is read in behind the header, so that the frame goes out in one write.
    frame: Vec<u8>,
}

impl Outputs<'_> {
    /// Waits until some output has data or has ended.
    async fn readable(&self) {
        poll_fn(|context| {
            if self
                .open
                .iter()
                .any(|(_, output)| output.poll_readable(context))
            {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        })
        .await;
    }

    /// Sends one frame from each output that has data, and forgets those that have ended.
    async fn forward(&mut self) -> io::Result<()> {
        let mut host = self.streams.host.lock().await;
        let mut index = 0;
        while let Some((kind, output)) = self.open.get(index) {
            match output.try_read(&mut self.frame[HEADER_LENGTH..]) {
                Some(0) => {
                    self.open.remove(index);
                    continue;
                }
                Some(count) => {
                    self.frame[..HEADER_LENGTH]
                        .copy_from_slice(&frame::encode_header(*kind, count)?);
                    // With no host to hear it, output is discarded and the process runs on.
                    let _ = connection::write_all(&mut host, &self.frame[..HEADER_LENGTH + count])
                        .await;
                }
                None => {}
            }
            index += 1;
        }
        self.streams.forwarded.notify_waiters();
        Ok(())
    }

    /// Forwards the output that is left after the process has exited. A background process may hold the streams open
    /// for ever, so it gets only a short while. What was written before the exit is sent however long the host takes.
    async fn drain(&mut self) -> io::Result<()> {
        // A pipe holds at most 1 MiB, and a terminal's 64 KiB or so come in reads of 4 KiB.
        const ROUNDS_TO_EMPTY: usize = 32;
        let deadline = Instant::now() + DRAIN_TIMEOUT;
        let mut late_rounds = 0;
        while !self.open.is_empty() && late_rounds < ROUNDS_TO_EMPTY {
            // Past the deadline this no longer waits, and the rounds take only what is already there.
            let _ = timeout_at(deadline, self.readable()).await;
            self.forward().await?;
            late_rounds += usize::from(Instant::now() >= deadline);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::io::{PipeWriter, Read, Write};
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixStream;

    use bulkhead_protocol::frame::Frame;
    use tokio::sync::oneshot;
    use tokio::task::{JoinHandle, spawn_blocking};

    use super::*;

    /// A workload whose part the test plays, with the task that relays its output.
    struct Workload {
        streams: Arc<Streams>,
        stdin: io::PipeReader,
        stdout: PipeWriter,
        exit: oneshot::Sender<u8>,
        relay: JoinHandle<io::Result<Exit>>,
    }

    /// Returns init's end and the host's end of a connection. A unix socket stands in for vsock.
    fn connect() -> (VsockStream, VsockStream) {
        let (guest, host) = UnixStream::pair().unwrap();
        (OwnedFd::from(guest).into(), OwnedFd::from(host).into())
    }

    fn start(host: VsockStream) -> Workload {
        let endpoint = |pipe: OwnedFd| Arc::new(Endpoint::new(File::from(pipe)).unwrap());
        let (stdin, stdin_writer) = io::pipe().unwrap();
        let (stdout_reader, stdout) = io::pipe().unwrap();
        let (exit, exit_receiver) = oneshot::channel();
        let mut child = Child {
            // With no timeout, no signal is ever sent to it.
            pid: rustix::process::getpid(),
            terminal: None,
            stdin: Some(endpoint(stdin_writer.into())),
            outputs: vec![endpoint(stdout_reader.into())],
            exit: exit_receiver,
            _reported: oneshot::channel().0,
        };
        let streams = Streams::new(host, &mut child, &ProcessName::Workload);
        let relayed = streams.clone();
        let relay = tokio::spawn(async move { relay(&relayed, &mut child, None).await });
        Workload {
            streams,
            stdin,
            stdout,
            exit,
            relay,
        }
    }

    async fn write_frame(host: &mut VsockStream, kind: Kind, payload: &[u8]) {
        let mut encoded = Vec::new();
        frame::write(&mut encoded, kind, payload).unwrap();
        connection::write_all(host, &encoded).await.unwrap();
    }

    fn stdout_frame(payload: &[u8]) -> Frame {
        Frame {
            kind: Kind::Stdout,
            payload: payload.to_vec(),
        }
    }

    #[tokio::test]
    async fn output_is_sent_by_the_time_that_flush_returns() {
        let (guest, host) = connect();
        let mut workload = start(guest);
        workload.stdout.write_all(b"before").unwrap();
        workload.streams.flush().await;
        // This read does not wait, so the relay has no further turn.
        assert_eq!(frame::read(host).unwrap(), stdout_frame(b"before"));
    }

    #[tokio::test]
    async fn input_and_output_continue_on_a_new_connection() {
        let (guest, mut old_host) = connect();
        let mut workload = start(guest);
        write_frame(&mut old_host, Kind::Data, b"one ").await;
        drop(old_host);
        let mut stdin = workload.stdin;
        let read_first = move || stdin.read_exact(&mut [0; 4]).map(|()| stdin);
        let stdin = spawn_blocking(read_first).await.unwrap().unwrap();

        let (guest, mut host) = connect();
        workload.streams.reconnect(guest).await.unwrap();
        write_frame(&mut host, Kind::Data, b"two").await;
        write_frame(&mut host, Kind::End, b"").await;
        let rest = spawn_blocking(|| io::read_to_string(stdin)).await.unwrap();
        assert_eq!(rest.unwrap(), "two");

        workload.stdout.write_all(b"last").unwrap();
        drop(workload.stdout);
        workload.exit.send(7).unwrap();
        assert_eq!(workload.relay.await.unwrap().unwrap().code, 7);
        let reply = connection::read_frame(&mut host).await.unwrap();
        assert_eq!(reply.message::<Reply<()>>().unwrap(), Ok(()));
        assert_eq!(
            connection::read_frame(&mut host).await.unwrap(),
            stdout_frame(b"last")
        );
    }
}
