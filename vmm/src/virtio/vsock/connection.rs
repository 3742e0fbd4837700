//! One stream between a guest's socket and a unix socket, with credit in both directions (5.10.6.3).

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::num::Wrapping;
use std::os::unix::net::UnixStream;

use super::packet::*;

/// What the guest may send before the host's end has taken any of it.
pub const WINDOW: u32 = 256 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    /// The guest has yet to hear our request.
    Dialling,
    /// The guest has yet to answer it.
    Ringing,
    /// The guest dialled, and has yet to hear our answer.
    Answering,
    Open,
    /// The guest has closed. Its last bytes go to the host, and then it hears a reset.
    Closing,
    /// As `Closing`, but the guest has already forgotten the connection.
    Reset,
}

/// Anything that should be dropped when the connection ends.
pub type Guard = Box<dyn Send>;

pub struct Connection {
    stream: UnixStream,
    state: State,
    /// From the guest, not yet taken by the stream. Never longer than `WINDOW`.
    backlog: VecDeque<u8>,
    forwarded: Wrapping<u32>,
    forwarded_as_told: Wrapping<u32>,
    owes_credit: bool,
    sent: Wrapping<u32>,
    guest_forwarded: Wrapping<u32>,
    guest_window: u32,
    guest_shutdown: u32,
    host_finished: bool,
    /// Whether a read might return something; the stream is watched by edge.
    pub readable: bool,
    /// Whether the host's end is closed both ways.
    pub hung_up: bool,
    _guard: Option<Guard>,
}

impl Connection {
    pub fn new(stream: UnixStream, state: State, guard: Option<Guard>) -> Self {
        Self {
            stream,
            state,
            backlog: VecDeque::new(),
            forwarded: Wrapping(0),
            forwarded_as_told: Wrapping(0),
            owes_credit: false,
            sent: Wrapping(0),
            guest_forwarded: Wrapping(0),
            guest_window: 0,
            guest_shutdown: 0,
            host_finished: false,
            readable: true,
            hung_up: false,
            _guard: guard,
        }
    }

    pub fn is_finished(&self) -> bool {
        self.state == State::Reset && self.backlog.is_empty()
    }

    /// Every packet tells how much room the guest has.
    pub fn note_credit(&mut self, header: &Header) {
        self.guest_window = header.buffer_size.get();
        self.guest_forwarded = Wrapping(header.forwarded.get());
    }

    pub fn receive(&mut self, header: &Header, data: &[u8]) {
        self.note_credit(header);
        match (self.state, header.operation.get()) {
            (State::Reset, _) | (_, RESET) => self.state = State::Reset,
            (State::Ringing, RESPONSE) => self.state = State::Open,
            (State::Open, DATA) if self.backlog.len() + data.len() <= WINDOW as usize => {
                self.backlog.extend(data)
            }
            (State::Open, CREDIT_UPDATE) => {}
            (State::Open, CREDIT_REQUEST) => self.owes_credit = true,
            (State::Open, SHUTDOWN) => {
                self.guest_shutdown |= header.flags.get() & (NO_MORE_RECEIVING | NO_MORE_SENDING);
                if self.guest_shutdown == NO_MORE_RECEIVING | NO_MORE_SENDING {
                    self.state = State::Closing;
                }
            }
            _ => self.state = State::Closing,
        }
        // A host that is blocked writing would never get round to reading the backlog.
        if matches!(self.state, State::Closing | State::Reset)
            || self.guest_shutdown & NO_MORE_RECEIVING != 0
        {
            self.stop_reading();
        }
    }

    /// Makes the host's writes fail, also one that is blocked.
    fn stop_reading(&mut self) {
        let _ = self.stream.shutdown(Shutdown::Read);
        let _ = io::copy(&mut self.stream, &mut io::sink());
    }

    /// Gives the host what it will take of the backlog.
    pub fn flush(&mut self) {
        while !self.backlog.is_empty() {
            let count = match self.stream.write(self.backlog.as_slices().0) {
                Ok(count) => count,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                // Nobody listens any more.
                Err(_) => self.backlog.len(),
            };
            self.backlog.drain(..count);
            self.forwarded += u32::try_from(count).unwrap_or(WINDOW);
        }
        if self.guest_shutdown & NO_MORE_SENDING != 0 {
            let _ = self.stream.shutdown(Shutdown::Write);
        }
    }

    /// The next packet for the guest, if there is one. Its data is put in `buffer`, which is not empty.
    pub fn next_packet(&mut self, ports: Ports, buffer: &mut [u8]) -> Option<Header> {
        let (operation, length) = self.next_operation(buffer)?;
        self.sent += length;
        self.forwarded_as_told = self.forwarded;
        self.owes_credit = false;
        Some(Header {
            length: length.into(),
            flags: (if operation == SHUTDOWN {
                NO_MORE_SENDING
            } else {
                0
            })
            .into(),
            buffer_size: WINDOW.into(),
            forwarded: self.forwarded.0.into(),
            ..Header::to_guest(ports, operation)
        })
    }

    fn next_operation(&mut self, buffer: &mut [u8]) -> Option<(u16, u32)> {
        let (next, operation) = match self.state {
            State::Dialling => (State::Ringing, REQUEST),
            State::Answering => (State::Open, RESPONSE),
            State::Closing => (State::Reset, RESET),
            State::Open if self.hung_up && self.host_finished => (State::Reset, RESET),
            State::Open => return self.next_while_open(buffer),
            State::Ringing | State::Reset => return None,
        };
        self.state = next;
        Some((operation, 0))
    }

    fn next_while_open(&mut self, buffer: &mut [u8]) -> Option<(u16, u32)> {
        let credit = self
            .guest_window
            .saturating_sub((self.sent - self.guest_forwarded).0);
        if self.readable && !self.host_finished && credit > 0 {
            let room = buffer.len().min(credit as usize);
            match self.stream.read(&mut buffer[..room]) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.readable = false,
                Ok(0) | Err(_) => {
                    self.host_finished = true;
                    return Some((SHUTDOWN, 0));
                }
                Ok(count) => return Some((DATA, count.try_into().ok()?)),
            }
        }
        let freed = (self.forwarded - self.forwarded_as_told).0;
        (self.owes_credit || freed >= WINDOW / 4).then_some((CREDIT_UPDATE, 0))
    }
}
