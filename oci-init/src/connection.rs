//! Reads and writes the protocol's frames on a connection to the host, for tasks on the runtime. Threads use the
//! blocking functions of [`bulkhead_protocol::frame`].

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use bulkhead_protocol::Reply;
use bulkhead_protocol::frame::{self, Frame, HEADER_LENGTH};
use serde::Serialize;
use socket2::{Domain, SockAddr, SockRef, Socket, Type};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;
use tokio_vsock::{VMADDR_CID_HOST, VsockStream};

use crate::error::{Context, check};

/// How often a write that waits for room checks that the host is still there.
const RESET_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Connects to one of the host's ports. This blocks, and so does the connection.
pub fn dial(port: u32) -> Reply<Socket> {
    let connect = || {
        let socket = Socket::new(Domain::VSOCK, Type::STREAM, None)?;
        // The default of two seconds is too little for a host that is very busy.
        set_connect_timeout(&socket)?;
        socket.connect(&SockAddr::vsock(VMADDR_CID_HOST, port))?;
        io::Result::Ok(socket)
    };
    connect().context("connect to the host")
}

fn set_connect_timeout(socket: &Socket) -> io::Result<()> {
    const SO_VM_SOCKETS_CONNECT_TIMEOUT: libc::c_int = 6;
    let timeout = libc::timeval {
        tv_sec: 60,
        tv_usec: 0,
    };
    let length = size_of_val(&timeout).try_into().map_err(io::Error::other)?;
    // SAFETY: the kernel reads one `timeval`, which outlives the call.
    check(unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::AF_VSOCK,
            SO_VM_SOCKETS_CONNECT_TIMEOUT,
            (&raw const timeout).cast(),
            length,
        )
    })
}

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
