//! The host's side of the vsock device: its table of connections and listeners.
//!
//! The runner's threads connect and listen through it, and the device's worker exchanges the guest's packets with it.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Bound;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use tracing::{debug, warn};

use super::connection::{Connection, Guard, State};
use super::packet::*;
use crate::lock;

/// The most resets that wait for the guest to offer buffers. Further ones are dropped.
const MAX_PENDING_RESETS: usize = 256;
/// The first of the 2^16 host ports of the connections that the host begins. The ports that it listens on lie below.
pub const FIRST_EPHEMERAL_PORT: u32 = 1 << 16;
/// The most connections begun by the guest that may be open at one time.
const MAX_ACCEPTED: usize = 256;

/// A callback that takes the host's end of a connection from the guest. It runs with the muxer's lock held, so it must
/// not block.
enum Listener {
    Once(Box<dyn FnOnce(UnixStream) + Send>),
    Always(Box<dyn Fn(UnixStream) + Send + Sync>),
}

/// Multiplexes the host's unix sockets onto one vsock device.
pub struct VsockMuxer {
    /// An epoll instance that watches every connection's unix socket, by edge.
    events: OwnedFd,
    state: Mutex<MuxerState>,
}

#[derive(Default)]
struct MuxerState {
    connections: BTreeMap<Ports, Connection>,
    /// The listeners, by their port.
    listeners: BTreeMap<u32, Listener>,
    /// The connections that we do not have, and for which the guest is owed a reset.
    pending_resets: VecDeque<Ports>,
    /// The ephemeral port that was used last, as an offset from `FIRST_EPHEMERAL_PORT`.
    last_ephemeral: u16,
    /// The connection that sent the latest packet. Connections take turns at the guest's buffers.
    last_served: Option<Ports>,
    /// Whether the guest has gone, so that no connection can be added.
    closed: bool,
}

/// Packs a connection's ports into its epoll token.
fn token_of(ports: Ports) -> EventData {
    EventData::new_u64(u64::from(ports.host) << u32::BITS | u64::from(ports.guest))
}

/// Undoes [`token_of`]. Each half fits, so neither conversion fails.
fn ports_of(token: EventData) -> Ports {
    Ports {
        host: (token.u64() >> u32::BITS).try_into().unwrap_or(0),
        guest: (token.u64() & u64::from(u32::MAX)).try_into().unwrap_or(0),
    }
}

