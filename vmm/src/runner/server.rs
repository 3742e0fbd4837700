//! Serves the daemon's requests about one container. Each arrives on a connection of its own, and has a thread of its own.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, OnceLock};

use bulkhead_protocol::{
    EtcFiles, Failure, FailureKind, Limits, Reply, Request as InitRequest, Slot, frame,
};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::Serialize;

use super::container::{Container, Shutdown};
use super::guest::Guest;
use super::protocol::{Intent, Kill, Request, ShareClaim, ShareIdentity};
use super::snapshots::{SavedDisk, SnapshotFiles};
use super::supervisor::{Command, Supervisor, SupervisorHandle};
use super::suspension::{Reserve, Storage};
use super::{accept, handshake, snapshots, warm};
use crate::binder::Binder;
use crate::disk::{FlatDisk, LayeredDisk, StreamDisk};
use crate::files::ServerNumber;
use crate::gateway::{Change, Gateway, host_ports};
use crate::network::{Peer, Port};
use crate::secrets::{ProxiedSecrets, Proxy};
use crate::task::{Phase, RestartPolicy, Task};
use crate::{descriptors, lock};

/// What the threads that serve requests share.
pub struct Server {
    pub container: Arc<Container>,
    guest: Arc<Guest>,
    /// It is set by `Start`, which is accepted only once.
    supervisor: OnceLock<SupervisorHandle>,
    /// The file server that the container's shares need, from their claim on.
    file_server: OnceLock<ServerNumber>,
    /// The roots of the container's tmpfs volumes. The runner only holds them: its jail lets it open nothing in them.
    tmpfs: Mutex<Vec<File>>,
}

/// Removes the first of a request's files.
fn take_first(files: &mut Vec<File>) -> Reply<File> {
    if files.is_empty() {
        return Err(Failure::other("the request came without its files"));
    }
    Ok(files.remove(0))
}

/// Sends `reply`, and logs it if it is a failure.
fn send_reply<T: Serialize>(daemon: &UnixStream, reply: &Reply<T>) -> io::Result<()> {
    // A request that races with the workload's exit is nothing to warn of.
    if let Err(failure) = reply
        && failure.kind != FailureKind::NotRunning
    {
        tracing::warn!("a request failed: {failure}");
    }
    frame::send(daemon, reply)
}

impl Server {
    /// Makes the server of a slot that has no disks yet.
    pub fn new(container: Container) -> Arc<Self> {
        Arc::new(Self {
            guest: container.guest.clone(),
            container: Arc::new(container),
            supervisor: OnceLock::new(),
            file_server: OnceLock::new(),
            tmpfs: Mutex::default(),
        })
    }

