//! The file server's loop. Each round takes the host's changes, then the runner's ticket, and then one request.

use std::io::{BufReader, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;

use super::session::Session;
use super::watch::MountTable;
use super::watch::barrier::BarrierServer;
use super::wire::MAX_MESSAGE;

/// How often a lock that the guest waits for is tried again. The host has no event for a lock's release, and a thread
/// that blocked on one could not be interrupted.
const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(10);
/// How long the host's events are left unread while the guest only writes. Each write raises one, which takes several system
/// calls to read and drop, and the kernel merges those that wait.
const WRITE_EVENT_DELAY: Duration = Duration::from_millis(2);

/// A file server that is ready to run.
pub struct EventLoop {
    pub session: Session,
    /// The socket to the runner, on which each request follows its big-endian 32-bit length.
    pub requests: BufReader<UnixStream>,
    pub barrier: BarrierServer,
    pub mounts: MountTable,
}

/// Which of the loop's sources have something.
struct Ready {
    mounts: bool,
    changes: bool,
    ticket: bool,
    request: bool,
}

impl EventLoop {
    /// Serves the guest until the runner closes the socket.
    pub fn run(mut self) -> anyhow::Result<()> {
        let mut message = vec![0; MAX_MESSAGE];
        // When the events must be read, if they are being left unread.
        let mut events_due: Option<Instant> = None;
        loop {
            let ready = self.wait(events_due).context("wait for work")?;
            if ready.mounts && self.mounts.reread().context("read the mount table")? {
                self.session.mounts_changed();
            }
            let mut request = None;
            if ready.request {
                request = self.read_request(&mut message)?;
                if request.is_none() {
                    return Ok(());
                }
            }
            let can_defer = request.is_some_and(|request| self.session.can_defer_events(request));
            if ready.changes
                || events_due
                    .take_if(|due| !can_defer || *due <= Instant::now())
                    .is_some()
            {
                self.session.catch_up().context("read the host's changes")?;
            }
            if ready.ticket {
                self.barrier
                    .take_ticket(|| self.session.catch_up())
                    .context("read the host's changes")?;
            }
            if let Some(request) = request {
                self.session.serve(request);
            }
            if can_defer {
                events_due.get_or_insert_with(|| Instant::now() + WRITE_EVENT_DELAY);
            }
            self.session.retry_locks();
            self.session.flush().context("pass on the host's changes")?;
            self.barrier.release(self.session.changes());
        }
    }

    fn wait(&self, events_due: Option<Instant>) -> rustix::io::Result<Ready> {
        let has_request = !self.requests.buffer().is_empty();
        let timeouts = [
            has_request.then_some(Duration::ZERO),
            events_due.map(|due| due.saturating_duration_since(Instant::now())),
            self.session
                .has_lock_waiters()
                .then_some(LOCK_RETRY_INTERVAL),
        ];
        let timeout = timeouts
            .into_iter()
            .flatten()
            .min()
            .and_then(|timeout| Timespec::try_from(timeout).ok());
        let requests = self.requests.get_ref().as_fd();
        let if_present =
            |source: Option<BorrowedFd<'_>>| source.map_or(PollFlags::empty(), |_| PollFlags::IN);
        let changes = self.session.host_events().filter(|_| events_due.is_none());
        let tickets = self.barrier.events();
        // A source that is absent keeps its place, with another descriptor and no interest.
        let mut sources = [
            PollFd::from_borrowed_fd(self.mounts.events(), PollFlags::PRI),
            PollFd::from_borrowed_fd(changes.unwrap_or(requests), if_present(changes)),
            PollFd::from_borrowed_fd(tickets.unwrap_or(requests), if_present(tickets)),
            PollFd::from_borrowed_fd(requests, PollFlags::IN),
        ];
        retry_on_intr(|| poll(&mut sources, timeout.as_ref()))?;
        let [mounts, changes, ticket, request] = sources.map(|source| !source.revents().is_empty());
        Ok(Ready {
            mounts,
            changes,
            ticket,
            request: request || has_request,
        })
    }

    /// Returns `None` if the runner has closed the socket.
    fn read_request<'a>(&mut self, buffer: &'a mut [u8]) -> anyhow::Result<Option<&'a [u8]>> {
        let mut length = [0; 4];
        match self.requests.read_exact(&mut length) {
            Err(error) if crate::is_disconnect(&error) => return Ok(None),
            outcome => outcome.context("read a request")?,
        }
        let length = u32::from_be_bytes(length) as usize;
        ensure!(length <= buffer.len(), "a request is too long");
        self.requests
            .read_exact(&mut buffer[..length])
            .context("read a request")?;
        Ok(Some(&buffer[..length]))
    }
}
