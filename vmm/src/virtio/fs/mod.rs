//! The virtio-fs device (5.11). It copies the guest's FUSE requests to the file server, a separate process that never
//! sees guest memory, and copies the replies back. Replies may come in any order, so a request that waits for a lock
//! holds up no other.
//!
//! Containers that share a VM may have a server each. The mount's root has a directory for each, named by its number,
//! and a request's node id says which server it is for.

mod saving;
mod servers;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bulkhead_protocol::mounts::TAG;
use rustix::io::Errno;
use tracing::warn;
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;
use zerocopy::{FromBytes, IntoBytes};

pub use self::servers::FileServers;
use self::servers::{Connections, Saving};
use super::queue::Chain;
use super::{COMMON_FEATURES, Description, Device, DeviceError, MAX_QUEUE_SIZE, Virtqueue};
use crate::files::ServerNumber;
use crate::files::wire::*;
use crate::frames::Inbox;
use crate::lock;

/// The size of `tag` in `struct virtio_fs_config` (5.11.4).
const TAG_LENGTH: usize = 36;
const NUM_REQUEST_QUEUES: u32 = 1;
/// The index of the `hiprio` queue (5.11.2), on which Linux sends only `FUSE_FORGET`. The request queue follows it.
const HIPRIO_QUEUE: usize = 0;
/// How often the `hiprio` queue is served, unless a request needs room. A `FUSE_FORGET` follows every deletion and every
/// uncached lookup, so taking them in batches saves the guest a kick and an interrupt for each.
const FORGET_INTERVAL: Duration = Duration::from_millis(10);
/// The requests that take or count room on the host's disk. A deleted file keeps its room until the server has had its
/// `FUSE_FORGET`, so those that wait are sent first.
const NEEDS_ROOM: [u32; 11] = [
    FUSE_CREATE,
    FUSE_FALLOCATE,
    FUSE_LINK,
    FUSE_MKDIR,
    FUSE_MKNOD,
    FUSE_SETATTR,
    FUSE_SETXATTR,
    FUSE_STATFS,
    FUSE_SYMLINK,
    FUSE_TMPFILE,
    FUSE_WRITE,
];

/// More than the longest name of a server's directory.
const MAX_SERVER_NAME: u64 = 8;

/// The virtio-fs device, through which the guest reaches all of its containers' binds and volumes.
pub struct FileSystem {
    servers: Arc<FileServers>,
    /// The requests that await a reply, by their FUSE `unique` id. There are at most `MAX_QUEUE_SIZE`.
    pending: HashMap<u64, PendingRequest>,
    /// When the `hiprio` queue may next be served.
    forgets_due: Instant,
    /// Whether the latest round skipped the `hiprio` queue, so that another is needed at `forgets_due`.
    has_deferred_forgets: bool,
}

struct PendingRequest {
    queue_index: usize,
    chain: Chain,
    /// The servers whose replies it awaits. It is one, except for `FUSE_SYNCFS`.
    servers: Vec<ServerNumber>,
}

/// Completes a request with as much of `reply` as its buffers hold.
fn send_reply(queue: &mut Virtqueue, chain: &Chain, reply: &[u8]) -> Result<(), DeviceError> {
    let mut output = chain.clone().writer(chain.memory())?;
    let written = output.write(reply)?;
    queue.complete(chain, written)
}

fn send_error(
    queue: &mut Virtqueue,
    chain: &Chain,
    unique: u64,
    error: Errno,
) -> Result<(), DeviceError> {
    let has_room = chain.clone().writable().next().is_some();
    let reply = OutHeader::error(unique, error);
    send_reply(queue, chain, if has_room { reply.as_bytes() } else { &[] })
}

/// Serves a `FUSE_LOOKUP` in the mount's root, of the name that `input` has.
fn look_up_server(unique: u64, input: impl Read, connections: &Connections) -> Vec<u8> {
    let name = io::read_to_string(input.take(MAX_SERVER_NAME)).unwrap_or_default();
    let number = name.trim_end_matches('\0').parse().map(ServerNumber);
    let Some(number) = number
        .ok()
        .filter(|number| connections.contains_key(number))
    else {
        return OutHeader::error(unique, Errno::NOENT).as_bytes().to_vec();
    };
    let entry = EntryOut {
        nodeid: number.root_nodeid(),
        entry_valid: FOREVER,
        attr: Attr::of_root(),
        ..EntryOut::default()
    };
    let header = OutHeader {
        len: (size_of::<OutHeader>() + size_of::<EntryOut>())
            .try_into()
            .unwrap_or(0),
        error: 0,
        unique,
    };
    [header.as_bytes(), entry.as_bytes()].concat()
}

