//! A container's gateway: the thread of its runner at the other end of the guest's network card (`nic` in this module).
//!
//! It is a NAT in user space. The guest's TCP, UDP and ping to the outside end here, and continue from ordinary sockets
//! of the host's. Packets for other containers go to their runners. All of this is outside the guest, so nothing that
//! the guest does to itself changes the rules.
//!
//! This file is the handle that the runner's other threads use. `event_loop` is the thread, and `router` decides where
//! each packet goes.

mod datagram;
mod dns;
mod dns_filter;
mod event_loop;
mod frame_writer;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
pub(crate) mod host_ports;
mod link;
mod liveness;
mod monitor;
mod nat;
mod outbound;
mod packet;
mod peer_connections;
mod peer_dns;
mod published;
mod router;
mod sources;
mod switch;
mod tcp;
#[cfg(test)]
mod tests;
mod udp_listener;

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use bulkhead_protocol::Slot;
use mio::Waker;
use socket2::Socket;
use tracing::{debug, warn};

use self::event_loop::EventLoop;
use self::monitor::Monitor;
pub use self::monitor::Report;
use self::packet::FlowKey;
use crate::binder::Binding;
use crate::console::Termination;
use crate::files::watch::barrier::ChangeBarrier;
use crate::network::{Peer, Port, Settings};
use crate::secrets::Proxy;

/// How long slow readers get to take what an exited workload has sent them.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// A change to the gateway's configuration.
pub enum Change {
    /// Replaces the settings, and closes the flows and links of networks that the container has left.
    Settings(Settings),
    /// Adds a peer with our end of the link to its runner. It replaces an earlier peer at that address.
    Link(Peer, OwnedFd),
    /// Replaces the DNS names of a peer that is already linked.
    RenamePeer(Peer),
    /// Adds published ports: for each port of the guest, a socket that the daemon has bound on the host.
    Publish(Vec<(Port, OwnedFd)>),
    /// Adds a socket of the host's, which a guest on the host's network has at the same address and port.
    OpenHostPort(Binding, Socket),
    /// Closes that socket.
    CloseHostPort(Binding),
    /// Has this proxy decide on each TCP connection that the guest opens from now on.
    SecretProxy(Arc<Proxy>),
}

/// What other threads send to the gateway's thread.
enum Message {
    Change {
        change: Change,
        reply: Sender<io::Result<()>>,
    },
    /// A DNS thread has the response to a query that came by UDP.
    DnsResponse { key: FlowKey, response: Vec<u8> },
    /// A DNS thread has a query for a name server in another container.
    PeerQuery(peer_dns::PeerQuery),
    /// The workload has exited. `done` is dropped once nothing is left to deliver.
    Finish { done: Sender<()> },
    /// Connects the gateway of a further slot to the switch.
    Attach { slot: Slot, socket: UnixStream },
    /// Disconnects that gateway, which ends it.
    Detach(Slot),
}

/// A handle to a gateway's thread.
#[derive(Clone)]
pub struct Gateway {
    messages: Sender<Message>,
    waker: Arc<Waker>,
    /// Tells the runner about refused destinations and inbound traffic.
    pub monitor: Arc<Monitor>,
}

impl Gateway {
    /// Starts the thread on `nic`, the socket that carries the frames of the VM's network card. If the thread fails, it
    /// reports that to `ending`, which ends the VM.
    pub fn start(
        nic: UnixStream,
        barrier: Arc<ChangeBarrier>,
        termination: Arc<Termination>,
    ) -> io::Result<Self> {
        let (gateway, mut event_loop) = EventLoop::new(nic, barrier)?;
        crate::spawn("gateway", move || {
            let error = loop {
                if let Err(error) = event_loop.run_once(None) {
                    break error;
                }
            };
            match error.kind() {
                // The socket closes when the VM ends, and then the engine says why.
                io::ErrorKind::UnexpectedEof
                | io::ErrorKind::BrokenPipe
                | io::ErrorKind::ConnectionReset => {
                    debug!(%error, "the network card's socket has closed")
                }
                _ => termination.report(format!("the gateway failed: {error}")),
            }
        })?;
        Ok(gateway)
    }

    /// Starts the gateway of a further slot, which shares this one's network card.
    pub fn start_further(&self, slot: Slot, termination: Arc<Termination>) -> io::Result<Self> {
        let (socket, nic) = UnixStream::pair()?;
        // Its frames pass this gateway's barrier.
        let further = Self::start(nic, Arc::default(), termination)?;
        self.send(Message::Attach { slot, socket });
        Ok(further)
    }

    /// Ends a gateway from [`start_further`](Self::start_further).
    pub fn end_further(&self, slot: Slot) {
        self.send(Message::Detach(slot));
    }

    fn send(&self, message: Message) {
        // If the thread has ended, the message is dropped, and a caller that waits sees its channel close.
        if self.messages.send(message).is_ok()
            && let Err(error) = self.waker.wake()
        {
            warn!(%error, "could not wake the gateway");
        }
    }

    /// Applies `change`, and returns once it is in force.
    pub fn apply(&self, change: Change) -> io::Result<()> {
        let (reply, outcome) = mpsc::channel();
        self.send(Message::Change { change, reply });
        outcome
            .recv()
            .map_err(|_| io::Error::other("the gateway has ended"))?
    }

    /// Closes the published ports and the links, and waits until the TCP data that the guest has already sent is
    /// delivered, for at most `DRAIN_TIMEOUT`.
    pub fn finish(&self) {
        let (done, finished) = mpsc::channel();
        self.send(Message::Finish { done });
        if finished.recv_timeout(DRAIN_TIMEOUT) == Err(RecvTimeoutError::Timeout) {
            warn!("gave up waiting for slow readers to take the container's last TCP data");
        }
    }
}