impl VsockMuxer {
    /// Creates a muxer with no connections and no listeners.
    pub fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            events: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            state: Mutex::default(),
        }))
    }

    /// Connects `stream` to a port of the guest, without waiting. If nothing listens there, the stream is closed.
    /// `guard` is dropped when the connection ends.
    pub fn dial(&self, port: u32, stream: UnixStream, guard: Option<Guard>) -> io::Result<()> {
        let mut state = lock(&self.state);
        for _ in 0..=u16::MAX {
            state.last_ephemeral = state.last_ephemeral.wrapping_add(1);
            let ports = Ports {
                host: FIRST_EPHEMERAL_PORT + u32::from(state.last_ephemeral),
                guest: port,
            };
            if !state.connections.contains_key(&ports) {
                self.watch(&state, ports, &stream)?;
                let connection = Connection::new(stream, State::RequestQueued, guard);
                state.connections.insert(ports, connection);
                return Ok(());
            }
        }
        Err(io::Error::other("no vsock port is free"))
    }

    /// Accepts the guest's next connection to `port`, and refuses later ones. `listener` must not block.
    pub fn listen_once(&self, port: u32, listener: impl FnOnce(UnixStream) + Send + 'static) {
        lock(&self.state)
            .listeners
            .insert(port, Listener::Once(Box::new(listener)));
    }

    /// Accepts all of the guest's connections to `port`. `listener` must not block.
    pub fn listen(&self, port: u32, listener: impl Fn(UnixStream) + Send + Sync + 'static) {
        lock(&self.state)
            .listeners
            .insert(port, Listener::Always(Box::new(listener)));
    }

    /// Refuses the guest's further connections to the ports that `is_closed` picks.
    pub fn stop_listening(&self, is_closed: impl Fn(u32) -> bool) {
        lock(&self.state)
            .listeners
            .retain(|port, _| !is_closed(*port));
    }

    /// Closes every connection and refuses new ones. It is called when the VM has ended.
    pub fn close(&self) {
        let closed = MuxerState {
            closed: true,
            ..MuxerState::default()
        };
        let previous = std::mem::replace(&mut *lock(&self.state), closed);
        // The connections' guards run code of their own, so they are dropped after the lock is released.
        drop(previous);
    }

    /// Starts watching the unix socket of a new connection.
    fn watch(&self, state: &MuxerState, ports: Ports, stream: &UnixStream) -> io::Result<()> {
        if state.closed {
            return Err(io::ErrorKind::NotConnected.into());
        }
        stream.set_nonblocking(true)?;
        // A new socket is writable, so this also wakes the device's worker.
        let interest = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
        Ok(epoll::add(&self.events, stream, token_of(ports), interest)?)
    }

    /// Returns a descriptor that is readable while [`Self::poll_host_events`] has something to take.
    pub fn host_events(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }

    /// Takes the host's events in place of a device that has been stopped, and returns whether a new connection or data
    /// waits for the guest.
    pub fn has_input(&self) -> bool {
        let polled = self.poll_host_events();
        self.flush();
        polled.is_err()
            || lock(&self.state)
                .connections
                .values()
                .any(Connection::has_input)
    }

    /// Records in each connection the events of its unix socket, without blocking.
    pub(super) fn poll_host_events(&self) -> io::Result<()> {
        let mut state = lock(&self.state);
        let mut events = Vec::with_capacity(64);
        epoll::wait(
            &self.events,
            spare_capacity(&mut events),
            Some(&Timespec::default()),
        )?;
        for epoll::Event { flags, data, .. } in events {
            if let Some(connection) = state.connections.get_mut(&ports_of(data)) {
                connection.readable = true;
                connection.hung_up |= flags.contains(EventFlags::HUP);
            }
        }
        Ok(())
    }

    /// Passes a packet from the guest to its connection or to a listener. Any other is answered with a reset.
    pub(super) fn handle_packet(&self, header: &Header, data: &[u8]) -> io::Result<()> {
        let mut state = lock(&self.state);
        let ports = Ports {
            host: header.dst_port.get(),
            guest: header.src_port.get(),
        };
        if header.dst_cid == VMADDR_CID_HOST && header.socket_type == VIRTIO_VSOCK_TYPE_STREAM {
            if let Some(connection) = state.connections.get_mut(&ports) {
                connection.handle_packet(header, data);
                return Ok(());
            }
            if header.op == VIRTIO_VSOCK_OP_REQUEST {
                if state.accepted_count() >= MAX_ACCEPTED {
                    warn!(
                        port = ports.host,
                        "refused a vsock connection: the guest has {MAX_ACCEPTED} open"
                    );
                } else if let Some(listener) = state.listeners.remove(&ports.host) {
                    match self.accept(&mut state, ports, header) {
                        Ok(stream) => {
                            state.hand_to(listener, ports.host, stream);
                            return Ok(());
                        }
                        Err(error) => {
                            warn!(port = ports.host, %error, "refused a vsock connection");
                            state.listeners.insert(ports.host, listener);
                        }
                    }
                } else {
                    debug!(
                        port = ports.host,
                        "refused a vsock connection to a port with no listener"
                    );
                }
            }
        }
        if header.op != VIRTIO_VSOCK_OP_RST && state.pending_resets.len() < MAX_PENDING_RESETS {
            state.pending_resets.push_back(ports);
        }
        Ok(())
    }

    /// Accepts the guest's `request`, and returns the host's end of the connection.
    fn accept(
        &self,
        state: &mut MuxerState,
        ports: Ports,
        request: &Header,
    ) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        self.watch(state, ports, &ours)?;
        let mut connection = Connection::new(ours, State::ResponseQueued, None);
        connection.update_peer_credit(request);
        state.connections.insert(ports, connection);
        Ok(theirs)
    }

    /// Writes to each unix socket what it will take of the guest's data.
    pub(super) fn flush(&self) {
        for connection in lock(&self.state).connections.values_mut() {
            connection.flush();
        }
    }

    /// Returns the next packet for the guest, with its data in `buffer`. Resets come first, and then the connections
    /// take turns.
    pub(super) fn next_packet(&self, buffer: &mut [u8]) -> Option<Header> {
        let mut state = lock(&self.state);
        if let Some(ports) = state.pending_resets.pop_front() {
            return Some(Header::to_guest(ports, VIRTIO_VSOCK_OP_RST));
        }
        let after_last_served = state.last_served.map_or(Bound::Unbounded, Bound::Excluded);
        // The second pass wraps around.
        for start in [after_last_served, Bound::Unbounded] {
            for (&ports, connection) in state.connections.range_mut((start, Bound::Unbounded)) {
                if let Some(header) = connection.next_packet(ports, buffer) {
                    state.last_served = Some(ports);
                    return Some(header);
                }
            }
        }
        None
    }

    /// Drops the connections that have ended, which closes their unix sockets.
    pub(super) fn remove_finished(&self) {
        lock(&self.state)
            .connections
            .retain(|_, connection| !connection.is_finished());
    }

    /// Returns the state for a snapshot, as `[last ephemeral port, [[host port, guest port], ...]]`. The list has every
    /// connection that the guest may believe to be open.
    pub(super) fn save(&self) -> serde_json::Value {
        let state = lock(&self.state);
        let known = state.connections.keys().chain(&state.pending_resets);
        let known: Vec<_> = known.map(|ports| [ports.host, ports.guest]).collect();
        serde_json::json!((state.last_ephemeral, known))
    }

    /// Loads what [`Self::save`] returned. The host's ends of those connections are gone, so each is reset.
    pub(super) fn restore(&self, saved: serde_json::Value) -> serde_json::Result<()> {
        let (last_ephemeral, known): (u16, Vec<[u32; 2]>) = serde_json::from_value(saved)?;
        let mut state = lock(&self.state);
        state.last_ephemeral = last_ephemeral;
        state.pending_resets = known
            .into_iter()
            .map(|[host, guest]| Ports { host, guest })
            .collect();
        Ok(())
    }

    #[cfg(test)]
    pub(super) fn connection_count(&self) -> usize {
        lock(&self.state).connections.len()
    }
}

impl MuxerState {
    /// Gives a connection to `listener`, which has been taken out of the table, and puts that back if it takes more.
    fn hand_to(&mut self, listener: Listener, port: u32, stream: UnixStream) {
        match listener {
            Listener::Once(callback) => callback(stream),
            Listener::Always(callback) => {
                callback(stream);
                self.listeners.insert(port, Listener::Always(callback));
            }
        }
    }

    /// Counts the connections that the guest began. They sort first, by their low host ports.
    fn accepted_count(&self) -> usize {
        self.connections
            .keys()
            .take_while(|ports| ports.host < FIRST_EPHEMERAL_PORT)
            .count()
    }
}
