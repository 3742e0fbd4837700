//! The client through which our own commands, such as `status` and `down`, call a running daemon.

use std::convert::Infallible;
use std::fmt::Display;
use std::io;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::header::{CONNECTION, SERVER, UPGRADE};
use hyper::upgrade::Upgraded;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::client::legacy;
use hyper_util::rt::TokioIo;
use hyperlocal::{UnixClientExt, UnixConnector};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::Value;
use tokio::io::AsyncRead;
use tokio_util::io::StreamReader;

/// How long the daemon has to answer a question about itself.
const QUERY_TIMEOUT: Duration = Duration::from_secs(30);
/// The most bytes of an answer that are read into memory.
const MAX_ANSWER_BYTES: usize = 16 << 20;
/// The daemon's `Server` header begins with this, which tells it from another program on the same socket.
const SERVER_PREFIX: &[u8] = b"Bulkhead/";

/// The body of a request, which may be a stream. Its default is empty.
pub type Body = UnsyncBoxBody<Bytes, Infallible>;

/// A client of the daemon on one API socket. It connects when it has a request to send.
pub struct Client {
    socket: PathBuf,
    http: legacy::Client<UnixConnector, Body>,
}

impl Client {
    pub fn new(socket: &Path) -> Self {
        Self {
            socket: socket.to_owned(),
            http: legacy::Client::unix(),
        }
    }

    /// Opens a bare connection, which shows whether a process listens on the socket, and which one.
    pub fn probe(&self) -> io::Result<UnixStream> {
        UnixStream::connect(&self.socket)
    }

    /// Fails unless it is Bulkhead that answers on the socket.
    pub async fn ping(&self) -> anyhow::Result<()> {
        self.query(Method::HEAD, "/_ping").await.map(drop)
    }

    /// Returns the body of Bulkhead's answer to a `GET` of `path`.
    pub async fn get(&self, path: &str) -> anyhow::Result<String> {
        self.query(Method::GET, path).await
    }

    /// Sends `body` as JSON, unless it is null, and returns the body of the answer. An error has the daemon's message.
    pub async fn call(&self, method: Method, path: &str, body: &Value) -> anyhow::Result<String> {
        read_text(check_status(self.send(method, path, json_body(body)).await?).await?).await
    }

    /// Returns the body of the answer to a `GET` of `path`, as it comes.
    pub async fn download(&self, path: &str) -> anyhow::Result<impl AsyncRead + Unpin + use<>> {
        let response = check_status(self.send(Method::GET, path, Body::default()).await?).await?;
        Ok(StreamReader::new(
            response
                .into_body()
                .map_err(io::Error::other)
                .into_data_stream(),
        ))
    }

    /// Posts to a route that takes the connection over, and returns that connection.
    pub async fn hijack(&self, path: &str) -> anyhow::Result<TokioIo<Upgraded>> {
        let request = Request::post(hyperlocal::Uri::new(&self.socket, path))
            .header(CONNECTION, "Upgrade")
            .header(UPGRADE, "tcp")
            .body(json_body(&Value::Object(Default::default())))?;
        let response = self
            .http
            .request(request)
            .await
            .map_err(|error| self.explain(&error))?;
        Ok(TokioIo::new(
            hyper::upgrade::on(check_status(response).await?).await?,
        ))
    }

    /// Sends a request, and returns when the head of the answer has come. There is no timeout, since the daemon may
    /// have any amount of work to do first.
    pub async fn send(
        &self,
        method: Method,
        path: &str,
        body: Body,
    ) -> anyhow::Result<Response<Incoming>> {
        let request = Request::builder()
            .method(method)
            .uri(hyperlocal::Uri::new(&self.socket, path))
            .body(body)?;
        let sent = self.http.request(request).await;
        sent.map_err(|error| self.explain(&error))
    }

    /// Sends a request without a body, and reads the whole answer, which must be Bulkhead's and a success.
    async fn query(&self, method: Method, path: &str) -> anyhow::Result<String> {
        let exchange = async {
            let response = self.send(method, path, Body::default()).await?;
            let server = response.headers().get(SERVER);
            if !server.is_some_and(|name| name.as_bytes().starts_with(SERVER_PREFIX)) {
                return Err(self.not_bulkhead());
            }
            let status = response.status();
            let text = read_text(response).await?;
            ensure!(
                status.is_success(),
                "the daemon answered {path} with {status}: {}",
                text.trim()
            );
            Ok(text)
        };
        tokio::time::timeout(QUERY_TIMEOUT, exchange)
            .await
            .with_context(|| format!("wait for an answer on {}", self.socket.display()))?
    }

