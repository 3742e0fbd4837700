//! One TCP connection through the gateway: a smoltcp socket towards the guest, spliced to a socket on the host.
//!
//! Each flow has a smoltcp stack of its own, so a packet costs the same however many flows there are. Neither side is
//! read faster than the other takes the data, so a slow peer closes a window and fills no memory.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smoltcp::iface::{Config, Interface, PollResult, SocketHandle, SocketSet};
use smoltcp::phy::{self, Checksum, DeviceCapabilities, Medium};
use smoltcp::socket::tcp::{RecvError, Socket as GuestSocket, SocketBuffer, State};
use smoltcp::time::Instant as StackTime;
use smoltcp::wire::{HardwareAddress, IpCidr};
use socket2::Socket;
use tracing::debug;

use super::frame_writer::{FrameWriter, Unreachable};
use super::liveness::Liveness;
use super::monitor::InboundConnection;
use super::packet::FlowKey;
use super::sources::Next;
use crate::frames::Outbox;
use crate::network::MTU;
use crate::secrets::{MAX_CLIENT_HELLO, Proxy, Route, Verdict};

/// The size of a flow's buffer in each direction, if it is one of `MAX_LARGE_FLOWS`. The others get
/// `SMALL_BUFFER_SIZE`, which bounds the memory of all flows together.
const LARGE_BUFFER_SIZE: usize = 512 << 10;
const MAX_LARGE_FLOWS: usize = 32;
const SMALL_BUFFER_SIZE: usize = 32 << 10;
/// How long the guest has to complete the handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(120);
/// How often an idle connection is probed, to find those that the guest has forgotten.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(120);

/// Counts the flows that have large buffers: each holds a clone of the `Arc`.
#[derive(Default)]
pub struct LargeBufferBudget(Arc<()>);

impl LargeBufferBudget {
    /// Returns a permit for large buffers, unless all are taken.
    fn try_acquire(&self) -> Option<Arc<()>> {
        (Arc::strong_count(&self.0) <= MAX_LARGE_FLOWS).then(|| self.0.clone())
    }
}

/// Which side began a connection.
pub enum Origin {
    /// The guest did, and the host's socket is being connected. The guest's SYN is answered only once that has worked,
    /// so that the guest's `connect` fails if the host's does.
    Guest { syn: Vec<u8> },
    /// A client of a published port did, and the host's socket was accepted. The gateway sends the guest a SYN.
    PublishedPort { _connection: InboundConnection },
}

/// Whether a connection is for the secret proxy. Until that is known, the guest's bytes stay in the stack.
pub enum Interception {
    /// It is not, or its socket on the host leads to the proxy already.
    None,
    Undecided(Arc<Proxy>),
    /// It is, and its socket on the host has yet to be handed over.
    Due(Route),
}

/// A TCP connection between the guest and a socket on the host.
pub struct TcpFlow {
    pub key: FlowKey,
    /// The host's socket, which is non-blocking.
    pub host: Socket,
    pub interception: Interception,
    origin: Origin,
    writer: FrameWriter,
    large_buffer_permit: Option<Arc<()>>,
    liveness: Liveness,
    /// The side towards the guest, which exists once the host's socket is connected.
    stack: Option<Box<Stack>>,
    /// Whether the host's socket has nothing more to read, after its FIN or an error.
    host_eof: bool,
    /// Whether reading or writing the host's socket has failed, so that the guest gets a reset and not a FIN.
    host_failed: bool,
    /// Whether the guest's FIN, and all data before it, has been passed to the host's socket.
    guest_eof: bool,
}

/// A smoltcp interface that has the flow's remote address, and its one socket.
struct Stack {
    interface: Interface,
    sockets: SocketSet<'static>,
    handle: SocketHandle,
}

/// The guest's network card as smoltcp's device, for the length of one call into the stack.
struct NicDevice<'a> {
    nic: &'a mut Outbox,
    writer: FrameWriter,
    liveness: &'a mut Liveness,
    /// The one packet from the guest that the stack can receive.
    incoming: Option<&'a [u8]>,
}

