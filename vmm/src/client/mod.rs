//! How the daemon starts a runner, or finds one again, and speaks to it.

mod connection;
mod mounts;
mod warm;

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bulkhead_protocol::{EtcFiles, Failure, Limits, Reply};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::UnixStream;

use self::connection::lost;
pub use self::connection::{Connection, FrameReader, FrameWriter};
pub use self::mounts::Relays;
pub use self::warm::Frozen;
use crate::machine::MachineConfig;
use crate::network::{Peer, Port, Settings};
pub use crate::runner::protocol::{Intent, Kill};
use crate::runner::protocol::{Request, VERSION};
use crate::runner::{PATIENCE, SUBCOMMAND};
use crate::task::{RestartPolicy, Task};
use crate::{descriptors, logging, subprocess};

const SOCKET: &str = "runner.sock";
/// How long a runner that need not save anything gets to end by itself.
const EXIT_GRACE: Duration = Duration::from_secs(5);

/// A runner process.
pub struct Runner {
    /// Holds its socket. A socket's path may have only 107 bytes, so it is reached through this descriptor.
    directory: File,
    pid: u32,
    process: AsyncFd<OwnedFd>,
}

/// Tells of new entries in the journal. A runner that has no task ends when this is dropped.
pub struct Watch(Connection);

impl Watch {
    /// Waits for news. False means that the runner has ended. Safe to cancel.
    pub async fn changed(&mut self) -> bool {
        self.0.reader.tick().await
    }
}

fn within(directory: &File, name: &str) -> PathBuf {
    Path::new(&descriptors::path(directory)).join(name)
}

async fn open(directory: &File, request: &Request, files: &[File]) -> io::Result<Connection> {
    let stream = UnixStream::connect(within(directory, SOCKET)).await?;
    stream
        .async_io(Interest::WRITABLE, || {
            descriptors::send(&stream, VERSION, files)
        })
        .await?;
    let mut connection = Connection::new(stream);
    connection.writer.send(request).await?;
    Ok(connection)
}

impl Runner {
    /// Starts a runner, which boots its VM at once. It keeps its socket in `directory`.
    pub async fn spawn(directory: &Path, config: &MachineConfig) -> io::Result<(Self, Watch)> {
        let directory = File::open(directory)?;
        let _ = fs::remove_file(within(&directory, SOCKET));
        let listener = UnixListener::bind(within(&directory, SOCKET))?;
        // Opened first, so that there is no moment at which our death would leave the runner waiting for ever.
        let watch = Watch(open(&directory, &Request::Watch, &[]).await?);
        let log = File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .custom_flags(libc::O_APPEND)
            .open(within(&directory, logging::FILE_NAME))?;
        let child = subprocess::spawn(SUBCOMMAND, config, listener.into(), log)?;
        let runner = Self::new(directory, child.id().unwrap_or(0));
        subprocess::reap(SUBCOMMAND, child);
        Ok((runner?, watch))
    }

    /// Finds the runner that an earlier daemon started in `directory`. It fails if that one has ended.
    pub async fn adopt(directory: &Path, pid: u32) -> io::Result<(Self, Watch)> {
        let runner = Self::new(File::open(directory)?, pid)?;
        // Its socket still listens, so the pid has not passed to another process.
        let watch = Watch(open(&runner.directory, &Request::Watch, &[]).await?);
        Ok((runner, watch))
    }

    fn new(directory: File, pid: u32) -> io::Result<Self> {
        let valid = i32::try_from(pid)
            .ok()
            .and_then(Pid::from_raw)
            .ok_or(io::ErrorKind::InvalidInput)?;
        Self::with_process(directory, pid, pidfd_open(valid, PidfdFlags::empty())?)
    }

