//! A connection that a client has upgraded to HTTP/2 without TLS, as BuildKit's clients do. `connection` takes the socket
//! back from hyper and passes it to [`Upgrade::run`].

use std::io::{self, Cursor};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use hyper::header::UPGRADE;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Chain, Join};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};

use super::request::Request;
use super::response::Answer;
use crate::error::{Error, Result};

const HEAD: &[u8] =
    b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n";

/// The upgraded connection, which begins with whatever came right after the request.
pub type Stream = TokioIo<Join<Chain<Cursor<Bytes>, OwnedReadHalf>, OwnedWriteHalf>>;

/// An answer that takes over its connection.
pub struct Upgrade(Box<dyn FnOnce(Stream) -> BoxFuture<'static, hyper::Result<()>> + Send>);

/// Makes the answer after which `serve` has the connection. It fails unless the request asks for this upgrade.
pub fn upgrade(
    request: &Request,
    serve: impl FnOnce(Stream) -> BoxFuture<'static, hyper::Result<()>> + Send + 'static,
) -> Result<Answer> {
    match request.headers.get(UPGRADE) {
        Some(protocol) if protocol == "h2c" => Ok(Answer::H2c(Upgrade(Box::new(serve)))),
        _ => Err(Error::invalid("this route needs the header Upgrade: h2c")),
    }
}

impl Upgrade {
    /// Writes the head, and serves the connection until it ends. `buffered` is what hyper had read beyond the request.
    pub async fn run(self, socket: UnixStream, buffered: Bytes) -> io::Result<()> {
        let (reader, mut writer) = socket.into_split();
        writer.write_all(HEAD).await?;
        let stream = tokio::io::join(Cursor::new(buffered).chain(reader), writer);
        self.0(TokioIo::new(stream)).await.map_err(io::Error::other)
    }
}
