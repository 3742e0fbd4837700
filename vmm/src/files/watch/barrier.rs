//! Keeps the host's changes ahead of the guest's input.
//!
//! Someone who writes a file and then calls the container expects it to see the file. So before the runner passes the
//! guest any packet, from vsock or the network, it waits until the guest has applied every change that the host has by
//! then. While nothing changes that costs one poll(2). Otherwise the runner sends the file server a numbered ticket,
//! which comes back once the guest has caught up.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{ChangeQueue, Group};
use crate::files::ServerNumber;
use crate::lock;

/// How long input waits for a guest that does not apply the changes. Such a guest misleads only itself.
const TIMEOUT: Duration = Duration::from_secs(30);

type Ticket = [u8; size_of::<u64>()];

/// The runner's side. It lets everything pass while it is connected to no file server.
#[derive(Default)]
pub struct ChangeBarrier {
    /// The map is replaced and never changed, so that a wait holds no lock on it.
    servers: Mutex<Arc<BTreeMap<ServerNumber, Arc<Server>>>>,
    is_guest_halted: AtomicBool,
}

struct Server {
    group: Group,
    /// The socket for tickets, and the number of the latest.
    tickets: Mutex<(UnixStream, u64)>,
}

impl ChangeBarrier {
    /// Connects the barrier to the file server that reads `group` and answers on `socket`.
    pub fn connect(
        &self,
        number: ServerNumber,
        group: Group,
        socket: UnixStream,
    ) -> io::Result<()> {
        socket.set_read_timeout(Some(TIMEOUT))?;
        let server = Server {
            group,
            tickets: Mutex::new((socket, 0)),
        };
        Arc::make_mut(&mut lock(&self.servers)).insert(number, Arc::new(server));
        Ok(())
    }

    /// Forgets a file server that is about to end.
    pub fn disconnect(&self, number: ServerNumber) {
        Arc::make_mut(&mut lock(&self.servers)).remove(&number);
    }

    /// Says whether the guest's CPUs stand still. Such a guest can apply nothing, and its workload runs again only
    /// after a request that does wait.
    pub fn set_halted(&self, is_halted: bool) {
        self.is_guest_halted.store(is_halted, Ordering::SeqCst);
    }

    /// Returns once the guest has applied every change that the host has now.
    pub fn wait(&self) {
        let servers = lock(&self.servers).clone();
        for server in servers.values() {
            if server.has_unapplied()
                && !self.is_guest_halted.load(Ordering::SeqCst)
                && let Err(error) = server.exchange_ticket()
            {
                tracing::warn!(%error, "the guest gets input before it has seen the changes to its mounts");
            }
        }
    }
}

impl Server {
    fn has_unapplied(&self) -> bool {
        // poll(2) looks at these in turn, and the server sets the second before it empties the first.
        let mut flags = [&self.group.events, &self.group.unapplied]
            .map(|file| PollFd::new(file, PollFlags::IN));
        poll(&mut flags, Some(&Timespec::default())) != Ok(0)
    }

    fn exchange_ticket(&self) -> io::Result<()> {
        let (socket, number) = &mut *lock(&self.tickets);
        *number += 1;
        let ticket: Ticket = number.to_ne_bytes();
        socket.write_all(&ticket)?;
        // A ticket that timed out may come first.
        let mut returned = Ticket::default();
        while returned != ticket {
            socket.read_exact(&mut returned)?;
        }
        Ok(())
    }
}

/// The file server's side.
pub struct BarrierServer {
    /// It is gone once the runner has closed it, as the runner of an earlier release does at once.
    socket: Option<UnixStream>,
    /// The latest ticket, and the position in the queue that the guest must reach for it to be returned.
    held: Option<(Ticket, u64)>,
}

impl BarrierServer {
    /// Serves the tickets that come on `socket`.
    pub fn new(socket: Option<UnixStream>) -> Self {
        Self { socket, held: None }
    }

    /// Returns a descriptor that is readable while there is a ticket.
    pub fn events(&self) -> Option<BorrowedFd<'_>> {
        self.socket.as_ref().map(AsFd::as_fd)
    }

    /// Takes a ticket. `catch_up` must queue all the host's changes so far, and return the queue's position.
    pub fn take_ticket(&mut self, catch_up: impl FnOnce() -> io::Result<u64>) -> io::Result<()> {
        let mut ticket = Ticket::default();
        if self
            .socket
            .as_ref()
            .is_some_and(|mut socket| socket.read_exact(&mut ticket).is_ok())
        {
            self.held = Some((ticket, catch_up()?));
        } else {
            self.socket = None;
        }
        Ok(())
    }

    /// Returns the ticket to the runner, if the guest has caught up with it.
    pub fn release(&mut self, changes: &ChangeQueue) {
        if let Some((ticket, _)) = self
            .held
            .take_if(|(_, position)| changes.is_applied(*position))
        {
            self.socket
                .take_if(|socket| socket.write_all(&ticket).is_err());
        }
    }
}
