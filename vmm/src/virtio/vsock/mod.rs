//! virtio-vsock (5.10). The host's end of every stream is a unix socket; the host never opens `AF_VSOCK`.

mod connection;
mod packet;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Read, Write};
use std::ops::Bound;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;
use zerocopy::{FromBytes, IntoBytes};

pub use self::connection::Guard;
use self::connection::{Connection, State};
use self::packet::*;
use super::{COMMON_FEATURES, Description, Device, Fault, Virtqueue};
use crate::lock;

const MAX_PACKET: usize = 64 << 10;
/// Refusals beyond this many, which the guest has not made room to hear, are dropped.
const MAX_REFUSALS: usize = 256;
/// Below are the ports that the guest may dial.
const FIRST_DIALLING_PORT: u32 = 1 << 16;

/// The connections that the guest may have dialled at one time.
const MAX_ANSWERED: usize = 256;

/// It is called with the device's lock held, so it must not block.
enum Listener {
    Once(Box<dyn FnOnce(UnixStream) + Send>),
    Always(Arc<dyn Fn(UnixStream) + Send + Sync>),
}

/// The host's side of the device.
pub struct Switchboard {
    events: OwnedFd,
    lines: Mutex<Lines>,
}

#[derive(Default)]
struct Lines {
    connections: BTreeMap<Ports, Connection>,
    listeners: BTreeMap<u32, Listener>,
    refusals: VecDeque<Ports>,
    dialled: u16,
    /// Connections take turns at the guest's buffers.
    last_served: Option<Ports>,
    closed: bool,
}

impl Switchboard {
    pub fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            events: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            lines: Mutex::default(),
        }))
    }

    /// Joins `stream` to a port of the guest. If nothing listens there, the stream is closed.
    pub fn dial(&self, port: u32, stream: UnixStream, guard: Option<Guard>) -> io::Result<()> {
        let mut lines = lock(&self.lines);
        for _ in 0..=u16::MAX {
            lines.dialled = lines.dialled.wrapping_add(1);
            let ports = Ports {
                host: FIRST_DIALLING_PORT + u32::from(lines.dialled),
                guest: port,
            };
            if !lines.connections.contains_key(&ports) {
                return self.add(&mut lines, ports, stream, State::Dialling, guard);
            }
        }
        Err(io::Error::other("no vsock port is free"))
    }

    /// Lets the guest dial `port` once.
    pub fn listen_once(&self, port: u32, listener: impl FnOnce(UnixStream) + Send + 'static) {
        lock(&self.lines)
            .listeners
            .insert(port, Listener::Once(Box::new(listener)));
    }

    /// Lets the guest dial `port` from now on.
    pub fn listen(&self, port: u32, listener: impl Fn(UnixStream) + Send + Sync + 'static) {
        lock(&self.lines)
            .listeners
            .insert(port, Listener::Always(Arc::new(listener)));
    }

    /// Ends every stream, now and from now on, because the guest is gone.
    pub fn close(&self) {
        let ended = std::mem::replace(
            &mut *lock(&self.lines),
            Lines {
                closed: true,
                ..Lines::default()
            },
        );
        drop(ended);
    }

    fn add(
        &self,
        lines: &mut Lines,
        ports: Ports,
        stream: UnixStream,
        state: State,
        guard: Option<Guard>,
    ) -> io::Result<()> {
        if lines.closed {
            return Err(io::ErrorKind::NotConnected.into());
        }
        stream.set_nonblocking(true)?;
        // A new socket is writable, so this also wakes the device.
        let key = EventData::new_u64(u64::from(ports.host) << 32 | u64::from(ports.guest));
        epoll::add(
            &self.events,
            &stream,
            key,
            EventFlags::IN | EventFlags::OUT | EventFlags::ET,
        )?;
        lines
            .connections
            .insert(ports, Connection::new(stream, state, guard));
        Ok(())
    }

    fn note_host_events(&self, lines: &mut Lines) -> io::Result<()> {
        let mut events = Vec::with_capacity(64);
        epoll::wait(
            &self.events,
            spare_capacity(&mut events),
            Some(&Timespec::default()),
        )?;
        for epoll::Event { flags, data, .. } in events {
            let [host, guest] = [data.u64() >> 32, data.u64() & 0xffff_ffff]
                .map(|half| half.try_into().unwrap_or(0));
            if let Some(connection) = lines.connections.get_mut(&Ports { host, guest }) {
                connection.readable = true;
                connection.hung_up |= flags.contains(EventFlags::HUP);
            }
        }
        Ok(())
    }

    fn route(&self, lines: &mut Lines, header: &Header, data: &[u8]) -> io::Result<()> {
        let ports = Ports {
            host: header.destination_port.get(),
            guest: header.source_port.get(),
        };
        let is_ours = header.destination_cid == HOST_CID && header.socket_type == STREAM;
        if let Some(connection) = lines.connections.get_mut(&ports).filter(|_| is_ours) {
            connection.receive(header, data);
        } else if is_ours
            && header.operation == REQUEST
            && lines
                .connections
                .keys()
                .take_while(|ports| ports.host < FIRST_DIALLING_PORT)
                .count()
                < MAX_ANSWERED
            && let Some(listener) = lines.listeners.remove(&ports.host)
        {
            let (ours, theirs) = UnixStream::pair()?;
            self.add(lines, ports, ours, State::Answering, None)?;
            match listener {
                Listener::Once(listener) => listener(theirs),
                Listener::Always(listener) => {
                    listener(theirs);
                    lines
                        .listeners
                        .insert(ports.host, Listener::Always(listener));
                }
            }
            lines
                .connections
                .entry(ports)
                .and_modify(|connection| connection.note_credit(header));
        } else if header.operation != RESET && lines.refusals.len() < MAX_REFUSALS {
            lines.refusals.push_back(ports);
        }
        Ok(())
    }
}

