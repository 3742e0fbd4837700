//! `GET /metrics`, on the API socket and on the TCP address of the setting `metrics-address`, where nothing else is
//! served.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

use super::request::Request;
use super::request_log::RequestLog;
use super::response::{self, Answer};
use crate::engine::Engine;
use crate::error::{Error, Result};

const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// How long a TCP connection may last, so that idle ones cannot use up `MAX_CONNECTIONS`.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CONNECTIONS: usize = 16;

fn render(engine: &Engine) -> Result<Answer> {
    let text = engine.render_metrics()?;
    Ok(response::whole(StatusCode::OK, text).with_header("content-type", OPENMETRICS))
}

/// Handles `GET /metrics` on the API socket.
pub async fn metrics(request: Request) -> Result<Answer> {
    render(&request.engine)
}

/// Serves the metrics on `listener`, one request for each connection. It never returns.
pub async fn serve(listener: TcpListener, engine: Arc<Engine>) {
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = permits.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((stream, client)) => {
                let engine = engine.clone();
                tokio::spawn(async move {
                    serve_connection(stream, client, &engine).await;
                    drop(permit);
                });
            }
            Err(error) => {
                tracing::debug!("accept a connection for metrics: {error}");
                tokio::time::sleep(super::ACCEPT_RETRY_DELAY).await;
            }
        }
    }
}

async fn serve_connection(stream: TcpStream, client: SocketAddr, engine: &Engine) {
    let service = service_fn(|request| {
        std::future::ready(Ok::<_, Infallible>(handle(&request, client, engine)))
    });
    let connection = http1::Builder::new()
        .keep_alive(false)
        .serve_connection(TokioIo::new(stream), service);
    match tokio::time::timeout(CONNECTION_TIMEOUT, connection).await {
        Ok(Ok(())) => {}
        Ok(Err(error)) => tracing::debug!("connection from {client}: {error}"),
        Err(_) => tracing::debug!("connection from {client}: timed out"),
    }
}

fn handle(
    request: &hyper::Request<Incoming>,
    client: SocketAddr,
    engine: &Engine,
) -> Response<response::Body> {
    let log = RequestLog::start(request, client);
    let outcome = if request.method() == Method::GET && request.uri().path() == "/metrics" {
        render(engine)
    } else {
        Err(Error::NotFound("page not found".to_owned()))
    };
    let answer = outcome.unwrap_or_else(|error| response::failure(&error));
    log.finish(answer.status());
    match answer {
        Answer::Http(response) => response,
        // Neither of the answers above is a hijack.
        Answer::Hijack(_) | Answer::H2c(_) => Response::default(),
    }
}
