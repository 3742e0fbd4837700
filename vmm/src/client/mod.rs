//! The daemon's side of a runner: how it starts one, or finds one again, and makes requests of it and its guest.

mod connection;
mod directory;
mod handshake;
mod mounts;
#[cfg(test)]
mod tests;
mod tmpfs;
mod warm;
mod watch;

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::{Duration, SystemTime};

use bulkhead_protocol::{EtcFiles, Failure, Limits, Reply, Request as InitRequest, Usage};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::timeout;

pub use self::connection::{Connection, FrameReader, FrameWriter};
use self::directory::RunnerDirectory;
use self::handshake::Handshake;
pub use self::mounts::Relays;
pub use self::warm::{FrozenWorkload, SnapshotFiles};
use self::watch::Presence;
pub use self::watch::Watch;
use crate::machine::{GUEST_TIMEOUT, MachineConfig, with_console_tail};
use crate::network::{Peer, Port, Settings};
use crate::runner::protocol::Request;
pub use crate::runner::protocol::{Ability, Intent, Kill};
use crate::runner::{Argument, SUBCOMMAND};
use crate::secrets::ProxiedSecrets;
use crate::task::{RestartPolicy, Task};
use crate::{binder, descriptors, logging, subprocess};

/// How long a runner that need not save anything gets to end by itself, before it is killed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);
/// The same, for one that has other containers, which a kill would end too. It gives up on its guest sooner than this.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a failure waits for the console's last lines. The runner may be as hung as its guest.
const CONSOLE_TIMEOUT: Duration = Duration::from_secs(2);

/// A handle on a runner process, for the requests about one of its containers. Dropping it does not end the runner.
pub struct Runner {
    directory: RunnerDirectory,
    pid: u32,
    /// A pidfd, which becomes readable when the process has ended.
    process: AsyncFd<OwnedFd>,
    handshake: Handshake,
    presence: Presence,
}

/// The files that a runner writes while it has a task.
pub struct TaskFiles {
    /// Takes each change of the workload's status.
    pub journal: File,
    /// Takes the workload's output.
    pub log: File,
    /// An empty file with no name, in which room is set aside for when the host's disk is full.
    pub reserve: File,
}

fn open_pidfd(pid: u32) -> io::Result<AsyncFd<OwnedFd>> {
    let pid = i32::try_from(pid).ok().and_then(Pid::from_raw);
    let pidfd = pidfd_open(pid.ok_or(io::ErrorKind::InvalidInput)?, PidfdFlags::empty())?;
    register_pidfd(pidfd)
}

fn register_pidfd(pidfd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open, and the same, for as long as the `AsyncFd` holds it.
    Ok(unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) }?)
}

impl Runner {
    /// Starts a runner, which boots its VM at once. It has its socket and its log in `directory`.
    pub async fn spawn(directory: &Path, config: &MachineConfig) -> io::Result<(Self, Watch)> {
        Self::spawn_sharing(directory, config, None).await
    }

    /// Does as [`spawn`](Self::spawn), for a clone that maps its template's
    /// [`shared_memory`](crate::machine::Engine::shared_memory).
    pub async fn spawn_sharing(
        directory: &Path,
        config: &MachineConfig,
        shared_memory: Option<File>,
    ) -> io::Result<(Self, Watch)> {
        let directory = RunnerDirectory::open(directory).await?;
        let (listener, log) = directory.create_socket_and_log().await?;
        // This is opened first, so that there is no moment at which the daemon's death would leave the runner waiting
        // for ever.
        let watch = directory.send(&Request::Watch, &[]).await?;
        let argument = Argument {
            machine: config.clone(),
            has_shared_memory: shared_memory.is_some(),
        };
        let child = subprocess::spawn(SUBCOMMAND, &argument, listener.into(), shared_memory, log)?;
        let pid = child.id().unwrap_or(0);
        // The pid could pass to another process as soon as the child is reaped.
        let process = open_pidfd(pid);
        subprocess::reap(SUBCOMMAND, child);
        let handshake = Handshake::for_spawned(pid);
        Ok(Self::new(directory, pid, process?, handshake, watch))
    }

