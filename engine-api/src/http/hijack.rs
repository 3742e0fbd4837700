//! A connection that has stopped being HTTP, and carries a process's streams.

use std::io;
use std::pin::pin;

use bulkhead_vmm::client::FrameWriter;
use bulkhead_vmm::records::Stream;
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use hyper::header::UPGRADE;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::request::Request;
use super::response::Answer;
use crate::containers::Output;
use crate::error::{Error, Result};

/// How output is put on the wire, for logs too.
#[derive(Clone, Copy)]
pub struct Framing {
    pub tty: bool,
    pub stdout: bool,
    pub stderr: bool,
}

impl Framing {
    pub fn content_type(self) -> &'static str {
        if self.tty {
            "application/vnd.docker.raw-stream"
        } else {
            "application/vnd.docker.multiplexed-stream"
        }
    }

    /// Appends one frame that holds all of `parts`, unless its stream was not asked for.
    pub fn put(self, wire: &mut Vec<u8>, stream: Stream, parts: &[&[u8]]) {
        if !(if stream == Stream::Stdout {
            self.stdout
        } else {
            self.stderr
        }) {
            return;
        }
        if !self.tty {
            let length = u32::try_from(parts.iter().map(|part| part.len()).sum::<usize>())
                .unwrap_or(u32::MAX);
            wire.extend(
                [stream as u8, 0, 0, 0]
                    .into_iter()
                    .chain(length.to_be_bytes()),
            );
        }
        parts.iter().for_each(|part| wire.extend_from_slice(part));
    }
}

pub struct Session {
    pub output: Output,
    pub input: Option<Input>,
}

pub struct Input {
    pub writer: BoxFuture<'static, Option<FrameWriter>>,
    /// Whether the client's end of input closes the process's. Otherwise it ends the session.
    pub closes: bool,
    pub detach_keys: DetachKeys,
    pub on_detach: Box<dyn FnOnce() + Send>,
}

pub struct Hijack {
    upgrade: bool,
    /// Whether what hyper has buffered is the rest of a body, and not input.
    in_body: bool,
    framing: Framing,
    session: BoxFuture<'static, Session>,
}

/// `session` is begun only after the head has been sent alone: docker-py loses output that arrives with it.
pub fn answer(request: &Request, framing: Framing, session: BoxFuture<'static, Session>) -> Answer {
    Answer::Hijack(Box::new(Hijack {
        upgrade: request.headers.contains_key(UPGRADE),
        in_body: request.body.rest.is_some(),
        framing,
        session,
    }))
}

impl Hijack {
    pub async fn run(
        self,
        mut socket: UnixStream,
        buffered: Bytes,
        hung_up: impl Future<Output = ()>,
    ) -> io::Result<()> {
        let status = if self.upgrade {
            "101 UPGRADED\r\nConnection: Upgrade\r\nUpgrade: tcp"
        } else {
            "200 OK"
        };
        let _ = socket
            .write_all(
                format!(
                    "HTTP/1.1 {status}\r\nContent-Type: {}\r\n\r\n",
                    self.framing.content_type()
                )
                .as_bytes(),
            )
            .await;
        let Session { mut output, input } = self.session.await;
        let (reader, mut writer) = socket.split();
        let mut reader =
            AsyncReadExt::chain(if self.in_body { &[][..] } else { &buffered[..] }, reader);

        let send = async {
            let mut wire = Vec::new();
            // A client that has gone is noticed below, once what it sent has been passed on.
            while let Some((stream, bytes)) = output.next().await {
                self.framing.put(&mut wire, stream, &[&bytes]);
                let _ = writer.write_all(&wire).await;
                wire.clear();
            }
        };
        let receive = async {
            let goes_on = match input {
                Some(input) => input.relay(&mut reader).await,
                None => true,
            };
            if goes_on {
                hung_up.await;
            }
        };
        futures_util::future::select(pin!(send), pin!(receive)).await;
        drop(output);
        super::close(socket).await
    }
}

impl Input {
    /// Says whether the session goes on after the input has ended.
    async fn relay(mut self, client: &mut (impl AsyncRead + Unpin)) -> bool {
        let Some(mut process) = self.writer.await else {
            return true;
        };
        let mut buffer = vec![0; 64 << 10];
        while let Ok(count @ 1..) = client.read(&mut buffer).await {
            let (bytes, detached) = self.detach_keys.filter(&buffer[..count]);
            if process.data(&bytes).await.is_err() {
                return true;
            }
            if detached {
                (self.on_detach)();
                return false;
            }
        }
        if self.closes {
            let _ = process.end().await;
        }
        self.closes
    }
}

/// The keys that leave a terminal without ending its process.
#[derive(Default)]
pub struct DetachKeys {
    keys: Vec<u8>,
    matched: usize,
}

impl DetachKeys {
    /// A list such as `ctrl-a,d`. Without a terminal, input is data, and no keys apply.
    pub fn parse(text: Option<&str>, tty: bool) -> Result<Self> {
        let text = text
            .filter(|text| !text.is_empty())
            .unwrap_or("ctrl-p,ctrl-q");
        let key = |name: &str| match name.as_bytes() {
            [letter] => Some(*letter),
            b"DEL" => Some(0x7f),
            [
                b'c',
                b't',
                b'r',
                b'l',
                b'-',
                letter @ (b'a'..=b'z' | b'@' | b'['..=b'_'),
            ] => Some(letter & 0x1f),
            _ => None,
        };
        let keys = text.split(',').map(key).collect::<Option<_>>();
        let keys =
            keys.ok_or_else(|| Error::Invalid(format!("Invalid detach keys ({text}) provided")))?;
        Ok(if tty {
            Self { keys, matched: 0 }
        } else {
            Self::default()
        })
    }

    /// The bytes to pass on, and whether the keys have been typed. What may be their start is held back.
    fn filter(&mut self, typed: &[u8]) -> (Vec<u8>, bool) {
        if self.keys.is_empty() {
            return (typed.to_vec(), false);
        }
        let mut passed = Vec::new();
        for &byte in typed {
            if byte != self.keys[self.matched] {
                passed.extend(&self.keys[..std::mem::take(&mut self.matched)]);
            }
            if byte == self.keys[self.matched] {
                self.matched += 1
            } else {
                passed.push(byte)
            }
            if self.matched == self.keys.len() {
                return (passed, true);
            }
        }
        (passed, false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn detach_keys_are_found_across_reads_and_a_false_start_is_passed_on() {
        let mut keys = DetachKeys::parse(None, true).unwrap();
        assert_eq!(keys.filter(b"a\x10"), (b"a".to_vec(), false));
        assert_eq!(keys.filter(b"b\x10\x10"), (b"\x10b\x10".to_vec(), false));
        assert_eq!(keys.filter(b"\x11c"), (vec![], true));
    }
}