    /// Serves the one request of a connection.
    pub fn handle(&self, daemon: UnixStream) -> io::Result<()> {
        let (request, mut files) = handshake::receive_request(&daemon)?;
        let (guest, container) = (&self.guest, &self.container);
        // A request that was on its way when the container left must not reach the next one in its slot.
        if container.is_closed() && !matches!(request, Request::Watch | Request::Hello(_)) {
            return send_reply(&daemon, &Reply::<()>::Err(Failure::not_running()));
        }
        let reply = match request {
            // These reply with a value, or not at all, or keep the connection.
            Request::Hello(theirs) => return handshake::answer_hello(&daemon, &theirs),
            Request::Watch => return self.watch(daemon),
            Request::Output => return container.streams.send_output_to(daemon),
            Request::Input => return container.streams.take_input_from(&daemon),
            Request::Connect => return self.connect(daemon),
            Request::LayerInput => return self.take_layer_from(&daemon),
            Request::Relay(sockets) => return self.relay(sockets, daemon),
            Request::Start(task) => return self.start(&daemon, *task, files),
            Request::ConsoleTail => return send_reply(&daemon, &Ok(guest.console_tail())),
            Request::HeldTmpfs => return descriptors::send(&daemon, 0, &lock(&self.tmpfs)),
            Request::IdleTime => {
                let gateway = container.gateway.as_ref();
                let idle_time = gateway.and_then(|gateway| gateway.monitor.idle_time());
                return send_reply(&daemon, &Ok(idle_time));
            }
            Request::Usage => return send_reply(&daemon, &guest.usage(container.slot)),
            Request::ClaimShares(wanted) => return send_reply(&daemon, &self.claim_shares(wanted)),
            Request::Shutdown { save } => {
                container.shut_down(if save {
                    Shutdown::SyncDisk
                } else {
                    Shutdown::Immediate
                });
                return Ok(());
            }

            Request::Create(etc_files) => self.create(etc_files, files),
            Request::Restore(etc_files) => self.restore(etc_files, files),
            Request::AttachFiles => self.attach_file_server(files),
            Request::Join { has_network } => self.join(has_network, files),
            Request::AttachBinder => self.attach_binder(files),
            Request::WarmUp => container.disks.warm_up(guest, files),
            Request::SaveTemplate => take_first(&mut files)
                .and_then(|template| container.disks.save_template(guest, &template)),
            Request::RecordWorkingSet => take_first(&mut files)
                .and_then(|template| container.disks.record_working_set(guest, &template)),
            Request::ResumeClone => guest.resume_from_snapshot(),
            Request::Refresh => warm::refresh(guest),
            Request::Checkpoint | Request::Fork => self.save(&daemon, &request, files),
            Request::LowerDisks => {
                container.disks.set_lower(files);
                Ok(())
            }
            Request::Suspend { min_free_memory } => self.suspend(min_free_memory, files),
            Request::Wake => guest
                .wake(Reserve::Keep)
                .and_then(|()| self.send_command(Command::Flush).map(drop)),
            Request::HoldTmpfs => {
                *lock(&self.tmpfs) = files;
                Ok(())
            }
            Request::SyncClock => guest.clock.synchronize(guest),
            Request::Kill(kill) => self.kill(kill),
            Request::Pause => self.pause(),
            Request::Resume => self.resume(),
            Request::Update { limits, restart } => self.update(limits, restart),
            Request::SetExpiry(time) => self.send_command(Command::SetExpiry(time)).map(drop),
            Request::Network(settings) => self.change_gateway(Change::Settings(settings)),
            Request::ProxySecrets {
                secrets,
                authorities,
            } => self.proxy_secrets(secrets, &authorities),
            Request::Link(peer) => self.link(peer, files),
            Request::RenamePeer(peer) => self.change_gateway(Change::RenamePeer(peer)),
            Request::Publish(ports) => self.publish(ports, files),
            Request::OpenLayer => self.open_layer(files),
            Request::SealLayer => self.seal_layer(),
            Request::AttachCaches => self.attach_caches(files),
        };
        send_reply(&daemon, &reply)
    }

    fn watch(&self, mut daemon: UnixStream) -> io::Result<()> {
        self.container.streams.set_watcher(daemon.try_clone()?);
        // The daemon sends nothing here, so any result means that it has died or lost interest.
        let _ = daemon.read(&mut [0]);
        // A container that runs nothing has no other reason to be in a VM.
        if self.supervisor.get().is_none() {
            self.container.shut_down(Shutdown::SyncDisk);
        }
        Ok(())
    }

    fn connect(&self, daemon: UnixStream) -> io::Result<()> {
        let ready = (self.guest.wait_for_boot()).and_then(|()| self.guest.wake(Reserve::Keep));
        send_reply(&daemon, &ready)?;
        if ready.is_ok() {
            self.container.connect(daemon).map_err(io::Error::other)?;
        }
        Ok(())
    }

    fn relay(&self, sockets: u8, daemon: UnixStream) -> io::Result<()> {
        send_reply(&daemon, &Ok(()))?;
        // The vsock device must not block, so the guest's connection is closed if the daemon is away or far behind.
        daemon.set_nonblocking(true)?;
        let daemon = Arc::new(daemon);
        for number in 0..sockets {
            let daemon = daemon.clone();
            let pass_to_daemon = move |stream| {
                let connection = File::from(OwnedFd::from(stream));
                if let Err(error) = descriptors::send(&daemon, number, &[connection]) {
                    tracing::warn!("pass a connection to relayed socket {number} on: {error}");
                }
            };
            let port = self.container.slot.relay_port(number);
            self.guest.vsock.listen(port, pass_to_daemon);
        }
        Ok(())
    }

    fn create(&self, etc_files: EtcFiles, disks: Vec<File>) -> Reply<()> {
        self.insert_disks(disks)?;
        let preparation = self.guest.preparation(etc_files)?;
        self.container.call(&InitRequest::Prepare(preparation))
    }

    fn join(&self, has_network: bool, mut files: Vec<File>) -> Reply<()> {
        let listener = OwnedFd::from(take_first(&mut files)?).into();
        let joined = Container::join(&self.guest, listener, has_network)?;
        let server = Self::new(joined);
        let container = server.container.clone();
        crate::spawn("accept", move || accept::serve(&server))
            .inspect_err(|_| container.shut_down(Shutdown::Immediate))?;
        Ok(())
    }

