//! The file server's loop. Each round takes the host's changes, then the runner's ticket, and then one request.

use std::io::{BufReader, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;

use super::session::Session;
use super::watch::MountTable;
use super::watch::barrier::BarrierServer;
use super::wire::MAX_MESSAGE;

/// How often a lock that the guest waits for is tried again. The host has no event for a lock's release, and a thread
/// that blocked on one could not be interrupted.
const LOCK_RETRY_INTERVAL: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 10_000_000,
};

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
        loop {
            let ready = self.wait().context("wait for work")?;
            if ready.mounts && self.mounts.reread().context("read the mount table")? {
                self.session.mounts_changed();
            }
            if ready.changes {
                self.session.catch_up().context("read the host's changes")?;
            }
            if ready.ticket {
                self.barrier
                    .take_ticket(|| self.session.catch_up())
                    .context("read the host's changes")?;
            }
            if ready.request {
                let Some(request) = self.read_request(&mut message)? else {
                    return Ok(());
                };
                self.session.serve(request);
            }
            self.session.retry_locks();
            self.session.flush().context("pass on the host's changes")?;
            self.barrier.release(self.session.changes());
        }
    }

    fn wait(&self) -> rustix::io::Result<Ready> {
        let has_request = !self.requests.buffer().is_empty();
        let timeout = match has_request {
            true => Some(Timespec::default()),
            false => self
                .session
                .has_lock_waiters()
                .then_some(LOCK_RETRY_INTERVAL),
        };
        let requests = self.requests.get_ref().as_fd();
        let if_present =
            |source: Option<BorrowedFd<'_>>| source.map_or(PollFlags::empty(), |_| PollFlags::IN);
        let (changes, tickets) = (self.session.host_events(), self.barrier.events());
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
