//! The virtio-fs device's connections to its file servers.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use rustix::event::epoll::{self, EventData, EventFlags};

use crate::files::ServerNumber;
use crate::files::wire::MAX_MESSAGE;
use crate::frames::{self, Inbox, Outbox};
use crate::lock;

/// The servers, which the runner adds and removes as containers with mounts come and go.
pub struct FileServers {
    /// An epoll instance that watches their sockets. It gives the worker a descriptor to watch from the start.
    pub(super) events: OwnedFd,
    pub(super) connections: Mutex<Connections>,
    pub(super) saving: Mutex<Saving>,
}

/// How far the saving of a server's state has got.
#[derive(Default)]
pub(super) enum Saving {
    #[default]
    NotWanted,
    Wanted(File),
    Done(io::Result<()>),
}

pub(super) type Connections = BTreeMap<ServerNumber, Connection>;

pub(super) struct Connection {
    pub replies: Inbox,
    pub requests: Outbox,
    /// Whether the server is no longer needed, so that the end of its socket is no failure.
    pub is_detached: bool,
    /// The events that the socket is now watched for.
    interest: EventFlags,
}

impl FileServers {
    /// Creates an empty set, with which every request fails.
    pub fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            events: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            connections: Mutex::default(),
            saving: Mutex::default(),
        }))
    }

    /// Has the device write the state of the VM's one server to `file`, when it is next stopped.
    pub fn save_at_next_stop(&self, file: File) {
        *lock(&self.saving) = Saving::Wanted(file);
    }

    /// Returns the result of that, if it was asked for.
    pub fn finish_saving(&self) -> io::Result<()> {
        match std::mem::take(&mut *lock(&self.saving)) {
            Saving::NotWanted => Ok(()),
            Saving::Wanted(_) => Err(io::Error::other("the device has not stopped")),
            Saving::Done(outcome) => outcome,
        }
    }

    /// Sends the requests for the server `number` to the other end of `socket`.
    pub fn attach(&self, number: ServerNumber, socket: UnixStream) -> io::Result<()> {
        let (replies, requests) = frames::split_with_limit(socket, MAX_MESSAGE)?;
        let mut connections = lock(&self.connections);
        let interest = EventFlags::IN;
        epoll::add(
            &self.events,
            &replies.socket,
            EventData::new_u64(0),
            interest,
        )?;
        let connection = Connection {
            replies,
            requests,
            is_detached: false,
            interest,
        };
        connections.insert(number, connection);
        Ok(())
    }

    /// Ends a server. Its requests fail with `ESHUTDOWN` from now on, those that wait too.
    pub fn detach(&self, number: ServerNumber) {
        if let Some(connection) = lock(&self.connections).get_mut(&number) {
            connection.is_detached = true;
            // This wakes the device's worker. It fails only if the server has ended, which wakes it too.
            let _ = connection.replies.socket.shutdown(Shutdown::Both);
        }
    }
}

impl Connection {
    /// Watches for room to write only while requests are queued, or each request would cost another wake-up.
    pub fn update_interest(&mut self, events: &OwnedFd) -> io::Result<()> {
        let interest = if self.requests.is_empty() {
            EventFlags::IN
        } else {
            EventFlags::IN | EventFlags::OUT
        };
        if interest != self.interest {
            self.interest = interest;
            epoll::modify(
                events,
                &self.replies.socket,
                EventData::new_u64(0),
                interest,
            )?;
        }
        Ok(())
    }
}
