//! Serves the daemon's requests to a runner. Each arrives on a connection of its own, and has a thread of its own.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, OnceLock};

use bulkhead_protocol::mounts::FIRST_RELAY_PORT;
use bulkhead_protocol::{
    EtcFiles, Failure, FailureKind, Limits, Reply, Request as InitRequest, frame,
};
use serde::Serialize;

use super::clock::GuestClock;
use super::guest::{Guest, Shutdown};
use super::handshake;
use super::protocol::{Intent, Kill, Request};
use super::streams::Streams;
use super::supervisor::{Command, Supervisor, SupervisorHandle};
use super::warm::{self, ContainerSlot};
use crate::disk::{ConcatenatedDisk, FlatDisk, LayeredDisk, StreamDisk};
use crate::gateway::Change;
use crate::network::{Peer, Port};
use crate::task::{Phase, RestartPolicy, Task};
use crate::{descriptors, lock};

/// What the threads that serve requests share.
pub struct Server {
    guest: Arc<Guest>,
    clock: Arc<GuestClock>,
    streams: Arc<Streams>,
    /// It is set by `Start`, which a runner accepts only once.
    supervisor: OnceLock<SupervisorHandle>,
    container: ContainerSlot,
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
    /// Makes the server of a VM that has no container yet.
    pub fn new(guest: Arc<Guest>) -> Self {
        Self {
            clock: Arc::new(GuestClock::new(guest.clone())),
            guest,
            streams: Arc::default(),
            supervisor: OnceLock::new(),
            container: ContainerSlot::default(),
            tmpfs: Mutex::default(),
        }
    }