/// Returns the servers that a request goes to. Any server can answer for the mount's root, but each has to sync.
fn destinations(header: &InHeader, connections: &Connections) -> Vec<ServerNumber> {
    let owner = ServerNumber::of_node(header.nodeid);
    let running = connections.keys().copied();
    match header.opcode {
        _ if owner != ServerNumber::default() => {
            running.filter(|number| *number == owner).collect()
        }
        FUSE_SYNCFS => running.collect(),
        _ => running.take(1).collect(),
    }
}

fn is_congested(connections: &Connections) -> bool {
    connections
        .values()
        .any(|server| server.requests.is_congested())
}

fn server_lost(error: io::Error) -> DeviceError {
    warn!(%error, "the connection to the file server broke");
    DeviceError::Protocol("the file server has ended")
}

impl FileSystem {
    /// Creates a device that uses `servers`, as they come.
    pub fn new(servers: Arc<FileServers>) -> Self {
        Self {
            servers,
            pending: HashMap::new(),
            forgets_due: Instant::now(),
            has_deferred_forgets: false,
        }
    }

    /// Queues one virtqueue's requests for their servers, until there are no more or a server is congested.
    fn forward_requests(
        &mut self,
        queue_index: usize,
        queues: &mut [Virtqueue],
        connections: &mut Connections,
    ) -> Result<(), DeviceError> {
        while !is_congested(connections)
            && let Some(chain) = queues[queue_index].pop()?
        {
            let mut input = chain.clone().reader(chain.memory())?;
            let length = input.available_bytes();
            let mut header = InHeader::read_from_io(&mut input)?;
            if queue_index != HIPRIO_QUEUE && NEEDS_ROOM.contains(&header.opcode) {
                self.forward_requests(HIPRIO_QUEUE, queues, connections)?;
            }
            let queue = &mut queues[queue_index];
            let servers = destinations(&header, connections);
            if length > MAX_MESSAGE {
                warn!(
                    opcode = header.opcode,
                    length, "refused a file request that is too long"
                );
                send_error(queue, &chain, header.unique, Errno::IO)?;
            } else if header.opcode == FUSE_SAVE_STATE {
                send_error(queue, &chain, header.unique, Errno::NOSYS)?;
            } else if servers.is_empty() {
                send_error(queue, &chain, header.unique, Errno::SHUTDOWN)?;
            } else if (header.opcode, header.nodeid) == (FUSE_LOOKUP, FUSE_ROOT_ID) {
                send_reply(
                    queue,
                    &chain,
                    &look_up_server(header.unique, input, connections),
                )?;
            } else {
                // Each server takes its root for the mount's.
                if header.nodeid == ServerNumber::of_node(header.nodeid).root_nodeid() {
                    header.nodeid = FUSE_ROOT_ID;
                }
                for (_, server) in connections
                    .iter_mut()
                    .filter(|(number, _)| servers.contains(number))
                {
                    server.requests.send(length, |message| {
                        let (head, rest) = message.split_at_mut(size_of::<InHeader>());
                        head.copy_from_slice(header.as_bytes());
                        input.clone().read_exact(rest)
                    })?;
                }
                if chain.clone().writable().next().is_some() {
                    let request = PendingRequest {
                        queue_index,
                        chain,
                        servers,
                    };
                    self.add_pending(header.unique, request)?;
                } else {
                    queue.complete(&chain, 0)?;
                }
            }
        }
        Ok(())
    }

    /// Records a request until its reply comes. Only a driver that offers a chain again before it is completed can
    /// repeat an id or exceed the queue's size.
    fn add_pending(&mut self, unique: u64, request: PendingRequest) -> Result<(), DeviceError> {
        let is_full = self.pending.len() == usize::from(MAX_QUEUE_SIZE);
        if is_full || self.pending.insert(unique, request).is_some() {
            return Err(DeviceError::Protocol("a file request was offered twice"));
        }
        Ok(())
    }

