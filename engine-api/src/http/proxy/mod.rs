//! `bulkhead proxy`: a process in front of the daemon, whose clients do not notice that the daemon is restarted.
//!
//! Nomad takes a `wait` that breaks off for the container's exit, and kills its task. It also gives up on a log that breaks
//! off. So the proxy holds requests while the daemon is away, and makes those two anew when it is back.

mod logs;

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use hyper::body::{Body as _, Incoming};
use hyper::header::CONTENT_LENGTH;
use hyper::http::request::Parts;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::{UnixListener, UnixStream};

use super::response::{self, Answer, Body, Sink};
use super::{ACCEPT_RETRY_DELAY, version};
use crate::error::{Context, Error, Result};

/// How long a new request waits for the daemon. One that has been answered in part waits for ever.
const DAEMON_TIMEOUT: Duration = Duration::from_secs(60);
/// How often the daemon's socket is tried. No event says that a socket listens.
const RECONNECT_INTERVAL: Duration = Duration::from_millis(100);
/// The limit on the answer to a `wait`, which is a small JSON object.
const MAX_WAIT_ANSWER: usize = 64 << 10;

/// The way to the daemon.
#[derive(Clone)]
struct Daemon(Arc<PathBuf>);

impl Daemon {
    async fn connect(&self) -> UnixStream {
        loop {
            match UnixStream::connect(&*self.0).await {
                Ok(stream) => return stream,
                Err(_) => tokio::time::sleep(RECONNECT_INTERVAL).await,
            }
        }
    }

    /// Sends a request on a new connection, once the daemon listens.
    async fn send(&self, request: Request<Body>) -> hyper::Result<Response<Incoming>> {
        let stream = TokioIo::new(self.connect().await);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
        // Its error reaches whoever reads the answer.
        tokio::spawn(connection.with_upgrades());
        sender.send_request(request).await
    }

    /// Sends a request that has no body and changes nothing, until a daemon answers it.
    async fn ask(&self, head: &Parts) -> Response<Incoming> {
        loop {
            match self
                .send(Request::from_parts(head.clone(), Body::default()))
                .await
            {
                Ok(answer) => return answer,
                Err(_) => tokio::time::sleep(RECONNECT_INTERVAL).await,
            }
        }
    }
}

/// Passes the requests that come to `listener` on to the daemon at `socket`. It never returns.
pub async fn serve(listener: UnixListener, socket: &Path) {
    let daemon = Daemon(Arc::new(socket.to_owned()));
    loop {
        let Ok((client, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        let daemon = daemon.clone();
        let service = service_fn(move |request| {
            let answer = forward(daemon.clone(), request);
            async {
                Ok::<_, Infallible>(
                    answer
                        .await
                        .unwrap_or_else(|error| plain(response::failure(&error))),
                )
            }
        });
        let mut builder = hyper::server::conn::http1::Builder::new();
        let connection = builder
            .title_case_headers(true)
            .serve_connection(TokioIo::new(client), service);
        // An error means only that the client has left.
        tokio::spawn(connection.with_upgrades());
    }
}

fn plain(answer: Answer) -> Response<Body> {
    match answer {
        Answer::Http(response) => response,
        // The proxy makes no answer of these kinds.
        Answer::Hijack(_) | Answer::H2c(_) => Response::default(),
    }
}

fn pass_on(body: Incoming) -> Body {
    body.map_err(|error| Error::Unavailable(error.to_string()))
        .boxed_unsync()
}

/// Returns the value of a query's parameter.
fn param(head: &Parts, key: &str) -> Option<String> {
    let mut pairs = form_urlencoded::parse(head.uri.query()?.as_bytes());
    pairs
        .find(|(name, _)| name == key)
        .map(|(_, value)| value.into_owned())
}

async fn forward(daemon: Daemon, mut request: Request<Incoming>) -> Result<Response<Body>> {
    let client_upgrade = hyper::upgrade::on(&mut request);
    let (head, body) = request.into_parts();
    let wait_for_daemon = tokio::time::timeout(DAEMON_TIMEOUT, daemon.connect());
    (wait_for_daemon.await).map_err(|_| {
        Error::Unavailable(format!("Bulkhead is not running on {}", daemon.0.display()))
    })?;

    let path = version::strip_prefix(head.uri.path()).unwrap_or_default();
    let action = path
        .strip_prefix("/containers/")
        .and_then(|rest| rest.rsplit_once('/'));
    let action = action
        .map(|(_, action)| action)
        .filter(|_| body.is_end_stream());
    // A wait for the next exit would miss one that came while the daemon was away.
    let is_for_state = param(&head, "condition").is_none_or(|condition| condition == "not-running");
    let mut answer = match (&head.method, action) {
        (&Method::POST, Some("wait")) if is_for_state => return Ok(wait(daemon, head).await),
        (&Method::GET, Some("logs")) if logs::can_resume(&head) => {
            return logs::follow(daemon, head).await;
        }
        (&Method::GET | &Method::HEAD, _) if body.is_end_stream() => daemon.ask(&head).await,
        _ => daemon
            .send(Request::from_parts(head, pass_on(body)))
            .await
            .context("the daemon broke off")?,
    };
    if answer.status() == StatusCode::SWITCHING_PROTOCOLS {
        let daemon_upgrade = hyper::upgrade::on(&mut answer);
        tokio::spawn(async {
            if let (Ok(client), Ok(daemon)) = tokio::join!(client_upgrade, daemon_upgrade) {
                // However it ends, both connections are closed.
                let _ = tokio::io::copy_bidirectional(
                    &mut TokioIo::new(client),
                    &mut TokioIo::new(daemon),
                )
                .await;
            }
        });
    }
    Ok(answer.map(pass_on))
}

/// Returns a success with the head of `first`, whose body `produce` sends. It is given the body of `first`.
fn resumable<F: Future<Output = Result<()>> + Send + 'static>(
    first: Response<Incoming>,
    produce: impl FnOnce(Incoming, Sink) -> F,
) -> Response<Body> {
    if !first.status().is_success() {
        return first.map(pass_on);
    }
    let (mut head, body) = first.into_parts();
    head.headers.remove(CONTENT_LENGTH);
    let stream = plain(response::streamed(response::JSON, |sink| {
        produce(body, sink)
    }));
    Response::from_parts(head, stream.into_body())
}

/// Makes a request anew, for an answer that has broken off.
async fn ask_again(daemon: &Daemon, head: &Parts) -> Result<Incoming> {
    tokio::time::sleep(RECONNECT_INTERVAL).await;
    let answer = daemon.ask(head).await;
    if !answer.status().is_success() {
        return Err(Error::Unavailable(format!(
            "the daemon now answers {}",
            answer.status()
        )));
    }
    Ok(answer.into_body())
}

async fn wait(daemon: Daemon, head: Parts) -> Response<Body> {
    resumable(daemon.ask(&head).await, async move |mut body, sink| {
        loop {
            match Limited::new(body, MAX_WAIT_ANSWER).collect().await {
                Ok(exit) => break sink.send(exit.to_bytes()).await,
                Err(_) => body = ask_again(&daemon, &head).await?,
            }
        }
        Ok(())
    })
}
