//! The Docker Engine API on a unix socket. Handlers parse, call the engine and render; one file for each resource.

mod archive;
mod attach;
mod build;
mod checkpoints;
mod commit;
mod containers;
mod create;
mod endpoints;
mod events;
mod exec;
mod format;
mod hijack;
mod image_archives;
mod images;
mod inspect;
mod logs;
mod metrics;
mod nesting;
mod networks;
mod progress;
mod pull;
mod registries;
mod request;
mod response;
mod routes;
mod scope;
mod stats;
mod system;
mod top;
mod volumes;

use std::convert::Infallible;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;

pub use self::metrics::serve as serve_metrics;
use self::response::Answer;
use crate::audit::Who;
use crate::containers::Relayed;
use crate::engine::Engine;

/// Accepting fails for want of descriptors, and there is no event for when some are free.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// For a request's line and headers together, as on Docker.
const MAX_HEAD: usize = 1 << 20;
/// How long a client that has its answer gets to stop sending.
const LINGER: Duration = Duration::from_secs(2);

pub async fn serve(listener: UnixListener, engine: Arc<Engine>) {
    tokio::spawn(serve_relays(engine.clone()));
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                if let Ok(who) = identify(&stream) {
                    tokio::spawn(serve_connection(stream, engine.clone(), who));
                }
            }
            Err(error) => {
                tracing::warn!("accept a connection: {error}");
                tokio::time::sleep(ACCEPT_RETRY).await;
            }
        }
    }
}

fn identify(client: &UnixStream) -> io::Result<Who> {
    let credentials = client.peer_cred()?;
    let program = credentials
        .pid()
        .and_then(|pid| std::fs::read_to_string(format!("/proc/{pid}/comm")).ok());
    Ok(Who::Client {
        uid: credentials.uid(),
        pid: credentials.pid(),
        program: program.unwrap_or_default().trim_end().to_owned(),
    })
}

async fn serve_relays(engine: Arc<Engine>) {
    while let Some(Relayed {
        container,
        stream,
        place,
    }) = engine.containers.next_relayed().await
    {
        tokio::spawn(
            serve_connection(stream, engine.clone(), Who::Guest { container }).map(|_| drop(place)),
        );
    }
}

/// hyper hands a connection over only after a 101, but some clients hijack after a 200. So a handler that wants the
/// connection never answers hyper: we stop driving hyper, take the socket back, and write the head ourselves.
async fn serve_connection(stream: UnixStream, engine: Arc<Engine>, who: Who) -> io::Result<()> {
    let observer = UnixStream::from_std(stream.as_fd().try_clone_to_owned()?.into())?;
    let (takeover, mut takeovers) = mpsc::channel(1);
    let service = service_fn(move |request| {
        // On a task of its own, a request is carried through even if its client leaves.
        let (handled, takeover) = (
            tokio::spawn(routes::dispatch(engine.clone(), who.clone(), request)),
            takeover.clone(),
        );
        async move {
            match handled.await.unwrap_or_else(|panic| {
                response::failure(&crate::error::Error::Internal(panic.to_string()))
            }) {
                Answer::Http(response) => {
                    Ok::<_, Infallible>(response::with_common_headers(response))
                }
                Answer::Hijack(hijack) => {
                    let _ = takeover.send(hijack).await;
                    std::future::pending().await
                }
            }
        }
        .boxed()
    });
    let mut connection = http1::Builder::new()
        .half_close(true)
        .max_buf_size(MAX_HEAD)
        .title_case_headers(true)
        .serve_connection(TokioIo::new(stream), service);
    let hijack = tokio::select! {
        biased;
        _ = &mut connection => return close(observer).await,
        Some(hijack) = takeovers.recv() => hijack,
        () = hung_up(&observer) => return Ok(()),
    };
    let parts = connection.into_parts();
    hijack
        .run(parts.io.into_inner(), parts.read_buf, hung_up(&observer))
        .await
}

/// A client whose write fails reports that, and not the answer, so what it is still sending is read and dropped.
async fn close(mut socket: UnixStream) -> io::Result<()> {
    socket.shutdown().await?;
    tokio::time::timeout(LINGER, tokio::io::copy(&mut socket, &mut tokio::io::sink()))
        .await?
        .map(drop)
}

/// Returns when the client has closed both directions. Closing only one means the end of its input.
async fn hung_up(observer: &UnixStream) {
    while observer
        .ready(Interest::WRITABLE)
        .await
        .is_ok_and(|ready| !ready.is_write_closed())
    {
        let _ = observer.try_io(Interest::WRITABLE, || {
            Err::<(), _>(io::ErrorKind::WouldBlock.into())
        });
    }
}
