//! `/metrics`, on the API socket and on an address of its own, where nothing else is served.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;

use super::request::Request;
use super::response::{self, Answer};
use crate::engine::Engine;
use crate::error::{Error, Result};

const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const PATIENCE: Duration = Duration::from_secs(10);
const MAX_CONNECTIONS: usize = 16;

fn answer(engine: &Engine) -> Result<Answer> {
    Ok(
        response::whole(StatusCode::OK, crate::metrics::render(engine)?)
            .with_header("content-type", CONTENT_TYPE),
    )
}

pub async fn metrics(request: Request) -> Result<Answer> {
    answer(&request.engine)
}

pub async fn serve(listener: TcpListener, engine: Arc<Engine>) {
    let places = Arc::new(tokio::sync::Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(super::ACCEPT_RETRY).await;
            continue;
        };
        let engine = engine.clone();
        let service = service_fn(move |request: hyper::Request<_>| {
            let is_wanted = request.method() == "GET" && request.uri().path() == "/metrics";
            let answered = if is_wanted {
                answer(&engine)
            } else {
                Err(Error::NotFound("page not found".to_owned()))
            };
            std::future::ready(Ok::<_, Infallible>(
                match answered.unwrap_or_else(|error| response::failure(&error)) {
                    Answer::Http(response) => response,
                    Answer::Hijack(_) => hyper::Response::default(),
                },
            ))
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .serve_connection(TokioIo::new(stream), service);
        tokio::spawn(async move {
            (
                tokio::time::timeout(PATIENCE, connection).await.is_ok(),
                place,
            )
        });
    }
}
