//! Reads and writes the protocol's frames on a connection to the host, for tasks on the runtime. Threads use the
//! blocking functions of [`bulkhead_protocol::frame`].

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use bulkhead_protocol::frame::{self, Frame, HEADER_LENGTH};
use serde::Serialize;
use socket2::{SockRef, Socket};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;
use tokio_vsock::VsockStream;

/// How often a write that waits for room checks that the host is still there.
const RESET_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Reads one frame and not a byte more.
pub async fn read_frame(host: &mut VsockStream) -> io::Result<Frame> {
    let mut header = [0; HEADER_LENGTH];
    host.read_exact(&mut header).await?;
    let (kind, length) = frame::decode_header(header)?;
    let mut payload = vec![0; length];
    host.read_exact(&mut payload).await?;
    Ok(Frame { kind, payload })
}

/// Writes one message. Its header and payload go in one write, since each write is a packet of its own.
pub async fn send(host: &mut VsockStream, message: &impl Serialize) -> io::Result<()> {
    let mut encoded = Vec::new();
    frame::send(&mut encoded, message)?;
    write_all(host, &encoded).await
}

/// Writes all of `data`, and waits for as long as the host does not read. Fails if the host resets the connection.
///
/// No event tells a waiting writer of a reset while the socket still holds unread data: Linux's `vsock_poll` then
/// reports neither room nor a hang-up. An empty write does fail, so a long wait is interrupted for one.
pub async fn write_all(host: &mut VsockStream, mut data: &[u8]) -> io::Result<()> {
    while !data.is_empty() {
        let written = match timeout(RESET_CHECK_INTERVAL, host.write(data)).await {
            Ok(written) => written?,
            Err(_elapsed) => SockRef::from(&*host).send(&[])?,
        };
        data = &data[written..];
    }
    Ok(())
}

/// Returns a second handle to the connection, so that one task can read while another writes.
pub fn duplicate(host: &VsockStream) -> io::Result<VsockStream> {
    VsockStream::new(host.as_fd().try_clone_to_owned()?.into())
}

/// Takes a connection off the runtime, for a thread to use.
pub fn into_blocking(host: VsockStream) -> io::Result<Socket> {
    let socket = Socket::from(OwnedFd::from(host));
    socket.set_nonblocking(false)?;
    Ok(socket)
}
