//! Serves the daemon's requests, each on a thread of its own.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};

use bulkhead_protocol::mounts::FIRST_RELAY_PORT;
use bulkhead_protocol::{Failure, Reply, Request as GuestRequest, frame};

use super::guest::Guest;
use super::protocol::{Intent, Kill, Request, VERSION};
use super::streams::Streams;
use super::supervisor::{Handle, Order, Supervisor};
use super::warm::{self, Tenancy};
use crate::disk::{FlatDisk, LayeredDisk};
use crate::gateway::Change;
use crate::task::{Phase, Task};
use crate::{descriptors, lock};

pub struct Server {
    guest: Arc<Guest>,
    streams: Arc<Streams>,
    supervisor: OnceLock<Handle>,
    tenancy: Tenancy,
}

/// The first of a request's files, and the rest.
fn split(mut files: Vec<File>) -> Reply<(File, Vec<File>)> {
    let rest = files.split_off(files.len().min(1));
    Ok((
        files
            .pop()
            .ok_or_else(|| Failure::other("the request came without its files"))?,
        rest,
    ))
}

impl Server {
    pub fn new(guest: Arc<Guest>) -> Self {
        Self {
            guest,
            streams: Arc::default(),
            supervisor: OnceLock::new(),
            tenancy: Tenancy::default(),
        }
    }

    pub fn handle(&self, daemon: UnixStream) -> io::Result<()> {
        let (version, files) = descriptors::receive(&daemon)?;
        let request = frame::receive(&daemon).map_err(|error| {
            Failure::other(format!(
                "this runner speaks version {VERSION}, and cannot read \
                 this request of version {version}: {error}"
            ))
        });
        let reply = match request {
            Ok(Request::Watch) => return self.watch(daemon),
            Ok(Request::Output) => return self.streams.send_output_to(daemon),
            Ok(Request::Input) => return self.streams.take_input_from(&daemon),
            Ok(Request::Connect) => return self.connect(daemon),
            Ok(Request::Relay(sockets)) => return self.relay(sockets, daemon),
            Ok(Request::AttachFiles) => split(files)
                .and_then(|(link, _)| Ok(self.guest.files.attach(OwnedFd::from(link).into())?)),
            Ok(Request::Quiet) => {
                let quiet = self
                    .guest
                    .gateway
                    .as_ref()
                    .and_then(|gateway| gateway.monitor.quiet_for());
                return frame::send(&daemon, &Reply::Ok(quiet));
            }
            Ok(Request::Shutdown { save }) => self.guest.shut_down(save),
            Ok(Request::Create(etc)) => self
                .insert_disks(files)
                .and_then(|()| self.guest.prepare(etc)),
            Ok(Request::Restore(etc)) => self
                .insert_disks(files)
                .and_then(|()| warm::wake(&self.guest, etc)),
            Ok(Request::Rehearse) => self.tenancy.rehearse(&self.guest, files),
            Ok(Request::SaveTemplate) => {
                split(files).and_then(|(file, _)| self.tenancy.save_template(&self.guest, &file))
            }
            Ok(Request::RecordWorkingSet) => split(files)
                .and_then(|(file, _)| self.tenancy.record_working_set(&self.guest, &file)),
            Ok(Request::Proceed) => warm::proceed(&self.guest),
            Ok(Request::Checkpoint) => self.checkpoint(&daemon, files),
            Ok(Request::Start(task)) => {
                let started = self.start(*task, files);
                let answered = frame::send(&daemon, &started);
                // There is no second try, and the daemon may not live to end us.
                return if started.is_ok() {
                    answered
                } else {
                    self.guest.shut_down(true)
                };
            }
            Ok(Request::Kill(kill)) => self.kill(kill),
            Ok(Request::Pause) => self.set_paused(true),
            Ok(Request::Resume) => self.set_paused(false),
            Ok(Request::Update { limits, restart }) => self
                .guest
                .call(&GuestRequest::SetLimits(limits.clone()))
                .and_then(|_| self.order(Order::Update { limits, restart }))
                .map(drop),
            Ok(Request::Network(settings)) => self.tell_gateway(Change::Settings(settings)),
            Ok(Request::Link(peer)) => split(files)
                .and_then(|(link, _)| self.tell_gateway(Change::Link(peer, link.into()))),
            Ok(Request::RenamePeer(peer)) => self.tell_gateway(Change::RenamePeer(peer)),
            Ok(Request::Publish(ports)) => self.tell_gateway(Change::Publish(
                ports
                    .into_iter()
                    .zip(files.into_iter().map(Into::into))
                    .collect(),
            )),
            Ok(Request::OpenLayer) => self.open_layer(files),
            Ok(Request::SealLayer) => self.seal_layer(),
            Err(failure) => Err(failure),
        };
        frame::send(&daemon, &reply)
    }

