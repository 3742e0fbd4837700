//! Saves the session for a snapshot of its guest, and takes over a guest from such a state.

use std::io::{self, BufWriter, Write};

use rustix::fs::OFlags;
use rustix::io::{Errno, Result};

use super::{Reply, Session};
use crate::files::handles::{Handle, host_open_flags};
use crate::files::replies::Replies;
use crate::files::saved::{SavedHandle, SavedSession};
use crate::files::watch::Change;
use crate::files::wire::MAX_DATA;

/// Sends what is written to it as replies to one request.
struct ReplyWriter<'a> {
    replies: &'a Replies,
    unique: u64,
}

impl Write for ReplyWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(MAX_DATA as usize)];
        self.replies.send(self.unique, Ok(piece));
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Session {
    /// Serves `FUSE_SAVE_STATE`.
    pub(super) fn save(&mut self, unique: u64) -> Result<Reply> {
        self.catch_up().map_err(|_| Errno::IO)?;
        self.changes.dismiss_request();
        self.waiters.dismiss_watcher();
        let table = &mut self.tree.table;
        let handles = self.handles.iter().filter_map(|(fh, handle)| {
            Some(SavedHandle {
                fh,
                nodeid: table.nodeid_of(&handle.node)?,
                access: handle.access.bits(),
            })
        });
        let saved = SavedSession {
            handles: handles.collect(),
            table: table.save(),
            last_fh: self.handles.last_fh,
            container_user: self.tree.container_user,
            devices: self.tree.devices.clone(),
        };
        let replies = &self.replies;
        let mut sink = BufWriter::with_capacity(MAX_DATA as usize, ReplyWriter { replies, unique });
        serde_json::to_writer(&mut sink, &saved).map_err(|_| Errno::IO)?;
        sink.flush().map_err(|_| Errno::IO)?;
        Ok(Reply::EMPTY)
    }

    /// Takes over the guest of a saved session. That has to drop its cache, since nothing has watched the files in between.
    pub fn restore(&mut self, saved: &SavedSession) {
        let table = &mut self.tree.table;
        table.restore(&saved.table);
        self.tree.devices = (saved.devices.iter())
            .map(|device| table.present_device(&saved.table, *device))
            .collect();
        self.tree.container_user = saved.container_user;
        self.handles.last_fh = saved.last_fh;
        for SavedHandle { fh, nodeid, access } in &saved.handles {
            let flags = host_open_flags(*access) - OFlags::TRUNC;
            if let Ok(node) = table.open(*nodeid)
                && let Ok(file) = node.open(flags)
            {
                self.handles.insert(*fh, Handle::new(node, file, flags));
            }
        }
        if table.is_guest_caching {
            self.changes.push(Change::lost());
        }
        self.announce_owners();
    }
}
