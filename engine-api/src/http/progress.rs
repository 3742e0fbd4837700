//! The stream of JSON lines in which Docker reports on long work: a pull, a push, a load, an import or a build.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bollard_stubs::models::{ErrorDetail, ImageId, ProgressDetail};
use serde::Serialize;
use tokio::sync::mpsc;

use super::format;
use super::response::{self, Answer, JSON};
use crate::error::{Error, Result};
use crate::lock;

/// The number of places in a progress bar, not counting its arrowhead.
const BAR_WIDTH: u64 = 50;
/// The least time between two bars for one item.
const BAR_INTERVAL: Duration = Duration::from_millis(100);

/// One line of the stream. These are the forms of Docker's `JSONMessage`, which clients tell apart by their keys.
#[derive(Serialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
pub enum Line {
    /// Text that the client prints as it is.
    Stream { stream: String },
    /// A line of text about the work as a whole. The client prints an `id` in front of it.
    Status {
        status: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        id: Option<String>,
    },
    /// The state of one item, such as a layer. Its empty `progressDetail` makes the client redraw that item's line.
    Step {
        id: String,
        status: String,
        progress_detail: ProgressDetail,
    },
    /// The state of one item, with a progress bar both drawn and as numbers.
    Bar {
        id: String,
        status: String,
        progress: String,
        progress_detail: ByteCounts,
    },
    /// The image that a stage of a build made.
    Built { aux: ImageId },
    /// The manifest that a push stored.
    Pushed {
        aux: PushResult,
        progress_detail: ProgressDetail,
    },
    /// The failure that ends the stream.
    Error {
        error: String,
        error_detail: ErrorDetail,
    },
}

/// How far a transfer has come.
#[derive(Serialize)]
pub struct ByteCounts {
    current: u64,
    total: u64,
}

/// The manifest that a push stored under one tag.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct PushResult {
    pub tag: String,
    pub digest: String,
    pub size: u64,
}

impl Line {
    /// Makes a line of text about the work as a whole.
    pub fn status(status: String) -> Self {
        Self::Status { status, id: None }
    }

    /// Makes a line that gives the state of the item `id`.
    pub fn step(id: &str, status: &str) -> Self {
        Self::Step {
            id: id.to_owned(),
            status: status.to_owned(),
            progress_detail: ProgressDetail::default(),
        }
    }

    /// Makes a line that counts down to the next attempt at the item `id`.
    pub fn retrying(id: &str, seconds: u64) -> Self {
        let plural = if seconds == 1 { "" } else { "s" };
        Self::step(id, &format!("Retrying in {seconds} second{plural}"))
    }

    /// Makes a line with a bar such as `[==>  ]  1.2MB/3MB`.
    pub fn bar(id: &str, status: &str, current: u64, total: u64) -> Self {
        let filled = current
            .min(total)
            .saturating_mul(BAR_WIDTH)
            .checked_div(total)
            .unwrap_or(BAR_WIDTH);
        let bar: String = (0..=BAR_WIDTH)
            .map(|place| match place.cmp(&filled) {
                Ordering::Less => '=',
                Ordering::Equal => '>',
                Ordering::Greater => ' ',
            })
            .collect();
        Self::Bar {
            id: id.to_owned(),
            status: status.to_owned(),
            progress: format!(
                "[{bar}] {:>8}/{}",
                format::size(current),
                format::size(total)
            ),
            progress_detail: ByteCounts { current, total },
        }
    }

    /// Makes the last line of work that failed. `exit_code` is that of a build's failed command.
    pub fn error(error: &Error, exit_code: Option<u8>) -> Self {
        Self::Error {
            error: error.to_string(),
            error_detail: ErrorDetail {
                code: exit_code.map(i64::from),
                message: Some(error.to_string()),
            },
        }
    }

    /// Returns the line as it is sent, with its ending.
    pub fn encode(&self) -> String {
        response::encode(self) + "\r\n"
    }
}

/// Receives the lines of some work, and last its error if it fails.
type LineReceiver = mpsc::UnboundedReceiver<Result<Line>>;

/// Takes the lines that the work reports. It never blocks, so it can be called from any thread.
#[derive(Clone)]
pub struct LineSender {
    sender: mpsc::UnboundedSender<Result<Line>>,
    /// When each item last had a bar sent.
    last_bars: Arc<Mutex<HashMap<String, Instant>>>,
}

impl LineSender {
    /// Queues a line. Bars that come faster than anyone could read them are left out, but a full one never is.
    pub fn send(&self, line: Line) {
        if let Line::Bar {
            id,
            progress_detail,
            ..
        } = &line
            && progress_detail.current < progress_detail.total
        {
            let mut last_bars = lock(&self.last_bars);
            if last_bars
                .get(id)
                .is_some_and(|last| last.elapsed() < BAR_INTERVAL)
            {
                return;
            }
            last_bars.insert(id.clone(), Instant::now());
        }
        // This fails only if the client has left, and then the work is about to be dropped.
        let _ = self.sender.send(Ok(line));
    }
}

/// Runs `work`, and answers with the lines that it sends. A failure before the first line gets a status code, and a
/// later one is the stream's last line. The work is dropped if the client leaves.
pub async fn stream<F: Future<Output = Result<()>> + Send + 'static>(
    work: impl FnOnce(LineSender) -> F,
) -> Result<Answer> {
    let mut lines = spawn(work);
    let first = lines.recv().await.transpose()?;
    Ok(relay(first.map(Ok), lines))
}

/// Does as `stream` does, except that every failure is a line. The head still waits for the first line, because some
/// clients stop sending their body when it comes.
pub async fn stream_with_errors<F: Future<Output = Result<()>> + Send + 'static>(
    work: impl FnOnce(LineSender) -> F,
) -> Answer {
    let mut lines = spawn(work);
    relay(lines.recv().await, lines)
}

fn spawn<F: Future<Output = Result<()>> + Send + 'static>(
    work: impl FnOnce(LineSender) -> F,
) -> LineReceiver {
    let (sender, receiver) = mpsc::unbounded_channel();
    let working = work(LineSender {
        sender: sender.clone(),
        last_bars: Arc::default(),
    });
    tokio::spawn(async move {
        tokio::select! {
            outcome = working => if let Err(error) = outcome {
                // If the client has left, there is nobody to tell.
                let _ = sender.send(Err(error));
            },
            () = sender.closed() => {}
        }
    });
    receiver
}

fn relay(first: Option<Result<Line>>, mut rest: LineReceiver) -> Answer {
    response::streamed(JSON, async move |sink| {
        let mut next = first;
        while let Some(outcome) = next {
            let line = outcome.unwrap_or_else(|error| Line::error(&error, None));
            sink.send(line.encode()).await;
            next = rest.recv().await;
        }
        Ok(())
    })
}
