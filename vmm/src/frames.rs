//! Ethernet frames on a stream socket, each after its big-endian 32-bit length. It is the format of QEMU's socket
//! back end, and our own network device uses it too, so the gateway is the same on both engines.

use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::net::UnixStream;

use crate::network::MTU;

/// The length of an Ethernet header with a VLAN tag, under its name in Linux.
pub const VLAN_ETH_HLEN: usize = 18;
/// The length of the longest Ethernet frame.
pub const MAX_FRAME: usize = MTU as usize + VLAN_ETH_HLEN;
const PREFIX_LENGTH: usize = size_of::<u32>();
/// Once this many bytes are queued, senders that can wait do so.
const CONGESTION_THRESHOLD: usize = 256 << 10;
/// Once this many bytes are queued, further frames are dropped.
const DROP_THRESHOLD: usize = 2 << 20;
/// The size that is asked for as the socket's send buffer.
const SEND_BUFFER_SIZE: usize = 1 << 20;

/// Splits a socket into its receiving and sending halves, and makes it non-blocking.
pub fn split(socket: UnixStream) -> io::Result<(Inbox, Outbox)> {
    split_with_limit(socket, MAX_FRAME)
}

/// Does what [`split`] does, for other messages than Ethernet frames, of at most `limit` bytes.
pub fn split_with_limit(socket: UnixStream, limit: usize) -> io::Result<(Inbox, Outbox)> {
    socket.set_nonblocking(true)?;
    rustix::net::sockopt::set_socket_send_buffer_size(&socket, SEND_BUFFER_SIZE)?;
    let inbox = Inbox {
        socket: socket.try_clone()?,
        buffer: vec![0; 4 * limit],
        limit,
        unread: 0..0,
    };
    let outbox = Outbox {
        socket,
        buffer: Vec::new(),
        limit,
    };
    Ok((inbox, outbox))
}

/// The receiving half of a socket that carries frames.
pub struct Inbox {
    /// The socket, for its owner to poll.
    pub socket: UnixStream,
    buffer: Vec<u8>,
    /// The part of the buffer that has been read from the socket, and not yet returned.
    unread: Range<usize>,
    /// The length of the longest frame. A longer one is an error.
    limit: usize,
}

impl Inbox {
    /// Whether bytes have been read from the socket that no frame has yet been made of.
    pub fn has_unread(&self) -> bool {
        !self.unread.is_empty()
    }

    /// Returns the next frame, if all of it has arrived.
    pub fn receive(&mut self) -> io::Result<Option<&[u8]>> {
        let Some(frame) = self.next_frame()? else {
            return Ok(None);
        };
        self.unread.start = frame.end;
        Ok(Some(&self.buffer[frame]))
    }

    /// Does as [`receive`](Self::receive), but leaves the frame to be returned again.
    pub fn peek(&mut self) -> io::Result<Option<&[u8]>> {
        Ok(self.next_frame()?.map(|frame| &self.buffer[frame]))
    }

    /// Reads until the buffer has a whole frame or the socket is empty, and returns where that frame is.
    fn next_frame(&mut self) -> io::Result<Option<Range<usize>>> {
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
                    let start = self.unread.start + PREFIX_LENGTH;
                    return Ok(Some(start..start + length));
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

/// The sending half of a socket that carries frames. It queues them until [`flush`](Self::flush).
pub struct Outbox {
    socket: UnixStream,
    /// The length of the longest frame. A longer one is dropped.
    limit: usize,
    buffer: Vec<u8>,
}

impl Outbox {
    /// Whether the socket has taken every frame.
    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }

    /// Returns the bytes that are queued.
    pub fn queued(&self) -> usize {
        self.buffer.len()
    }

    /// Returns the frames that have been added since [`queued`](Self::queued) gave `start`, with no flush in between.
    pub fn frames_after(&self, start: usize) -> impl Iterator<Item = &[u8]> {
        let mut rest = self.buffer.get(start..).unwrap_or_default();
        std::iter::from_fn(move || {
            let (prefix, frames) = rest.split_first_chunk()?;
            rest = frames;
            rest.split_off(..u32::from_be_bytes(*prefix) as usize)
        })
    }

    /// Whether so much is queued that a sender that can wait should do so.
    pub fn is_congested(&self) -> bool {
        self.buffer.len() >= CONGESTION_THRESHOLD
    }

    /// Queues a frame of `length` bytes, which `fill` writes. As on a real network, the frame is dropped if it is too
    /// long or the queue is full.
    pub fn send<T>(&mut self, length: usize, fill: impl FnOnce(&mut [u8]) -> T) -> T {
        let start = self.buffer.len();
        self.buffer
            .extend(u32::try_from(length).unwrap_or(0).to_be_bytes());
        self.buffer.resize(start + PREFIX_LENGTH + length, 0);
        let filled = fill(&mut self.buffer[start + PREFIX_LENGTH..]);
        if start >= DROP_THRESHOLD || length > self.limit {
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