    /// Notes that `server` is done with the request `unique`, and returns the request if it awaits no other.
    fn take_pending(&mut self, unique: u64, server: ServerNumber) -> Option<PendingRequest> {
        let request = self.pending.get_mut(&unique)?;
        request.servers.retain(|awaited| *awaited != server);
        request
            .servers
            .is_empty()
            .then(|| self.pending.remove(&unique))?
    }

    /// Drops the connections to servers that are no longer needed, and fails the requests that wait for them.
    fn drop_detached(
        &mut self,
        queues: &mut [Virtqueue],
        connections: &mut Connections,
    ) -> Result<(), DeviceError> {
        for (server, _) in connections.extract_if(.., |_, connection| connection.is_detached) {
            for unique in Vec::from_iter(self.pending.keys().copied()) {
                if let Some(request) = self.take_pending(unique, server) {
                    let queue = &mut queues[request.queue_index];
                    send_error(queue, &request.chain, unique, Errno::SHUTDOWN)?;
                }
            }
        }
        Ok(())
    }

    /// Completes the requests whose replies have arrived from `server`.
    fn deliver_replies(
        &mut self,
        server: ServerNumber,
        queues: &mut [Virtqueue],
        replies: &mut Inbox,
    ) -> Result<(), DeviceError> {
        while let Some(reply) = replies.receive().map_err(server_lost)? {
            let (header, _) = OutHeader::read_from_prefix(reply)
                .map_err(|_| DeviceError::Protocol("a file reply is too short"))?;
            if let Some(request) = self.take_pending(header.unique, server) {
                let queue = &mut queues[request.queue_index];
                send_reply(queue, &request.chain, reply)?;
                queue.notify()?;
            }
            // Anything still in the socket wakes the worker again, so a read that would likely block is saved.
            if !replies.has_unread() {
                break;
            }
        }
        Ok(())
    }
}

impl Device for FileSystem {
    fn describe(&self) -> Description {
        let mut config = TAG.as_bytes().to_vec();
        config.resize(TAG_LENGTH, 0);
        config.extend(NUM_REQUEST_QUEUES.to_le_bytes());
        Description {
            kind: VIRTIO_ID_FS,
            features: COMMON_FEATURES,
            queues: 1 + NUM_REQUEST_QUEUES as usize,
            unused_queues: 0,
            config,
        }
    }

    fn host_events(&self) -> Option<BorrowedFd<'_>> {
        Some(self.servers.events.as_fd())
    }

    fn timeout(&self) -> Option<Duration> {
        self.has_deferred_forgets
            .then(|| self.forgets_due.saturating_duration_since(Instant::now()))
    }

    fn drain(&mut self, queues: &mut [Virtqueue]) -> Result<(), DeviceError> {
        let servers = self.servers.clone();
        let mut saving = lock(&servers.saving);
        *saving = match std::mem::take(&mut *saving) {
            Saving::Wanted(file) => Saving::Done(self.save_server(queues, file)),
            other => other,
        };
        Ok(())
    }

    fn process(&mut self, queues: &mut [Virtqueue]) -> Result<(), DeviceError> {
        self.has_deferred_forgets = Instant::now() < self.forgets_due;
        if !self.has_deferred_forgets {
            self.forgets_due = Instant::now() + FORGET_INTERVAL;
        }
        let servers = self.servers.clone();
        let mut connections = lock(&servers.connections);
        self.drop_detached(queues, &mut connections)?;
        let pending_before = self.pending.len();
        loop {
            for index in 0..queues.len() {
                if index != HIPRIO_QUEUE || !self.has_deferred_forgets {
                    self.forward_requests(index, queues, &mut connections)?;
                }
            }
            let was_congested = is_congested(&connections);
            for server in connections.values_mut() {
                server.requests.flush().map_err(server_lost)?;
                server.update_interest(&servers.events)?;
            }
            // Congestion may have left requests in the queues, and the driver does not kick for those again.
            if !was_congested || is_congested(&connections) {
                break;
            }
        }
        // A request that has only just gone out has no reply yet, and any other reply wakes the worker again.
        if self.pending.len() > pending_before {
            return Ok(());
        }
        (connections.iter_mut()).try_for_each(|(number, server)| {
            self.deliver_replies(*number, queues, &mut server.replies)
        })
    }
}
