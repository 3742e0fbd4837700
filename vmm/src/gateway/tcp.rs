//! One TCP connection: a smoltcp socket towards the guest, spliced to a socket of the host's.
//!
//! Each flow has a stack of its own, so a packet costs the same however many flows there are. Neither side is read
//! faster than the other takes, so a slow peer closes a window and fills no memory.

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

use super::monitor::Visit;
use super::packet::{Envelope, FlowKey, Unreachable};
use super::sources::Next;
use crate::frames::Outbox;
use crate::network::MTU;

/// Each way. Only so many flows at once get large buffers, which bounds the memory of them all.
const LARGE_BUFFER: usize = 512 << 10;
const LARGE_FLOWS: usize = 32;
const SMALL_BUFFER: usize = 32 << 10;
const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(120);
/// Finds the connections that the guest has forgotten.
const KEEP_ALIVE: Duration = Duration::from_secs(120);

/// Cloned by each flow that has large buffers.
#[derive(Clone, Default)]
pub struct LargeBuffers(Arc<()>);

pub struct TcpFlow {
    pub key: FlowKey,
    pub host: Socket,
    /// Of a connection to a published port.
    pub visit: Option<Visit>,
    envelope: Envelope,
    budget: LargeBuffers,
    /// The guest's SYN, which is answered only when the host's own dial has been.
    held: Vec<u8>,
    stack: Option<Box<Stack>>,
    host_finished: bool,
    host_broken: bool,
    guest_finished: bool,
}

struct Stack {
    interface: Interface,
    sockets: SocketSet<'static>,
    handle: SocketHandle,
}

/// The stack's view of the wire, for the length of one call.
struct Port<'a> {
    wire: &'a mut Outbox,
    envelope: Envelope,
    incoming: Option<&'a [u8]>,
}

struct Incoming<'a>(&'a [u8]);

struct Outgoing<'a>(&'a mut Outbox, Envelope);

impl phy::RxToken for Incoming<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl phy::TxToken for Outgoing<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, fill: F) -> R {
        self.1.send(self.0, length, fill)
    }
}

impl phy::Device for Port<'_> {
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
            Outgoing(self.wire, self.envelope),
        ))
    }

    fn transmit(&mut self, _: StackTime) -> Option<Outgoing<'_>> {
        (!self.wire.is_congested()).then_some(Outgoing(self.wire, self.envelope))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        (capabilities.medium, capabilities.max_transmission_unit) = (Medium::Ip, MTU.into());
        // Memory does not damage what the guest sends.
        (capabilities.checksum.ipv4, capabilities.checksum.tcp) = (Checksum::Tx, Checksum::Tx);
        capabilities
    }
}

/// The monotonic clock, since smoltcp's own is the wall's.
fn now() -> StackTime {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    StackTime::from_micros(time.tv_sec * 1_000_000 + time.tv_nsec / 1000)
}

impl TcpFlow {
    /// `host` is being connected for the guest's `syn` or, without one, has been accepted for the guest.
    pub fn new(
        key: FlowKey,
        host: Socket,
        envelope: Envelope,
        budget: &LargeBuffers,
        syn: &[u8],
    ) -> Self {
        let is_large = Arc::strong_count(&budget.0) <= LARGE_FLOWS;
        let budget = if is_large {
            budget.clone()
        } else {
            LargeBuffers::default()
        };
        let _ = host.set_tcp_nodelay(true);
        Self {
            key,
            host,
            visit: None,
            envelope,
            budget,
            held: syn.to_vec(),
            stack: None,
            host_finished: false,
            host_broken: false,
            guest_finished: false,
        }
    }

