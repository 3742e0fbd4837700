//! The device's part in a snapshot of a VM that has mounts.
//!
//! A request that has left its queue cannot be put back, so none may be waiting when the VM is saved. The device sends
//! the server [`FUSE_SAVE_STATE`], which has it answer those that it holds, and then send its state. The guest asks again
//! once it runs, whichever server it has by then.

use std::fs::File;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use zerocopy::{FromBytes, IntoBytes};

use super::{FileSystem, send_reply};
use crate::files::wire::{FUSE_SAVE_STATE, InHeader, OutHeader};
use crate::lock;
use crate::virtio::Virtqueue;

/// The id of our request. Linux counts its own up from two.
const UNIQUE: u64 = u64::MAX;
/// How long the server may take. QEMU waits for the device meanwhile, and the runner for QEMU.
const TIMEOUT: Duration = Duration::from_secs(60);

impl FileSystem {
    /// Completes every request that waits, and writes the state of the VM's one server to `file`.
    pub(super) fn save_server(
        &mut self,
        queues: &mut [Virtqueue],
        mut file: File,
    ) -> io::Result<()> {
        let servers = self.servers.clone();
        let mut connections = lock(&servers.connections);
        let (number, server) = connections
            .iter_mut()
            .next()
            .ok_or(io::ErrorKind::NotFound)?;
        let request = InHeader {
            opcode: FUSE_SAVE_STATE,
            unique: UNIQUE,
            ..InHeader::default()
        };
        server.requests.send(size_of::<InHeader>(), |message| {
            message.copy_from_slice(request.as_bytes())
        });
        let deadline = Instant::now() + TIMEOUT;
        // The rest is read even after an error in writing, or the next snapshot would take it for its own.
        let (mut written, mut has_ended) = (Ok(()), false);
        while !has_ended || !self.pending.is_empty() {
            server.requests.flush()?;
            let Some(reply) = server.replies.receive()? else {
                let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now()));
                let mut interest = PollFlags::IN;
                interest.set(PollFlags::OUT, !server.requests.is_empty());
                let mut socket = [PollFd::new(&server.replies.socket, interest)];
                if retry_on_intr(|| poll(&mut socket, left.as_ref().ok()))? == 0 {
                    return Err(io::ErrorKind::TimedOut.into());
                }
                continue;
            };
            let (header, body) =
                OutHeader::read_from_prefix(reply).map_err(|_| io::ErrorKind::InvalidData)?;
            if header.unique == UNIQUE {
                has_ended = body.is_empty();
                written = written.and_then(|()| file.write_all(body));
            } else if let Some(request) = self.take_pending(header.unique, *number) {
                send_reply(&mut queues[request.queue_index], &request.chain, reply)
                    .map_err(io::Error::other)?;
            }
        }
        written
    }
}