impl Lines {
    fn next_packet(&mut self, buffer: &mut [u8]) -> Option<Header> {
        if let Some(ports) = self.refusals.pop_front() {
            return Some(Header::to_guest(ports, RESET));
        }
        let after_last = (
            self.last_served.map_or(Bound::Unbounded, Bound::Excluded),
            Bound::Unbounded,
        );
        let mut ask = |(ports, connection): (&Ports, &mut Connection)| {
            Some((*ports, connection.next_packet(*ports, buffer)?))
        };
        let (ports, header) = self
            .connections
            .range_mut(after_last)
            .find_map(&mut ask)
            .or_else(|| self.connections.iter_mut().find_map(ask))?;
        self.last_served = Some(ports);
        Some(header)
    }
}

pub struct Vsock {
    switchboard: Arc<Switchboard>,
    buffer: Vec<u8>,
}

impl Vsock {
    pub fn new(switchboard: Arc<Switchboard>) -> Self {
        Self {
            switchboard,
            buffer: vec![0; MAX_PACKET],
        }
    }

    fn take_from_guest(&mut self, queue: &mut Virtqueue) -> Result<(), Fault> {
        while let Some(chain) = queue.pop()? {
            let mut packet = chain.clone().reader(chain.memory())?;
            let header = Header::read_from_io(&mut packet)?;
            let data = self.buffer.get_mut(..header.length.get() as usize);
            let data = data.ok_or(Fault::Protocol("a vsock packet is over 64 KiB"))?;
            packet.read_exact(data)?;
            self.switchboard
                .route(&mut lock(&self.switchboard.lines), &header, data)?;
            queue.complete(&chain, 0)?;
        }
        Ok(())
    }

    fn give_to_guest(&mut self, queue: &mut Virtqueue) -> Result<(), Fault> {
        while let Some(chain) = queue.pop()? {
            let mut packet = chain.clone().writer(chain.memory())?;
            let room = packet
                .available_bytes()
                .saturating_sub(size_of::<Header>())
                .min(MAX_PACKET);
            if room == 0 {
                return Err(Fault::Protocol("a vsock buffer has no room for data"));
            }
            let Some(header) = lock(&self.switchboard.lines).next_packet(&mut self.buffer[..room])
            else {
                queue.put_back();
                break;
            };
            packet.write_all(header.as_bytes())?;
            packet.write_all(&self.buffer[..header.length.get() as usize])?;
            queue.complete(&chain, packet.bytes_written())?;
        }
        Ok(())
    }
}

impl Device for Vsock {
    fn describe(&self) -> Description {
        let config = GUEST_CID.to_le_bytes().to_vec();
        Description {
            kind: VIRTIO_ID_VSOCK,
            features: COMMON_FEATURES,
            queues: 2,
            idle_queues: 1,
            config,
        }
    }

    fn save(&self) -> serde_json::Value {
        let lines = lock(&self.switchboard.lines);
        let known = lines.connections.keys().chain(&lines.refusals);
        let known: Vec<_> = known.map(|ports| [ports.host, ports.guest]).collect();
        serde_json::json!((lines.dialled, known))
    }

    /// The host's ends of the streams are gone, so the guest first hears a reset for each.
    fn restore(&mut self, saved: serde_json::Value) -> serde_json::Result<()> {
        let (dialled, known): (_, Vec<[u32; 2]>) = serde_json::from_value(saved)?;
        let mut lines = lock(&self.switchboard.lines);
        lines.dialled = dialled;
        lines.refusals = known
            .into_iter()
            .map(|[host, guest]| Ports { host, guest })
            .collect();
        Ok(())
    }

    fn host_events(&self) -> Option<BorrowedFd<'_>> {
        Some(self.switchboard.events.as_fd())
    }

    fn process(&mut self, queues: &mut [Virtqueue]) -> Result<(), Fault> {
        self.switchboard
            .note_host_events(&mut lock(&self.switchboard.lines))?;
        self.take_from_guest(&mut queues[1])?;
        lock(&self.switchboard.lines)
            .connections
            .values_mut()
            .for_each(Connection::flush);
        self.give_to_guest(&mut queues[0])?;
        lock(&self.switchboard.lines)
            .connections
            .retain(|_, connection| !connection.is_finished());
        Ok(())
    }
}
