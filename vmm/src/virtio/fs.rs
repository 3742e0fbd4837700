//! virtio-fs (5.11). It carries FUSE messages to the file server, which is attached after boot, and its replies back.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bulkhead_protocol::mounts::TAG;
use rustix::event::epoll::{self, EventData, EventFlags};
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;
use zerocopy::{FromBytes, IntoBytes};

use super::queue::Chain;
use super::{COMMON_FEATURES, Description, Device, Fault, MAX_QUEUE_SIZE, Virtqueue};
use crate::files::sequel::Sequel;
use crate::files::wire::{MAX_MESSAGE, ReplyHeader, RequestHeader};
use crate::frames::{self, Inbox, Outbox};
use crate::lock;

const TAG_LENGTH: usize = 36;
const FORGET_QUEUE: usize = 0;
/// That queue carries only the news that the guest has let go of a file, which follows nearly every lookup and
/// holds up nothing. Taking it in batches saves the guest a kick and an interrupt for each.
const FORGET_INTERVAL: Duration = Duration::from_millis(10);
/// Each system call on a file is several requests in turn, and an emulated guest leaves about a third of this between
/// them.
const VIGIL: Duration = Duration::from_millis(1);

/// Where the file server is attached.
pub struct Dock {
    events: OwnedFd,
    link: Mutex<Option<Link>>,
}

struct Link {
    replies: Inbox,
    requests: Outbox,
    interest: EventFlags,
}

impl Dock {
    pub fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            events: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            link: Mutex::default(),
        }))
    }

    pub fn attach(&self, server: UnixStream) -> io::Result<()> {
        let (replies, requests) = frames::split_with_limit(server, MAX_MESSAGE)?;
        let mut link = lock(&self.link);
        epoll::add(
            &self.events,
            &replies.socket,
            EventData::new_u64(0),
            EventFlags::IN,
        )?;
        *link = Some(Link {
            replies,
            requests,
            interest: EventFlags::IN,
        });
        Ok(())
    }
}

pub struct FileSystem {
    dock: Arc<Dock>,
    /// The requests that await a reply, by their `unique`, with their queues.
    pending: HashMap<u64, (usize, Chain, RequestHeader)>,
    sequel: Option<Sequel>,
    forgets_due: Instant,
    has_put_off_forgets: bool,
}

fn answer(queue: &mut Virtqueue, chain: &Chain, reply: &[u8]) -> Result<(), Fault> {
    let mut output = chain.clone().writer(chain.memory())?;
    let written = output.write(reply)?;
    queue.complete(chain, written)
}

fn refuse(queue: &mut Virtqueue, chain: &Chain, unique: u64, error: i32) -> Result<(), Fault> {
    answer(
        queue,
        chain,
        ReplyHeader {
            length: 16,
            error: -error,
            unique,
        }
        .as_bytes(),
    )
}

impl FileSystem {
    pub fn new(dock: Arc<Dock>) -> Self {
        Self {
            dock,
            pending: HashMap::new(),
            sequel: None,
            forgets_due: Instant::now(),
            has_put_off_forgets: false,
        }
    }

    fn forward(
        &mut self,
        index: usize,
        queue: &mut Virtqueue,
        link: &mut Option<Link>,
    ) -> Result<(), Fault> {
        while !link
            .as_ref()
            .is_some_and(|link| link.requests.is_congested())
            && let Some(chain) = queue.pop()?
        {
            let mut input = chain.clone().reader(chain.memory())?;
            let length = input.available_bytes();
            let header = RequestHeader::read_from_io(&mut input)?;
            if let Some(reply) = self
                .sequel
                .take_if(|_| index != FORGET_QUEUE)
                .and_then(|sequel| sequel.answer(&header))
            {
                answer(queue, &chain, &reply)?;
                continue;
            }
            let Some(link) = link.as_mut().filter(|_| length <= MAX_MESSAGE) else {
                refuse(queue, &chain, header.unique, libc::EIO)?;
                continue;
            };
            link.requests.send(length, |message| {
                let (head, rest) = message.split_at_mut(size_of::<RequestHeader>());
                head.copy_from_slice(header.as_bytes());
                input.read_exact(rest)
            })?;
            if chain.clone().writable().next().is_none() {
                queue.complete(&chain, 0)?;
            } else if self.pending.len() == usize::from(MAX_QUEUE_SIZE)
                || self
                    .pending
                    .insert(header.unique, (index, chain, header))
                    .is_some()
            {
                return Err(Fault::Protocol("a file request was offered twice"));
            }
        }
        Ok(())
    }

