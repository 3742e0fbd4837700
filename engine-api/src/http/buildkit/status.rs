//! Turns a build's reports into the progress of `Control.Status`. Each step or task is a *vertex*, which is sent whole
//! when it starts and again when it ends.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::SystemTime;

use bollard_buildkit_proto::google::protobuf::Timestamp;
pub use bollard_buildkit_proto::moby::buildkit::v1::StatusResponse as Statuses;
use bollard_buildkit_proto::moby::buildkit::v1::{Vertex, VertexLog, VertexStatus, VertexWarning};
use bulkhead_vmm::records::Stream;
use tokio::sync::mpsc;

use super::timestamp;
use crate::build::{BuildError, BuildResult, Report, Reporter, Track};
use crate::digest::Digest;
use crate::http::models::int64;
use crate::images::{LayerStep, PullProgress};
use crate::lock;

/// How many messages may wait for the client.
const QUEUED_MESSAGES: usize = 32;
/// How much of a step's text its vertex shows.
const MAX_NAME_CHARS: usize = 4096;
/// A client shows a vertex whose error ends in this as cancelled, and not as failed.
const CANCELED: &str = "context canceled";

/// The progress of one build.
pub struct Progress {
    /// What the build reports to.
    pub reporter: Reporter,
    reports: tokio::sync::Mutex<mpsc::Receiver<(Track, Report)>>,
    renderer: Mutex<Renderer>,
    client: mpsc::Sender<Statuses>,
}

#[derive(Default)]
struct Renderer {
    /// Makes the digests of vertices differ from those of other builds that the client shows at the same time.
    build_id: String,
    /// The vertex that each track is at.
    open: HashMap<Track, Vertex>,
    /// The digest of the vertex that began last. A warning has to belong to some vertex.
    latest: String,
    /// The last status of each layer that is being pulled, by its id.
    layers: HashMap<String, VertexStatus>,
}

fn now() -> Option<Timestamp> {
    timestamp(SystemTime::now())
}

fn of_vertices(vertexes: impl IntoIterator<Item = Vertex>) -> Statuses {
    Statuses {
        vertexes: vertexes.into_iter().collect(),
        ..Statuses::default()
    }
}

impl Progress {
    /// Also returns the receiver of the messages for the client.
    pub fn new(build_id: &str) -> (Self, mpsc::Receiver<Statuses>) {
        let (reporter, reports) = Reporter::channel();
        let (client, messages) = mpsc::channel(QUEUED_MESSAGES);
        let progress = Self {
            reporter,
            reports: reports.into(),
            renderer: Mutex::new(Renderer {
                build_id: build_id.to_owned(),
                ..Renderer::default()
            }),
            client,
        };
        (progress, messages)
    }

    /// Runs `work`, and sends the client what it reports. If it fails, so does the vertex at which it did, and the others
    /// are cancelled.
    pub async fn show<T>(&self, work: impl Future<Output = BuildResult<T>>) -> BuildResult<T> {
        let mut reports = self.reports.lock().await;
        let (done, mut is_done) = tokio::sync::oneshot::channel::<()>();
        let work = async {
            let _done = done;
            work.await
        };
        let relay = async {
            loop {
                let (track, report) = tokio::select! {
                    biased;
                    Some(report) = reports.recv() => report,
                    _ = &mut is_done => return,
                };
                let message = lock(&self.renderer).render(track, report);
                self.send(message).await;
            }
        };
        let (outcome, ()) = tokio::join!(work, relay);
        if let Err(failure) = &outcome {
            let message = lock(&self.renderer).fail(failure);
            self.send(Some(message)).await;
        }
        outcome
    }

    async fn send(&self, message: Option<Statuses>) {
        if let Some(message) = message {
            // This fails only if the client has stopped following the build.
            let _ = self.client.send(message).await;
        }
    }
}

