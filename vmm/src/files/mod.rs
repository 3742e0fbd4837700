//! The file server: a process for each container that brings mounts to a VM, confined to them. The runner forwards the guest's FUSE
//! messages to it, so it never sees guest memory. Every message is treated as hostile.

mod event_loop;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod handles;
mod link_owners;
mod locks;
mod node;
mod number;
mod replies;
mod saved;
mod session;
pub(crate) mod stat_override;
mod table;
#[cfg(test)]
mod tests;
mod tree;
mod waiters;
pub(crate) mod watch;
pub(crate) mod wire;
mod xattrs;

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufReader};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::Context;
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

use self::event_loop::EventLoop;
pub use self::number::ServerNumber;
use self::replies::Replies;
use self::session::Session;
use self::tree::Tree;
use self::watch::barrier::BarrierServer;
use self::watch::{Group, MountTable, Watcher};
use crate::{descriptor_path, descriptors, jail, logging, subprocess};

/// The name of the subcommand that must lead to [`main`].
pub const SUBCOMMAND: &str = "file-server";
/// The most shares that one server can be given.
pub const MAX_SHARES: usize = descriptors::MAX_FILES;
/// The most descriptors that are kept open only because they were used recently.
const MAX_RECENT_NODES: u16 = 4096;
/// Those take at most this fraction of the process's limit, which leaves the rest for the files that the guest opens.
const RECENT_NODES_DIVISOR: u64 = 4;

/// How a share is served.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rules {
    /// Whether every change is refused.
    pub read_only: bool,
    /// Whether the files are there for containers alone. Otherwise they are the user's, and must make sense to the host.
    pub is_volume: bool,
    /// Whether the guest must cache nothing, as Docker's `consistent` option asks.
    pub is_consistent: bool,
}

/// What a new server is told, besides the files that it is sent.
#[derive(Serialize, Deserialize)]
struct Config {
    number: ServerNumber,
    rules: Vec<Rules>,
    /// Why the server gets no fanotify group, if it does not.
    group_error: Option<String>,
    /// Whether it takes over a guest from a saved state, which is its standard output.
    is_restored: bool,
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

/// Starts a server that logs to `log`, and returns the files of `Request::AttachFiles`. The server ends when the first
/// of them is closed. `saved` is the state of the server that a restored guest had.
pub(crate) fn spawn(
    number: ServerNumber,
    shares: Vec<Share>,
    saved: Option<File>,
    log: File,
) -> io::Result<Vec<File>> {
    let is_restored = saved.is_some();
    let as_file = |socket: UnixStream| File::from(OwnedFd::from(socket));
    let (runner_end, server_end) = UnixStream::pair()?;
    let (roots, rules): (Vec<_>, Vec<_>) = shares
        .into_iter()
        .map(|share| (share.root, share.rules))
        .unzip();
    descriptors::send(&runner_end, 0, &roots)?;
    let mut for_runner = vec![as_file(runner_end)];
    let group_error = match Group::new() {
        Ok(group) => {
            is_restored.then(|| group.set_unapplied()).transpose()?;
            let Group { events, unapplied } = group;
            let (runner_tickets, server_tickets) = UnixStream::pair()?;
            let for_server = [
                events.try_clone()?,
                unapplied.try_clone()?,
                as_file(server_tickets),
            ];
            descriptors::send(&for_runner[0], 0, &for_server)?;
            for_runner.extend([events, unapplied, as_file(runner_tickets)]);
            None
        }
        Err(error) => Some(error.to_string()),
    };
    let child = subprocess::spawn(
        SUBCOMMAND,
        &Config {
            number,
            rules,
            group_error,
            is_restored,
        },
        server_end.into(),
        saved,
        log,
    )?;
    subprocess::reap(SUBCOMMAND, child);
    Ok(for_runner)
}

/// Takes apart the three files that [`spawn`] gives the runner and the server for watching the shares: a fanotify group
/// and the socket for the barrier's tickets.
pub(crate) fn split_watch_files(files: Vec<File>) -> Option<(Group, UnixStream)> {
    let [events, unapplied, tickets] = files.try_into().ok()?;
    Some((Group { events, unapplied }, OwnedFd::from(tickets).into()))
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
    let Config {
        number,
        rules,
        group_error,
        is_restored,
    } = subprocess::init(argument)?;
    let saved = is_restored
        .then(|| io::stdout().as_fd().try_clone_to_owned())
        .transpose()?;
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (_, roots) = descriptors::receive(&socket).context("receive the shares")?;
    let shares: Vec<_> = roots
        .into_iter()
        .zip(rules)
        .map(|(root, rules)| Share { root, rules })
        .collect();
    let (group, tickets) = match group_error {
        Some(error) => (Err(error), None),
        None => {
            let (_, files) = descriptors::receive(&socket).context("receive the fanotify group")?;
            let (group, tickets) =
                split_watch_files(files).context("receive the fanotify group")?;
            (Ok(group), Some(tickets))
        }
    };
    let watcher = Watcher::new(group);
    let paths: Vec<_> = shares
        .iter()
        .filter_map(|share| fs::read_link(descriptor_path(&share.root)).ok())
        .collect();
    let mounts = MountTable::open(&paths).context("read the mount table")?;
    let max_recent = reserve_descriptors(&socket).context("reserve descriptors")?;
    // SAFETY: no handler is installed. The signal comes if someone opens a file while the server has a lease on it.
    unsafe { libc::signal(libc::SIGIO, libc::SIG_IGN) };
    rustix::process::setsid()?;
    rustix::process::umask(rustix::fs::Mode::empty());
    rustix::thread::set_name(c"bulkhead-files")?;
    let host_user = rustix::process::geteuid().as_raw();
    let paths = shares.iter().map(|share| jail::SharedPath {
        root: &share.root,
        is_read_only: share.rules.read_only,
    });
    jail::confine_file_server(&paths.collect::<Vec<_>>()).context("confine the file server")?;
    tracing::info!(shares = shares.len(), "the file server started");
    let tree = Tree::new(number, shares, watcher, max_recent.into(), host_user)?;
    let mut session = Session::new(tree, Replies::new(socket.try_clone()?)?)?;
    if let Some(saved) = saved {
        let saved = serde_json::from_reader(BufReader::new(File::from(saved)));
        session.restore(&saved.context("read the saved state of the mounts")?);
        session
            .flush()
            .context("tell the runner of the restored guest's cache")?;
    }
    let event_loop = EventLoop {
        session,
        requests: BufReader::new(socket),
        barrier: BarrierServer::new(tickets),
        mounts,
    };
    event_loop.run()
}

/// Returns how many recent nodes may be kept open, and grows the table of descriptors to hold them. Once the process has
/// a second thread, each growth takes the kernel milliseconds.
fn reserve_descriptors(any_file: impl AsFd) -> io::Result<u16> {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let count = (limit / RECENT_NODES_DIVISOR)
        .try_into()
        .unwrap_or(u16::MAX)
        .min(MAX_RECENT_NODES);
    drop(rustix::io::fcntl_dupfd_cloexec(any_file, count.into())?);
    Ok(count)
}
