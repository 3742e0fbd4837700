//! `docker logs`.

use std::fs::File;
use std::time::SystemTime;

use bulkhead_vmm::records::{LogChunk, LogReader};
use futures_util::future::{BoxFuture, FutureExt};
use tokio::sync::watch;

use super::vm::LOG;
use super::{Container, WaitCondition};
use crate::error::{Context, Error, Result};

#[derive(Default)]
pub struct LogRequest {
    pub follow: bool,
    pub tail: Option<usize>,
    pub since: Option<SystemTime>,
    pub until: Option<SystemTime>,
}

pub struct Logs {
    request: LogRequest,
    /// A container that has never run has no log.
    reader: Option<LogReader>,
    /// How far to read before looking again.
    end: u64,
    news: watch::Receiver<Option<u64>>,
    /// While following: comes with the exit, or with `until`.
    finish: Option<BoxFuture<'static, ()>>,
}

impl Container {
    pub fn logs(&self, request: LogRequest) -> Result<Logs> {
        // In this order: an exit after we have seen it running is heard, and all output before that is then logged.
        let (exit, news, view) = (
            self.wait(WaitCondition::NextExit),
            self.console.received.subscribe(),
            self.view(),
        );
        if view.options.log_config.limit()?.is_none() {
            return Err(Error::Unsupported(
                "configured logging driver does not support reading".to_owned(),
            ));
        }
        let left = request
            .until
            .map(|until| until.duration_since(SystemTime::now()).unwrap_or_default());
        let finish = async move {
            drop(tokio::time::timeout(left.unwrap_or(std::time::Duration::MAX), exit).await)
        };
        let finish = (request.follow && view.runner.is_some()).then(|| finish.boxed());
        let open = |file| tokio::task::block_in_place(|| LogReader::new(file, request.tail));
        let reader = File::open(self.directory.join(LOG))
            .ok()
            .map(open)
            .transpose()
            .context("read the log")?;
        let end = reader
            .as_ref()
            .map_or(Ok(0), LogReader::end)
            .context("read the log")?;
        Ok(Logs {
            request,
            reader,
            end,
            news,
            finish,
        })
    }
}

impl Logs {
    pub async fn next(&mut self) -> Result<Option<LogChunk>> {
        let Some(reader) = &mut self.reader else {
            return Ok(None);
        };
        loop {
            tokio::task::consume_budget().await;
            match reader.next_chunk(self.end).context("read the log")? {
                Some(chunk) if self.request.until.is_some_and(|until| chunk.time > until) => {
                    return Ok(None);
                }
                Some(chunk) if Some(chunk.time) < self.request.since => continue,
                Some(chunk) => return Ok(Some(chunk)),
                None => {}
            }
            let Some(finish) = &mut self.finish else {
                return Ok(None);
            };
            tokio::select! {
                () = finish => self.finish = None,
                Ok(()) = self.news.changed() => {}
            }
            self.end = reader.end().context("read the log")?;
        }
    }
}
