//! The gateway's event sources: every socket on the host that it watches, indexed by token, by flow and by peer, with
//! the set of those that are ready to be served.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use socket2::Socket;

use super::datagram::DatagramFlow;
use super::link::Link;
use super::packet::{FlowKey, Protocol};
use super::tcp::{Interception, TcpFlow};
use crate::binder::Binding;
use crate::network::{Port, Transport};

/// The most TCP connections, inbound and outbound together. Further ones are refused.
pub const MAX_TCP_FLOWS: usize = 4096;
/// The most UDP and ping flows. A further one replaces the least recently used.
const MAX_DATAGRAM_FLOWS: usize = 1024;

/// A socket on the host, with the state that belongs to it.
pub enum Source {
    Tcp(TcpFlow),
    Datagram(DatagramFlow),
    Link(Link),
    /// A socket that takes the host's clients, and the guest's port that it leads to.
    Listener {
        port: Port,
        socket: Socket,
        /// Where a guest on the host's network has bound it. A published port has none.
        binding: Option<Binding>,
    },
}

/// When a source that has just been served must be served again. Sockets are watched by edge, so a source may wait only
/// after its socket would have blocked.
pub enum Next {
    /// In the next round, because it may have more to do.
    Again,
    /// At its socket's next event.
    WaitForEvent,
    /// At its socket's next event or at this time, whichever is first.
    WaitUntil(Instant),
    /// Never: the source is removed, which closes its socket.
    Close,
}

/// The table of sources. Tokens are never reused, so a stale one finds nothing.
pub struct Sources {
    registry: Registry,
    by_token: HashMap<Token, Source>,
    flows: HashMap<FlowKey, Token>,
    /// The links, by the VLAN and the address of their peer.
    links: HashMap<(u16, IpAddr), Token>,
    /// The same, by their peers' further addresses.
    further_links: HashMap<(u16, IpAddr), Token>,
    /// The listeners of a guest on the host's network, by their port.
    host_ports: BTreeSet<(Port, Token)>,
    deadlines: HashMap<Token, Instant>,
    /// The sources to serve in the next round.
    pub ready: BTreeSet<Token>,
    /// The number of `flows` that are TCP.
    pub tcp_flows: usize,
    last_token: usize,
}

/// Registers a socket for edge-triggered events in both directions.
pub fn watch(registry: &Registry, socket: RawFd, token: Token) -> io::Result<()> {
    registry.register(
        &mut SourceFd(&socket),
        token,
        Interest::READABLE | Interest::WRITABLE,
    )
}

impl Sources {
    /// Creates an empty table, whose tokens start after `last_reserved`.
    pub fn new(registry: Registry, last_reserved: Token) -> Self {
        Self {
            registry,
            by_token: HashMap::new(),
            flows: HashMap::new(),
            links: HashMap::new(),
            further_links: HashMap::new(),
            host_ports: BTreeSet::new(),
            deadlines: HashMap::new(),
            ready: BTreeSet::new(),
            tcp_flows: 0,
            last_token: last_reserved.0,
        }
    }

    /// Starts watching a source, and marks it as ready. A link replaces an earlier one to the same address.
    pub fn add(&mut self, source: Source) -> io::Result<Token> {
        self.last_token += 1;
        let token = Token(self.last_token);
        let (Source::Tcp(TcpFlow { host: socket, .. })
        | Source::Datagram(DatagramFlow { host: socket, .. })
        | Source::Link(Link { socket, .. })
        | Source::Listener { socket, .. }) = &source;
        if matches!(source, Source::Tcp(_) | Source::Datagram(_)) {
            crate::descriptors::check_not_reserved(socket)?;
        }
        socket.set_nonblocking(true)?;
        watch(&self.registry, socket.as_raw_fd(), token)?;
        let replaced = match &source {
            Source::Tcp(TcpFlow { key, .. }) | Source::Datagram(DatagramFlow { key, .. }) => {
                self.flows.insert(*key, token)
            }
            Source::Link(Link { peer, .. }) => {
                if let Some(&earlier) = self.links.get(&(peer.vlan, peer.address.into())) {
                    self.remove(earlier);
                }
                let further = peer.further_addresses.iter();
                (self.further_links).extend(further.map(|address| ((peer.vlan, *address), token)));
                self.links.insert((peer.vlan, peer.address.into()), token)
            }
            Source::Listener { port, binding, .. } => {
                self.host_ports.extend(binding.map(|_| (*port, token)));
                None
            }
        };
        if let Some(replaced) = replaced {
            self.by_token.remove(&replaced);
        }
        if matches!(source, Source::Tcp(_)) {
            self.tcp_flows += 1;
        }
        self.by_token.insert(token, source);
        self.ready.insert(token);
        self.limit_datagram_flows();
        Ok(token)
    }

    /// Removes the least recently used datagram flow if there are too many. UDP has no close that would end them.
    fn limit_datagram_flows(&mut self) {
        if self.flows.len() - self.tcp_flows <= MAX_DATAGRAM_FLOWS {
            return;
        }
        let last_uses = self
            .by_token
            .iter()
            .filter_map(|(token, source)| match source {
                Source::Datagram(flow) => Some((flow.last_used, *token)),
                _ => None,
            });
        if let Some((_, oldest)) = last_uses.min() {
            self.remove(oldest);
        }
    }

