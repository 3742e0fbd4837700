//! The answers that handlers return, whole or streamed, and the one place where an error gets its status code.

use bollard_stubs::models::ErrorResponse;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Response, StatusCode};
use serde::Serialize;
use tokio::sync::mpsc;

use super::h2c::Upgrade;
use super::hijack::Hijack;
use super::version::API_VERSION;
use crate::error::{Error, Result};

/// The media type of most answers.
pub const JSON: &str = "application/json";
/// The media type of archives of files and of images.
pub const TAR: &str = "application/x-tar";

/// The body of an answer. An error in it breaks the connection, which is how a client learns that it is incomplete.
pub type Body = UnsyncBoxBody<Bytes, Error>;

/// What a handler returns.
pub enum Answer {
    Http(Response<Body>),
    /// The connection stops being HTTP, and carries a process's streams.
    Hijack(Box<Hijack>),
    /// The connection goes on as HTTP/2.
    H2c(Upgrade),
}

impl Answer {
    /// Returns the status code that the client is sent.
    pub fn status(&self) -> StatusCode {
        match self {
            Self::Http(response) => response.status(),
            Self::Hijack(hijack) => hijack.status(),
            Self::H2c(_) => StatusCode::SWITCHING_PROTOCOLS,
        }
    }

    /// Sets a header of an HTTP answer. A `value` that no header can hold is left out.
    pub fn with_header(mut self, name: &'static str, value: &str) -> Self {
        if let (Self::Http(response), Ok(value)) = (&mut self, HeaderValue::try_from(value)) {
            response.headers_mut().insert(name, value);
        }
        self
    }
}

/// Adds the headers that every HTTP answer of the API has.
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

/// Makes an answer whose whole body is known.
pub fn whole(status: StatusCode, bytes: impl Into<Bytes>) -> Answer {
    let mut response = Response::new(
        Full::new(bytes.into())
            .map_err(|never| match never {})
            .boxed_unsync(),
    );
    *response.status_mut() = status;
    Answer::Http(response)
}

/// Makes an answer with no body.
pub fn empty(status: StatusCode) -> Answer {
    whole(status, "")
}

/// Writes `value` as JSON with every object's keys sorted. Go sorts the keys of its maps, and clients that take a
/// container's first network or port rely on a stable order, which the models' hash maps lack.
pub fn encode(value: &impl Serialize) -> String {
    serde_json::to_value(value)
        .expect("answers hold only text, numbers and maps whose keys are text")
        .to_string()
}

/// Makes an answer whose body is `value` as one line of JSON.
pub fn json_with(status: StatusCode, value: &impl Serialize) -> Answer {
    whole(status, encode(value) + "\n").with_header(CONTENT_TYPE.as_str(), JSON)
}

/// Makes a 200 whose body is `value` as one line of JSON.
pub fn json(value: &impl Serialize) -> Answer {
    json_with(StatusCode::OK, value)
}

/// Makes the answer for an error, with the status code that Docker gives to its kind.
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
    json_with(
        status,
        &ErrorResponse {
            message: error.to_string(),
        },
    )
}

/// Takes the chunks of a streamed body.
pub struct Sink(mpsc::Sender<Result<Bytes>>);

impl Sink {
    /// Sends one chunk, and waits if the client is behind.
    pub async fn send(&self, chunk: impl Into<Bytes>) {
        // This fails only if the client has left, and then the producer is about to be dropped.
        let _ = self.0.send(Ok(chunk.into())).await;
    }

    /// Sends `value` as one line of JSON.
    pub async fn json(&self, value: &impl Serialize) {
        self.send(encode(value) + "\n").await;
    }
}

/// Makes a 200 whose head goes out at once, and whose body `produce` writes on a task of its own. That task is
/// dropped if the client leaves, and its error breaks the connection.
pub fn streamed<F: Future<Output = Result<()>> + Send + 'static>(
    content_type: &str,
    produce: impl FnOnce(Sink) -> F,
) -> Answer {
    let (sender, mut receiver) = mpsc::channel(2);
    let producing = produce(Sink(sender.clone()));
    let task = tokio::spawn(async move {
        tokio::select! {
            outcome = producing => if let Err(error) = outcome {
                // If the client has left, there is nobody to tell.
                let _ = sender.send(Err(error)).await;
            },
            () = sender.closed() => {}
        }
    });
    let frames = stream::poll_fn(move |context| receiver.poll_recv(context).map_ok(Frame::data));
    // A body whose task was cut off, as when the daemon stops, must not look complete.
    let cut_off = stream::once(task)
        .filter_map(async |outcome| Some(Err(Error::Unavailable(outcome.err()?.to_string()))));
    Answer::Http(Response::new(
        StreamBody::new(frames.chain(cut_off)).boxed_unsync(),
    ))
    .with_header(CONTENT_TYPE.as_str(), content_type)
}
