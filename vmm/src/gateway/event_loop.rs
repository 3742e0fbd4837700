//! The gateway's event loop. Each round takes the runner's messages, then a batch of the guest's frames, and then
//! serves the host's sockets that are ready, so that none of the three can starve another.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use bulkhead_protocol::Interface;
use mio::{Events, Poll, Token, Waker};

use super::router::Router;
use super::sources::{Source, Sources, watch};
use super::switch::Switch;
use super::{Gateway, Message};
use crate::files::watch::barrier::ChangeBarrier;
use crate::frames::{self, Inbox};

const WAKER_TOKEN: Token = Token(0);
/// The token of the network card's socket, and of the switch's. All higher tokens belong to [`Sources`].
const NIC_TOKEN: Token = Token(1);
/// How many of the guest's frames are taken before the host's sockets get their turn.
const FRAMES_PER_ROUND: usize = 64;

/// The state of the gateway's thread.
pub struct EventLoop {
    poll: Poll,
    events: Events,
    messages: Receiver<Message>,
    /// The frames from the guest.
    inbox: Inbox,
    /// Whether the last round left frames unread. The socket is watched by edge, so no event will announce them.
    has_more_frames: bool,
    /// The senders of [`Message::Finish`], which are kept until all data is delivered.
    finishing: Vec<Sender<()>>,
    router: Router,
    switch: Switch,
}

impl EventLoop {
    /// Creates a loop on the network card's socket, and a handle to it. It has no networks until it is sent settings.
    pub fn new(nic: UnixStream, barrier: Arc<ChangeBarrier>) -> io::Result<(Gateway, Self)> {
        let poll = Poll::new()?;
        let (inbox, outbox) = frames::split(nic)?;
        watch(poll.registry(), inbox.socket.as_raw_fd(), NIC_TOKEN)?;
        let (sender, messages) = mpsc::channel();
        let gateway = Gateway {
            messages: sender,
            monitor: Arc::default(),
            waker: Arc::new(Waker::new(poll.registry(), WAKER_TOKEN)?),
        };
        let sources = Sources::new(poll.registry().try_clone()?, NIC_TOKEN);
        let event_loop = Self {
            poll,
            events: Events::with_capacity(256),
            messages,
            inbox,
            has_more_frames: false,
            finishing: Vec::new(),
            switch: Switch::default(),
            router: Router::new(gateway.clone(), outbox, barrier, sources),
        };
        Ok((gateway, event_loop))
    }

    /// Waits for work and does one round of it. The wait ends after `timeout` or, without one, at the next deadline of
    /// a source.
    pub fn run_once(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        self.wait(timeout)?;
        self.handle_messages();
        self.handle_frames()?;
        self.switch.serve(&mut self.router.nic);
        self.router.serve_ready()?;
        if !self.finishing.is_empty() && self.is_drained() {
            self.finishing.clear();
        }
        Ok(())
    }

    /// Polls, and marks as ready the sources that have an event or whose deadline has passed.
    fn wait(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        let Router { sources, nic, .. } = &mut self.router;
        let now = Instant::now();
        let next_deadline = sources.expire_deadlines(now);
        let has_output = !sources.ready.is_empty() || self.switch.has_more_frames;
        let has_work = self.has_more_frames || (has_output && !nic.is_congested());
        let timeout = if has_work {
            Some(Duration::ZERO)
        } else {
            timeout.or(next_deadline.map(|deadline| deadline - now))
        };
        if let Err(error) = self.poll.poll(&mut self.events, timeout)
            && error.kind() != io::ErrorKind::Interrupted
        {
            return Err(error);
        }
        let tokens = self.events.iter().map(|event| event.token());
        sources
            .ready
            .extend(tokens.filter(|token| *token > NIC_TOKEN));
        Ok(())
    }

    fn handle_messages(&mut self) {
        for message in self.messages.try_iter() {
            match message {
                Message::Change { change, reply } => {
                    // The change holds whether or not its sender still waits.
                    let _ = reply.send(self.router.apply(change));
                }
                Message::DnsResponse { key, response } => {
                    self.router.gateway.monitor.wake_if(|| true);
                    self.router.send_to_guest(key, &response);
                }
                Message::PeerQuery(query) => self.router.send_peer_query(&query),
                Message::Finish { done } => {
                    // On the host's network the guest closes its own ports, and others in it may still need theirs.
                    if self
                        .router
                        .find_interface(Interface::is_on_host_network)
                        .is_none()
                    {
                        (self.router.sources).retain(|source| matches!(source, Source::Tcp(_)));
                    }
                    self.finishing.push(done);
                }
                Message::Attach { slot, socket } => {
                    let attached =
                        self.switch
                            .attach(slot, socket, self.poll.registry(), NIC_TOKEN);
                    if let Err(error) = attached {
                        tracing::warn!(%slot, %error, "could not connect a further gateway");
                    }
                }
                Message::Detach(slot) => self.switch.detach(slot),
            }
        }
    }

    fn handle_frames(&mut self) -> io::Result<()> {
        for _ in 0..FRAMES_PER_ROUND {
            let Some(frame) = self.inbox.receive()? else {
                self.has_more_frames = false;
                return Ok(());
            };
            if !self.switch.take(frame) {
                self.router.handle_frame(frame);
            }
        }
        self.has_more_frames = true;
        Ok(())
    }

    /// Returns whether all TCP data that the guest has sent has been written to the host's sockets.
    fn is_drained(&self) -> bool {
        let has_undelivered =
            |source: &Source| matches!(source, Source::Tcp(flow) if flow.has_undelivered());
        !self.has_more_frames && !self.router.sources.iter().any(has_undelivered)
    }
}
