//! The host's sockets that the gateway watches, and which of them are due to be served.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, RawFd};
use std::time::Instant;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use socket2::Socket;

use super::datagram::DatagramFlow;
use super::link::Link;
use super::packet::{FlowKey, Protocol};
use super::tcp::TcpFlow;
use crate::network::Port;

pub const MAX_TCP_FLOWS: usize = 4096;
const MAX_DATAGRAM_FLOWS: usize = 1024;

pub enum Source {
    Tcp(TcpFlow),
    Datagram(DatagramFlow),
    Link(Link),
    Listener(Port, Socket),
}

/// What a source needs after it has been served. Sockets are watched by edge.
pub enum Next {
    /// It may have more.
    Again,
    /// Its socket's next event, or this time.
    Wait(Option<Instant>),
    Close,
}

pub struct Sources {
    registry: Registry,
    all: HashMap<Token, Source>,
    flows: HashMap<FlowKey, Token>,
    pub links: HashMap<(u16, Ipv4Addr), Token>,
    deadlines: HashMap<Token, Instant>,
    pub due: BTreeSet<Token>,
    pub tcp_flows: usize,
    last_token: usize,
}

pub fn watch(registry: &Registry, socket: RawFd, token: Token) -> io::Result<()> {
    registry.register(
        &mut SourceFd(&socket),
        token,
        Interest::READABLE | Interest::WRITABLE,
    )
}

impl Sources {
    /// Tokens up to `reserved` are the caller's.
    pub fn new(registry: Registry, reserved: Token) -> Self {
        let (all, flows, links, deadlines, due) = Default::default();
        Self {
            registry,
            all,
            flows,
            links,
            deadlines,
            due,
            tcp_flows: 0,
            last_token: reserved.0,
        }
    }

    pub fn add(&mut self, source: Source) -> io::Result<Token> {
        self.last_token += 1;
        let token = Token(self.last_token);
        let (Source::Tcp(TcpFlow { host: socket, .. })
        | Source::Datagram(DatagramFlow { host: socket, .. })
        | Source::Link(Link { socket, .. })
        | Source::Listener(_, socket)) = &source;
        socket.set_nonblocking(true)?;
        watch(&self.registry, socket.as_raw_fd(), token)?;
        let replaced = match &source {
            Source::Tcp(TcpFlow { key, .. }) | Source::Datagram(DatagramFlow { key, .. }) => {
                self.flows.insert(*key, token)
            }
            Source::Link(Link { peer, .. }) => self.links.insert((peer.vlan, peer.address), token),
            Source::Listener(..) => None,
        };
        replaced.and_then(|replaced| self.all.remove(&replaced));
        self.tcp_flows += usize::from(matches!(source, Source::Tcp(_)));
        self.all.insert(token, source);
        self.due.insert(token);
        self.limit_datagram_flows();
        Ok(token)
    }

    /// UDP has no end, so the conversation that has been quiet for longest makes room.
    fn limit_datagram_flows(&mut self) {
        if self.flows.len() - self.tcp_flows > MAX_DATAGRAM_FLOWS {
            let last_use = |(token, source): (&Token, &Source)| match source {
                Source::Datagram(flow) => Some((flow.last_used, *token)),
                _ => None,
            };
            self.all
                .iter()
                .filter_map(last_use)
                .min()
                .into_iter()
                .for_each(|(_, token)| self.remove(token));
        }
    }

    fn remove(&mut self, token: Token) {
        self.deadlines.remove(&token);
        match self.all.remove(&token) {
            Some(Source::Tcp(TcpFlow { key, .. }) | Source::Datagram(DatagramFlow { key, .. })) => {
                self.tcp_flows -= usize::from(key.protocol == Protocol::Tcp);
                self.flows.remove(&key);
            }
            Some(Source::Link(Link { peer, .. })) => {
                self.links.remove(&(peer.vlan, peer.address));
            }
            Some(Source::Listener(..)) | None => {}
        }
    }

    pub fn retain(&mut self, keep: impl Fn(&Source) -> bool) {
        let unwanted: Vec<_> = self
            .all
            .iter()
            .filter(|(_, source)| !keep(source))
            .map(|(token, _)| *token)
            .collect();
        unwanted.into_iter().for_each(|token| self.remove(token));
    }

    pub fn iter(&self) -> impl Iterator<Item = &Source> {
        self.all.values()
    }

    pub fn get(&mut self, token: Token) -> Option<&mut Source> {
        self.all.get_mut(&token)
    }

    pub fn flow(&self, key: FlowKey) -> Option<Token> {
        self.flows.get(&key).copied()
    }

    pub fn link(&self, token: Token) -> Option<&Link> {
        if let Source::Link(link) = self.all.get(&token)? {
            Some(link)
        } else {
            None
        }
    }

    pub fn schedule(&mut self, token: Token, next: Next) {
        self.deadlines.remove(&token);
        match next {
            Next::Again => self.due.extend([token]),
            Next::Wait(deadline) => self
                .deadlines
                .extend(deadline.map(|deadline| (token, deadline))),
            Next::Close => self.remove(token),
        }
    }

    /// Makes due those whose time has come, and returns the next such time.
    pub fn advance(&mut self, now: Instant) -> Option<Instant> {
        self.due.extend(
            self.deadlines
                .extract_if(|_, deadline| *deadline <= now)
                .map(|(token, _)| token),
        );
        self.deadlines.values().min().copied()
    }
}
