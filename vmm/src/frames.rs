//! Ethernet frames on a stream socket, each after its big-endian 32-bit length. It is the format of QEMU's socket
//! back end, and our own network device uses it too, so the gateway is the same on both engines.

use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::net::UnixStream;

use crate::network::MTU;

/// With a VLAN tag.
pub const MAX_FRAME: usize = MTU as usize + 18;
const PREFIX: usize = 4;
/// Senders that can wait do so from here on.
const CONGESTED: usize = 256 << 10;
/// Frames from those that cannot are dropped from here on.
const FULL: usize = 2 << 20;

/// Makes the socket non-blocking.
pub fn split(socket: UnixStream) -> io::Result<(Inbox, Outbox)> {
    split_with_limit(socket, MAX_FRAME)
}

/// For other messages than Ethernet's, of at most `limit` bytes.
pub fn split_with_limit(socket: UnixStream, limit: usize) -> io::Result<(Inbox, Outbox)> {
    socket.set_nonblocking(true)?;
    rustix::net::sockopt::set_socket_send_buffer_size(&socket, 1 << 20)?;
    let inbox = Inbox {
        socket: socket.try_clone()?,
        buffer: vec![0; 4 * limit],
        limit,
        unread: 0..0,
    };
    Ok((
        inbox,
        Outbox {
            socket,
            buffer: Vec::new(),
            limit,
        },
    ))
}

pub struct Inbox {
    pub socket: UnixStream,
    buffer: Vec<u8>,
    unread: Range<usize>,
    limit: usize,
}

impl Inbox {
    /// Whether bytes have been read from the socket that no frame has yet been made of.
    pub fn has_unread(&self) -> bool {
        !self.unread.is_empty()
    }

    /// The next frame, if all of it has arrived.
    pub fn receive(&mut self) -> io::Result<Option<&[u8]>> {
        loop {
            if let Some((prefix, rest)) = self.buffer[self.unread.clone()].split_first_chunk() {
                let length = u32::from_be_bytes(*prefix) as usize;
                if length > self.limit {
                    return Err(io::Error::new(
                        io::ErrorKind::InvalidData,
                        "a frame is over the MTU",
                    ));
                }
                if length <= rest.len() {
                    self.unread.start += PREFIX + length;
                    return Ok(Some(
                        &self.buffer[self.unread.start - length..self.unread.start],
                    ));
                }
            }
            self.buffer.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
            match self.socket.read(&mut self.buffer[self.unread.end..]) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(count) => self.unread.end += count,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(error),
            }
        }
    }
}

pub struct Outbox {
    socket: UnixStream,
    limit: usize,
    buffer: Vec<u8>,
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }

    pub fn is_congested(&self) -> bool {
        self.buffer.len() >= CONGESTED
    }

    /// Queues a frame of `length` bytes, which `fill` writes.
    pub fn send<T>(&mut self, length: usize, fill: impl FnOnce(&mut [u8]) -> T) -> T {
        let start = self.buffer.len();
        self.buffer
            .extend(u32::try_from(length).unwrap_or(0).to_be_bytes());
        self.buffer.resize(start + PREFIX + length, 0);
        let filled = fill(&mut self.buffer[start + PREFIX..]);
        if start >= FULL || length > self.limit {
            self.buffer.truncate(start);
        }
        filled
    }

    /// Writes what the socket will take.
    pub fn flush(&mut self) -> io::Result<()> {
        while !self.buffer.is_empty() {
            match self.socket.write(&self.buffer) {
                Ok(count) => drop(self.buffer.drain(..count)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