    fn deliver(&mut self, queues: &mut [Virtqueue], replies: &mut Inbox) -> Result<(), Fault> {
        while let Some(reply) = replies.receive().map_err(server_lost)? {
            let (header, _) = ReplyHeader::read_from_prefix(reply)
                .map_err(|_| Fault::Protocol("a file reply is too short"))?;
            if let Some((index, chain, request)) = self.pending.remove(&header.unique) {
                self.sequel = Sequel::of(&request, reply);
                answer(&mut queues[index], &chain, reply)?;
                queues[index].notify()?;
            }
            // What is still in the socket will wake us, so it need not be asked once more.
            if !replies.has_unread() {
                break;
            }
        }
        Ok(())
    }
}

fn server_lost(_: io::Error) -> Fault {
    Fault::Protocol("the file server has ended")
}

impl Device for FileSystem {
    fn describe(&self) -> Description {
        let mut config = TAG.as_bytes().to_vec();
        config.resize(TAG_LENGTH, 0);
        config.extend(1_u32.to_le_bytes());
        Description {
            kind: VIRTIO_ID_FS,
            features: COMMON_FEATURES,
            queues: 2,
            idle_queues: 0,
            config,
        }
    }

    fn host_events(&self) -> Option<BorrowedFd<'_>> {
        Some(self.dock.events.as_fd())
    }

    fn patience(&self) -> Option<Duration> {
        self.has_put_off_forgets
            .then(|| self.forgets_due.saturating_duration_since(Instant::now()))
    }

    fn vigil(&self) -> Duration {
        VIGIL
    }

    fn process(&mut self, queues: &mut [Virtqueue]) -> Result<(), Fault> {
        self.has_put_off_forgets = Instant::now() < self.forgets_due;
        if !self.has_put_off_forgets {
            self.forgets_due = Instant::now() + FORGET_INTERVAL;
        }
        let dock = self.dock.clone();
        let (mut link, earlier) = (lock(&dock.link), self.pending.len());
        loop {
            for (index, queue) in queues
                .iter_mut()
                .enumerate()
                .skip(self.has_put_off_forgets.into())
            {
                self.forward(index, queue, &mut link)?;
            }
            let Some(link) = &mut *link else {
                return Ok(());
            };
            let was_congested = link.requests.is_congested();
            link.requests.flush().map_err(server_lost)?;
            if was_congested && !link.requests.is_congested() {
                continue;
            }
            // Room to write is watched only while it is needed, or each request would cost another wake-up.
            let interest = if link.requests.is_empty() {
                EventFlags::IN
            } else {
                EventFlags::IN | EventFlags::OUT
            };
            if std::mem::replace(&mut link.interest, interest) != interest {
                epoll::modify(
                    &dock.events,
                    &link.replies.socket,
                    EventData::new_u64(0),
                    interest,
                )
                .map_err(io::Error::from)?;
            }
            // A request that has only just gone out has no reply yet, and any other reply will wake us.
            if self.pending.len() > earlier {
                return Ok(());
            }
            return self.deliver(queues, &mut link.replies);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::virtio::test_driver::{Driver, hostile_queue};

    fn attached() -> (FileSystem, UnixStream) {
        let (dock, (ours, server)) = (Dock::new().unwrap(), UnixStream::pair().unwrap());
        dock.attach(ours).unwrap();
        (FileSystem::new(dock), server)
    }

    fn request(unique: u64) -> Vec<u8> {
        let mut header = RequestHeader::default();
        header.unique = unique;
        header.as_bytes().to_vec()
    }

    #[test]
    fn a_request_that_waits_holds_up_no_other() {
        let ((mut device, mut server), mut driver) = (attached(), Driver::new(2));
        driver.offer(1, &request(2), 64);
        driver.offer(1, &request(4), 64);
        driver.run(&mut device).unwrap();
        let reply = ReplyHeader {
            length: 16,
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
    fn without_a_server_requests_fail() {
        let mut driver = Driver::new(2);
        driver.offer(1, &request(2), 64);
        driver
            .run(&mut FileSystem::new(Dock::new().unwrap()))
            .unwrap();
        assert_eq!(
            ReplyHeader::read_from_bytes(&driver.take(1).unwrap())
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
