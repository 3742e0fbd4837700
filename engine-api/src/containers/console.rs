//! Hands the workload's output to the attached clients, and their input to the workload.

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

/// A client this far behind slows the workload, as on Docker.
const BACKLOG: usize = 1 << 20;
/// While the workload is being stopped nothing may slow it, and a client this far behind is dropped.
const MAX_BACKLOG: usize = 16 << 20;

/// What a process writes, until it ends.
pub type Output = BoxStream<'static, (Stream, Bytes)>;

pub fn output_of(frame: Frame) -> std::result::Result<(Stream, Bytes), Frame> {
    match frame.kind {
        Kind::Stdout => Ok((Stream::Stdout, frame.payload.into())),
        Kind::Stderr => Ok((Stream::Stderr, frame.payload.into())),
        _ => Err(frame),
    }
}

#[derive(Clone)]
struct Client {
    queue: mpsc::UnboundedSender<(Stream, Bytes)>,
    queued: watch::Sender<usize>,
}

#[derive(Default)]
pub struct Console {
    clients: Mutex<Vec<Client>>,
    /// The bytes that the runner has sent, and so has logged; `None` when there is no runner.
    pub received: watch::Sender<Option<u64>>,
    hurrying: watch::Sender<bool>,
    relay: Mutex<Option<tokio::task::AbortHandle>>,
}

impl Console {
    /// A runner that does not answer has ended, and its journal will say so.
    pub async fn connect(self: &Arc<Self>, runner: &Runner) {
        if let Ok((received, frames)) = runner.output().await {
            lock(&self.relay).take().inspect(|earlier| earlier.abort());
            self.hurrying.send_replace(false);
            self.received.send_replace(Some(received));
            *lock(&self.relay) = Some(tokio::spawn(self.clone().relay(frames)).abort_handle());
        }
    }

    async fn relay(self: Arc<Self>, mut frames: FrameReader) {
        let mut hurrying = self.hurrying.subscribe();
        while let Ok(Ok((stream, bytes))) = frames.frame().await.map(output_of) {
            let clients = lock(&self.clients).clone();
            for Client { queue, queued } in clients {
                let mut backlog = queued.subscribe();
                tokio::select! {
                    _ = backlog.wait_for(|queued| *queued < BACKLOG) => {}
                    _ = hurrying.wait_for(|hurrying| *hurrying) => {}
                    () = queue.closed() => {}
                }
                queued.send_modify(|queued| *queued += bytes.len());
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

    /// From now until the run ends, a client that does not read holds up nothing.
    pub fn hurry(&self) {
        self.hurrying.send_replace(true);
    }

    /// Returns once this much output is with the clients.
    pub async fn drain(&self, bytes: u64) {
        self.hurry();
        let _ = self
            .received
            .subscribe()
            .wait_for(|received| received.is_none_or(|received| received >= bytes))
            .await;
        self.hurrying.send_replace(false);
    }

    /// Each still gets what is queued for it.
    pub fn close_clients(&self) {
        lock(&self.clients).clear();
    }
}

impl Container {
    /// The output from now until the end of this run, or of the next if none is under way.
    pub fn attach(&self) -> Result<Output> {
        match self.view().status.phase {
            Phase::Paused => {
                return Err(Error::Conflict(format!(
                    "container {} is paused, unpause the container before attach",
                    self.id
                )));
            }
            Phase::Restarting => drop(self.runner()?),
            _ => {}
        }
        let ((queue, receiver), queued) = (
            mpsc::unbounded_channel::<(Stream, Bytes)>(),
            watch::Sender::new(0),
        );
        let mut clients = lock(&self.console.clients);
        clients.retain(|client| !client.queue.is_closed());
        clients.extend((!self.is_removed()).then(|| Client {
            queue,
            queued: queued.clone(),
        }));
        self.announce("attach", []);
        let output = stream::unfold(
            (receiver, self.activity.begin()),
            async |(mut receiver, busy)| Some((receiver.recv().await?, (receiver, busy))),
        );
        Ok(output
            .inspect(move |(_, bytes)| queued.send_modify(|queued| *queued -= bytes.len()))
            .boxed())
    }

    /// The workload's standard input, once it runs.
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