impl Renderer {
    fn render(&mut self, track: Track, report: Report) -> Option<Statuses> {
        let mut message = Statuses::default();
        match report {
            Report::Step {
                stage,
                number,
                count,
                text,
            } => {
                let stage = stage.map(|name| format!("{name} ")).unwrap_or_default();
                let width = count.to_string().len();
                let name = format!("[{stage}{number:width$}/{count}] {text}");
                message.vertexes.push(self.begin(track, &name));
            }
            Report::Task(name) => message.vertexes.push(self.begin(track, &name)),
            Report::Cached => self.open.get_mut(&track)?.cached = true,
            // An `ONBUILD` instruction that was cached may have come before this one.
            Report::Running(_) => self.open.get_mut(&track)?.cached = false,
            Report::Reached(_) => message.vertexes.push(self.end(track, String::new())?),
            Report::Failed(cause) => message.vertexes.push(self.end(track, cause)?),
            Report::Output(stream, bytes) => message.logs.push(VertexLog {
                vertex: self.open.get(&track)?.digest.clone(),
                timestamp: now(),
                stream: if stream == Stream::Stdout { 1 } else { 2 },
                msg: bytes.into(),
            }),
            Report::Transferred { subject, bytes } => message.statuses.push(VertexStatus {
                current: int64(bytes),
                ..self.done(track, format!("transferring {subject}:"))?
            }),
            Report::Done(part) => message.statuses.push(self.done(track, part)?),
            Report::Pull(progress) => message.statuses.push(self.pull(track, progress)?),
            Report::Warning(text) => message.warnings.push(VertexWarning {
                vertex: self.latest.clone(),
                level: 1,
                short: text.into(),
                ..VertexWarning::default()
            }),
            Report::Triggers(_)
            | Report::Removed(_)
            | Report::StageBuilt(_)
            | Report::Built(_)
            | Report::Tagged(_) => return None,
        }
        Some(message)
    }

    /// Tasks of the same name get the same digest, so the client shows them as one.
    fn begin(&mut self, track: Track, name: &str) -> Vertex {
        self.latest = Digest::of(format!("{} {name}", self.build_id).as_bytes()).to_string();
        let vertex = Vertex {
            digest: self.latest.clone(),
            name: name.chars().take(MAX_NAME_CHARS).collect(),
            started: now(),
            ..Vertex::default()
        };
        self.open.insert(track, vertex.clone());
        vertex
    }

    fn end(&mut self, track: Track, error: String) -> Option<Vertex> {
        Some(Vertex {
            completed: now(),
            error,
            ..self.open.remove(&track)?
        })
    }

    /// Returns a line of the track's vertex that is complete at once.
    fn done(&self, track: Track, id: String) -> Option<VertexStatus> {
        let now = now();
        Some(VertexStatus {
            id,
            vertex: self.open.get(&track)?.digest.clone(),
            timestamp: now,
            started: now,
            completed: now,
            ..VertexStatus::default()
        })
    }

    /// Shows each layer of a pull as one line, with the bytes that have been downloaded.
    fn pull(&mut self, track: Track, progress: PullProgress) -> Option<VertexStatus> {
        let (layer, step) = match progress {
            PullProgress::Started(name) => return self.done(track, format!("resolve {name}")),
            PullProgress::Layer(layer, step) => (layer.to_string(), step),
            PullProgress::Resolved(_) | PullProgress::Finished { .. } => return None,
        };
        let fresh = VertexStatus {
            completed: None,
            ..self.done(track, layer.clone())?
        };
        let mut status = self.layers.remove(&layer).unwrap_or(fresh);
        status.timestamp = now();
        match step {
            LayerStep::Downloading { done, total } => {
                (status.current, status.total) = (int64(done), int64(total));
            }
            LayerStep::Present | LayerStep::Complete => {
                (status.current, status.completed) = (status.total, now());
                return Some(status);
            }
            _ => {}
        }
        self.layers.insert(layer, status.clone());
        Some(status)
    }

    fn fail(&mut self, failure: &BuildError) -> Statuses {
        let location = failure.location.as_ref();
        let failed = location.and_then(|location| location.track);
        let tracks: Vec<_> = self.open.keys().copied().collect();
        of_vertices(tracks.into_iter().filter_map(|track| {
            let error = if failed.is_none_or(|failed| failed == track) {
                failure.error.to_string()
            } else {
                CANCELED.to_owned()
            };
            self.end(track, error)
        }))
    }
}
