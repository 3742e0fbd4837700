//! Sends the file server's replies to the runner, whose virtio-fs device hands them to the guest.

use std::io::{self, IoSlice};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use rustix::io::{Result, retry_on_intr};
use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg};
use zerocopy::IntoBytes;

use super::wire::{MAX_MESSAGE, OutHeader};
use crate::lock;

/// The writing side of the socket to the runner. The session shares it with the thread that serves fsyncs.
#[derive(Clone)]
pub struct Replies(Arc<Mutex<UnixStream>>);

impl Replies {
    /// Wraps the socket, on which each message follows its length.
    pub fn new(socket: UnixStream) -> io::Result<Self> {
        rustix::net::sockopt::set_socket_send_buffer_size(&socket, MAX_MESSAGE)?;
        Ok(Self(Arc::new(Mutex::new(socket))))
    }

    /// Sends the reply to the request `unique`: its body, or an error.
    pub fn send(&self, unique: u64, outcome: Result<&[u8]>) {
        let (header, body) = match outcome {
            Ok(body) => (OutHeader::success(unique, body), body),
            Err(error) => (OutHeader::error(unique, error), &[][..]),
        };
        let length = header.len.to_be_bytes();
        // If the runner has gone, the next read of a request fails too, and that ends the server.
        if let Err(error) =
            self.write_all(&mut [&length[..], header.as_bytes(), body].map(IoSlice::new))
        {
            tracing::debug!(%error, "could not send a reply to the runner");
        }
    }

    fn write_all(&self, mut parts: &mut [IoSlice]) -> Result<()> {
        let socket = lock(&self.0);
        while !parts.is_empty() {
            let send = || {
                sendmsg(
                    &*socket,
                    parts,
                    &mut SendAncillaryBuffer::default(),
                    SendFlags::NOSIGNAL,
                )
            };
            let sent = retry_on_intr(send)?;
            IoSlice::advance_slices(&mut parts, sent);
        }
        Ok(())
    }
}
