//! Passes a workload's output to the clients that are attached to it, and their input to the workload.

use std::sync::{Arc, Mutex};

use bulkhead_protocol::frame::{Frame, Kind};
use bulkhead_vmm::client::{FrameReader, FrameWriter, Runner};
use bulkhead_vmm::records::Stream;
use bulkhead_vmm::task::Phase;
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use tokio::sync::{mpsc, watch};

use super::Container;
use crate::error::{Error, Result};
use crate::lock;

/// A client that is this many bytes behind slows the workload down, as on Docker. That is the back pressure.
const BACKLOG: usize = 1 << 20;
/// While the back pressure is lifted, a client that falls this many bytes behind is dropped.
const MAX_BACKLOG: usize = 16 << 20;

/// What a process writes to its standard output and error, until it ends.
pub type Output = BoxStream<'static, (Stream, Bytes)>;

/// Returns the stream and the bytes of an output frame, or gives any other frame back.
pub fn output_of(frame: Frame) -> std::result::Result<(Stream, Bytes), Frame> {
    match frame.kind {
        Kind::Stdout => Ok((Stream::Stdout, frame.payload.into())),
        Kind::Stderr => Ok((Stream::Stderr, frame.payload.into())),
        _ => Err(frame),
    }
}

/// An attached client.
#[derive(Clone)]
struct Client {
    queue: mpsc::UnboundedSender<(Stream, Bytes)>,
    /// The bytes in `queue`.
    queued: watch::Sender<usize>,
}

/// One container's attached clients, and the task that copies its runner's output to them.
#[derive(Default)]
pub struct Console {
    clients: Mutex<Vec<Client>>,
    /// The bytes of output that the runner has sent, and so has also logged. It is `None` when there is no runner.
    pub received: watch::Sender<Option<u64>>,
    is_back_pressure_lifted: watch::Sender<bool>,
    relay: Mutex<Option<tokio::task::AbortHandle>>,
}

impl Console {
    /// Starts to take a runner's output, in place of any earlier runner's.
    pub async fn connect(self: &Arc<Self>, runner: &Runner) {
        // A runner that does not answer has ended, which the lifecycle learns from its journal.
        if let Ok((received, frames)) = runner.output().await {
            if let Some(earlier) = lock(&self.relay).take() {
                earlier.abort();
            }
            self.restore_back_pressure();
            self.received.send_replace(Some(received));
            *lock(&self.relay) = Some(tokio::spawn(self.clone().relay(frames)).abort_handle());
        }
    }

    async fn relay(self: Arc<Self>, mut frames: FrameReader) {
        let mut is_lifted = self.is_back_pressure_lifted.subscribe();
        while let Ok(Ok((stream, bytes))) = frames.frame().await.map(output_of) {
            let clients = lock(&self.clients).clone();
            for Client { queue, queued } in clients {
                let mut backlog = queued.subscribe();
                tokio::select! {
                    _ = backlog.wait_for(|queued| *queued < BACKLOG) => {}
                    _ = is_lifted.wait_for(|is_lifted| *is_lifted) => {}
                    () = queue.closed() => {}
                }
                queued.send_modify(|queued| *queued += bytes.len());
                // This fails for a client that has left, which is dropped below.
                let _ = queue.send((stream, bytes.clone()));
            }
            lock(&self.clients).retain(|client| {
                !client.queue.is_closed() && *client.queued.borrow() < MAX_BACKLOG
            });
            self.received.send_modify(|received| {
                *received = received.map(|count| count.saturating_add(bytes.len() as u64))
            });
        }
        self.received.send_replace(None);
    }

    /// Keeps a client that does not read from holding up the workload, for example while that is being stopped.
    pub fn lift_back_pressure(&self) {
        self.is_back_pressure_lifted.send_replace(true);
    }

    pub fn restore_back_pressure(&self) {
        self.is_back_pressure_lifted.send_replace(false);
    }

    /// Returns once this many bytes of the runner's output are in the clients' queues, or the runner has gone.
    pub async fn drain(&self, bytes: u64) {
        self.lift_back_pressure();
        let mut received = self.received.subscribe();
        // This fails only once the sender is gone, and `self` has it.
        let _ = received
            .wait_for(|received| received.is_none_or(|received| received >= bytes))
            .await;
        self.restore_back_pressure();
    }

    /// Ends each client's stream, after what is queued for it.
    pub fn close_clients(&self) {
        lock(&self.clients).clear();
    }
}

impl Container {
    /// The output from now until the end of this run, or of the next if none is under way. `name` is what the caller
    /// calls the container.
    pub fn attach(&self, name: &str) -> Result<Output> {
        match self.view().status.phase {
            Phase::Paused => {
                return Err(Error::Conflict(format!(
                    "container {name} is paused, unpause the container before attach"
                )));
            }
            Phase::Restarting => {
                return Err(Error::Conflict(format!(
                    "container {name} is restarting, wait until the container is running"
                )));
            }
            _ => {}
        }
        let (queue, receiver) = mpsc::unbounded_channel::<(Stream, Bytes)>();
        let queued = watch::Sender::new(0);
        let mut clients = lock(&self.console.clients);
        clients.retain(|client| !client.queue.is_closed());
        // A removed container has closed its clients for the last time, so this one's stream ends at once.
        if !self.is_removed() {
            clients.push(Client {
                queue,
                queued: queued.clone(),
            });
        }
        self.emit_event("attach", []);
        let output = stream::unfold(
            (receiver, self.activity.begin()),
            async |(mut receiver, busy)| Some((receiver.recv().await?, (receiver, busy))),
        );
        Ok(output
            .inspect(move |(_, bytes)| queued.send_modify(|queued| *queued -= bytes.len()))
            .boxed())
    }

    /// Waits until the workload runs, and returns its standard input. It is `None` if the container goes first.
    pub async fn input(&self) -> Option<FrameWriter> {
        let runner = self
            .views
            .clone()
            .wait_for(|view| view.runner.is_some())
            .await
            .ok()?
            .runner
            .clone()?;
        runner.input().await.ok()
    }
}