    fn new(
        directory: RunnerDirectory,
        pid: u32,
        process: AsyncFd<OwnedFd>,
        handshake: Handshake,
        watch: Connection,
    ) -> (Self, Watch) {
        let (watch, presence) = Watch::follow(watch, pid);
        let runner = Self {
            directory,
            pid,
            process,
            handshake,
            presence,
        };
        (runner, watch)
    }

    /// Has this runner take a further container into its VM, with its socket in `directory`. The new handle is like
    /// that of a runner which has just been spawned.
    pub async fn join(&self, directory: &Path, has_network: bool) -> Reply<(Self, Watch)> {
        let request = Request::Join { has_network };
        self.require(request.ability()).await?;
        let directory = RunnerDirectory::open(directory).await?;
        let listener = directory
            .create_socket_beside(self.directory.clone())
            .await?;
        let watch = directory.send(&Request::Watch, &[]).await?;
        self.call::<()>(&request, &[OwnedFd::from(listener).into()])
            .await?;
        let process = register_pidfd(self.process.get_ref().try_clone()?)?;
        Ok(Self::new(
            directory,
            self.pid,
            process,
            self.handshake.clone(),
            watch,
        ))
    }

    /// Finds the runner that an earlier daemon started in `directory`. It fails if that runner has ended, and does not
    /// wait for one that is stopped.
    pub async fn adopt(directory: &Path, pid: u32) -> io::Result<(Self, Watch)> {
        let directory = RunnerDirectory::open(directory).await?;
        let process = open_pidfd(pid)?;
        // If the socket still listens, the pid had not passed to another process.
        let watch = directory.send(&Request::Watch, &[]).await?;
        let handshake = Handshake::for_adopted(pid, directory.clone());
        Ok(Self::new(directory, pid, process, handshake, watch))
    }

    /// Returns the runner's process id.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Sends a request, if the runner has the ability for it, and does not wait for a reply.
    async fn send(&self, request: &Request, files: &[File]) -> Reply<Connection> {
        self.require(request.ability()).await?;
        match self.directory.send(request, files).await {
            Ok(connection) => Ok(connection),
            Err(error) => Err(self.directory.explain(error).await),
        }
    }

    /// Makes a request that ends with its reply.
    async fn call<T: DeserializeOwned>(&self, request: &Request, files: &[File]) -> Reply<T> {
        self.send(request, files).await?.reader.reply().await
    }

    /// Makes a request of the guest's init, and returns its first reply and the connection for what follows.
    pub async fn call_init<T: DeserializeOwned>(
        &self,
        request: &InitRequest,
    ) -> Reply<(T, Connection)> {
        self.require(Ability::for_init(request)).await?;
        let mut connection = self.send(&Request::Connect, &[]).await?;
        connection.reader.reply::<()>().await?;
        let exchange = async {
            if let Err(error) = connection.writer.send(request).await {
                return Err(self.directory.explain(error).await);
            }
            connection.reader.reply().await
        };
        match timeout(GUEST_TIMEOUT, exchange).await {
            Ok(reply) => Ok((reply?, connection)),
            Err(_) => Err(self.guest_timed_out().await),
        }
    }

    /// Returns the failure to report for a guest that has not answered in time. It has the console's last lines, if the
    /// runner can give them.
    pub async fn guest_timed_out(&self) -> Failure {
        let tail = match timeout(CONSOLE_TIMEOUT, self.console_tail()).await {
            Ok(Ok(tail)) => tail,
            // The timeout is the failure that matters.
            Ok(Err(_)) | Err(_) => String::new(),
        };
        Failure::other(with_console_tail("the guest did not answer", &tail))
    }

    async fn console_tail(&self) -> Reply<String> {
        let tail: String = self.call(&Request::ConsoleTail, &[]).await?;
        Ok(logging::printable(&tail))
    }

