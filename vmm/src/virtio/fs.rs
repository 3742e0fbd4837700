//! The virtio-fs device (5.11). It copies the guest's FUSE requests to the file server, a separate process that never
//! sees guest memory, and copies the replies back. Replies may come in any order, so a request that waits for a lock
//! holds up no other.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bulkhead_protocol::mounts::TAG;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use tracing::warn;
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;
use zerocopy::{FromBytes, IntoBytes};

use super::queue::Chain;
use super::{COMMON_FEATURES, Description, Device, DeviceError, MAX_QUEUE_SIZE, Virtqueue};

use crate::files::wire::*;
use crate::frames::{self, Inbox, Outbox};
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

/// The slot for the device's connection to its file server. The runner fills it after boot, if the container has
/// mounts. Until then every request fails with `EIO`.
pub struct FileServerSlot {
    /// An epoll instance that watches the server's socket. It gives the worker a descriptor to watch from the start.
    events: OwnedFd,
    connection: Mutex<Option<ServerConnection>>,
}

struct ServerConnection {
    replies: Inbox,
    requests: Outbox,
    /// The events that the socket is now watched for.
    interest: EventFlags,
}

impl FileServerSlot {
    /// Creates an empty slot.
    pub fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            events: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            connection: Mutex::default(),
        }))
    }

    /// Sends all further requests to the file server at the other end of `server`.
    pub fn attach(&self, server: UnixStream) -> io::Result<()> {
        let (replies, requests) = frames::split_with_limit(server, MAX_MESSAGE)?;
        let mut connection = lock(&self.connection);
        let interest = EventFlags::IN;
        epoll::add(
            &self.events,
            &replies.socket,
            EventData::new_u64(0),
            interest,
        )?;
        *connection = Some(ServerConnection {
            replies,
            requests,
            interest,
        });
        Ok(())
    }
}

