//! The stream of JSON lines in which Docker reports on long work.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::format;
use super::response::{self, Answer, JSON};
use crate::error::Result;
use crate::lock;

const BAR_WIDTH: u64 = 50;
const BAR_INTERVAL: Duration = Duration::from_millis(100);

type Messages = mpsc::UnboundedReceiver<Result<Value>>;

#[derive(Clone)]
pub struct Lines {
    sender: mpsc::UnboundedSender<Result<Value>>,
    /// When each item last had a bar drawn.
    last_bars: Arc<Mutex<HashMap<String, Instant>>>,
}

impl Lines {
    /// Bars that come faster than anyone could read them are left out.
    pub fn send(&self, line: Value) {
        let detail = &line["progressDetail"];
        if let Some(id) = line["id"].as_str()
            && detail["current"].as_u64() < detail["total"].as_u64()
        {
            let mut last_bars = lock(&self.last_bars);
            if last_bars
                .get(id)
                .is_some_and(|last| last.elapsed() < BAR_INTERVAL)
            {
                return;
            }
            last_bars.insert(id.to_owned(), Instant::now());
        }
        let _ = self.sender.send(Ok(line));
    }
}

/// The state of one item, such as a layer.
pub fn step(id: &str, status: &str) -> Value {
    json!({"status": status, "progressDetail": {}, "id": id})
}

pub fn retrying(id: &str, seconds: u64) -> Value {
    step(
        id,
        &format!(
            "Retrying in {seconds} second{}",
            if seconds == 1 { "" } else { "s" }
        ),
    )
}

pub fn bar(id: &str, status: &str, done: u64, total: u64) -> Value {
    let filled = done
        .min(total)
        .saturating_mul(BAR_WIDTH)
        .checked_div(total)
        .unwrap_or(BAR_WIDTH);
    let bar: String = (0..=BAR_WIDTH)
        .map(|place| ['=', '>', ' '][usize::from(place >= filled) + usize::from(place > filled)])
        .collect();
    let progress = format!("[{bar}] {:>8}/{}", format::size(done), format::size(total));
    json!({"status": status, "progressDetail": {"current": done, "total": total}, "progress": progress, "id": id})
}

/// A failure before the first line gets a status code; a later one is the stream's last line. The work is dropped if
/// the client leaves.
pub async fn stream<F: Future<Output = Result<()>> + Send + 'static>(
    work: impl FnOnce(Lines) -> F,
) -> Result<Answer> {
    let mut messages = start(work);
    let first = messages.recv().await.transpose()?;
    Ok(relay(first.map(Ok), messages))
}

/// As `stream`, but every failure is a line. The head still waits for the first: some clients stop sending when it
/// comes.
pub async fn stream_with_errors<F: Future<Output = Result<()>> + Send + 'static>(
    work: impl FnOnce(Lines) -> F,
) -> Answer {
    let mut messages = start(work);
    relay(messages.recv().await, messages)
}

fn start<F: Future<Output = Result<()>> + Send + 'static>(
    work: impl FnOnce(Lines) -> F,
) -> Messages {
    let (sender, messages) = mpsc::unbounded_channel();
    let working = work(Lines {
        sender: sender.clone(),
        last_bars: Arc::default(),
    });
    tokio::spawn(async move {
        tokio::select! {
            outcome = working => if let Err(error) = outcome {
                let _ = sender.send(Err(error));
            },
            () = sender.closed() => {}
        }
    });
    messages
}

fn relay(mut message: Option<Result<Value>>, mut messages: Messages) -> Answer {
    response::streamed(JSON, async move |sink| {
        while let Some(line) = message {
            let line = line.map_err(|error| error.to_string());
            let line = line
                .unwrap_or_else(|text| json!({"error": text, "errorDetail": {"message": text}}));
            sink.send(format!("{line}\r\n")).await;
            message = messages.recv().await;
        }
        Ok(())
    })
}
