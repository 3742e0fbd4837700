//! Runs a program in a sandbox, and keeps a bounded part of what it writes.

use std::collections::VecDeque;
use std::io;

use hyper::Method;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};

use super::sandboxes::Created;
use crate::cli::client::Client;

/// The first byte of a frame of standard error, in Docker's multiplexed stream.
const STDERR: u8 = 2;

/// The start and the end of a stream.
pub struct Excerpt {
    limit: usize,
    start: Vec<u8>,
    end: VecDeque<u8>,
    /// How many bytes the stream has had.
    length: u64,
}

impl Excerpt {
    fn new(limit: usize) -> Self {
        Self {
            limit,
            start: Vec::new(),
            end: VecDeque::new(),
            length: 0,
        }
    }

    fn push(&mut self, bytes: &[u8]) {
        let half = self.limit / 2;
        let (start, end) = bytes.split_at(bytes.len().min(half - self.start.len()));
        self.start.extend_from_slice(start);
        self.end.extend(end);
        self.end.drain(..self.end.len().saturating_sub(half));
        self.length += bytes.len() as u64;
    }

    /// Returns what has been kept, which is all of a stream that is within the limit.
    pub fn into_bytes(mut self) -> Vec<u8> {
        self.start.extend(self.end);
        self.start
    }

    /// Returns the stream as text, with a note where its middle has been cut.
    pub fn into_text(mut self) -> String {
        let (limit, length) = (self.limit, self.length);
        if length > limit as u64 {
            let note = format!(
                "\n[cut here: the output has {length} bytes, and {limit} are shown. For all of it, send it to a file and use \
                 sandbox_read_file.]\n"
            );
            self.start.extend(note.bytes());
        }
        String::from_utf8_lossy(&self.into_bytes()).into_owned()
    }
}

/// Standard output and standard error.
pub struct Output {
    pub stdout: Excerpt,
    pub stderr: Excerpt,
}

impl Output {
    /// Reads a multiplexed stream to its end, and keeps `limit` bytes of each part.
    pub async fn read(source: impl AsyncRead + Unpin, limit: usize) -> io::Result<Self> {
        let mut source = BufReader::new(source);
        let (mut stdout, mut stderr) = (Excerpt::new(limit), Excerpt::new(limit));
        let mut payload = Vec::new();
        while !source.fill_buf().await?.is_empty() {
            let [stream, ..] = source.read_u32().await?.to_be_bytes();
            let length = source.read_u32().await?;
            payload.clear();
            (&mut source)
                .take(length.into())
                .read_to_end(&mut payload)
                .await?;
            if stream == STDERR {
                &mut stderr
            } else {
                &mut stdout
            }
            .push(&payload);
        }
        Ok(Self { stdout, stderr })
    }
}

/// How a program has ended.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Exit {
    pub exit_code: u8,
    pub timed_out: bool,
}

/// A program to run.
pub struct Exec<'a> {
    pub arguments: &'a [&'a str],
    pub input: &'a [u8],
    pub timeout_seconds: u32,
    /// The most bytes that are kept of each stream.
    pub limit: usize,
}

impl Exec<'_> {
    /// Runs the program in the container at `route`. It is killed at its timeout, or once `cancelled` is ready.
    pub async fn run(
        &self,
        client: &Client,
        route: &str,
        cancelled: impl Future<Output = ()>,
    ) -> anyhow::Result<(Exit, Output)> {
        let request = json!({
            "Cmd": self.arguments,
            "Timeout": self.timeout_seconds,
            "AttachStdin": !self.input.is_empty(),
            "AttachStdout": true,
            "AttachStderr": true,
        });
        let Created { id } = serde_json::from_str(
            &client
                .call(Method::POST, &format!("{route}/exec"), &request)
                .await?,
        )?;
        let (reader, mut writer) =
            tokio::io::split(client.hijack(&format!("/exec/{id}/start")).await?);
        let feed_and_watch = async {
            let feed = async {
                writer.write_all(self.input).await?;
                writer.shutdown().await
            };
            let kill = async {
                cancelled.await;
                client
                    .call(Method::POST, &format!("/exec/{id}/kill"), &Value::Null)
                    .await
            };
            // Either fails only if the program has ended, and its exit code then tells.
            let _ = tokio::join!(feed, kill);
            std::future::pending().await
        };
        let output = tokio::select! {
            output = Output::read(reader, self.limit) => output?,
            never = feed_and_watch => never,
        };
        let details = client
            .call(Method::GET, &format!("/exec/{id}/json"), &Value::Null)
            .await?;
        Ok((serde_json::from_str(&details)?, output))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text_of(pieces: &[&str]) -> String {
        let mut excerpt = Excerpt::new(6);
        pieces
            .iter()
            .for_each(|piece| excerpt.push(piece.as_bytes()));
        excerpt.into_text()
    }

    #[test]
    fn only_a_stream_over_the_limit_loses_its_middle() {
        assert_eq!(text_of(&["ab", "éde"]), "abéde");
        let cut = text_of(&["ab", "cdefgh", "i"]);
        assert!(
            cut.starts_with("abc\n[cut here: the output has 9 bytes") && cut.ends_with("]\nghi"),
            "{cut}"
        );
    }
}