impl ServerConnection {
    /// Watches for room to write only while requests are queued, or each request would cost another wake-up.
    fn update_interest(&mut self, events: &OwnedFd) -> io::Result<()> {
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

/// The virtio-fs device, through which the guest reaches all of its container's binds and volumes.
pub struct FileSystem {
    slot: Arc<FileServerSlot>,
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
    header: InHeader,
}

/// Completes a request with as much of `reply` as its buffers hold.
fn send_reply(queue: &mut Virtqueue, chain: &Chain, reply: &[u8]) -> Result<(), DeviceError> {
    let mut output = chain.clone().writer(chain.memory())?;
    let written = output.write(reply)?;
    queue.complete(chain, written)
}

fn server_lost(error: io::Error) -> DeviceError {
    warn!(%error, "the connection to the file server broke");
    DeviceError::Protocol("the file server has ended")
}

impl FileSystem {
    /// Creates a device that uses the file server in `slot`, once there is one.
    pub fn new(slot: Arc<FileServerSlot>) -> Self {
        Self {
            slot,
            pending: HashMap::new(),

            forgets_due: Instant::now(),
            has_deferred_forgets: false,
        }
    }

    /// Queues one virtqueue's requests for the server, until there are no more or the server is congested.
    fn forward_requests(
        &mut self,
        queue_index: usize,
        queues: &mut [Virtqueue],
        server: &mut Option<ServerConnection>,
    ) -> Result<(), DeviceError> {
        while !server
            .as_ref()
            .is_some_and(|server| server.requests.is_congested())
            && let Some(chain) = queues[queue_index].pop()?
        {
            let mut input = chain.clone().reader(chain.memory())?;
            let length = input.available_bytes();
            let header = InHeader::read_from_io(&mut input)?;
            if queue_index != HIPRIO_QUEUE && NEEDS_ROOM.contains(&header.opcode) {
                self.forward_requests(HIPRIO_QUEUE, queues, server)?;
            }
            let queue = &mut queues[queue_index];
            let server = match server {
                Some(server) if length <= MAX_MESSAGE => server,
                _ => {
                    warn!(
                        opcode = header.opcode,
                        length, "refused a file request that is too long or has no server"
                    );
                    let reply = OutHeader::error(header.unique, Errno::IO);
                    send_reply(queue, &chain, reply.as_bytes())?;
                    continue;
                }
            };
            server.requests.send(length, |message| {
                let (head, rest) = message.split_at_mut(size_of::<InHeader>());
                head.copy_from_slice(header.as_bytes());
                input.read_exact(rest)
            })?;
            let expects_reply = chain.clone().writable().next().is_some();
            if expects_reply {
                self.add_pending(PendingRequest {
                    queue_index,
                    chain,
                    header,
                })?;
            } else {
                queue.complete(&chain, 0)?;
            }
        }
        Ok(())
    }

    /// Records a request until its reply comes. Only a driver that offers a chain again before it is completed can
    /// repeat an id or exceed the queue's size.
    fn add_pending(&mut self, request: PendingRequest) -> Result<(), DeviceError> {
        let is_full = self.pending.len() == usize::from(MAX_QUEUE_SIZE);
        if is_full
            || self
                .pending
                .insert(request.header.unique, request)
                .is_some()
        {
            return Err(DeviceError::Protocol("a file request was offered twice"));
        }
        Ok(())
    }

    /// Completes the requests whose replies have arrived.
    fn deliver_replies(
        &mut self,
        queues: &mut [Virtqueue],
        replies: &mut Inbox,
    ) -> Result<(), DeviceError> {
        while let Some(reply) = replies.receive().map_err(server_lost)? {
            let (header, _) = OutHeader::read_from_prefix(reply)
                .map_err(|_| DeviceError::Protocol("a file reply is too short"))?;
            if let Some(request) = self.pending.remove(&header.unique) {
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
        Some(self.slot.events.as_fd())
    }

    fn timeout(&self) -> Option<Duration> {
        self.has_deferred_forgets
            .then(|| self.forgets_due.saturating_duration_since(Instant::now()))
    }

    fn process(&mut self, queues: &mut [Virtqueue]) -> Result<(), DeviceError> {
        self.has_deferred_forgets = Instant::now() < self.forgets_due;
        if !self.has_deferred_forgets {
            self.forgets_due = Instant::now() + FORGET_INTERVAL;
        }
        let slot = self.slot.clone();
        let mut connection = lock(&slot.connection);
        let pending_before = self.pending.len();
        loop {
            for index in 0..queues.len() {
                if index != HIPRIO_QUEUE || !self.has_deferred_forgets {
                    self.forward_requests(index, queues, &mut connection)?;
                }
            }
            let Some(server) = &mut *connection else {
                return Ok(());
            };
            let was_congested = server.requests.is_congested();
            server.requests.flush().map_err(server_lost)?;
            // Congestion may have left requests in the queues, and the driver does not kick for those again.
            if was_congested && !server.requests.is_congested() {
                continue;
            }
            server.update_interest(&slot.events)?;
            // A request that has only just gone out has no reply yet, and any other reply wakes the worker again.
            if self.pending.len() > pending_before {
                return Ok(());
            }
            return self.deliver_replies(queues, &mut server.replies);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::virtio::test_driver::{Driver, hostile_queue};

    fn attached() -> (FileSystem, UnixStream) {
        let slot = FileServerSlot::new().unwrap();
        let (ours, server) = UnixStream::pair().unwrap();
        slot.attach(ours).unwrap();
        (FileSystem::new(slot), server)
    }

    fn request(unique: u64) -> Vec<u8> {
        let header = InHeader {
            unique,
            ..InHeader::default()
        };
        header.as_bytes().to_vec()
    }

    #[test]
    fn a_request_that_waits_holds_up_no_other() {
        let (mut device, mut server) = attached();
        let mut driver = Driver::new(2);
        driver.offer(1, &request(2), 64);
        driver.offer(1, &request(4), 64);
        driver.run(&mut device).unwrap();
        let reply = OutHeader {
            len: 16,
            error: 0,
            unique: 4,
        };
        server
            .write_all(&[&16_u32.to_be_bytes(), reply.as_bytes()].concat())
            .unwrap();
        driver.run(&mut device).unwrap();
        assert_eq!(driver.take(1).unwrap(), reply.as_bytes());
        assert_eq!(driver.take(1), None);
    }

    #[test]
    fn a_deleted_file_is_forgotten_before_the_next_write() {
        let (mut device, server) = attached();
        let mut driver = Driver::new(2);
        let with_opcode = |opcode: u32| InHeader {
            opcode,
            unique: opcode.into(),
            ..InHeader::default()
        };
        device.forgets_due += Duration::from_secs(3600);
        driver.offer(0, with_opcode(FUSE_FORGET).as_bytes(), 0);
        driver.offer(1, with_opcode(FUSE_WRITE).as_bytes(), 64);
        driver.run(&mut device).unwrap();
        let (mut requests, _) = frames::split(server).unwrap();
        for opcode in [FUSE_FORGET, FUSE_WRITE] {
            let request = requests.receive().unwrap().unwrap();
            assert_eq!(request, with_opcode(opcode).as_bytes());
        }
    }

    #[test]
    fn without_a_server_requests_fail() {
        let mut driver = Driver::new(2);
        driver.offer(1, &request(2), 64);
        driver
            .run(&mut FileSystem::new(FileServerSlot::new().unwrap()))
            .unwrap();
        assert_eq!(
            OutHeader::read_from_bytes(&driver.take(1).unwrap())
                .unwrap()
                .error,
            -libc::EIO
        );
    }

    proptest! {
        #![proptest_config(crate::seeded(300))]

        #[test]
        fn malformed_chains_are_survived(first in hostile_queue(), second in hostile_queue()) {
            let (mut device, _server) = attached();
            Driver::new(2).attack(&mut device, &[first, second]);
        }
    }
}
