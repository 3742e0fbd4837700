//! Reads and writes the protocol's frames on a connection to the host, for tasks on the runtime. Threads use the
//! blocking functions of [`bulkhead_protocol::frame`].

use std::io;
use std::os::fd::OwnedFd;

use bulkhead_protocol::frame::{self, Frame, HEADER_LENGTH};
use serde::Serialize;
use socket2::Socket;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio_vsock::VsockStream;

/// Reads one frame and not a byte more.
pub async fn read_frame(host: &mut (impl AsyncRead + Unpin)) -> io::Result<Frame> {
    let mut header = [0; HEADER_LENGTH];
    host.read_exact(&mut header).await?;
    let (kind, length) = frame::decode_header(header)?;
    let mut payload = vec![0; length];
    host.read_exact(&mut payload).await?;
    Ok(Frame { kind, payload })
}

/// Writes one message. Its header and payload go in one write, since each write is a packet of its own.
pub async fn send(
    host: &mut (impl AsyncWrite + Unpin),
    message: &impl Serialize,
) -> io::Result<()> {
    let mut encoded = Vec::new();
    frame::send(&mut encoded, message)?;
    host.write_all(&encoded).await
}

/// Takes a connection off the runtime, for a thread to use.
pub fn into_blocking(host: VsockStream) -> io::Result<Socket> {
    let socket = Socket::from(OwnedFd::from(host));
    socket.set_nonblocking(false)?;
    Ok(socket)
}