    /// Gives the guest a container's root: the files of its own `disk` over the `image`'s deltas, each bottom first.
    pub async fn create(&self, disk: Vec<File>, image: Vec<File>, files: EtcFiles) -> Reply<()> {
        self.give_disks(&Request::Create(files), disk, image).await
    }

    async fn give_disks(
        &self,
        request: &Request,
        mut disk: Vec<File>,
        image: Vec<File>,
    ) -> Reply<()> {
        let files: Vec<_> = disk.pop().into_iter().chain(image).collect();
        if !disk.is_empty() {
            self.call::<()>(&Request::LowerDisks, &disk).await?;
        }
        self.call(request, &files).await
    }

    /// Puts the guest's clock just ahead of the host's.
    pub async fn sync_clock(&self) -> Reply<()> {
        self.call(&Request::SyncClock, &[]).await
    }

    /// Starts the task. It returns once the program has been executed, and that is in the journal.
    pub async fn start(&self, task: Task, files: TaskFiles) -> Reply<()> {
        let files = [files.journal, files.log, files.reserve];
        self.call(&Request::Start(Box::new(task)), &files).await
    }

    /// Returns the number of bytes that the workload has written so far, and the frames of its output from now on. The
    /// workload waits for these to be read.
    pub async fn output(&self) -> Reply<(u64, FrameReader)> {
        let mut reader = self.send(&Request::Output, &[]).await?.reader;
        Ok((reader.reply().await?, reader))
    }

    /// Opens the standard input of the current run.
    pub async fn input(&self) -> Reply<FrameWriter> {
        Ok(self.send(&Request::Input, &[]).await?.writer)
    }

    /// Sends the workload a signal.
    pub async fn kill(&self, kill: Kill) -> Reply<()> {
        self.call(&Request::Kill(kill), &[]).await
    }

    /// Pauses or resumes the workload.
    pub async fn set_paused(&self, paused: bool) -> Reply<()> {
        let request = if paused {
            Request::Pause
        } else {
            Request::Resume
        };
        self.call(&request, &[]).await
    }

    /// Suspends the VM, with its memory in `file`. By `meminfo` it later tells whether a wake leaves the host
    /// `min_free_memory` bytes. It returns once the change is in the journal.
    pub async fn suspend(&self, file: File, meminfo: File, min_free_memory: u64) -> Reply<()> {
        self.call(&Request::Suspend { min_free_memory }, &[file, meminfo])
            .await
    }

    /// Wakes the VM, if it is suspended.
    pub async fn wake(&self) -> Reply<()> {
        self.call(&Request::Wake, &[]).await
    }

    /// Returns what the container has used. That does not wake its VM.
    pub async fn usage(&self) -> Reply<Usage> {
        if self.require(Ability::Suspension).await.is_ok() {
            return self.call(&Request::Usage, &[]).await;
        }
        Ok(self.call_init(&InitRequest::Usage).await?.0)
    }

    /// Changes the limits and the restart policy, for this run and later ones.
    pub async fn update(&self, limits: Limits, restart: RestartPolicy) -> Reply<()> {
        self.call(&Request::Update { limits, restart }, &[]).await
    }

    /// Replaces the time at which the runner stops the workload for good.
    pub async fn set_expiry(&self, time: SystemTime) -> Reply<()> {
        self.call(&Request::SetExpiry(time), &[]).await
    }

    /// Tells the gateway of the container's networks.
    pub async fn set_network(&self, settings: Settings) -> Reply<()> {
        self.call(&Request::Network(settings), &[]).await
    }

    /// Has the gateway put `secrets` into the guest's requests, for servers that the `authorities` in PEM vouch for.
    pub async fn proxy_secrets(&self, secrets: ProxiedSecrets, authorities: String) -> Reply<()> {
        self.call(
            &Request::ProxySecrets {
                secrets,
                authorities,
            },
            &[],
        )
        .await
    }

