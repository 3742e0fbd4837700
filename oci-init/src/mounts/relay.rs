//! A unix socket in the guest whose connections are relayed over vsock to a socket of the host's. This is how a bind of
//! a socket works, since virtio-fs cannot carry one.

use std::fs::{self, Permissions};
use std::io;
use std::net::Shutdown;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::thread;

use bulkhead_protocol::mounts::FIRST_RELAY_PORT;
use rustix::event::{PollFd, PollFlags, poll};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::error::{self, Context};

/// Listens at `path`, and from then on relays each connection to the host's socket with this number.
pub fn start(path: &str, number: u8) -> io::Result<()> {
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    thread::Builder::new().spawn(move || {
        for client in listener.incoming().flatten() {
            // The host bounds its connections, so connecting first bounds the threads. If the host refuses, the
            // client finds its connection closed.
            let Ok(host) = connect_to_host(number) else {
                continue;
            };
            let spawned = thread::Builder::new().spawn(move || {
                error::log_if_failed(relay(&client.into(), &host).context("relay a connection"));
            });
            error::log_if_failed(spawned.context("relay a connection"));
        }
    })?;
    Ok(())
}

fn connect_to_host(number: u8) -> io::Result<Socket> {
    let host = Socket::new(Domain::VSOCK, Type::STREAM, None)?;
    host.connect(&SockAddr::vsock(
        libc::VMADDR_CID_HOST,
        FIRST_RELAY_PORT + u32::from(number),
    ))?;
    Ok(host)
}

/// Copies in both directions until both have ended, or the client has closed its socket.
fn relay(client: &Socket, host: &Socket) -> io::Result<()> {
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, || {
            copy(client, host);
            // An idle stream, such as that of events, has to learn that its reader has left for good. With no flags,
            // `poll` waits for the hang-up alone. Whatever either call returns, the connection is over.
            let _ = poll(&mut [PollFd::new(client, PollFlags::empty())], None);
            let _ = host.shutdown(Shutdown::Both);
        })?;
        copy(host, client);
        Ok(())
    })
}

/// Copies one direction to its end, and passes that end on. If the receiver refuses data, the sender is told.
fn copy(mut from: &Socket, mut to: &Socket) {
    // A shutdown fails only if the socket is already disconnected.
    if io::copy(&mut from, &mut to).is_err() {
        let _ = from.shutdown(Shutdown::Read);
    }
    let _ = to.shutdown(Shutdown::Write);
}