    fn with_process(directory: File, pid: u32, process: OwnedFd) -> io::Result<Self> {
        // SAFETY: an `OwnedFd` stays open, and the same, for as long as the `AsyncFd` holds it.
        let process = unsafe { AsyncFd::register_with_interest(process, Interest::READABLE) }?;
        Ok(Self {
            directory,
            pid,
            process,
        })
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// A runner that dies says why on its standard error.
    fn explain(&self, error: io::Error) -> Failure {
        let log = File::open(within(&self.directory, logging::FILE_NAME));
        match log.and_then(|log| logging::read_fatal(&log)) {
            Ok(Some(reason)) => Failure::other(reason),
            Ok(None) | Err(_) => lost(error),
        }
    }

    async fn request<T: DeserializeOwned>(
        &self,
        request: &Request,
        files: &[File],
    ) -> Reply<(T, Connection)> {
        let exchange = async {
            let mut connection = open(&self.directory, request, files).await?;
            let reply: Reply<T> = connection.reader.frame().await?.message()?;
            Ok(reply.map(|value| (value, connection)))
        };
        exchange.await.map_err(|error| self.explain(error))?
    }

    async fn order(&self, request: &Request, files: &[File]) -> Reply<()> {
        self.request(request, files).await.map(|((), _)| ())
    }

    /// Gives the guest a container's root: its own `disk` over the `image`'s deltas, bottom first.
    pub async fn create(&self, disk: File, mut image: Vec<File>, files: EtcFiles) -> Reply<()> {
        image.insert(0, disk);
        self.order(&Request::Create(files), &image).await
    }

    /// Starts the task. Returns once its program has been executed, and that is in the journal.
    pub async fn start(&self, task: Task, journal: File, log: File) -> Reply<()> {
        self.order(&Request::Start(Box::new(task)), &[journal, log])
            .await
    }

    /// The bytes of output so far, and the frames from now on. The workload waits for these to be read.
    pub async fn output(&self) -> Reply<(u64, FrameReader)> {
        self.request(&Request::Output, &[])
            .await
            .map(|(bytes, connection)| (bytes, connection.reader))
    }

    /// The standard input of the current run.
    pub async fn input(&self) -> Reply<FrameWriter> {
        Ok(open(&self.directory, &Request::Input, &[])
            .await
            .map_err(lost)?
            .writer)
    }

    /// Signals the workload.
    pub async fn kill(&self, kill: Kill) -> Reply<()> {
        self.order(&Request::Kill(kill), &[]).await
    }

    /// Pauses or resumes the workload.
    pub async fn set_paused(&self, paused: bool) -> Reply<()> {
        self.order(
            if paused {
                &Request::Pause
            } else {
                &Request::Resume
            },
            &[],
        )
        .await
    }

    /// Changes the limits and the policy, for this run and later ones.
    pub async fn update(&self, limits: Limits, restart: RestartPolicy) -> Reply<()> {
        self.order(&Request::Update { limits, restart }, &[]).await
    }

    /// Tells the gateway of the container's networks.
    pub async fn set_network(&self, settings: Settings) -> Reply<()> {
        self.order(&Request::Network(settings), &[]).await
    }

    /// Gives the gateway one end of a [`link`](crate::network::link) to `peer`.
    pub async fn link(&self, peer: Peer, end: OwnedFd) -> Reply<()> {
        self.order(&Request::Link(peer), &[end.into()]).await
    }

    /// Tells the gateway of a linked peer's new names.
    pub async fn rename_peer(&self, peer: Peer) -> Reply<()> {
        self.order(&Request::RenamePeer(peer), &[]).await
    }

    /// Has the gateway pass what arrives on each socket to that port of the guest.
    pub async fn publish(&self, mut sockets: Vec<(Port, OwnedFd)>) -> Reply<()> {
        while !sockets.is_empty() {
            let batch = sockets.split_off(sockets.len().saturating_sub(descriptors::MAX_FILES));
            let (ports, files): (_, Vec<_>) = batch
                .into_iter()
                .map(|(port, socket)| (port, File::from(socket)))
                .unzip();
            self.order(&Request::Publish(ports), &files).await?;
        }
        Ok(())
    }

    /// The time since the last inbound connection or packet, if there has been one.
    pub async fn quiet_for(&self) -> Reply<Option<Duration>> {
        Ok(self.request(&Request::Quiet, &[]).await?.0)
    }

    /// Makes a request of the guest's init, and returns its first reply and the connection.
    pub async fn ask<T: DeserializeOwned>(
        &self,
        request: &bulkhead_protocol::Request,
    ) -> Reply<(T, Connection)> {
        let ((), mut connection) = self.request(&Request::Connect, &[]).await?;
        let exchange = async {
            connection.writer.send(request).await.map_err(lost)?;
            connection.reader.reply().await
        };
        let reply = tokio::time::timeout(PATIENCE, exchange)
            .await
            .map_err(|_| Failure::other("the guest did not answer"))??;
        Ok((reply, connection))
    }

    /// Gives a builder the deltas built so far, and the empty `delta` that the next layer's writes go to.
    pub async fn open_layer(&self, delta: File, mut below: Vec<File>) -> Reply<()> {
        below.insert(0, delta);
        self.order(&Request::OpenLayer, &below).await
    }

    /// Makes that delta final.
    pub async fn seal_layer(&self) -> Reply<()> {
        self.order(&Request::SealLayer, &[]).await
    }

    /// Waits until the process is gone.
    pub async fn ended(&self) {
        let _ = self.process.readable().await;
    }

    /// Ends the VM once the guest has written everything to disk.
    pub async fn save_and_end(&self) {
        let _ = open(&self.directory, &Request::Shutdown { save: true }, &[]).await;
        self.ended().await;
    }

    /// Ends the VM at once. What the guest has not written to disk is lost.
    pub async fn discard(&self) {
        let _ = open(&self.directory, &Request::Shutdown { save: false }, &[]).await;
        if tokio::time::timeout(EXIT_GRACE, self.ended())
            .await
            .is_err()
        {
            let _ = pidfd_send_signal(self.process.get_ref(), Signal::KILL);
            self.ended().await;
        }
    }
}
