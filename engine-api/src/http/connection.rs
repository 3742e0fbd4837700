//! One client's connection: HTTP/1.1 requests in turn, until the client leaves or a handler hijacks the socket.
//!
//! hyper hands a connection over only after a 101, but some clients hijack after a 200. So when a handler wants the
//! connection, hyper is never given an answer: we stop driving it, take the socket back, and write the head ourselves.

use std::convert::Infallible;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use super::request_log::{self, RequestLog};
use super::response::{self, Answer};
use super::routes;
use crate::audit::Who;
use crate::engine::Engine;
use crate::error::Error;

/// The limit on a request's line and headers together, as on Docker.
const MAX_HEAD_SIZE: usize = 1 << 20;
/// How long a client that has its answer gets to stop sending.
pub const LINGER_TIMEOUT: Duration = Duration::from_secs(2);

/// Serves the requests that `who` sends on `stream`, and returns when the connection has ended.
pub async fn serve(stream: UnixStream, engine: Arc<Engine>, who: Who) {
    if let Err(error) = serve_requests(stream, engine, &who).await {
        log_error(&who, &error);
    }
}

/// Clients leave abruptly all the time, so a broken connection is only worth a line at debug level.
fn log_error(who: &Who, error: &dyn std::error::Error) {
    tracing::debug!("connection from {}: {error}", request_log::describe(who));
}

async fn serve_requests(stream: UnixStream, engine: Arc<Engine>, who: &Who) -> io::Result<()> {
    // hyper owns `stream`, so a second descriptor is needed to watch for a hang-up and to close gracefully.
    let duplicate = UnixStream::from_std(stream.as_fd().try_clone_to_owned()?.into())?;
    let (hijack_sender, mut hijacks) = mpsc::channel(1);
    let service = service_fn(move |request| {
        let answer = spawn_handler(engine.clone(), who.clone(), request);
        let hijack_sender = hijack_sender.clone();
        async move {
            match answer.await {
                Answer::Http(response) => {
                    Ok::<_, Infallible>(response::with_common_headers(response))
                }
                hijack @ (Answer::Hijack(_) | Answer::H2c(_)) => {
                    // This cannot fail: the receiver below lives for as long as this future is polled.
                    let _ = hijack_sender.send(hijack).await;
                    std::future::pending().await
                }
            }
        }
        .boxed()
    });
    let mut connection = http1::Builder::new()
        // TCP shows no difference between a client that has ended its input and one that has gone.
        .half_close(!matches!(who, Who::Remote { .. }))
        .max_buf_size(MAX_HEAD_SIZE)
        .title_case_headers(true)
        .serve_connection(TokioIo::new(stream), service);
    let hijack = tokio::select! {
        biased;
        outcome = &mut connection => {
            if let Err(error) = outcome {
                log_error(who, &error);
            }
            return close(duplicate).await;
        }
        Some(hijack) = hijacks.recv() => hijack,
        () = hung_up(&duplicate) => return Ok(()),
    };
    let parts = connection.into_parts();
    let (socket, buffered) = (parts.io.into_inner(), parts.read_buf);
    match hijack {
        Answer::Hijack(hijack) => hijack.run(socket, buffered, hung_up(&duplicate)).await,
        Answer::H2c(upgrade) => upgrade.run(socket, buffered).await,
        // hyper has been given every answer of this kind.
        Answer::Http(_) => Ok(()),
    }
}

/// Handles and logs a request on a task of its own, so that it is carried through even if its client leaves. If the
/// handler panics, the answer is a 500.
fn spawn_handler(
    engine: Arc<Engine>,
    who: Who,
    request: hyper::Request<Incoming>,
) -> impl Future<Output = Answer> {
    let log = RequestLog::start(&request, request_log::describe(&who));
    let log_after_panic = log.clone();
    let task = tokio::spawn(async move {
        let answer = routes::dispatch(engine, who, request).await;
        log.finish(answer.status());
        answer
    });
    async move {
        task.await.unwrap_or_else(|panic| {
            let answer = response::failure(&Error::Internal(panic.to_string()));
            log_after_panic.finish(answer.status());
            answer
        })
    }
}

/// Ends our direction of the connection, and for a while reads and discards what the client is still sending. Otherwise
/// the client's write would fail, and it would report that instead of the answer.
pub async fn close(mut socket: UnixStream) -> io::Result<()> {
    socket.shutdown().await?;
    let mut discarded = tokio::io::sink();
    tokio::time::timeout(LINGER_TIMEOUT, tokio::io::copy(&mut socket, &mut discarded)).await??;
    Ok(())
}

/// Returns when the client has closed both directions. Closing only one means the end of its input.
async fn hung_up(socket: &UnixStream) {
    while let Ok(ready) = socket.ready(Interest::WRITABLE).await
        && !ready.is_write_closed()
    {
        // Reporting `WouldBlock` makes tokio forget that the socket is writable, so that `ready` waits for the next
        // event. The result is only that same error.
        let _ = socket.try_io(Interest::WRITABLE, || {
            Err::<(), _>(io::ErrorKind::WouldBlock.into())
        });
    }
}