    fn attach_binder(&self, mut files: Vec<File>) -> Reply<()> {
        let binder = Binder(OwnedFd::from(take_first(&mut files)?).into());
        let gateway = self.gateway()?.clone();
        let port = self.container.slot.host_network_port();
        self.guest.vsock.listen_once(port, move |stream| {
            let serve = move || {
                if let Err(error) = host_ports::serve(&stream, binder, gateway) {
                    tracing::warn!("bind the host's ports: {error}");
                }
            };
            if let Err(error) = crate::spawn("host-ports", serve) {
                tracing::warn!("start a thread: {error}");
            }
        });
        Ok(())
    }

    fn restore(&self, etc_files: EtcFiles, disks: Vec<File>) -> Reply<()> {
        self.insert_disks(disks)?;
        snapshots::restore(&self.guest, etc_files)
    }

    /// Puts the container's disk, which is the first file, and the image's deltas into the VM's drives.
    fn insert_disks(&self, mut files: Vec<File>) -> Reply<()> {
        let disk = take_first(&mut files)?;
        (self.container.disks).insert(&self.guest, self.container.slot, disk, files)
    }

    /// The caches take the windows of further slots, which no container can have from then on.
    fn attach_caches(&self, files: Vec<File>) -> Reply<()> {
        for file in files {
            let disk = FlatDisk::new(file)?;
            let slot = self
                .guest
                .update_occupancy(|slots| slots.occupy().inspect(|slot| slots.retire(*slot)))?;
            self.guest.container_drive.insert_at(slot.window(), disk);
        }
        Ok(())
    }

    fn claim_shares(&self, wanted: Vec<ShareIdentity>) -> Reply<ShareClaim> {
        let claim = lock(&self.guest.shares).claim(self.container.slot, wanted)?;
        if let Some(number) = claim.new_server {
            self.file_server.get_or_init(|| number);
        }
        Ok(claim)
    }

    fn attach_file_server(&self, mut files: Vec<File>) -> Reply<()> {
        let number = *(self.file_server.get())
            .ok_or_else(|| Failure::other("no file server is expected"))?;
        let socket = OwnedFd::from(take_first(&mut files)?);
        if let Some((group, tickets)) = crate::files::split_watch_files(files) {
            self.guest.barrier.connect(number, group, tickets)?;
        }
        Ok(self.guest.file_servers.attach(number, socket.into())?)
    }

    /// Only the daemon ends the workload, once the checkpoint is safe. If the daemon dies, the workload goes on.
    fn save(&self, daemon: &UnixStream, request: &Request, mut files: Vec<File>) -> Reply<()> {
        if self.container.slot != Slot::FIRST || !self.container.is_alone() {
            return Err(Failure::other("it shares its VM with another container"));
        }
        let files = SnapshotFiles {
            snapshot: take_first(&mut files)?,
            file_server: self
                .file_server
                .get()
                .map(|_| take_first(&mut files))
                .transpose()?,
            disk: match request {
                Request::Fork => SavedDisk::Frozen(files),
                _ => SavedDisk::Copy(take_first(&mut files)?),
            },
        };
        let saved = snapshots::save(&self.container, files);
        if let Ok(image) = saved {
            // A frame, a hang-up and an error all mean that the workload is to be thawed.
            let _ = send_reply(daemon, &Ok(image)).and_then(|()| frame::read(daemon));
        }
        let thawed = self.container.call(&InitRequest::SetFrozen(false));
        saved.and(thawed)
    }

    fn suspend(&self, min_free_memory: u64, mut files: Vec<File>) -> Reply<()> {
        self.guest.suspend(Storage {
            file: take_first(&mut files)?,
            meminfo: take_first(&mut files)?,
            min_free_memory,
        })?;
        self.send_command(Command::Flush).map(drop)
    }

    fn start(&self, daemon: &UnixStream, task: Task, files: Vec<File>) -> io::Result<()> {
        let started = self.start_supervisor(task, files);
        let replied = send_reply(daemon, &started);
        if started.is_err() {
            // There is no second try, and the daemon may not live to ask for this.
            self.container.shut_down(Shutdown::SyncDisk);
        }
        replied
    }

