//! The threads that carry out the block requests which may wait for the host's disk.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};

use rustix::event::{EventfdFlags, eventfd};

use super::request::Request;
use crate::disk::Wait;
use crate::lock;

/// The most requests of one device that wait for the host's disk at a time. The others wait for a thread.
const MAX_THREADS: usize = 16;

/// A request that has been carried out, with its result.
pub type Finished = (Request, io::Result<()>);

/// Threads are started as they are needed, and end when this is dropped.
pub struct IoThreads {
    requests: Sender<Request>,
    shared: Arc<Shared>,
    finished: Receiver<Finished>,
    threads: usize,
    in_flight: usize,
}

struct Shared {
    requests: Mutex<Receiver<Request>>,
    finished: Sender<Finished>,
    /// An eventfd that is signalled after each request has been put in `finished`.
    event: OwnedFd,
}

impl Shared {
    fn serve(&self) {
        let next = || lock(&self.requests).recv();
        while let Ok(request) = next() {
            self.execute(request);
        }
    }

    fn execute(&self, request: Request) {
        let outcome = request.execute(Wait::Allowed);
        // The first fails only if the device has gone, and the second only if the eventfd is readable already.
        let _ = self.finished.send((request, outcome));
        let _ = rustix::io::write(&self.event, &1_u64.to_ne_bytes());
    }
}

impl IoThreads {
    pub fn new() -> io::Result<Self> {
        let (requests, request_receiver) = mpsc::channel();
        let (finished_sender, finished) = mpsc::channel();
        Ok(Self {
            requests,
            shared: Arc::new(Shared {
                requests: Mutex::new(request_receiver),
                finished: finished_sender,
                event: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            }),
            finished,
            threads: 0,
            in_flight: 0,
        })
    }

    /// Returns how many requests have been submitted and not yet taken back.
    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// Returns a descriptor that is readable while [`take_finished`](Self::take_finished) may have something.
    pub fn event(&self) -> BorrowedFd<'_> {
        self.shared.event.as_fd()
    }

    /// Has a thread carry out `request`. If there is none and none can be started, the caller's does.
    pub fn submit(&mut self, request: Request) {
        self.in_flight += 1;
        if self.threads < self.in_flight.min(MAX_THREADS) {
            let shared = self.shared.clone();
            match crate::spawn("disk", move || shared.serve()) {
                Ok(_) => self.threads += 1,
                Err(error) => tracing::warn!("start a thread for the disk: {error}"),
            }
        }
        if self.threads == 0 {
            return self.shared.execute(request);
        }
        // The receiver is in `shared`, which we hold.
        let _ = self.requests.send(request);
    }

    /// Returns the requests that have been carried out by now.
    pub fn take_finished(&mut self) -> Vec<Finished> {
        // This fails if there has been no signal since the last call.
        let _ = rustix::io::read(&self.shared.event, &mut [0; 8]);
        let finished: Vec<_> = self.finished.try_iter().collect();
        self.in_flight -= finished.len();
        finished
    }

    /// Waits for all requests in flight, and returns them.
    pub fn take_all(&mut self) -> Vec<Finished> {
        let count = std::mem::take(&mut self.in_flight);
        self.finished.iter().take(count).collect()
    }
}