struct Incoming<'a>(&'a [u8]);

struct Outgoing<'a> {
    nic: &'a mut Outbox,
    liveness: &'a mut Liveness,
    writer: FrameWriter,
}

impl phy::RxToken for Incoming<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl phy::TxToken for Outgoing<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, fill: F) -> R {
        self.writer.send(self.nic, length, |packet| {
            let filled = fill(packet);
            self.liveness.adjust(packet);
            filled
        })
    }
}

impl phy::Device for NicDevice<'_> {
    type RxToken<'a>
        = Incoming<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = Outgoing<'a>
    where
        Self: 'a;

    fn receive(&mut self, _: StackTime) -> Option<(Incoming<'_>, Outgoing<'_>)> {
        Some((
            Incoming(self.incoming.take()?),
            Outgoing {
                nic: self.nic,
                writer: self.writer,
                liveness: self.liveness,
            },
        ))
    }

    fn transmit(&mut self, _: StackTime) -> Option<Outgoing<'_>> {
        (!self.nic.is_congested()).then_some(Outgoing {
            nic: self.nic,
            writer: self.writer,
            liveness: self.liveness,
        })
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = MTU.into();
        // The guest's packets only cross memory, so their checksums are not verified.
        capabilities.checksum.ipv4 = Checksum::Tx;
        capabilities.checksum.tcp = Checksum::Tx;
        capabilities
    }
}

/// Returns the monotonic time for smoltcp, whose own `Instant::now` reads the wall clock.
fn now() -> StackTime {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    StackTime::from_micros(time.tv_sec * 1_000_000 + time.tv_nsec / 1000)
}

impl TcpFlow {
    /// Creates a flow. Nothing is sent to the guest until it is served.
    pub fn new(
        key: FlowKey,
        host: Socket,
        writer: FrameWriter,
        budget: &LargeBufferBudget,
        origin: Origin,
    ) -> Self {
        // This only saves latency, and fails for the unix socket that leads to the DNS server.
        let _ = host.set_tcp_nodelay(true);
        Self {
            key,
            host,
            interception: Interception::None,
            origin,
            writer,
            large_buffer_permit: budget.try_acquire(),
            liveness: Liveness::default(),
            stack: None,
            host_eof: false,
            host_failed: false,
            guest_eof: false,
        }
    }

    /// Creates the stack, and begins the handshake with the guest.
    fn start_stack(&mut self, nic: &mut Outbox) -> anyhow::Result<()> {
        let mut config = Config::new(HardwareAddress::Ip);
        config.random_seed = RandomState::new().hash_one(self.key);
        let mut device = NicDevice {
            nic,
            writer: self.writer,
            liveness: &mut self.liveness,
            incoming: None,
        };
        let mut interface = Interface::new(config, &mut device, now());
        // With a prefix of no bits the guest is on the interface's own network, so no route is needed.
        let address = IpCidr::new(self.key.remote.ip().into(), 0);
        interface.update_ip_addrs(|addresses| addresses.extend([address]));

        let size = match self.large_buffer_permit {
            Some(_) => LARGE_BUFFER_SIZE,
            None => SMALL_BUFFER_SIZE,
        };
        let mut socket = GuestSocket::new(
            SocketBuffer::new(vec![0; size]),
            SocketBuffer::new(vec![0; size]),
        );
        socket.set_nagle_enabled(false);
        socket.set_ack_delay(None);
        socket.set_timeout(Some(HANDSHAKE_TIMEOUT.into()));
        match self.origin {
            Origin::Guest { .. } => socket.listen(self.key.remote)?,
            Origin::PublishedPort { .. } => {
                socket.connect(interface.context(), self.key.guest, self.key.remote)?
            }
        }
        let mut sockets = SocketSet::new(Vec::new());
        let handle = sockets.add(socket);
        self.stack = Some(Box::new(Stack {
            interface,
            sockets,
            handle,
        }));

        if let Origin::Guest { syn } = &mut self.origin {
            let syn = std::mem::take(syn);
            self.handle_packet(nic, &syn);
        }
        Ok(())
    }