    fn start_supervisor(&self, task: Task, mut files: Vec<File>) -> Reply<()> {
        let journal = take_first(&mut files)?;
        let log = take_first(&mut files)?;
        self.guest
            .container_drive
            .set_reserve(take_first(&mut files)?);
        let (supervisor, handle) = Supervisor::new(&self.container, task, journal, log)?;
        self.supervisor
            .set(handle)
            .map_err(|_| Failure::other("the container already has a task"))?;
        supervisor.start()
    }

    /// Has the supervisor carry out `command`, and returns the workload's phase before that.
    fn send_command(&self, command: Command) -> Reply<Phase> {
        let supervisor = self.supervisor.get().ok_or_else(Failure::not_running)?;
        supervisor.send(command)
    }

    fn kill(&self, kill: Kill) -> Reply<()> {
        let phase = self.send_command(Command::Kill(kill))?;
        if phase == Phase::Restarting {
            return Ok(());
        }
        // If the host has no room even for this, the deadline ends the VM.
        if kill.intent != Intent::Notify
            && self.guest.wake(Reserve::Ignore).is_err()
            && kill.deadline.is_some()
        {
            return Ok(());
        }
        self.container.call(&InitRequest::Signal(kill.signal))?;
        if phase == Phase::Paused && kill.intent != Intent::Notify {
            self.resume()?;
        }
        Ok(())
    }

    fn pause(&self) -> Reply<()> {
        self.container.set_paused(true)?;
        match self.send_command(Command::RecordPause) {
            Ok(Phase::Running | Phase::Paused) => Ok(()),
            // The workload exited meanwhile, and its next run must not start frozen.
            _ => {
                self.container.set_paused(false)?;
                Err(Failure::not_running())
            }
        }
    }

    fn resume(&self) -> Reply<()> {
        // Nothing has corrected the clock during the pause, and the workload must not find it behind.
        self.guest.clock.synchronize_or_log(&self.guest);
        self.container.set_paused(false)?;
        // This fails only if the workload has exited, and then there is no resumption to record.
        let _ = self.send_command(Command::RecordResume);
        Ok(())
    }

    fn update(&self, limits: Limits, restart: RestartPolicy) -> Reply<()> {
        self.container.set_memory_limit(limits.memory);
        self.container
            .call(&InitRequest::SetLimits(limits.clone()))?;
        self.send_command(Command::Update { limits, restart })?;
        Ok(())
    }

    fn proxy_secrets(&self, secrets: ProxiedSecrets, authorities: &str) -> Reply<()> {
        let monitor = self.gateway()?.monitor.clone();
        let authorities = CertificateDer::pem_slice_iter(authorities.as_bytes())
            .flatten()
            .collect();
        let proxy = Proxy::start(secrets, authorities, move |used| {
            monitor.report_secret_use(used)
        })
        .map_err(|error| Failure::other(format!("start the secret proxy: {error:#}")))?;
        self.change_gateway(Change::SecretProxy(proxy))
    }

    fn link(&self, peer: Peer, mut files: Vec<File>) -> Reply<()> {
        self.change_gateway(Change::Link(peer, take_first(&mut files)?.into()))
    }

    fn publish(&self, ports: Vec<Port>, sockets: Vec<File>) -> Reply<()> {
        let sockets = sockets.into_iter().map(Into::into);
        self.change_gateway(Change::Publish(ports.into_iter().zip(sockets).collect()))
    }

    fn gateway(&self) -> Reply<&Gateway> {
        (self.container.gateway.as_ref())
            .ok_or_else(|| Failure::other("the container has no network device"))
    }

    fn change_gateway(&self, change: Change) -> Reply<()> {
        Ok(self.gateway()?.apply(change)?)
    }

    fn open_layer(&self, mut files: Vec<File>) -> Reply<()> {
        let writable = take_first(&mut files)?;
        let disk = LayeredDisk::new(files, Some(writable))?;
        self.guest.image_drive.insert(disk);
        Ok(())
    }

    fn take_layer_from(&self, daemon: &UnixStream) -> io::Result<()> {
        let disk = StreamDisk::new(daemon.try_clone()?);
        self.guest.container_drive.insert(disk);
        send_reply(daemon, &Ok(()))
    }

    /// The disk is dropped too, so that no later layer can reach this one's descriptor.
    fn seal_layer(&self) -> Reply<()> {
        let window = self.container.slot.window();
        self.guest.container_drive.eject(window);
        let Some(disk) = self.guest.image_drive.eject(window) else {
            return Err(Failure::other("no layer is open"));
        };
        Ok(disk.seal()?)
    }
}
