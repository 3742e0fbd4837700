//! Answers, and the one place where an error gets its status code.

use bytes::Bytes;
use futures_util::stream;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Response, StatusCode};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::hijack::Hijack;
use super::routes::API_VERSION;
use crate::error::{Error, Result};

pub const JSON: &str = "application/json";

pub type Body = UnsyncBoxBody<Bytes, Error>;

pub enum Answer {
    Http(Response<Body>),
    Hijack(Box<Hijack>),
}

impl Answer {
    pub fn with_header(mut self, name: &'static str, value: &str) -> Self {
        if let (Self::Http(response), Ok(value)) = (&mut self, HeaderValue::try_from(value)) {
            response.headers_mut().insert(name, value);
        }
        self
    }
}

pub fn with_common_headers(mut response: Response<Body>) -> Response<Body> {
    let server = concat!("Bulkhead/", env!("CARGO_PKG_VERSION"), " (linux)");
    for (name, value) in [
        ("api-version", API_VERSION),
        // The CLI offers checkpoints only to such a daemon.
        ("docker-experimental", "true"),
        ("ostype", "linux"),
        ("server", server),
    ] {
        response
            .headers_mut()
            .insert(name, HeaderValue::from_static(value));
    }
    response
}

pub fn whole(status: StatusCode, bytes: impl Into<Bytes>) -> Answer {
    let mut response = Response::new(
        Full::new(bytes.into())
            .map_err(|never| match never {})
            .boxed_unsync(),
    );
    *response.status_mut() = status;
    Answer::Http(response)
}

pub fn empty(status: StatusCode) -> Answer {
    whole(status, "")
}

pub fn json_with(status: StatusCode, value: &Value) -> Answer {
    whole(status, format!("{value}\n")).with_header(CONTENT_TYPE.as_str(), JSON)
}

pub fn json(value: &Value) -> Answer {
    json_with(StatusCode::OK, value)
}

pub fn failure(error: &Error) -> Answer {
    let status = match error {
        Error::Invalid(_) => StatusCode::BAD_REQUEST,
        Error::Unauthorized(_) => StatusCode::UNAUTHORIZED,
        Error::Forbidden(_) | Error::Refused { .. } => StatusCode::FORBIDDEN,
        Error::NotFound(_) => StatusCode::NOT_FOUND,
        Error::Conflict(_) => StatusCode::CONFLICT,
        Error::Unsupported(_) => StatusCode::NOT_IMPLEMENTED,
        Error::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
        Error::Internal(_) => StatusCode::INTERNAL_SERVER_ERROR,
    };
    json_with(status, &json!({"message": error.to_string()}))
}

/// Takes the chunks of a streamed body.
pub struct Sink(mpsc::Sender<Result<Bytes>>);

impl Sink {
    pub async fn send(&self, chunk: impl Into<Bytes>) {
        let _ = self.0.send(Ok(chunk.into())).await;
    }

    pub async fn json(&self, value: &Value) {
        self.send(format!("{value}\n")).await;
    }
}

/// A 200 whose head goes out at once. `produce` is dropped if the client leaves, and its error breaks the connection.
pub fn streamed<F: Future<Output = Result<()>> + Send + 'static>(
    content_type: &str,
    produce: impl FnOnce(Sink) -> F,
) -> Answer {
    let (sender, mut receiver) = mpsc::channel(2);
    let producing = produce(Sink(sender.clone()));
    tokio::spawn(async move {
        tokio::select! {
            outcome = producing => if let Err(error) = outcome {
                let _ = sender.send(Err(error)).await;
            },
            () = sender.closed() => {}
        }
    });
    let frames = stream::poll_fn(move |context| receiver.poll_recv(context).map_ok(Frame::data));
    Answer::Http(Response::new(StreamBody::new(frames).boxed_unsync()))
        .with_header(CONTENT_TYPE.as_str(), content_type)
}