    fn open(&mut self, wire: &mut Outbox) -> Option<()> {
        let mut config = Config::new(HardwareAddress::Ip);
        config.random_seed =
            std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), self.key);
        let mut interface = Interface::new(
            config,
            &mut Port {
                wire,
                envelope: self.envelope,
                incoming: None,
            },
            now(),
        );
        interface.update_ip_addrs(|addresses| {
            addresses.extend([IpCidr::new((*self.key.remote.ip()).into(), 0)])
        });
        let size = if Arc::strong_count(&self.budget.0) > 1 {
            LARGE_BUFFER
        } else {
            SMALL_BUFFER
        };
        let mut socket = GuestSocket::new(
            SocketBuffer::new(vec![0; size]),
            SocketBuffer::new(vec![0; size]),
        );
        socket.set_nagle_enabled(false);
        socket.set_ack_delay(None);
        socket.set_timeout(Some(HANDSHAKE_PATIENCE.into()));
        if self.held.is_empty() {
            socket
                .connect(interface.context(), self.key.guest, self.key.remote)
                .ok()?;
        } else {
            socket.listen(self.key.remote).ok()?;
        }
        let mut sockets = SocketSet::new(Vec::new());
        self.stack = Some(Box::new(Stack {
            handle: sockets.add(socket),
            interface,
            sockets,
        }));
        let syn = std::mem::take(&mut self.held);
        self.take_packet(wire, &syn);
        Some(())
    }

    pub fn take_packet(&mut self, wire: &mut Outbox, packet: &[u8]) {
        if let Some(stack) = &mut self.stack {
            let mut port = Port {
                wire,
                envelope: self.envelope,
                incoming: Some(packet),
            };
            stack
                .interface
                .poll_ingress_single(now(), &mut port, &mut stack.sockets);
        }
    }

    /// Whether the guest has sent bytes that the host's socket has yet to take.
    pub fn has_undelivered(&self) -> bool {
        self.stack
            .as_ref()
            .is_some_and(|stack| stack.sockets.get::<GuestSocket>(stack.handle).can_recv())
    }

    pub fn serve(&mut self, wire: &mut Outbox) -> Next {
        if self.stack.is_none() {
            if let Ok(Some(error)) = self.host.take_error() {
                self.envelope.send_unreachable(
                    wire,
                    self.key,
                    Unreachable::because(&error),
                    &self.held,
                );
                return Next::Close;
            }
            if !self.held.is_empty() && self.host.peer_addr().is_err() {
                return Next::Wait(None);
            }
            self.open(wire);
        }
        let Some(mut stack) = self.stack.take() else {
            return Next::Close;
        };
        let next = self.splice(&mut stack, wire);
        self.stack = Some(stack);
        next
    }

    fn splice(&mut self, stack: &mut Stack, wire: &mut Outbox) -> Next {
        let guest = stack.sockets.get_mut::<GuestSocket>(stack.handle);
        if guest.may_send() && guest.timeout().is_some() {
            guest.set_timeout(None);
            guest.set_keep_alive(Some(KEEP_ALIVE.into()));
        }
        self.pass_to_host(guest);
        self.pass_to_guest(guest);
        // When its time-wait is over smoltcp empties the buffers, so from then on it is not polled.
        if guest.state() != State::TimeWait || self.guest_finished {
            let mut port = Port {
                wire,
                envelope: self.envelope,
                incoming: None,
            };
            while stack
                .interface
                .poll_egress(now(), &mut port, &mut stack.sockets)
                != PollResult::None
            {}
            if port.wire.is_congested() {
                return Next::Again;
            }
        }
        let guest = stack.sockets.get::<GuestSocket>(stack.handle);
        match guest.state() {
            State::Closed | State::TimeWait | State::Listen if guest.can_recv() => Next::Wait(None),
            State::Closed | State::TimeWait | State::Listen => {
                // The guest did not end it in good order, and the host's peer should know.
                if !self.guest_finished {
                    let _ = self.host.set_linger(Some(Duration::ZERO));
                }
                Next::Close
            }
            _ => Next::Wait(
                stack
                    .interface
                    .poll_delay(now(), &stack.sockets)
                    .map(|delay| Instant::now() + delay.into()),
            ),
        }
    }

    fn pass_to_host(&mut self, guest: &mut GuestSocket) {
        while !self.guest_finished {
            let write = |bytes: &mut [u8]| match (!bytes.is_empty()).then(|| self.host.write(bytes))
            {
                None => (0, false),
                Some(Ok(count)) => (count, true),
                Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => (0, false),
                Some(Err(_)) => {
                    self.host_broken = true;
                    (bytes.len(), true)
                }
            };
            match guest.recv(write) {
                Ok(true) => {}
                Ok(false) | Err(RecvError::InvalidState) => return,
                Err(RecvError::Finished) => {
                    self.guest_finished = true;
                    let _ = self.host.shutdown(Shutdown::Write);
                }
            }
        }
    }

    fn pass_to_guest(&mut self, guest: &mut GuestSocket) {
        while !self.host_finished && guest.can_send() {
            let read = guest.send(|room| {
                let read = self.host.read(room);
                (*read.as_ref().unwrap_or(&0), read)
            });
            match read {
                Ok(Ok(1..)) => {}
                Ok(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => break,
                Ok(Ok(0)) if !self.host_broken => {
                    self.host_finished = true;
                    guest.close();
                }
                _ => (self.host_finished, self.host_broken) = (true, true),
            }
        }
        // What came before a reset is still delivered.
        if self.host_broken && self.host_finished && guest.send_queue() == 0 {
            guest.abort();
        }
    }
}
