//! The way back to the runner, which the session shares with the thread that waits for the disk.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use rustix::io::Result;
use zerocopy::IntoBytes;

use super::wire::ReplyHeader;
use crate::lock;

#[derive(Clone)]
pub struct Replies(Arc<Mutex<UnixStream>>);

impl Replies {
    pub fn new(link: UnixStream) -> Self {
        Self(Arc::new(Mutex::new(link)))
    }

    /// If the runner has gone, the next read says so.
    pub fn send(&self, unique: u64, outcome: Result<&[u8]>) {
        let (error, body) =
            outcome.map_or_else(|error| (-error.raw_os_error(), &[][..]), |body| (0, body));
        let length = (size_of::<ReplyHeader>() + body.len())
            .try_into()
            .unwrap_or(u32::MAX);
        let header = ReplyHeader {
            length,
            error,
            unique,
        };
        let _ = lock(&self.0).write_all(&[&length.to_be_bytes(), header.as_bytes(), body].concat());
    }
}
