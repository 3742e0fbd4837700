//! One container in a runner's VM: the way to its part of init, its gateway, and how it joins the VM and leaves it.

use std::net::Shutdown as Direction;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bulkhead_protocol::{Failure, Released, Reply, Request, Slot};
use socket2::SockRef;

use super::disks::DiskSlot;
use super::guest::{Guest, HOST_DISK_FULL};
use super::occupancy::Departure;
use super::streams::Streams;
use super::suspension::Reserve;
use crate::gateway::{Change, Gateway};
use crate::machine::GUEST_TIMEOUT;
use crate::network::Settings;
use crate::virtio::block::HostDisk;
use crate::{lock, logging};

/// How long init has to take a container out of the VM. After that its disks are taken away all the same.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(30);

/// What becomes of a container's unwritten data when it leaves its VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shutdown {
    /// Init first writes it to the container's disk.
    SyncDisk,
    /// It may be lost.
    Immediate,
}

/// A slot of the VM, from when it is taken until its container has left.
pub struct Container {
    pub guest: Arc<Guest>,
    pub slot: Slot,
    /// The other end of its interfaces, if it has any of its own.
    pub gateway: Option<Gateway>,
    pub streams: Streams,
    pub disks: DiskSlot,
    /// The socket for the daemon's requests about it.
    pub listener: UnixListener,
    /// Whether it is being ended on purpose, which kills a workload that it still has.
    pub is_shutting_down: AtomicBool,
    /// Whether it has left, or is being released. Its slot may then be another container's.
    is_closed: AtomicBool,
}

impl Container {
    /// Makes the container that the VM was started for.
    pub fn first(guest: Arc<Guest>, listener: UnixListener) -> Self {
        let gateway = guest.gateway.clone();
        Self::new(guest, Slot::FIRST, gateway, listener)
    }

    fn new(
        guest: Arc<Guest>,
        slot: Slot,
        gateway: Option<Gateway>,
        listener: UnixListener,
    ) -> Self {
        Self {
            guest,
            slot,
            gateway,
            streams: Streams::default(),
            disks: DiskSlot::default(),
            listener,
            is_shutting_down: false.into(),
            is_closed: false.into(),
        }
    }

    /// Gives a further container a slot in `guest`, and a gateway if it `has_network`.
    pub fn join(guest: &Arc<Guest>, listener: UnixListener, has_network: bool) -> Reply<Self> {
        if has_network && guest.gateway.is_none() {
            return Err(Failure::other("its VM has no network device"));
        }
        let slot = guest.update_occupancy(|slots| slots.occupy())?;
        let mut container = Self::new(guest.clone(), slot, None, listener);
        let opened = guest
            .call(Slot::FIRST, &Request::OpenSlot(slot))
            .and_then(|()| {
                container.gateway = has_network
                    .then(|| guest.start_further_gateway(slot))
                    .transpose()?;
                Ok(())
            });
        if let Err(failure) = opened {
            container.shut_down(Shutdown::Immediate);
            return Err(failure);
        }
        tracing::info!("a container has joined the VM, in slot {slot}");
        Ok(container)
    }

