//! A runner's VM: how it is put together, paused and ended, and how requests reach its init.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Once, OnceLock, mpsc};
use std::time::{Duration, SystemTime};

use anyhow::Context;
use bulkhead_protocol::{EtcFiles, Failure, Preparation, READY_PORT, Reply, Request, Slot, frame};
use serde::de::DeserializeOwned;

use super::clock::GuestClock;
use super::growth;
use super::occupancy::Occupancy;
use super::shares::Shares;
use super::suspension::{Reserve, Suspension};
use crate::files::watch::barrier::ChangeBarrier;
use crate::gateway::Gateway;
use crate::machine::{self, GUEST_TIMEOUT, Machine, MachineConfig, Termination};
use crate::virtio::Device;
use crate::virtio::block::{Block, Drive, HostDisk};
use crate::virtio::fs::{FileServers, FileSystem};
use crate::virtio::vsock::{Guard, Vsock, VsockMuxer};
use crate::{jail, lock, logging};

/// Why a container's writes cannot be saved for now.
pub const HOST_DISK_FULL: &str = "no space left on device: the host's disk is full";

/// A VM, with the host's side of each of its devices.
pub struct Guest {
    /// The drive for the images' disks.
    pub image_drive: Drive,
    /// The drive for the containers' own disks, each of which is an overlay's upper layer.
    pub container_drive: Drive,
    /// Where file servers are attached to the virtio-fs device.
    pub file_servers: Arc<FileServers>,
    /// What those serve, and for whom.
    pub shares: Mutex<Shares>,
    /// Holds back the guest's input until it has seen the changes to its mounts.
    pub barrier: Arc<ChangeBarrier>,
    /// The host's side of the vsock device.
    pub vsock: Arc<VsockMuxer>,
    /// The other end of the network device, if the VM has one.
    pub gateway: Option<Gateway>,
    /// The CPU engine's handle on the VM.
    pub machine: Box<dyn Machine>,
    pub clock: GuestClock,
    pub suspension: Suspension,
    /// Whether the guest holds a workload from a checkpoint, which the next run resumes.
    pub has_restored_workload: AtomicBool,
    /// Whether the runner is ending the VM on purpose.
    is_shutting_down: AtomicBool,
    termination: Arc<Termination>,
    termination_logged: Once,
    /// Whether init came up, once that is known.
    booted: OnceLock<bool>,
    occupancy: Mutex<Occupancy>,
}

/// Keeps the CPUs of a paused VM running for as long as one connection to init is open.
struct KeepRunning(Arc<Guest>);

impl KeepRunning {
    fn new(guest: Arc<Guest>) -> Self {
        guest.update_occupancy(|slots| slots.connections += 1);
        Self(guest)
    }
}

impl Drop for KeepRunning {
    fn drop(&mut self) {
        self.0.update_occupancy(|slots| slots.connections -= 1);
    }
}

