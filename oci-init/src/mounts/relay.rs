//! A unix socket in the guest whose connections go to the host.

use std::fs::{self, Permissions};
use std::io;
use std::net::Shutdown;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::thread;

use bulkhead_protocol::mounts::FIRST_RELAY_PORT;
use socket2::{Domain, SockAddr, Socket, Type};

pub fn start(path: &str, number: u8) -> io::Result<()> {
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    thread::Builder::new().spawn(move || {
        for client in listener.incoming().flatten() {
            // The host bounds the connections, so dialling first bounds the threads.
            if let Ok(host) = dial(number) {
                let _ = thread::Builder::new().spawn(move || join(&client.into(), &host));
            }
        }
    })?;
    Ok(())
}

fn dial(number: u8) -> io::Result<Socket> {
    let host = Socket::new(Domain::VSOCK, Type::STREAM, None)?;
    host.connect(&SockAddr::vsock(
        libc::VMADDR_CID_HOST,
        FIRST_RELAY_PORT + u32::from(number),
    ))?;
    Ok(host)
}

fn join(client: &Socket, host: &Socket) -> io::Result<()> {
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, || {
            carry(client, host);
            // An idle stream, such as that of events, has to learn that its reader has left for good.
            let _ = rustix::event::poll(
                &mut [rustix::event::PollFd::new(
                    client,
                    rustix::event::PollFlags::empty(),
                )],
                None,
            );
            let _ = host.shutdown(Shutdown::Both);
        })?;
        carry(host, client);
        Ok(())
    })
}

fn carry(mut from: &Socket, mut to: &Socket) {
    if io::copy(&mut from, &mut to).is_err() {
        let _ = from.shutdown(Shutdown::Read);
    }
    let _ = to.shutdown(Shutdown::Write);
}
