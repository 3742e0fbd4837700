//! The daemon's end of one request to a runner or its guest's init. What comes back is untrusted, since either may
//! have been taken over.

use std::io;

use bulkhead_protocol::Reply;
use bulkhead_protocol::frame::{self, Frame, HEADER_LENGTH, Kind, MAX_DATA};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};

use super::directory::RunnerDirectory;

/// Both directions of a request.
pub struct Connection {
    /// The frames from the runner or the guest.
    pub reader: FrameReader,
    /// The frames to the runner or the guest.
    pub writer: FrameWriter,
}

/// Reads frames. A read that is cancelled leaves it unusable.
pub struct FrameReader {
    source: BufReader<OwnedReadHalf>,
    received: u64,
    /// Its log gives the cause if the connection breaks.
    directory: RunnerDirectory,
}

/// Writes frames.
pub struct FrameWriter(OwnedWriteHalf);

impl Connection {
    pub(super) fn new(stream: UnixStream, directory: RunnerDirectory) -> Self {
        let (reader, writer) = stream.into_split();
        Self {
            reader: FrameReader {
                source: BufReader::new(reader),
                received: 0,
                directory,
            },
            writer: FrameWriter(writer),
        }
    }
}

/// Reads one frame, and not a byte more.
pub(super) async fn read_frame(source: &mut (impl AsyncRead + Unpin)) -> io::Result<Frame> {
    let mut header = [0; HEADER_LENGTH];
    source.read_exact(&mut header).await?;
    let (kind, length) = frame::decode_header(header)?;
    let mut payload = vec![0; length];
    source.read_exact(&mut payload).await?;
    Ok(Frame { kind, payload })
}

impl FrameReader {
    /// Reads the next frame, of any kind.
    pub async fn frame(&mut self) -> io::Result<Frame> {
        let frame = read_frame(&mut self.source).await?;
        self.received += frame.payload.len() as u64;
        Ok(frame)
    }

    /// Reads the next frame, or fails with the cause for which the connection broke.
    async fn frame_or_failure(&mut self) -> Reply<Frame> {
        match self.frame().await {
            Ok(frame) => Ok(frame),
            Err(error) => Err(self.directory.explain(error).await),
        }
    }

    /// Returns the number of bytes that all frames so far have carried.
    pub fn received(&self) -> u64 {
        self.received
    }

    /// Reads the next frame, which must be a reply.
    pub async fn reply<T: DeserializeOwned>(&mut self) -> Reply<T> {
        self.frame_or_failure().await?.message()?
    }

    /// Reads the next data frame's bytes, or `None` at the reply that ends the data.
    pub async fn data(&mut self) -> Reply<Option<Vec<u8>>> {
        let frame = self.frame_or_failure().await?;
        if frame.kind == Kind::Data {
            return Ok(Some(frame.payload));
        }
        frame.message::<Reply<()>>()?.map(|()| None)
    }

    /// Reads the next message of a list, or `None` at the reply that ends the list.
    pub async fn item<T: DeserializeOwned>(&mut self) -> Reply<Option<T>> {
        let frame = self.frame_or_failure().await?;
        match frame.message::<Reply<()>>() {
            Ok(end) => end.map(|()| None),
            Err(_) => Ok(Some(frame.message()?)),
        }
    }

    /// Waits for bytes, and returns the last that has come, or `None` if the connection closes first.
    pub(super) async fn last_byte(&mut self) -> Option<u8> {
        let mut bytes = [0; 256];
        let count = self.source.read(&mut bytes).await.ok()?;
        bytes[..count].last().copied()
    }
}

impl FrameWriter {
    async fn write(&mut self, kind: Kind, payload: &[u8]) -> io::Result<()> {
        let header = frame::encode_header(kind, payload.len())?;
        self.0.write_all(&[&header[..], payload].concat()).await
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