    /// Serves the one request of a connection.
    pub fn handle(&self, daemon: UnixStream) -> io::Result<()> {
        let (request, mut files) = handshake::receive_request(&daemon)?;
        let guest = &self.guest;
        let reply = match request {
            // These reply with a value, or not at all, or keep the connection.
            Request::Hello(theirs) => return handshake::answer_hello(&daemon, &theirs),
            Request::Watch => return self.watch(daemon),
            Request::Output => return self.streams.send_output_to(daemon),
            Request::Input => return self.streams.take_input_from(&daemon),
            Request::Connect => return self.connect(daemon),
            Request::LayerInput => return self.take_layer_from(&daemon),
            Request::Relay(sockets) => return self.relay(sockets, daemon),
            Request::Start(task) => return self.start(&daemon, *task, files),
            Request::ConsoleTail => return send_reply(&daemon, &Ok(guest.console_tail())),
            Request::HeldTmpfs => return descriptors::send(&daemon, 0, &lock(&self.tmpfs)),
            Request::IdleTime => {
                let gateway = guest.gateway.as_ref();
                let idle_time = gateway.and_then(|gateway| gateway.monitor.idle_time());
                return send_reply(&daemon, &Ok(idle_time));
            }
            Request::Shutdown { save: true } => guest.shut_down(Shutdown::SyncDisk),
            Request::Shutdown { save: false } => guest.shut_down(Shutdown::Immediate),

            Request::Create(etc_files) => self.create(etc_files, files),
            Request::Restore(etc_files) => self.restore(etc_files, files),
            Request::AttachFiles => self.attach_file_server(files),
            Request::WarmUp => self.container.warm_up(guest, files),
            Request::SaveTemplate => take_first(&mut files)
                .and_then(|template| self.container.save_template(guest, &template)),
            Request::RecordWorkingSet => take_first(&mut files)
                .and_then(|template| self.container.record_working_set(guest, &template)),
            Request::ResumeClone => guest.resume_from_snapshot(),
            Request::Refresh => warm::refresh(guest),
            Request::Checkpoint => self.checkpoint(&daemon, files),
            Request::HoldTmpfs => {
                *lock(&self.tmpfs) = files;
                Ok(())
            }
            Request::SyncClock => self.clock.synchronize(),
            Request::Kill(kill) => self.kill(kill),
            Request::Pause => self.pause(),
            Request::Resume => self.resume(),
            Request::Update { limits, restart } => self.update(limits, restart),
            Request::Network(settings) => self.change_gateway(Change::Settings(settings)),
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
        self.streams.set_watcher(daemon.try_clone()?);
        // The daemon sends nothing here, so any result means that it has died or lost interest.
        let _ = daemon.read(&mut [0]);
        // A VM that runs nothing has no other reason to exist.
        if self.supervisor.get().is_none() {
            self.guest.shut_down(Shutdown::SyncDisk);
        }
        Ok(())
    }

    fn connect(&self, daemon: UnixStream) -> io::Result<()> {
        let booted = self.guest.wait_for_boot();
        send_reply(&daemon, &booted)?;
        if booted.is_ok() {
            self.guest.connect(daemon).map_err(io::Error::other)?;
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
            let port = FIRST_RELAY_PORT + u32::from(number);
            self.guest.vsock.listen(port, pass_to_daemon);
        }
        Ok(())
    }

    fn create(&self, etc_files: EtcFiles, disks: Vec<File>) -> Reply<()> {
        self.insert_disks(disks)?;
        let preparation = self.guest.preparation(etc_files)?;
        self.guest.call(&InitRequest::Prepare(preparation))
    }

    fn restore(&self, etc_files: EtcFiles, disks: Vec<File>) -> Reply<()> {
        self.insert_disks(disks)?;
        warm::restore_checkpoint(&self.guest, etc_files)
    }

    /// Puts the container's disk, which is the first file, and the image's deltas into the VM's drives.
    fn insert_disks(&self, mut files: Vec<File>) -> Reply<()> {
        let disk = take_first(&mut files)?;
        self.container.claim(&disk, &files)?;
        self.guest
            .image_drive
            .insert(LayeredDisk::new(files, None)?);
        self.guest.container_drive.insert(FlatDisk::new(disk)?);
        Ok(())
    }

    fn attach_caches(&self, files: Vec<File>) -> Reply<()> {
        let drive = &self.guest.container_drive;
        let own = drive.disk();
        let mut disks = vec![own.ok_or_else(|| Failure::other("this VM has no container"))?];
        for file in files {
            disks.push(Arc::new(FlatDisk::new(file)?));
        }
        drive.insert(ConcatenatedDisk(disks));
        Ok(())
    }

    fn attach_file_server(&self, mut files: Vec<File>) -> Reply<()> {
        let socket = OwnedFd::from(take_first(&mut files)?);
        if let Some((group, tickets)) = crate::files::split_watch_files(files) {
            self.guest.barrier.connect(group, tickets)?;
        }
        Ok(self.guest.file_server.attach(socket.into())?)
    }

    /// Only the daemon ends the workload, once the checkpoint is safe. If the daemon dies, the workload goes on.
    fn checkpoint(&self, daemon: &UnixStream, files: Vec<File>) -> Reply<()> {
        let saved = self.container.checkpoint(&self.guest, files);
        if let Ok(image) = saved {
            // A frame, a hang-up and an error all mean that the workload is to be thawed.
            let _ = send_reply(daemon, &Ok(image)).and_then(|()| frame::read(daemon));
        }
        let thawed = self.guest.call(&InitRequest::SetFrozen(false));
        saved.and(thawed)
    }

    fn start(&self, daemon: &UnixStream, task: Task, files: Vec<File>) -> io::Result<()> {
        let started = self.start_supervisor(task, files);
        let replied = send_reply(daemon, &started);
        if started.is_err() {
            // There is no second try, and the daemon may not live to end this runner.
            self.guest.shut_down(Shutdown::SyncDisk);
        }
        replied
    }

    fn start_supervisor(&self, task: Task, mut files: Vec<File>) -> Reply<()> {
        let journal = take_first(&mut files)?;
        let log = take_first(&mut files)?;
        self.guest
            .container_drive
            .set_reserve(take_first(&mut files)?);
        let (supervisor, handle) =
            Supervisor::new(&self.guest, &self.clock, &self.streams, task, journal, log)?;
        self.supervisor
            .set(handle)
            .map_err(|_| Failure::other("this runner already has a task"))?;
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
        self.guest.call(&InitRequest::Signal(kill.signal))?;
        if phase == Phase::Paused && kill.intent != Intent::Notify {
            self.resume()?;
        }
        Ok(())
    }

    fn pause(&self) -> Reply<()> {
        self.guest.set_paused(true)?;
        match self.send_command(Command::RecordPause) {
            Ok(Phase::Running | Phase::Paused) => Ok(()),
            // The workload exited meanwhile, and its next run must not start frozen.
            _ => {
                self.guest.set_paused(false)?;
                Err(Failure::not_running())
            }
        }
    }

    fn resume(&self) -> Reply<()> {
        // Nothing has corrected the clock during the pause, and the workload must not find it behind.
        self.clock.synchronize_or_log();
        self.guest.set_paused(false)?;
        // This fails only if the workload has exited, and then there is no resumption to record.
        let _ = self.send_command(Command::RecordResume);
        Ok(())
    }

    fn update(&self, limits: Limits, restart: RestartPolicy) -> Reply<()> {
        self.guest.call(&InitRequest::SetLimits(limits.clone()))?;
        self.send_command(Command::Update { limits, restart })?;
        Ok(())
    }

    fn link(&self, peer: Peer, mut files: Vec<File>) -> Reply<()> {
        self.change_gateway(Change::Link(peer, take_first(&mut files)?.into()))
    }

    fn publish(&self, ports: Vec<Port>, sockets: Vec<File>) -> Reply<()> {
        let sockets = sockets.into_iter().map(Into::into);
        self.change_gateway(Change::Publish(ports.into_iter().zip(sockets).collect()))
    }

    fn change_gateway(&self, change: Change) -> Reply<()> {
        let Some(gateway) = &self.guest.gateway else {
            return Err(Failure::other("this VM has no network device"));
        };
        Ok(gateway.apply(change)?)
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
        self.guest.container_drive.eject();
        let Some(disk) = self.guest.image_drive.eject() else {
            return Err(Failure::other("no layer is open"));
        };
        Ok(disk.seal()?)
    }
}
