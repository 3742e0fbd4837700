//! The gateway's loop: takes turns between the runner's messages, the guest's frames and the host's sockets.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use mio::{Events, Poll, Token, Waker};

use super::sources::{Source, Sources, watch};
use super::switch::Switch;
use super::{Gateway, Message};
use crate::frames::{self, Inbox};

const WAKER: Token = Token(0);
const WIRE: Token = Token(1);
/// How many of the guest's frames are taken before the host's sockets get their turn.
const BATCH: usize = 64;

pub struct Router {
    poll: Poll,
    events: Events,
    messages: Receiver<Message>,
    inbox: Inbox,
    has_more_frames: bool,
    finishing: Option<Sender<()>>,
    switch: Switch,
}

impl Router {
    pub fn new(wire: UnixStream) -> io::Result<(Gateway, Self)> {
        let (poll, (inbox, wire), (sender, messages)) =
            (Poll::new()?, frames::split(wire)?, mpsc::channel());
        watch(poll.registry(), inbox.socket.as_raw_fd(), WIRE)?;
        let gateway = Gateway {
            messages: sender,
            monitor: Arc::default(),
            waker: Arc::new(Waker::new(poll.registry(), WAKER)?),
        };
        let switch = Switch::new(
            gateway.clone(),
            wire,
            Sources::new(poll.registry().try_clone()?, WIRE),
        );
        let events = Events::with_capacity(256);
        Ok((
            gateway,
            Self {
                poll,
                events,
                messages,
                inbox,
                has_more_frames: false,
                finishing: None,
                switch,
            },
        ))
    }

    /// Waits for work, for at most `patience`, and does one round of it.
    pub fn turn(&mut self, patience: Option<Duration>) -> io::Result<()> {
        let (switch, now) = (&mut self.switch, Instant::now());
        let deadline = switch.sources.advance(now).map(|deadline| deadline - now);
        let has_work =
            self.has_more_frames || (!switch.sources.due.is_empty() && !switch.wire.is_congested());
        match self.poll.poll(
            &mut self.events,
            if has_work {
                Some(Duration::ZERO)
            } else {
                patience.or(deadline)
            },
        ) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
            _ => switch.sources.due.extend(
                self.events
                    .iter()
                    .map(|event| event.token())
                    .filter(|token| *token > WIRE),
            ),
        }
        for message in self.messages.try_iter() {
            match message {
                Message::Change(change, done) => drop(done.send(switch.apply(change))),
                Message::Answer(key, answer) => switch.send_answer(key, &answer),
                Message::Finish(done) => {
                    switch
                        .sources
                        .retain(|source| matches!(source, Source::Tcp(_)));
                    self.finishing = Some(done);
                }
            }
        }
        for _ in 0..BATCH {
            let frame = self.inbox.receive()?;
            self.has_more_frames = frame.is_some();
            let Some(frame) = frame else { break };
            switch.take_frame(frame);
        }
        switch.serve_due()?;
        let is_delivering =
            |source: &Source| matches!(source, Source::Tcp(flow) if flow.has_undelivered());
        self.finishing
            .take_if(|_| !self.has_more_frames && !switch.sources.iter().any(is_delivering));
        Ok(())
    }
}
