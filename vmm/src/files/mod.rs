//! The file server: a process for each VM that has mounts, confined to them. The runner forwards the guest's FUSE
//! messages to it, so it never sees guest memory. Every message is treated as hostile.

#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod handles;
mod locks;
pub(crate) mod lookup_attr_cache;
mod node;
mod replies;
mod session;
mod stat_override;
#[cfg(test)]
mod tests;
mod tree;
mod waiters;
pub(crate) mod wire;
mod xattrs;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};

use self::replies::Replies;
use self::session::Session;
use crate::{descriptors, jail, logging, subprocess};

/// The name of the subcommand that must lead to [`main`].
pub const SUBCOMMAND: &str = "file-server";
/// The most shares that one server can be given.
pub const MAX_SHARES: usize = descriptors::MAX_FILES;
/// How often a lock that the guest waits for is tried again. The host has no event for a lock's release, and a thread
/// that blocked on one could not be interrupted.
const LOCK_RETRY_INTERVAL: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 10_000_000,
};

/// How a share is served.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Rules {
    /// Whether every change is refused.
    pub read_only: bool,
    /// Whether the files are there for containers alone. Otherwise they are the user's, and must make sense to the host.
    pub is_volume: bool,
}

/// A file or directory to serve.
pub struct Share {
    /// The file or directory itself, which may be opened with `O_PATH`.
    pub root: File,
    /// What the guest may do with it.
    pub rules: Rules,
}

/// Returns where `file` leads, if a guest would see it as a symbolic link.
pub fn link_target(file: &File, rules: Rules) -> io::Result<Option<PathBuf>> {
    let node = node::Node::new(file.try_clone()?.into(), 0, rules)?;
    let target = (node.look()?.1.kind() == libc::S_IFLNK)
        .then(|| node.link_target())
        .transpose()?;
    Ok(target.map(|target| OsString::from_vec(target).into()))
}

/// Starts a server that logs to `log`, and returns the socket to it. The server ends when that is closed.
pub(crate) fn spawn(shares: Vec<Share>, log: File) -> io::Result<File> {
    let (runner_end, server_end) = UnixStream::pair()?;
    let (roots, rules): (Vec<_>, Vec<_>) = shares
        .into_iter()
        .map(|share| (share.root, share.rules))
        .unzip();
    descriptors::send(&runner_end, 0, &roots)?;
    let child = subprocess::spawn(SUBCOMMAND, &rules, server_end.into(), log)?;
    subprocess::reap(SUBCOMMAND, child);
    Ok(OwnedFd::from(runner_end).into())
}

/// Turns this process into a file server. `argument` is what followed the subcommand, and standard input is the
/// socket to the runner. The process must not have started a thread.
pub fn main(argument: &str) -> ! {
    // The default hook's bare message would be taken for the runner's, whose log this process shares.
    std::panic::set_hook(Box::new(|panic| tracing::error!("the file server {panic}")));
    let outcome = run(argument);
    logging::flush();
    if let Err(error) = outcome {
        tracing::error!("the file server failed: {error:#}");
        std::process::exit(1);
    }
    std::process::exit(0)
}

fn run(argument: &str) -> anyhow::Result<()> {
    let rules: Vec<Rules> = subprocess::init(argument)?;
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (_, roots) = descriptors::receive(&socket).context("receive the shares")?;
    let shares: Vec<_> = roots
        .into_iter()
        .zip(rules)
        .map(|(root, rules)| Share { root, rules })
        .collect();
    rustix::process::setsid()?;
    rustix::process::umask(rustix::fs::Mode::empty());
    rustix::thread::set_name(c"bulkhead-files")?;
    let host_user = rustix::process::geteuid().as_raw();
    jail::confine_file_server(&shares).context("confine the file server")?;
    tracing::info!(shares = shares.len(), "the file server started");
    let session = Session::new(shares, host_user, Replies::new(socket.try_clone()?))?;
    serve(session, socket)
}

/// Serves requests, each of which follows its big-endian 32-bit length, until the runner closes the socket.
fn serve(mut session: Session, socket: UnixStream) -> anyhow::Result<()> {
    let mut requests = BufReader::new(socket);
    let mut message = vec![0; wire::MAX_MESSAGE];
    loop {
        // A blocked read would also be woken each time that the runner takes a reply, which a poll is not.
        loop {
            let timeout = session.retry_locks().then_some(&LOCK_RETRY_INTERVAL);
            let readable = PollFd::new(requests.get_ref(), PollFlags::IN);
            if !requests.buffer().is_empty() || poll(&mut [readable], timeout) == Ok(1) {
                break;
            }
        }
        let mut length = [0; 4];
        match requests.read_exact(&mut length) {
            Err(error) if crate::is_disconnect(&error) => return Ok(()),
            outcome => outcome.context("read a request")?,
        }
        let length = u32::from_be_bytes(length) as usize;
        ensure!(length <= message.len(), "a request is too long");
        requests
            .read_exact(&mut message[..length])
            .context("read a request")?;
        session.serve(&message[..length]);
    }
}
