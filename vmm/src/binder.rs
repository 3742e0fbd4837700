//! The binder: a process for each container on the host's network, which binds ports for it and does nothing else.
//!
//! A runner enters its jail before it knows its container, and that jail lets it bind nothing. So a guest without the
//! host's network gains no listening port by taking over its runner.

use std::fs::File;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::Context;
use bulkhead_protocol::{frame, is_link_local};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};

use crate::network::Transport;
use crate::{descriptors, jail, logging, subprocess};

/// The name of the subcommand that must lead to [`main`].
pub const SUBCOMMAND: &str = "binder";
/// How many connections may wait for the gateway to accept them.
const BACKLOG: i32 = 4096;

/// Where a socket is bound.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Binding {
    pub transport: Transport,
    /// A port of zero lets the host choose.
    pub address: SocketAddr,
    /// Whether an IPv6 socket takes no IPv4 clients.
    pub is_ipv6_only: bool,
}

/// Each message in either direction is a byte that carries any socket, and then a frame.
#[derive(Serialize, Deserialize)]
enum Request {
    /// Replies with the port, and the socket.
    Bind(Binding),
    /// Has the socket that comes with it listen.
    Listen,
}

/// The result of a request: a port, or an errno.
type Reply = Result<u16, i32>;

/// The runner's connection to its binder. The binder ends when this is dropped.
pub(crate) struct Binder(pub UnixStream);

impl Binder {
    /// Returns a new socket, and the port that it is bound to.
    pub fn bind(&self, binding: Binding) -> io::Result<(Socket, u16)> {
        let (socket, port) = self.call(&Request::Bind(binding), &[])?;
        Ok((socket.ok_or(io::ErrorKind::InvalidData)?, port))
    }

    /// Has a TCP socket from [`bind`](Self::bind) take connections.
    pub fn listen(&self, socket: &Socket) -> io::Result<()> {
        let file = File::from(OwnedFd::from(socket.try_clone()?));
        self.call(&Request::Listen, &[file]).map(drop)
    }

    fn call(&self, request: &Request, files: &[File]) -> io::Result<(Option<Socket>, u16)> {
        descriptors::send(&self.0, 0, files)?;
        frame::send(&self.0, request)?;
        // The frame is read even if there was no descriptor for the socket, so that the next reply is the next call's.
        let received = receive_socket(&self.0);
        let port = frame::receive::<Reply>(&self.0)?.map_err(io::Error::from_raw_os_error)?;
        Ok((received?, port))
    }
}

fn receive_socket(from: &UnixStream) -> io::Result<Option<Socket>> {
    let (_, mut files) = descriptors::receive(from)?;
    Ok(files.pop().map(|file| OwnedFd::from(file).into()))
}

/// Starts a binder that logs to `log`, and returns the runner's end of the connection to it.
pub(crate) fn spawn(log: File) -> io::Result<File> {
    let (runner_end, binder_end) = UnixStream::pair()?;
    let child = subprocess::spawn(SUBCOMMAND, &(), binder_end.into(), None, log)?;
    subprocess::reap(SUBCOMMAND, child);
    Ok(OwnedFd::from(runner_end).into())
}

/// Turns this process into a binder. `argument` is what followed the subcommand, and standard input is the socket to
/// the runner. The process must not have started a thread.
pub fn main(argument: &str) -> ! {
    let outcome =
        run(argument).inspect_err(|error| tracing::error!("the binder failed: {error:#}"));
    logging::flush();
    std::process::exit(outcome.is_err().into())
}

fn run(argument: &str) -> anyhow::Result<()> {
    subprocess::init::<()>(argument)?;
    let runner = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    rustix::process::setsid()?;
    rustix::thread::set_name(c"bulkhead-binder")?;
    jail::confine_binder().context("confine the binder")?;
    loop {
        match answer_one(&runner) {
            Err(error) if crate::is_disconnect(&error) => return Ok(()),
            outcome => outcome.context("answer the runner")?,
        }
    }
}

fn answer_one(runner: &UnixStream) -> io::Result<()> {
    let given = receive_socket(runner)?;
    let outcome = match (frame::receive(runner)?, given) {
        (Request::Bind(binding), _) => bind(binding).map(|(socket, port)| (Some(socket), port)),
        (Request::Listen, Some(socket)) => socket.listen(BACKLOG).map(|()| (None, 0)),
        (Request::Listen, None) => Err(Errno::BADF.into()),
    };
    let (socket, reply): (_, Reply) = match outcome {
        Ok((socket, port)) => (socket, Ok(port)),
        Err(error) => (None, Err(error.raw_os_error().unwrap_or(libc::EIO))),
    };
    // Our copy is closed before the frame goes out, so that the port is free as soon as the runner closes its own.
    descriptors::send(
        runner,
        0,
        &Vec::from_iter(socket.map(OwnedFd::from).map(File::from)),
    )?;
    frame::send(runner, &reply)
}

fn bind(binding: Binding) -> io::Result<(Socket, u16)> {
    let Binding {
        transport,
        address,
        is_ipv6_only,
    } = binding;
    if is_link_local(address.ip().to_canonical()) {
        return Err(Errno::ADDRNOTAVAIL.into());
    }
    let kind = match transport {
        Transport::Tcp => Type::STREAM,
        Transport::Udp => Type::DGRAM,
    };
    let socket = Socket::new(Domain::for_address(address), kind, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(is_ipv6_only)?;
    }
    // The gateway may still be closing the last listener's connections. For UDP this would let others share the port.
    socket.set_reuse_address(transport == Transport::Tcp)?;
    socket.bind(&address.into())?;
    let bound = socket.local_addr()?.as_socket().unwrap_or(address);
    Ok((socket, bound.port()))
}
