//! A unix socket in the guest whose connections are relayed over vsock to a socket of the host's. This is how a bind of
//! a socket works, since virtio-fs cannot carry one.

use std::fs::{self, Permissions};
use std::future::pending;
use std::io;
use std::net::Shutdown;
use std::os::unix::fs::PermissionsExt;

use bulkhead_protocol::mounts::FIRST_RELAY_PORT;
use socket2::{SockRef, Socket};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, Interest};
use tokio::net::{UnixListener, UnixStream};
use tokio_vsock::{VMADDR_CID_HOST, VsockAddr, VsockStream};

use crate::error::{self, Context};

/// Listens at `path`, and from then on relays each connection to the host's socket with this number.
pub fn start(path: &str, number: u8) -> io::Result<()> {
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    let address = VsockAddr::new(VMADDR_CID_HOST, FIRST_RELAY_PORT + u32::from(number));
    tokio::spawn(async move {
        loop {
            // The host bounds its connections, so connecting first bounds the tasks. If either step fails, the client
            // finds its connection closed.
            if let Ok((client, _)) = listener.accept().await
                && let Ok(host) = VsockStream::connect(address).await
            {
                tokio::spawn(async {
                    error::log_if_failed(relay(client, host).await.context("relay a connection"));
                });
            }
        }
    });
    Ok(())
}

/// Copies in both directions until both have ended, or the client has closed its socket.
async fn relay(mut client: UnixStream, mut host: VsockStream) -> io::Result<()> {
    // The halves of a stream can shut down only its sending side, so these duplicates do the rest.
    let client_socket = SockRef::from(&client).try_clone()?;
    let host_socket = SockRef::from(&host).try_clone()?;
    let (from_client, to_client) = client.split();
    let (from_host, to_host) = host.split();
    let upstream = async {
        copy(from_client, &client_socket, to_host).await;
        // An idle stream, such as that of events, has to learn that its reader has left for good.
        hang_up(client_socket).await
    };
    let downstream = async {
        copy(from_host, &host_socket, to_client).await;
        // The client may have more to send. Once it has not, both directions are shut down, which is a hang-up too.
        pending().await
    };
    tokio::select! {
        ended = upstream => ended,
        never = downstream => never,
    }
}

/// Copies one direction to its end, and passes that end on. If the receiver refuses data, the sender is told through
/// `source`, the socket that `from` reads.
async fn copy(mut from: impl AsyncRead + Unpin, source: &Socket, mut to: impl AsyncWrite + Unpin) {
    // A shutdown fails only if the socket is already disconnected.
    if tokio::io::copy(&mut from, &mut to).await.is_err() {
        let _ = source.shutdown(Shutdown::Read);
    }
    let _ = to.shutdown().await;
}

/// Waits until `socket` is shut down in both directions. It must be a duplicate that nothing writes to, since this
/// discards the events that a writer would wait for.
async fn hang_up(socket: Socket) -> io::Result<()> {
    // SAFETY: the `Socket` owns its descriptor, and nothing here replaces or closes it while it is registered.
    let socket = unsafe { AsyncFd::register_with_interest(socket, Interest::WRITABLE) }?;
    loop {
        let mut guard = socket.writable().await?;
        if guard.ready().is_write_closed() {
            return Ok(());
        }
        guard.clear_ready();
    }
}