impl Guest {
    /// Starts the VM, and returns without waiting for it to boot. From here on, the process is in its jail.
    pub fn boot(
        config: &MachineConfig,
        shared_memory: Option<File>,
        init: &[u8],
    ) -> anyhow::Result<Arc<Self>> {
        let image_drive = Drive::default();
        let container_drive = Drive::default();
        let vsock = VsockMuxer::new()?;
        let file_servers = FileServers::new()?;
        let barrier = Arc::new(ChangeBarrier::default());
        let termination = Arc::new(Termination::default());
        let (ready_sender, ready) = mpsc::channel();
        // The receiver is gone only if nothing waits for the boot any longer.
        vsock.listen_once(READY_PORT, move |stream| drop(ready_sender.send(stream)));
        let devices: Vec<Arc<Mutex<dyn Device>>> = vec![
            Arc::new(Mutex::new(Block::new(image_drive.clone())?)),
            Arc::new(Mutex::new(Block::new(container_drive.clone())?)),
            Arc::new(Mutex::new(Vsock::new(vsock.clone(), barrier.clone()))),
            Arc::new(Mutex::new(FileSystem::new(file_servers.clone()))),
        ];
        let network_sockets = config.network.then(UnixStream::pair).transpose()?;
        let (device_end, gateway_end) = network_sockets.unzip();
        let launch = crate::engines::prepare(
            config,
            shared_memory,
            init,
            devices,
            device_end,
            termination.clone(),
        )?;

        let network = if config.network {
            jail::Network::Outbound
        } else {
            jail::Network::None
        };
        jail::confine_runner(network).context("confine the runner")?;
        let gateway = gateway_end
            .map(|socket| Gateway::start(socket, barrier.clone(), termination.clone()))
            .transpose()
            .context("start the gateway")?;
        let guest = Arc::new(Self {
            image_drive,
            container_drive,
            file_servers,
            shares: Mutex::default(),
            barrier,
            vsock,
            gateway,
            machine: launch()?,
            clock: GuestClock::default(),
            suspension: Suspension::new()?,
            has_restored_workload: false.into(),
            is_shutting_down: false.into(),
            termination,
            termination_logged: Once::new(),
            booted: OnceLock::new(),
            occupancy: Mutex::new(Occupancy::new()),
        });

        growth::serve(&guest);
        guest.end_when_disk_is_full(Slot::FIRST);
        let watched = guest.clone();
        crate::spawn("termination", move || watched.clean_up_after_termination())?;
        if config.snapshot.is_some() {
            // The guest told an earlier runner that it was ready.
            guest.booted.get_or_init(|| true);
        } else {
            let watched = guest.clone();
            crate::spawn("boot", move || watched.await_ready_signal(&ready))?;
        }
        Ok(guest)
    }

    /// Has a write that finds the host's disk full end the VM, which fails the request that it was for. That is for a
    /// guest with no workload. Failing only the write would leave its file system unusable.
    pub fn end_when_disk_is_full(&self, slot: Slot) {
        let termination = self.termination.clone();
        self.container_drive
            .hold_writes_when_full(slot, move |host_disk| {
                if host_disk == HostDisk::Full {
                    termination.report(HOST_DISK_FULL);
                }
            });
    }

    /// Waits for the VM to end, and then fails everything that waits for it.
    fn clean_up_after_termination(&self) {
        self.termination.wait();
        // This logs the reason, which the daemon looks for as soon as a connection to init closes.
        self.stop_machine();
        self.booted.get_or_init(|| false);
        self.vsock.close();
    }

    /// Waits for the connection by which init says that it listens, and ends a VM that makes none.
    fn await_ready_signal(&self, ready: &mpsc::Receiver<UnixStream>) {
        let Ok(mut stream) = ready.recv_timeout(GUEST_TIMEOUT) else {
            return self.termination.report("the guest did not finish booting");
        };
        self.booted.get_or_init(|| true);
        tracing::debug!("the guest has booted");
        // Hanging up first could fail the guest's connect, so this waits for the guest to hang up in whatever way.
        let _ = stream.read(&mut [0]);
    }

    /// Ends the VM, and with it every connection to init.
    pub fn end(&self, reason: &str) {
        self.termination.report(reason);
        self.stop_machine();
    }

    /// Stops a VM whose termination has been reported, and logs the reason unless the runner is shutting down.
    fn stop_machine(&self) {
        let is_unexpected = !self.is_shutting_down.load(Ordering::SeqCst);
        self.machine.stop();
        self.termination_logged.call_once(|| {
            if is_unexpected && let Some(explanation) = self.termination.explanation() {
                logging::write_fatal(&format!("the VM ended unexpectedly: {explanation}"));
            }
        });
    }

    /// Turns an `error` on a connection to init into a failure that gives its cause and the console's last lines.
    pub fn explain(&self, error: &io::Error) -> Failure {
        if let Some(explanation) = self.termination.explanation() {
            return Failure::other(explanation);
        }
        let cause = match error.kind() {
            io::ErrorKind::WouldBlock => "the guest did not answer".to_owned(),
            _ => format!("the guest broke off: {error}"),
        };
        Failure::other(machine::with_console_tail(&cause, &self.console_tail()))
    }

    /// Returns the last lines of the guest's console.
    pub fn console_tail(&self) -> String {
        self.termination.console_tail()
    }