    /// Words a failed request for the user. The library's own message names only the phase that failed.
    fn explain(&self, error: &legacy::Error) -> anyhow::Error {
        let socket = self.socket.display();
        let cause = std::error::Error::source(error).unwrap_or(error);
        if error.is_connect() {
            return anyhow!("Bulkhead is not running on {socket}: {cause}");
        }
        if cause.downcast_ref().is_some_and(hyper::Error::is_parse) {
            return self.not_bulkhead();
        }
        anyhow!("no answer on {socket}: {}", crate::error::chain(cause))
    }

    fn not_bulkhead(&self) -> anyhow::Error {
        anyhow!("what listens on {} is not Bulkhead", self.socket.display())
    }
}

/// The daemon's answer to a request that has failed.
#[derive(Debug, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    #[serde(skip)]
    pub status: StatusCode,
    pub message: String,
}

fn json_body(value: &Value) -> Body {
    match value {
        Value::Null => Body::default(),
        _ => Full::from(value.to_string()).boxed_unsync(),
    }
}

/// Turns an answer with the status of an error into a [`Refusal`].
pub async fn check_status(response: Response<Incoming>) -> anyhow::Result<Response<Incoming>> {
    let status = response.status();
    if !status.is_client_error() && !status.is_server_error() {
        return Ok(response);
    }
    let text = read_text(response).await?;
    let message = serde_json::from_str(&text).map_or(text, |Refusal { message, .. }| message);
    Err(Refusal { status, message }.into())
}

/// Escapes `text` for a segment of a path, or for a value in a query.
pub fn escape(text: &str) -> impl Display {
    utf8_percent_encode(text, NON_ALPHANUMERIC)
}

/// Reads the body of an answer to its end.
pub async fn read_text(response: Response<Incoming>) -> anyhow::Result<String> {
    let body = Limited::new(response.into_body(), MAX_ANSWER_BYTES)
        .collect()
        .await
        .map_err(anyhow::Error::from_boxed)
        .context("read the daemon's answer")?;
    Ok(String::from_utf8_lossy(&body.to_bytes()).into_owned())
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
    use tokio::net::UnixListener;

    use super::*;

    /// Returns what `get` makes of a server that sends `answer`.
    async fn get_from_server(answer: &str) -> Result<String, String> {
        let directory = tempfile::tempdir().unwrap();
        let socket = directory.path().join("api.sock");
        let listener = UnixListener::bind(&socket).unwrap();
        let serve = async {
            let (mut connection, _) = listener.accept().await.unwrap();
            let mut head = BufReader::new(&mut connection).lines();
            while !head.next_line().await.unwrap().unwrap().is_empty() {}
            connection.write_all(answer.as_bytes()).await.unwrap();
        };
        let client = Client::new(&socket);
        let (body, ()) = tokio::join!(client.get("/info"), serve);
        body.map_err(|error| format!("{error:#}"))
    }

    #[tokio::test]
    async fn only_a_success_of_bulkheads_is_an_answer() {
        let ours = "HTTP/1.1 200 OK\r\nServer: Bulkhead/1 (linux)\r\n\r\nbody";
        assert_eq!(get_from_server(ours).await.as_deref(), Ok("body"));
        for (answer, cause) in [
            (ours.replace("Bulkhead", "Docker"), "is not Bulkhead"),
            ("220 ready\r\n".to_owned(), "is not Bulkhead"),
            (ours.replace("200 OK", "403 Forbidden"), "Forbidden: body"),
            (String::new(), "no answer on"),
        ] {
            let message = get_from_server(&answer).await.unwrap_err();
            assert!(message.contains(cause), "{message}");
        }
    }

    #[tokio::test]
    async fn a_missing_socket_means_that_the_daemon_is_not_running() {
        let directory = tempfile::tempdir().unwrap();
        let client = Client::new(&directory.path().join("api.sock"));
        let message = client.ping().await.unwrap_err().to_string();
        assert!(message.starts_with("Bulkhead is not running"), "{message}");
        assert!(message.contains("No such file"), "{message}");
    }
}
