//! `docker logs`.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, SystemTime};

use bulkhead_vmm::records::{LogChunk, LogReader};
use futures_util::future::{BoxFuture, FutureExt};
use tokio::sync::watch;
use tokio::task::block_in_place;

use super::{Container, WaitCondition};
use crate::error::{Context, Error, Result};

/// How many chunks are read from the file at a time. Leaving the async runtime for each would cost more than the read.
const BATCH: usize = 64;

/// Which part of the log a client wants.
#[derive(Default)]
pub struct LogRequest {
    /// Whether to go on with new output until the container exits.
    pub follow: bool,
    /// How many of the last lines to begin with.
    pub tail: Option<usize>,
    pub since: Option<SystemTime>,
    pub until: Option<SystemTime>,
}

/// One client's read of a container's log.
pub struct Logs {
    request: LogRequest,
    /// `None` for a container that has never run, and so has no log.
    reader: Option<LogReader>,
    /// The chunks that have been read and not returned yet.
    batch: VecDeque<LogChunk>,
    /// Where the log ended when it was last looked at. Reading stops there, so that a busy writer cannot keep a client
    /// that does not follow reading for ever.
    end: u64,
    /// Changes whenever the runner has logged more.
    output_received: watch::Receiver<Option<u64>>,
    /// While following, this completes at the container's exit or at `until`.
    finish: Option<BoxFuture<'static, ()>>,
}

impl Container {
    pub fn logs(&self, request: LogRequest) -> Result<Logs> {
        // The wait begins before the view is taken, so that no exit can fall between the two.
        let exit = self.wait(WaitCondition::NextExit);
        let output_received = self.console.received.subscribe();
        let view = self.view();
        if view.options.log_config.limit()?.is_none() {
            return Err(Error::Unsupported(
                "configured logging driver does not support reading".to_owned(),
            ));
        }
        let left = request
            .until
            .map(|until| until.duration_since(SystemTime::now()).unwrap_or_default());
        let finish = tokio::time::timeout(left.unwrap_or(Duration::MAX), exit).map(drop);
        let finish = (request.follow && view.runner.is_some()).then(|| finish.boxed());
        let open = |file| {
            let reader = LogReader::new(file, request.tail)?;
            let end = reader.end()?;
            io::Result::Ok((Some(reader), end))
        };
        let (reader, end) = match self.directory.read_log()? {
            Some(file) => block_in_place(|| open(file)).context("read the log")?,
            None => (None, 0),
        };
        Ok(Logs {
            request,
            reader,
            batch: VecDeque::new(),
            end,
            output_received,
            finish,
        })
    }
}

impl Logs {
    /// Returns the next chunk that the request asks for, or `None` at the end.
    pub async fn next(&mut self) -> Result<Option<LogChunk>> {
        let Some(reader) = &mut self.reader else {
            return Ok(None);
        };
        loop {
            tokio::task::consume_budget().await;
            if self.batch.is_empty() {
                let chunks = std::iter::from_fn(|| reader.next_chunk(self.end).transpose());
                self.batch = block_in_place(|| chunks.take(BATCH).collect::<io::Result<_>>())
                    .context("read the log")?;
            }
            match self.batch.pop_front() {
                Some(chunk) if self.request.until.is_some_and(|until| chunk.time > until) => {
                    return Ok(None);
                }
                Some(chunk) if self.request.since.is_some_and(|since| chunk.time < since) => {
                    continue;
                }
                Some(chunk) => return Ok(Some(chunk)),
                None => {}
            }
            let Some(finish) = &mut self.finish else {
                return Ok(None);
            };
            // All output is logged before the exit is reported, so one more round after that reads the rest.
            tokio::select! {
                () = finish => self.finish = None,
                Ok(()) = self.output_received.changed() => {}
            }
            self.end = block_in_place(|| reader.end()).context("read the log")?;
        }
    }
}