    /// Gives the stack a packet from the guest. Until the host's socket is connected, packets are dropped.
    pub fn handle_packet(&mut self, nic: &mut Outbox, packet: &[u8]) {
        if let Some(stack) = &mut self.stack
            && !self.liveness.intercept(packet, &self.host)
        {
            let mut device = NicDevice {
                nic,
                writer: self.writer,
                liveness: &mut self.liveness,
                incoming: Some(packet),
            };
            stack
                .interface
                .poll_ingress_single(now(), &mut device, &mut stack.sockets);
        }
    }

    /// Returns whether the guest has sent bytes that the host's socket has yet to take.
    pub fn has_undelivered(&self) -> bool {
        self.stack
            .as_ref()
            .is_some_and(|stack| stack.sockets.get::<GuestSocket>(stack.handle).can_recv())
    }

    /// Returns whether the guest has begun the connection.
    pub fn is_outbound(&self) -> bool {
        matches!(self.origin, Origin::Guest { .. })
    }

    /// Lets no further byte pass in either direction. The guest hears of it when the flow is next served.
    pub fn reset(&mut self) {
        // This fails only if the connection is already broken.
        let _ = self.host.shutdown(Shutdown::Both);
        self.host_eof = true;
        self.host_failed = true;
        self.interception = Interception::None;
        if let Some(stack) = &mut self.stack {
            stack.sockets.get_mut::<GuestSocket>(stack.handle).abort();
        }
    }

    /// Moves the connection on as far as it can go without blocking.
    pub fn serve(&mut self, nic: &mut Outbox) -> Next {
        if self.stack.is_none() {
            if let Ok(Some(error)) = self.host.take_error() {
                debug!(remote = %self.key.remote, %error, "a TCP connection failed before it was open");
                if let Origin::Guest { syn } = &self.origin {
                    self.writer.send_unreachable(
                        nic,
                        self.key,
                        Unreachable::from_error(&error),
                        syn,
                    );
                }
                return Next::Close;
            }
            if self.host_failed {
                return Next::Close;
            }
            if self.is_outbound() && self.host.peer_addr().is_err() {
                return Next::WaitForEvent;
            }
            if let Err(error) = self.start_stack(nic) {
                debug!(remote = %self.key.remote, %error, "could not begin a TCP handshake with the guest");
            }
        }
        let Some(mut stack) = self.stack.take() else {
            return Next::Close;
        };
        let next = self.splice(&mut stack, nic);
        self.stack = Some(stack);
        next
    }

    /// Copies data in both directions, and sends the guest the segments that result.
    fn splice(&mut self, stack: &mut Stack, nic: &mut Outbox) -> Next {
        let guest = stack.sockets.get_mut::<GuestSocket>(stack.handle);
        // Once the handshake is complete, keep-alives take the place of its timeout.
        if guest.may_send() && guest.timeout().is_some() {
            guest.set_timeout(None);
            guest.set_keep_alive(Some(KEEP_ALIVE_INTERVAL.into()));
        }
        self.inspect_first_bytes(guest);
        match self.interception {
            Interception::None => self.copy_to_host(guest),
            Interception::Undecided(_) => {}
            Interception::Due(_) => return Next::Again,
        }
        self.copy_to_guest(guest);
        if let Some(owed) = self.liveness.check(&self.host, self.host_eof) {
            self.writer.send_acknowledgement(nic, self.key, owed);
        }
        // smoltcp empties its buffers when TIME-WAIT ends, so in that state it is not polled until the host has taken all of
        // the guest's data.
        if guest.state() != State::TimeWait || self.guest_eof {
            let mut device = NicDevice {
                nic,
                writer: self.writer,
                liveness: &mut self.liveness,
                incoming: None,
            };
            while stack
                .interface
                .poll_egress(now(), &mut device, &mut stack.sockets)
                != PollResult::None
            {}
            if device.nic.is_congested() {
                return Next::Again;
            }
        }
        let guest = stack.sockets.get::<GuestSocket>(stack.handle);
        match guest.state() {
            State::Closed | State::TimeWait | State::Listen if guest.can_recv() => {
                Next::WaitForEvent
            }
            State::Closed | State::TimeWait | State::Listen => {
                if !self.guest_eof {
                    // The guest sent no FIN, so a linger of zero makes the close a reset for the remote end too. If this fails, the socket
                    // is closed all the same.
                    let _ = self.host.set_linger(Some(Duration::ZERO));
                }
                Next::Close
            }
            _ => {
                let for_stack = stack
                    .interface
                    .poll_delay(now(), &stack.sockets)
                    .map(Duration::from);
                match for_stack
                    .into_iter()
                    .chain(self.liveness.next_check())
                    .min()
                {
                    Some(delay) => Next::WaitUntil(Instant::now() + delay),
                    None => Next::WaitForEvent,
                }
            }
        }
    }

