//! A connection that has stopped being HTTP and carries a process's streams, for attach and exec. Docker calls that
//! hijacking. `connection` takes the socket back from hyper and passes it to [`Hijack::run`].

use std::io;
use std::ops::ControlFlow;
use std::pin::pin;

use bulkhead_vmm::client::FrameWriter;
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use hyper::StatusCode;
use hyper::header::UPGRADE;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::detach_keys::DetachKeys;
use super::framing::Framing;
use super::request::Request;
use super::response::Answer;
use crate::containers::Output;

/// The most input that is read from the client at once.
const INPUT_CHUNK_SIZE: usize = 64 << 10;

/// The streams of the process that a client is attached to.
pub struct Session {
    pub output: Output,
    /// This is `None` if the client sends no input, or the process takes none.
    pub input: Option<Input>,
}

/// Where the client's input goes.
pub struct Input {
    /// Resolves to the process's standard input once that exists, or to `None` if it never will.
    pub writer: BoxFuture<'static, Option<FrameWriter>>,
    pub on_eof: OnEof,
    pub detach_keys: DetachKeys,
    /// Is called when the client types the detach keys.
    pub on_detach: Box<dyn FnOnce() + Send>,
}

/// What happens when the client's input ends.
#[derive(Clone, Copy)]
pub enum OnEof {
    /// The process's standard input is closed, and the client still gets its output.
    CloseStdin,
    /// The session ends, and the process's standard input stays open for the next client.
    EndSession,
}

/// An answer that takes over its connection.
pub struct Hijack {
    /// Whether the client asked for an upgrade. It is answered with a 101 if so, and otherwise with a 200.
    upgrade: bool,
    /// Whether what hyper has buffered is the rest of the request's body, and so is not input.
    in_body: bool,
    framing: Framing,
    session: BoxFuture<'static, Session>,
}

/// Makes the answer that hijacks `request`'s connection. `session` is begun only after the head has been sent on its
/// own, because docker-py loses output that arrives together with it.
pub fn answer(request: &Request, framing: Framing, session: BoxFuture<'static, Session>) -> Answer {
    Answer::Hijack(Box::new(Hijack {
        upgrade: request.headers.contains_key(UPGRADE),
        in_body: request.body.rest.is_some(),
        framing,
        session,
    }))
}

impl Hijack {
    /// Returns the status code in the head that `run` writes.
    pub fn status(&self) -> StatusCode {
        if self.upgrade {
            StatusCode::SWITCHING_PROTOCOLS
        } else {
            StatusCode::OK
        }
    }

    fn head(&self) -> String {
        let status = if self.upgrade {
            "101 UPGRADED\r\nConnection: Upgrade\r\nUpgrade: tcp"
        } else {
            "200 OK"
        };
        let content_type = self.framing.content_type();
        format!("HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\n\r\n")
    }

    /// Writes the head, and relays both directions until the output ends, the client detaches or `hung_up` resolves.
    /// `buffered` is what hyper had read beyond the request.
    pub async fn run(
        self,
        mut socket: UnixStream,
        buffered: Bytes,
        hung_up: impl Future<Output = ()>,
    ) -> io::Result<()> {
        // The session is begun even if the client has gone, because that is what starts an exec.
        let _ = socket.write_all(self.head().as_bytes()).await;
        let Session { mut output, input } = self.session.await;
        let (reader, mut writer) = socket.split();
        let early_input = if self.in_body { &[][..] } else { &buffered[..] };
        let mut reader = AsyncReadExt::chain(early_input, reader);

        let send = async {
            let mut wire = Vec::new();
            while let Some((stream, bytes)) = output.next().await {
                self.framing.append_frame(&mut wire, stream, &[&bytes]);
                // A client that has gone is noticed by `receive`, once all that it sent has been passed on.
                let _ = writer.write_all(&wire).await;
                wire.clear();
            }
        };
        let receive = async {
            if let Some(input) = input
                && input.relay(&mut reader).await.is_break()
            {
                return;
            }
            hung_up.await;
        };
        futures_util::future::select(pin!(send), pin!(receive)).await;
        drop(output);
        super::connection::close(socket).await
    }
}

impl Input {
    /// Passes the client's input to the process until either stops, and returns whether the session continues.
    async fn relay(mut self, client: &mut (impl AsyncRead + Unpin)) -> ControlFlow<()> {
        let Some(mut stdin) = self.writer.await else {
            return ControlFlow::Continue(());
        };
        let mut buffer = vec![0; INPUT_CHUNK_SIZE];
        while let Ok(count @ 1..) = client.read(&mut buffer).await {
            let (bytes, detached) = self.detach_keys.filter(&buffer[..count]);
            if stdin.data(&bytes).await.is_err() {
                // The process takes no more input, but the rest of its output may still be on its way.
                return ControlFlow::Continue(());
            }
            if detached {
                (self.on_detach)();
                return ControlFlow::Break(());
            }
        }
        match self.on_eof {
            OnEof::CloseStdin => {
                // This fails only if the process has gone, and its input with it.
                let _ = stdin.end().await;
                ControlFlow::Continue(())
            }
            OnEof::EndSession => ControlFlow::Break(()),
        }
    }
}