    /// Starts a binder, through which the guest of a container on the host's network binds the host's ports.
    pub async fn attach_binder(&self) -> Reply<()> {
        let binder = binder::spawn(self.directory.open_log().await?)?;
        self.call(&Request::AttachBinder, &[binder]).await
    }

    /// Gives the gateway one end of a [`link`](crate::network::link) to `peer`.
    pub async fn link(&self, peer: Peer, end: OwnedFd) -> Reply<()> {
        self.call(&Request::Link(peer), &[end.into()]).await
    }

    /// Tells the gateway of a linked peer's new names.
    pub async fn rename_peer(&self, peer: Peer) -> Reply<()> {
        self.call(&Request::RenamePeer(peer), &[]).await
    }

    /// Has the gateway pass what arrives on each socket to that port of the guest.
    pub async fn publish(&self, mut sockets: Vec<(Port, OwnedFd)>) -> Reply<()> {
        while !sockets.is_empty() {
            let batch = sockets.split_off(sockets.len().saturating_sub(descriptors::MAX_FILES));
            let (ports, files): (_, Vec<_>) = batch
                .into_iter()
                .map(|(port, socket)| (port, File::from(socket)))
                .unzip();
            self.call::<()>(&Request::Publish(ports), &files).await?;
        }
        Ok(())
    }

    /// Returns the time since the last inbound connection or packet, if there has been one.
    pub async fn idle_time(&self) -> Reply<Option<Duration>> {
        self.call(&Request::IdleTime, &[]).await
    }

    /// Gives a builder VM the deltas built so far, and the empty `delta` that the next layer's writes go to.
    pub async fn open_layer(&self, delta: File, mut below: Vec<File>) -> Reply<()> {
        below.insert(0, delta);
        self.call(&Request::OpenLayer, &below).await
    }

    /// Returns the writer of the tar that a builder's guest reads for its next `ApplyLayer`.
    pub async fn layer_input(&self) -> Reply<FrameWriter> {
        let mut connection = self.send(&Request::LayerInput, &[]).await?;
        connection.reader.reply::<()>().await?;
        Ok(connection.writer)
    }

    /// Makes the delta of [`open_layer`](Self::open_layer) final.
    pub async fn seal_layer(&self) -> Reply<()> {
        self.call(&Request::SealLayer, &[]).await
    }

    /// Whether the VM has other containers too.
    pub fn is_shared(&self) -> bool {
        self.presence.has_company()
    }

    /// Waits until the process is gone, or the container has left a VM that goes on for others.
    pub async fn ended(&self) {
        tokio::select! {
            // This fails only when the runtime is shutting down.
            _ = self.process.readable() => {}
            () = self.presence.left() => {}
        }
    }

    /// Takes the container out of its VM once the guest has written everything to disk, and waits for that. The VM ends
    /// with its last container.
    pub async fn shut_down(&self) {
        self.send_shutdown(&Request::Shutdown { save: true }).await;
        self.ended().await;
    }

    /// Does as [`shut_down`](Self::shut_down), at once. What the guest has not written to disk is lost.
    pub async fn discard(&self) {
        let limit = if self.is_shared() {
            LEAVE_TIMEOUT
        } else {
            EXIT_TIMEOUT
        };
        self.send_shutdown(&Request::Shutdown { save: false }).await;
        if timeout(limit, self.ended()).await.is_ok() {
            return;
        }
        tracing::warn!("runner {} did not exit, and is being killed", self.pid);
        if let Err(error) = pidfd_send_signal(self.process.get_ref(), Signal::KILL) {
            tracing::warn!("kill runner {}: {error}", self.pid);
        }
        self.ended().await;
    }

    async fn send_shutdown(&self, request: &Request) {
        // This fails whenever the runner has already ended by itself.
        if let Err(error) = self.directory.send(request, &[]).await {
            tracing::debug!("ask runner {} to shut down: {error}", self.pid);
        }
    }
}