    /// Reads or changes who is in the VM, and then stops or restarts its CPUs accordingly.
    pub fn update_occupancy<T>(&self, update: impl FnOnce(&mut Occupancy) -> T) -> T {
        let mut occupancy = lock(&self.occupancy);
        let was_halted = occupancy.is_halted();
        let result = update(&mut occupancy);
        if occupancy.is_halted() != was_halted {
            self.barrier.set_halted(!was_halted);
            self.machine.set_paused(!was_halted);
        }
        result
    }

    /// Starts the gateway of a container in a further slot.
    pub fn start_further_gateway(&self, slot: Slot) -> io::Result<Gateway> {
        let first = self.gateway.as_ref().ok_or(io::ErrorKind::NotFound)?;
        first.start_further(slot, self.termination.clone())
    }

    /// Whether the guest has booted, and the VM has not ended.
    pub fn is_running(&self) -> bool {
        self.termination.explanation().is_none() && self.booted.get() == Some(&true)
    }

    /// Returns once init listens, or with the reason why it never will.
    pub fn wait_for_boot(&self) -> Reply<()> {
        if *self.booted.wait() {
            Ok(())
        } else {
            Err(self.explain(&io::ErrorKind::NotConnected.into()))
        }
    }

    /// Joins `stream` to a new connection to init, at the port of `slot`. That wakes a suspended VM.
    pub fn connect(self: &Arc<Self>, slot: Slot, stream: UnixStream) -> Reply<()> {
        self.wait_for_boot()?;
        self.wake(Reserve::Keep)?;
        let may_halt = lock(&self.occupancy).may_halt_for(slot);
        let guard = may_halt.then(|| Box::new(KeepRunning::new(self.clone())) as Guard);
        self.vsock
            .dial(slot.init_port(), stream, guard)
            .map_err(|error| self.explain(&error))
    }

    /// Makes a request of init, and returns its first reply and its connection. Each read from that waits for `timeout`.
    pub fn request<T: DeserializeOwned>(
        self: &Arc<Self>,
        slot: Slot,
        request: &Request,
        timeout: Duration,
    ) -> Reply<(T, UnixStream)> {
        let (connection, device_end) = UnixStream::pair()?;
        self.connect(slot, device_end)?;
        let exchange = || {
            connection.set_read_timeout(Some(timeout))?;
            frame::send(&connection, request)?;
            frame::receive::<Reply<T>>(&connection)
        };
        Ok((
            exchange().map_err(|error| self.explain(&error))??,
            connection,
        ))
    }

    /// Makes a request of init that ends with its reply.
    pub fn call(self: &Arc<Self>, slot: Slot, request: &Request) -> Reply<()> {
        self.request::<()>(slot, request, GUEST_TIMEOUT).map(drop)
    }

    /// Returns what init needs before it can run anything. It waits for the boot, so that the time is fresh.
    pub fn preparation(&self, files: EtcFiles) -> Reply<Preparation> {
        let mut entropy = [0; 32];
        rustix::rand::getrandom(&mut entropy, rustix::rand::GetRandomFlags::empty())
            .map_err(Failure::other)?;
        self.wait_for_boot()?;
        Ok(Preparation {
            time: SystemTime::now(),
            entropy,
            files,
        })
    }

    /// Writes a snapshot to `file`, and calls `while_halted` before anything in the VM moves again.
    pub fn save(
        &self,
        file: &File,
        while_halted: impl FnOnce() -> anyhow::Result<()>,
    ) -> Reply<()> {
        // Holding this keeps a connection to init from restarting the CPUs.
        let _occupancy = lock(&self.occupancy);
        let saved = self.machine.save(file).and_then(|()| while_halted());
        let resumed = self.resume_from_snapshot();
        saved.map_err(|error| Failure::other(format!("{error:#}")))?;
        resumed
    }

    /// Lets a VM that has just been saved or restored run.
    pub fn resume_from_snapshot(&self) -> Reply<()> {
        self.machine
            .resume_clone()
            .map_err(|error| Failure::other(format!("{error:#}")))
    }

    /// Ends the VM on purpose.
    pub fn shut_down(&self) {
        self.is_shutting_down.store(true, Ordering::SeqCst);
        self.end("the container was shut down");
    }
}
