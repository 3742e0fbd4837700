//! The file server: a process for each VM that has mounts, confined to them. It gets FUSE messages from the runner,
//! and never sees guest memory. All that it is sent is hostile.

#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod guise;
mod handles;
mod locks;
mod node;
mod replies;
pub(crate) mod sequel;
mod session;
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
use std::process::Stdio;

use anyhow::{Context, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};

use self::replies::Replies;
use self::session::Session;
use crate::{descriptors, jail};

/// The name of the subcommand that must lead to [`main`].
pub const SUBCOMMAND: &str = "file-server";
/// The most shares that one server can be given.
pub const MAX_SHARES: usize = descriptors::MAX_FILES;
/// The host has no event for a lock's release, and a thread that blocked on one could not be called back.
const LOCK_RETRY: Timespec = Timespec {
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
    /// It may be opened with `O_PATH`.
    pub root: File,
    /// How.
    pub rules: Rules,
}

/// Where `file` leads, if a guest would take it for a symbolic link.
pub fn link_target(file: &File, rules: Rules) -> io::Result<Option<PathBuf>> {
    let node = node::Node::new(file.try_clone()?.into(), 0, rules)?;
    let target = (node.look()?.1.kind() == libc::S_IFLNK)
        .then(|| node.link_target())
        .transpose()?;
    Ok(target.map(|target| OsString::from_vec(target).into()))
}

/// Starts a server, and returns the link to it. The server ends when that is closed.
pub(crate) fn spawn(shares: Vec<Share>) -> io::Result<File> {
    let (link, theirs) = UnixStream::pair()?;
    let (roots, rules): (Vec<_>, Vec<_>) = shares
        .into_iter()
        .map(|share| (share.root, share.rules))
        .unzip();
    descriptors::send(&link, 0, &roots)?;
    let mut child = tokio::process::Command::new("/proc/self/exe")
        .arg0("bulkhead")
        .args([SUBCOMMAND, &serde_json::to_string(&rules)?])
        .env_clear()
        .current_dir("/")
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()?;
    tokio::spawn(async move { child.wait().await });
    Ok(OwnedFd::from(link).into())
}

/// Becomes a file server. `rules` is the argument that it was started with, and standard input its link.
/// The process must not have started a thread.
pub fn main(rules: &str) -> ! {
    std::process::exit(run(rules).is_err().into())
}

fn run(rules: &str) -> anyhow::Result<()> {
    let link = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let rules: Vec<Rules> = serde_json::from_str(rules)?;
    let (_, roots) = descriptors::receive(&link)?;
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
    let mut session = Session::new(shares, host_user, Replies::new(link.try_clone()?))?;
    let (mut requests, mut message) = (BufReader::new(link), vec![0; wire::MAX_MESSAGE]);
    loop {
        // A blocked read would also be woken each time that the runner takes a reply, which a poll is not.
        loop {
            let patience = session.retry_locks().then_some(&LOCK_RETRY);
            let link = PollFd::new(requests.get_ref(), PollFlags::IN);
            if !requests.buffer().is_empty() || poll(&mut [link], patience) == Ok(1) {
                break;
            }
        }
        let mut length = [0; 4];
        requests.read_exact(&mut length)?;
        let length = u32::from_be_bytes(length) as usize;
        ensure!(length <= message.len(), "a request is too long");
        requests.read_exact(&mut message[..length])?;
        session.serve(&message[..length]);
    }
}
