//! The daemon's end of one request. What comes back may be from a guest or a runner that has been taken over.

use std::io;

use bulkhead_protocol::frame::{self, Frame, HEADER_LENGTH, Kind, MAX_DATA};
use bulkhead_protocol::{Failure, Reply};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};

/// Both directions of a request.
pub struct Connection {
    /// From the runner or the guest.
    pub reader: FrameReader,
    /// To them.
    pub writer: FrameWriter,
}

/// Reads frames. A read that is cancelled leaves it unusable.
pub struct FrameReader {
    source: BufReader<OwnedReadHalf>,
    received: u64,
}

/// Writes frames.
pub struct FrameWriter(OwnedWriteHalf);

impl Connection {
    pub(super) fn new(stream: UnixStream) -> Self {
        let (reader, writer) = stream.into_split();
        Self {
            reader: FrameReader {
                source: BufReader::new(reader),
                received: 0,
            },
            writer: FrameWriter(writer),
        }
    }
}

impl FrameReader {
    /// The next frame.
    pub async fn frame(&mut self) -> io::Result<Frame> {
        let mut header = [0; HEADER_LENGTH];
        self.source.read_exact(&mut header).await?;
        let (kind, length) = frame::decode_header(header)?;
        let mut payload = vec![0; length];
        self.source.read_exact(&mut payload).await?;
        self.received += length as u64;
        Ok(Frame { kind, payload })
    }

    /// The bytes that all frames so far have carried.
    pub fn received(&self) -> u64 {
        self.received
    }

    /// The next frame, which must be a reply.
    pub async fn reply<T: DeserializeOwned>(&mut self) -> Reply<T> {
        self.frame()
            .await
            .and_then(|frame| frame.message())
            .map_err(lost)?
    }

    /// The next data frame's bytes, or `None` at the reply that ends them.
    pub async fn data(&mut self) -> Reply<Option<Vec<u8>>> {
        let frame = self.frame().await.map_err(lost)?;
        if frame.kind == Kind::Data {
            return Ok(Some(frame.payload));
        }
        frame.message::<Reply<()>>()?.map(|()| None)
    }

    /// The next message of a list, or `None` at the reply that ends it.
    pub async fn item<T: DeserializeOwned>(&mut self) -> Reply<Option<T>> {
        let frame = self.frame().await.map_err(lost)?;
        match frame.message::<Reply<()>>() {
            Ok(end) => end.map(|()| None),
            Err(_) => Ok(Some(frame.message()?)),
        }
    }

    /// Whether more bytes came before the connection closed. Safe to cancel.
    pub(super) async fn tick(&mut self) -> bool {
        self.source
            .read(&mut [0; 256])
            .await
            .is_ok_and(|count| count > 0)
    }
}

impl FrameWriter {
    async fn write(&mut self, kind: Kind, payload: &[u8]) -> io::Result<()> {
        self.0
            .write_all(&[&frame::encode_header(kind, payload.len())?[..], payload].concat())
            .await
    }

    pub(super) async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.write(Kind::Message, &Frame::of(message)?.payload)
            .await
    }

    /// Sends bytes, in as many frames as they need.
    pub async fn data(&mut self, bytes: &[u8]) -> io::Result<()> {
        for chunk in bytes.chunks(MAX_DATA) {
            self.write(Kind::Data, chunk).await?;
        }
        Ok(())
    }

    /// Says that no more bytes will come.
    pub async fn end(&mut self) -> io::Result<()> {
        self.write(Kind::End, &[]).await
    }
}

pub(super) fn lost(error: io::Error) -> Failure {
    match error.kind() {
        io::ErrorKind::InvalidData => Failure::other(error),
        _ => Failure::other("the VM ended unexpectedly"),
    }
}
