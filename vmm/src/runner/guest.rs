//! The runner's VM, and the way to its init.

use std::fs::File;
use std::io;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::SystemTime;

use anyhow::Context;
use bulkhead_protocol::{
    EtcFiles, Failure, INIT_PORT, Preparation, READY_PORT, Reply, Request, frame,
};

use super::PATIENCE;
use crate::gateway::Gateway;
use crate::machine::{self, Ending, Machine, MachineConfig};
use crate::virtio::Device;
use crate::virtio::block::{Block, Drive};
use crate::virtio::fs::{Dock, FileSystem};
use crate::virtio::vsock::{Guard, Switchboard, Vsock};
use crate::{jail, lock, logging};

pub struct Guest {
    pub image: Drive,
    pub scratch: Drive,
    pub files: Arc<Dock>,
    pub gateway: Option<Gateway>,
    pub machine: Box<dyn Machine>,
    /// Whether it has a restored workload, which the next run resumes.
    pub is_suspended: AtomicBool,
    /// Whether we are ending the VM on purpose, which kills a workload that it still has.
    pub is_shutting_down: AtomicBool,
    pub switchboard: Arc<Switchboard>,
    ending: Arc<Ending>,
    /// Whether init came up, once that is known.
    booted: OnceLock<bool>,
    pause: Mutex<Pause>,
}

/// A paused VM's CPUs stand still, except while a request needs init.
#[derive(Default)]
struct Pause {
    wanted: bool,
    visitors: usize,
}

struct Visit(Arc<Guest>);

impl Drop for Visit {
    fn drop(&mut self) {
        self.0.change_pause(|pause| pause.visitors -= 1);
    }
}

impl Guest {
    /// Starts the VM. From here on, the process is in its jail.
    pub fn boot(config: &MachineConfig, init: &[u8]) -> anyhow::Result<Arc<Self>> {
        let (image, scratch, ending) =
            (Drive::default(), Drive::default(), Arc::<Ending>::default());
        let (switchboard, files) = (Switchboard::new()?, Dock::new()?);
        let (greeted, greeting) = std::sync::mpsc::channel();
        switchboard.listen_once(READY_PORT, move |stream| drop(greeted.send(stream)));
        let devices: Vec<Arc<Mutex<dyn Device>>> = vec![
            Arc::new(Mutex::new(Block::new(image.clone()))),
            Arc::new(Mutex::new(Block::new(scratch.clone()))),
            Arc::new(Mutex::new(Vsock::new(switchboard.clone()))),
            Arc::new(Mutex::new(FileSystem::new(files.clone()))),
        ];
        let (card, wire) = config.network.then(UnixStream::pair).transpose()?.unzip();
        let launch = machine::prepare(config, init, devices, card, ending.clone())?;
        let network = if config.network {
            jail::Network::Outbound
        } else {
            jail::Network::None
        };
        jail::confine_runner(network).context("confine the runner")?;
        let gateway = wire
            .map(|wire| Gateway::start(wire, ending.clone()))
            .transpose()
            .context("start the gateway")?;
        let (booted, pause) = Default::default();
        let guest = Arc::new(Self {
            image,
            scratch,
            files,
            gateway,
            machine: launch()?,
            is_suspended: false.into(),
            is_shutting_down: false.into(),
            switchboard,
            ending,
            booted,
            pause,
        });

        let watched = guest.clone();
        crate::spawn("ending", move || {
            watched.ending.wait();
            watched.machine.stop();
            let _ = watched.booted.set(false);
            watched.switchboard.close();
        })?;
        if config.snapshot.is_some() {
            // It greeted an earlier runner.
            let _ = guest.booted.set(true);
            return Ok(guest);
        }
        let watched = guest.clone();
        crate::spawn("greeting", move || match greeting.recv_timeout(PATIENCE) {
            Ok(mut stream) => {
                let _ = watched.booted.set(true);
                // Hanging up first could fail the guest's connect.
                let _ = io::Read::read(&mut stream, &mut [0]);
            }
            Err(_) => watched.ending.report("the guest did not finish booting"),
        })?;
        Ok(guest)
    }

    /// Ends the VM, and with it every connection to init.
    pub fn end(&self, reason: &str) {
        self.ending.report(reason);
        self.machine.stop();
    }

    /// Why a connection to init broke.
    pub fn explain(&self, error: &io::Error) -> Failure {
        Failure::other(
            self.ending
                .explanation()
                .unwrap_or_else(|| match error.kind() {
                    io::ErrorKind::WouldBlock => "the guest did not answer".to_owned(),
                    _ => format!("the guest broke off: {error}"),
                }),
        )
    }

    fn change_pause(&self, change: impl FnOnce(&mut Pause)) {
        let mut pause = lock(&self.pause);
        change(&mut pause);
        self.machine.set_paused(pause.wanted && pause.visitors == 0);
    }

    /// Freezes the workload in the guest, and then the CPUs, in case the guest has lied.
    pub fn set_paused(self: &Arc<Self>, paused: bool) -> Reply<()> {
        self.call(&Request::SetFrozen(paused))?;
        self.change_pause(|pause| pause.wanted = paused);
        Ok(())
    }

    pub fn wait_for_boot(&self) -> Reply<()> {
        if *self.booted.wait() {
            Ok(())
        } else {
            Err(self.explain(&io::ErrorKind::NotConnected.into()))
        }
    }

    /// Joins `stream` to init.
    pub fn connect(self: &Arc<Self>, stream: UnixStream) -> Reply<()> {
        self.wait_for_boot()?;
        let is_paused = lock(&self.pause).wanted;
        let visit = is_paused.then(|| {
            self.change_pause(|pause| pause.visitors += 1);
            Box::new(Visit(self.clone())) as Guard
        });
        self.switchboard
            .dial(INIT_PORT, stream, visit)
            .map_err(|error| self.explain(&error))
    }

    /// Makes a request, and returns its connection once init has accepted it. Reads from it time out.
    pub fn call(self: &Arc<Self>, request: &Request) -> Reply<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        self.connect(theirs)?;
        let exchange = || {
            ours.set_read_timeout(Some(PATIENCE))?;
            frame::send(&ours, request)?;
            frame::receive::<Reply<()>>(&ours)
        };
        exchange().map_err(|error| self.explain(&error))??;
        Ok(ours)
    }

    /// Has init mount the disks, which must be in their drives.
    pub fn prepare(self: &Arc<Self>, files: EtcFiles) -> Reply<()> {
        self.call(&Request::Prepare(self.preparation(files)?))
            .map(drop)
    }

    /// Waits for the boot, so that the time is fresh.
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

    /// Writes a snapshot, and does `meanwhile` before anything in the VM moves again.
    pub fn save(&self, file: &File, meanwhile: impl FnOnce() -> anyhow::Result<()>) -> Reply<()> {
        let _no_visits = lock(&self.pause);
        let saved = self.machine.save(file).and_then(|()| meanwhile());
        saved
            .and(self.machine.proceed())
            .map_err(|error| Failure::other(format!("{error:#}")))
    }

    /// Ends the VM and the process.
    pub fn shut_down(self: &Arc<Self>, save: bool) -> ! {
        self.is_shutting_down.store(true, Ordering::SeqCst);
        if save && self.booted.get() == Some(&true) && lock(&self.scratch).is_some() {
            let _ = self.call(&Request::Finish);
        }
        self.end("the container was shut down");
        logging::flush();
        std::process::exit(0)
    }
}
