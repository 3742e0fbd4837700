//! Sends the file server's replies to the runner, whose virtio-fs device hands them to the guest.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use rustix::io::Result;
use zerocopy::IntoBytes;

use super::wire::OutHeader;
use crate::lock;

/// The writing side of the socket to the runner. The session shares it with the thread that serves fsyncs.
#[derive(Clone)]
pub struct Replies(Arc<Mutex<UnixStream>>);

impl Replies {
    /// Wraps the socket, on which each message follows its length.
    pub fn new(socket: UnixStream) -> Self {
        Self(Arc::new(Mutex::new(socket)))
    }

    /// Sends the reply to the request `unique`: its body, or an error.
    pub fn send(&self, unique: u64, outcome: Result<&[u8]>) {
        let (header, body) = match outcome {
            Ok(body) => (OutHeader::success(unique, body), body),
            Err(error) => (OutHeader::error(unique, error), &[][..]),
        };
        let message = [&header.len.to_be_bytes(), header.as_bytes(), body].concat();
        // If the runner has gone, the next read of a request fails too, and that ends the server.
        if let Err(error) = lock(&self.0).write_all(&message) {
            tracing::debug!(%error, "could not send a reply to the runner");
        }
    }
}
