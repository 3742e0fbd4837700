//! The container's gateway: a thread of its runner that stands where the network would be.
//!
//! TCP, UDP and ping to the outside end here, and go on from the host's own sockets. Packets for other containers
//! go to their runners. All of it is outside the guest, so nothing that the guest does to itself changes the rules.

mod datagram;
mod dns;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod link;
mod monitor;
mod packet;
mod policy;
mod published;
mod router;
mod screen;
mod sources;
mod switch;
mod tcp;
#[cfg(test)]
mod tests;

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use mio::Waker;

use self::monitor::Monitor;
use self::packet::FlowKey;
use self::router::Router;
use crate::machine::Ending;
use crate::network::{Peer, Port, Settings};

/// How long slow readers get to take what an exited workload has sent them.
const FINISH_PATIENCE: Duration = Duration::from_secs(5);

pub enum Change {
    Settings(Settings),
    Link(Peer, OwnedFd),
    RenamePeer(Peer),
    Publish(Vec<(Port, OwnedFd)>),
}

enum Message {
    Change(Change, Sender<io::Result<()>>),
    /// The answer to a DNS query that came by UDP.
    Answer(FlowKey, Vec<u8>),
    /// The sender is dropped when there is nothing left to deliver.
    Finish(Sender<()>),
}

#[derive(Clone)]
pub struct Gateway {
    messages: Sender<Message>,
    waker: Arc<Waker>,
    pub monitor: Arc<Monitor>,
}

impl Gateway {
    /// `wire` carries the frames of the VM's network device.
    pub fn start(wire: UnixStream, ending: Arc<Ending>) -> io::Result<Self> {
        let (gateway, mut router) = Router::new(wire)?;
        crate::spawn("gateway", move || {
            let error = std::iter::repeat_with(|| router.turn(None)).find_map(Result::err);
            // A wire that closes means that the VM has ended, and its engine says why.
            let closed = [
                io::ErrorKind::UnexpectedEof,
                io::ErrorKind::BrokenPipe,
                io::ErrorKind::ConnectionReset,
            ];
            if let Some(error) = error.filter(|error| !closed.contains(&error.kind())) {
                ending.report(format!("the gateway failed: {error}"));
            }
        })?;
        Ok(gateway)
    }

    fn send(&self, message: Message) {
        let _ = self.messages.send(message);
        let _ = self.waker.wake();
    }

    /// Returns once the change is in force.
    pub fn apply(&self, change: Change) -> io::Result<()> {
        let (done, outcome) = mpsc::channel();
        self.send(Message::Change(change, done));
        outcome
            .recv()
            .map_err(|_| io::Error::other("the gateway has ended"))?
    }

    /// Gives up the published ports and the links, and passes on what the guest has already sent.
    pub fn finish(&self) {
        let (done, finished) = mpsc::channel();
        self.send(Message::Finish(done));
        let _ = finished.recv_timeout(FINISH_PATIENCE);
    }
}