    /// Asks the secret proxy about the bytes that the guest has sent so far.
    fn inspect_first_bytes(&mut self, guest: &mut GuestSocket) {
        let Interception::Undecided(proxy) = &self.interception else {
            return;
        };
        let mut bytes = vec![0; guest.recv_queue().min(MAX_CLIENT_HELLO)];
        // This fails only if there is nothing to read.
        let _ = guest.peek_slice(&mut bytes);
        let may_send_more = matches!(guest.state(), State::SynReceived | State::Established);
        match proxy.inspect(self.key.remote, &bytes) {
            Verdict::Undecided if may_send_more => {}
            Verdict::Undecided | Verdict::Pass => self.interception = Interception::None,
            Verdict::Intercept(route) => self.interception = Interception::Due(route),
        }
    }

    /// Writes the guest's data to the host's socket until that would block, and then passes on the guest's FIN.
    fn copy_to_host(&mut self, guest: &mut GuestSocket) {
        while !self.guest_eof {
            let consumed = guest.recv(|bytes| {
                let count = self.write_to_host(bytes);
                (count, count)
            });
            match consumed {
                Ok(1..) => {}
                Ok(0) | Err(RecvError::InvalidState) => return,
                Err(RecvError::Finished) => {
                    self.guest_eof = true;
                    // This fails only if the connection is already broken, which the next read finds.
                    let _ = self.host.shutdown(Shutdown::Write);
                }
            }
        }
    }

    /// Returns how many of `bytes` are dealt with: those that the host's socket took, or all if it has failed.
    fn write_to_host(&mut self, bytes: &[u8]) -> usize {
        if bytes.is_empty() {
            return 0;
        }
        match self.host.write(bytes) {
            Ok(count) => count,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
            Err(error) => {
                debug!(remote = %self.key.remote, %error, "could not write to a TCP connection");
                self.host_failed = true;
                bytes.len()
            }
        }
    }

    /// Reads the host's socket into the stack while that has room, and then passes on a FIN or a reset.
    fn copy_to_guest(&mut self, guest: &mut GuestSocket) {
        while !self.host_eof && guest.can_send() {
            let read = guest.send(|room| {
                let read = self.host.read(room);
                (*read.as_ref().unwrap_or(&0), read)
            });
            match read {
                // A server that speaks first is no web server, even if TLS follows.
                Ok(Ok(1..)) => self.interception = Interception::None,
                Ok(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => break,
                Ok(Ok(0)) if !self.host_failed => {
                    self.host_eof = true;
                    guest.close();
                }
                outcome => {
                    debug!(remote = %self.key.remote, ?outcome, "a TCP connection broke");
                    self.host_eof = true;
                    self.host_failed = true;
                }
            }
        }
        // The reset waits until the guest has acknowledged the data that came before it.
        if self.host_failed && self.host_eof && guest.send_queue() == 0 {
            guest.abort();
        }
    }
}
