//! A unix socket in the guest whose connections are relayed over vsock to a socket of the host's. This is how a bind of
//! a socket works, since virtio-fs cannot carry one.

use std::fs::{self, Permissions};
use std::future::pending;
use std::io;
use std::net::Shutdown;
use std::os::unix::fs::PermissionsExt;

use socket2::{SockRef, Socket};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncReadExt, Interest};
use tokio::net::{UnixListener, UnixStream};
use tokio_vsock::{VMADDR_CID_HOST, VsockAddr, VsockStream};

use crate::connection;
use crate::container::Container;
use crate::error::{self, Context};

/// How much of a client's data is read at a time.
const BUFFER_SIZE: usize = 8192;

/// Listens at `path`, and from then on relays each connection to the host's socket that has this number for `container`.
pub fn start(container: &Container, path: &str, number: u8) -> io::Result<()> {
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    let address = VsockAddr::new(VMADDR_CID_HOST, container.slot.relay_port(number));
    container.spawn(async move {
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
    let client_socket = SockRef::from(&client).try_clone()?;
    let mut to_host = connection::duplicate(&host)?;
    let (from_client, mut to_client) = client.split();
    let upstream = async {
        let copied = copy_to_host(from_client, &mut to_host).await;
        pass_on_end(copied, &client_socket, &SockRef::from(&to_host));
        // An idle stream, such as that of events, has to learn that its reader has left for good.
        hang_up(client_socket).await
    };
    let downstream = async {
        let copied = tokio::io::copy(&mut host, &mut to_client).await.map(drop);
        pass_on_end(
            copied,
            &SockRef::from(&host),
            &SockRef::from(to_client.as_ref()),
        );
        // The client may have more to send. Once it has not, both directions are shut down, which is a hang-up too.
        pending().await
    };
    tokio::select! {
        ended = upstream => ended,
        never = downstream => never,
    }
}

/// Copies to the end of the client's data. Unlike `tokio::io::copy`, this notices a reset while it waits for room.
async fn copy_to_host(
    mut client: impl AsyncRead + Unpin,
    host: &mut VsockStream,
) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER_SIZE];
    loop {
        match client.read(&mut buffer).await? {
            0 => return Ok(()),
            count => connection::write_all(host, &buffer[..count]).await?,
        }
    }
}

/// Passes on the end of one direction. If the receiver refused data, the sender is told.
fn pass_on_end(copied: io::Result<()>, from: &Socket, to: &Socket) {
    // A shutdown fails only if the socket is already disconnected.
    if copied.is_err() {
        let _ = from.shutdown(Shutdown::Read);
    }
    let _ = to.shutdown(Shutdown::Write);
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