    /// Closes a source.
    pub fn remove(&mut self, token: Token) {
        self.deadlines.remove(&token);
        match self.by_token.remove(&token) {
            Some(Source::Tcp(TcpFlow { key, .. }) | Source::Datagram(DatagramFlow { key, .. })) => {
                if key.protocol == Protocol::Tcp {
                    self.tcp_flows -= 1;
                }
                self.flows.remove(&key);
            }
            Some(Source::Link(Link { peer, .. })) => {
                self.links.remove(&(peer.vlan, peer.address.into()));
                self.further_links.retain(|_, link| *link != token);
            }
            Some(Source::Listener { port, .. }) => {
                self.host_ports.remove(&(port, token));
            }
            None => {}
        }
    }

    /// Closes every source that `keep` rejects.
    pub fn retain(&mut self, keep: impl Fn(&Source) -> bool) {
        let unwanted: Vec<_> = self
            .by_token
            .iter()
            .filter(|(_, source)| !keep(source))
            .map(|(token, _)| *token)
            .collect();
        for token in unwanted {
            self.remove(token);
        }
    }

    /// Ends the flows that the guest has opened and `is_barred` picks. The guest gets a reset for a TCP connection.
    pub fn end_outbound_flows(&mut self, is_barred: impl Fn(FlowKey) -> bool) {
        self.retain(|source| !matches!(source, Source::Datagram(flow) if is_barred(flow.key)));
        for (token, source) in &mut self.by_token {
            if let Source::Tcp(flow) = source
                && flow.is_outbound()
                && is_barred(flow.key)
            {
                flow.reset();
                self.ready.insert(*token);
            }
        }
    }

    /// Puts the secret proxy between a TCP flow and its socket on the host, if that is due.
    pub fn intercept_if_due(&mut self, token: Token) {
        let Some(Source::Tcp(flow)) = self.by_token.get_mut(&token) else {
            return;
        };
        let route = match std::mem::replace(&mut flow.interception, Interception::None) {
            Interception::Due(route) => route,
            other => return flow.interception = other,
        };
        let connect = || {
            let (ours, theirs) = UnixStream::pair()?;
            crate::descriptors::check_not_reserved(&theirs)?;
            ours.set_nonblocking(true)?;
            theirs.set_nonblocking(true)?;
            self.registry
                .deregister(&mut SourceFd(&flow.host.as_raw_fd()))?;
            watch(&self.registry, ours.as_raw_fd(), token)?;
            io::Result::Ok((ours, theirs))
        };
        match connect() {
            Ok((ours, theirs)) => route.serve(
                theirs,
                std::mem::replace(&mut flow.host, ours.into()).into(),
            ),
            Err(error) => {
                tracing::warn!(%error, "could not hand a connection to the secret proxy");
                flow.reset();
            }
        }
    }

    /// Returns every source, in no particular order.
    pub fn iter(&self) -> impl Iterator<Item = &Source> {
        self.by_token.values()
    }

    /// Returns the source of `token`, unless it has been closed.
    pub fn get_mut(&mut self, token: Token) -> Option<&mut Source> {
        self.by_token.get_mut(&token)
    }

    /// Returns the token of the flow `key`, if it is open.
    pub fn flow_token(&self, key: FlowKey) -> Option<Token> {
        self.flows.get(&key).copied()
    }

    /// Returns the token of the link to the peer that has `address` on the network `vlan`.
    pub fn link_token(&self, vlan: u16, address: IpAddr) -> Option<Token> {
        let key = (vlan, address);
        self.links
            .get(&key)
            .or_else(|| self.further_links.get(&key))
            .copied()
    }

    /// Returns the listeners that a guest on the host's network has at this port, each with its binding.
    pub fn host_ports(
        &self,
        transport: Transport,
        number: u16,
    ) -> impl Iterator<Item = (Token, Binding)> {
        let port = Port { number, transport };
        let tokens = self
            .host_ports
            .range((port, Token(0))..=(port, Token(usize::MAX)));
        tokens.filter_map(|(_, token)| match self.by_token.get(token)? {
            Source::Listener { binding, .. } => Some((*token, (*binding)?)),
            _ => None,
        })
    }

    /// Returns the tokens of the links to all peers on the network `vlan`.
    pub fn link_tokens_on(&self, vlan: u16) -> impl Iterator<Item = Token> {
        self.links
            .iter()
            .filter(move |((peer_vlan, _), _)| *peer_vlan == vlan)
            .map(|(_, token)| *token)
    }

    /// Returns the source of `token`, if it is a link.
    pub fn link(&self, token: Token) -> Option<&Link> {
        match self.by_token.get(&token)? {
            Source::Link(link) => Some(link),
            _ => None,
        }
    }

    /// Returns the links to all peers, on every network.
    pub fn links(&self) -> impl Iterator<Item = &Link> {
        self.links.values().filter_map(|token| self.link(*token))
    }

    /// Records when a source that has just been served must be served again.
    pub fn schedule(&mut self, token: Token, next: Next) {
        self.deadlines.remove(&token);
        match next {
            Next::Again => {
                self.ready.insert(token);
            }
            Next::WaitForEvent => {}
            Next::WaitUntil(deadline) => {
                self.deadlines.insert(token, deadline);
            }
            Next::Close => self.remove(token),
        }
    }

    /// Marks as ready the sources whose deadline has passed, and returns the earliest deadline that remains.
    pub fn expire_deadlines(&mut self, now: Instant) -> Option<Instant> {
        self.ready.extend(
            self.deadlines
                .extract_if(|_, deadline| *deadline <= now)
                .map(|(token, _)| token),
        );
        self.deadlines.values().min().copied()
    }
}