    /// Whether the container has left its VM, or is about to.
    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::SeqCst)
    }

    fn open_slot(&self) -> Reply<Slot> {
        (!self.is_closed())
            .then_some(self.slot)
            .ok_or_else(Failure::not_running)
    }

    /// Joins `stream` to a new connection to init, for a request about this container.
    pub fn connect(&self, stream: UnixStream) -> Reply<()> {
        self.guest.connect(self.open_slot()?, stream)
    }

    /// Makes a request of init, and returns its connection once init has accepted it. Reads from it time out.
    pub fn open(&self, request: &Request) -> Reply<UnixStream> {
        let ((), connection) = self
            .guest
            .request(self.open_slot()?, request, GUEST_TIMEOUT)?;
        Ok(connection)
    }

    /// Makes a request of init that ends with its reply.
    pub fn call(&self, request: &Request) -> Reply<()> {
        self.open(request).map(drop)
    }

    /// Freezes the workload in the guest, and then stops the CPUs in case the guest has lied; or undoes both. The CPUs go
    /// on while another container of the VM needs them.
    pub fn set_paused(&self, paused: bool) -> Reply<()> {
        self.call(&Request::SetFrozen(paused))?;
        self.guest
            .update_occupancy(|slots| slots.set_paused(self.slot, paused));
        Ok(())
    }

    /// Notes the limit on the container's memory, up to which the VM may grow for it.
    pub fn set_memory_limit(&self, limit: Option<u64>) {
        self.guest
            .update_occupancy(|slots| slots.set_memory_limit(self.slot, limit));
    }

    /// Whether the VM has no other container.
    pub fn is_alone(&self) -> bool {
        self.guest.update_occupancy(|slots| slots.count()) <= 1
    }

    /// Has init write its cache to the container's disk, before the container leaves. It fails if any of the container's
    /// writes has been lost. A VM that has ended already has nothing more to write.
    pub fn sync_disk(&self) -> Reply<()> {
        self.is_shutting_down.store(true, Ordering::SeqCst);
        let drive = &self.guest.container_drive;
        if self.is_alone() {
            self.guest.end_when_disk_is_full(self.slot);
        }
        let synced =
            if self.guest.is_running() && !self.is_closed() && drive.has_disk(self.slot.window()) {
                self.call(&Request::Finish)
            } else {
                Ok(())
            };
        match drive.first_failure() {
            Some(error) => Err(Failure::other(error)),
            None if drive.host_disk() == HostDisk::Full => Err(Failure::other(HOST_DISK_FULL)),
            None => synced,
        }
    }

    /// Takes the container out of its VM. If it is the last, that ends the VM and the process.
    pub fn shut_down(&self, how: Shutdown) {
        self.is_shutting_down.store(true, Ordering::SeqCst);
        if how == Shutdown::SyncDisk
            && let Err(failure) = self.sync_disk()
        {
            tracing::warn!("sync the container's disk: {failure}");
        }
        // Once the slot is free again, it says nothing about this container.
        if self.is_closed.swap(true, Ordering::SeqCst) {
            return;
        }
        match self
            .guest
            .update_occupancy(|slots| slots.begin_leaving(self.slot))
        {
            Departure::EndVm => {
                tracing::info!("the runner is shutting down");
                self.guest.shut_down();
                logging::flush();
                std::process::exit(0)
            }
            Departure::Release => self.release(),
        }
    }

    /// Gives up all that the container has in a VM that goes on, and then tells the daemon.
    fn release(&self) {
        let (guest, slot) = (&self.guest, self.slot);
        // If this fails, so does the request below.
        let _ = guest.wake(Reserve::Ignore);
        let released = (guest.request::<Released>(slot, &Request::Release, RELEASE_TIMEOUT))
            .inspect_err(|failure| tracing::warn!("release slot {slot}: {failure}"))
            .map(|(released, _)| released.is_gateway_in_use);
        if released != Ok(true) {
            self.close_gateway();
        }
        guest.vsock.stop_listening(|port| slot.has_host_port(port));
        for server in lock(&guest.shares).release(slot) {
            guest.barrier.disconnect(server);
            guest.file_servers.detach(server);
        }
        guest.image_drive.eject(slot.window());
        guest.container_drive.eject(slot.window());
        guest.container_drive.remove_listener(slot);
        guest.suspension.set_listener(slot, None);
        self.disks.release();
        guest.update_occupancy(|slots| match released {
            Ok(false) => slots.free(slot),
            Ok(true) | Err(_) => slots.retire(slot),
        });
        tracing::info!("the container in slot {slot} has left the VM");
        // From here on, connections are refused. This fails only if the socket is not listening any more.
        let _ = SockRef::from(&self.listener).shutdown(Direction::Both);
        self.streams.close();
    }

    fn close_gateway(&self) {
        let Some(gateway) = &self.gateway else {
            return;
        };
        // This fails only if the gateway has ended, and then it has nothing open.
        let _ = gateway.apply(Change::Settings(Settings::default()));
        gateway.finish();
        if let Some(first) = &self.guest.gateway {
            first.end_further(self.slot);
        }
    }
}