    fn watch(&self, mut daemon: UnixStream) -> io::Result<()> {
        self.streams.set_watcher(daemon.try_clone()?);
        let _ = daemon.read(&mut [0]);
        // The daemon has died or lost interest, and a VM that runs nothing has no other reason to exist.
        if self.supervisor.get().is_none() {
            self.guest.shut_down(true);
        }
        Ok(())
    }

    fn connect(&self, daemon: UnixStream) -> io::Result<()> {
        let booted = self.guest.wait_for_boot();
        frame::send(&daemon, &booted)?;
        booted
            .and_then(|()| self.guest.connect(daemon))
            .map_err(io::Error::other)
    }

    fn relay(&self, sockets: u8, daemon: UnixStream) -> io::Result<()> {
        frame::send(&daemon, &Reply::Ok(()))?;
        // The guest's connection is closed if the daemon is away, or far behind.
        daemon.set_nonblocking(true)?;
        let daemon = Arc::new(daemon);
        for number in 0..sockets {
            let daemon = daemon.clone();
            self.guest
                .switchboard
                .listen(FIRST_RELAY_PORT + u32::from(number), move |stream| {
                    let _ = descriptors::send(&daemon, number, &[OwnedFd::from(stream).into()]);
                });
        }
        Ok(())
    }

    fn insert_disks(&self, files: Vec<File>) -> Reply<()> {
        let (scratch, deltas) = split(files)?;
        self.tenancy.claim(&scratch, &deltas)?;
        *lock(&self.guest.image) = Some(Box::new(LayeredDisk::new(deltas, None)?));
        *lock(&self.guest.scratch) = Some(Box::new(FlatDisk::new(scratch)?));
        Ok(())
    }

    /// Only the daemon ends the workload, once the checkpoint is safe. If the daemon dies, the workload goes on.
    fn checkpoint(&self, daemon: &UnixStream, files: Vec<File>) -> Reply<()> {
        let saved = self.tenancy.checkpoint(&self.guest, files);
        if let Ok(image) = saved {
            let _ = frame::send(daemon, &Reply::Ok(image)).and_then(|()| frame::read(daemon));
        }
        let thawed = self.guest.call(&GuestRequest::SetFrozen(false));
        saved.and(thawed).map(drop)
    }

    fn start(&self, task: Task, files: Vec<File>) -> Reply<()> {
        let (journal, rest) = split(files)?;
        let (supervisor, handle) =
            Supervisor::new(&self.guest, &self.streams, task, journal, split(rest)?.0)?;
        self.supervisor
            .set(handle)
            .map_err(|_| Failure::other("this runner already has a task"))?;
        supervisor.start()
    }

    /// Returns the workload's phase before the order.
    fn order(&self, order: Order) -> Reply<Phase> {
        self.supervisor
            .get()
            .ok_or_else(Failure::not_running)?
            .order(order)
    }

    fn kill(&self, kill: Kill) -> Reply<()> {
        let phase = self.order(Order::Kill(kill))?;
        if phase == Phase::Restarting {
            return Ok(());
        }
        self.guest.call(&GuestRequest::Signal(kill.signal))?;
        if phase == Phase::Paused && kill.intent != Intent::Notify {
            self.set_paused(false)?;
        }
        Ok(())
    }

    fn set_paused(&self, paused: bool) -> Reply<()> {
        self.guest.set_paused(paused)?;
        let noted = self.order(Order::NotePaused(paused));
        // The workload exited meanwhile, and its next run must not start frozen.
        if paused && !matches!(noted, Ok(Phase::Running | Phase::Paused)) {
            self.guest.set_paused(false)?;
            return Err(Failure::not_running());
        }
        Ok(())
    }

    fn tell_gateway(&self, change: Change) -> Reply<()> {
        Ok(self
            .guest
            .gateway
            .as_ref()
            .ok_or_else(|| Failure::other("this VM has no network device"))?
            .apply(change)?)
    }

    fn open_layer(&self, files: Vec<File>) -> Reply<()> {
        let (open, sealed) = split(files)?;
        *lock(&self.guest.image) = Some(Box::new(LayeredDisk::new(sealed, Some(open))?));
        Ok(())
    }

    /// The disk is dropped too, so that no later layer can reach this one's descriptor.
    fn seal_layer(&self) -> Reply<()> {
        let disk = lock(&self.guest.image).take();
        Ok(disk
            .ok_or_else(|| Failure::other("no layer is open"))?
            .seal()?)
    }
}
