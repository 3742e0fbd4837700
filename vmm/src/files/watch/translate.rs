//! Turns the host's events into changes of the nodes that the guest knows, and keeps those nodes' names up to date.

use std::ffi::CStr;
use std::io;

use libc::*;

use super::event::{Entry, HostEvent};
use super::queue::{Change, ChangeQueue};
use crate::files::table::NodeTable;

/// The events that leave a file's names as they are, each with the inotify event that it becomes.
const FILE_EVENTS: [(u64, u32); 3] = [
    (FAN_MODIFY, IN_MODIFY),
    (FAN_ATTRIB, IN_ATTRIB),
    (FAN_CLOSE_WRITE, IN_CLOSE_WRITE),
];

/// What must be remembered from one batch of events to the next.
#[derive(Default)]
pub struct Translator {
    /// The share of the guest's latest request. The guest knows what that request changed in it, but not in any other
    /// share that has the same files.
    pub requested_share: Option<usize>,
    last_cookie: u32,
}

/// A name in a directory that the guest knows.
#[derive(Clone, Copy)]
struct KnownEntry<'a> {
    directory: u64,
    name: &'a CStr,
}

/// One event, as it concerns one share.
struct Translation<'a> {
    table: &'a mut NodeTable,
    changes: &'a mut ChangeQueue,
    /// The nodes that have lost a name by a deletion, or to another file.
    unlinked: &'a mut Vec<u64>,
    event: &'a HostEvent,
    file: Option<u64>,
}

impl Translator {
    /// Queues the changes for all the events that the host has by now.
    pub fn take_events(
        &mut self,
        table: &mut NodeTable,
        changes: &mut ChangeQueue,
    ) -> io::Result<()> {
        let mut unlinked = Vec::new();
        for event in table.watcher.take_events()? {
            if event.has(FAN_Q_OVERFLOW) {
                changes.overflow();
            }
            if event.has(FAN_RENAME) {
                self.last_cookie = self.last_cookie.wrapping_add(1).max(1);
            }
            let directories = event
                .entry
                .iter()
                .chain(&event.new_entry)
                .map(|entry| entry.directory);
            for share in table.shares_with(directories.chain(event.file)) {
                if event.is_own && (!table.has_aliases() || self.requested_share == Some(share)) {
                    continue;
                }
                let translation = Translation {
                    file: event.file.and_then(|fid| table.find(share, fid)),
                    table,
                    changes,
                    unlinked: &mut unlinked,
                    event: &event,
                };
                translation.run(share, self.last_cookie);
            }
        }
        // Only now is it known that no later event has given them a name again.
        for nodeid in unlinked {
            if table.note_if_deleted(nodeid) {
                changes.push(Change::deleted(nodeid));
            }
        }
        Ok(())
    }
}

impl<'a> Translation<'a> {
    /// What an event outdates is queued before the event itself, so that a watcher that wakes finds the new state.
    fn run(mut self, share: usize, cookie: u32) {
        let event = self.event;
        let known = |entry: &'a Option<Entry>| {
            let Entry { directory, name } = entry.as_ref()?;
            Some(KnownEntry {
                directory: self.table.find(share, *directory)?,
                name,
            })
        };
        let (entry, new_entry) = (known(&event.entry), known(&event.new_entry));
        self.outdate_file();
        if event.has(FAN_CREATE | FAN_DELETE | FAN_RENAME) {
            for KnownEntry { directory, name } in entry.into_iter().chain(new_entry) {
                self.changes.push(Change::entry(directory, name));
                self.changes.push(Change::contents(directory));
            }
        }

        // The kernel does not keep the order of the events that it merges. This is the order of a file's life.
        if event.has(FAN_CREATE) {
            self.arrive(entry);
            self.notify_entry(entry, IN_CREATE, 0);
        }
        for (host_bit, guest_bit) in FILE_EVENTS {
            if event.has(host_bit) {
                self.notify_file_and_parent(entry, guest_bit);
            }
        }
        // This is all that tells of the deletion of a file that has left the watched directories.
        if event.has(FAN_ATTRIB) {
            self.unlinked
                .extend(self.file.filter(|file| self.table.is_pinned(*file)));
        }
        if event.has(FAN_DELETE) {
            self.leave(entry);
            self.note_unlinked(self.file);
            self.notify_entry(entry, IN_DELETE, 0);
        }
        if event.has(FAN_RENAME) {
            self.notify_entry(entry, IN_MOVED_FROM, cookie);
            self.notify_entry(new_entry, IN_MOVED_TO, cookie);
            self.arrive(new_entry);
            self.leave(entry);
            self.follow_move(share, new_entry);
            self.notify_file(IN_MOVE_SELF);
        }
    }

    fn outdate_file(&mut self) {
        let Some(file) = self.file else { return };
        if !self.event.is_own {
            let is_opened = self.event.has(FAN_OPEN);
            let is_closed = self.event.has(FAN_CLOSE_WRITE | FAN_CLOSE_NOWRITE);
            if is_opened && !is_closed {
                self.table.note_foreign_open(file);
                self.changes.push(Change::attributes(file));
            } else if is_closed && !is_opened {
                self.table.note_foreign_close(file);
            }
        }
        // A writer's close is the only sign of what it wrote through a mapping.
        if self.event.has(FAN_MODIFY | FAN_CLOSE_WRITE) {
            self.changes.push(Change::contents(file));
        } else if self
            .event
            .has(FAN_ATTRIB | FAN_CREATE | FAN_DELETE | FAN_RENAME)
        {
            self.changes.push(Change::attributes(file));
        }
    }

    /// Records that `entry` leads to the file now.
    fn arrive(&mut self, entry: Option<KnownEntry>) {
        let Some(KnownEntry { directory, name }) = entry else {
            return;
        };
        let replaced = self
            .table
            .child(directory, name)
            .filter(|child| Some(*child) != self.file);
        match self.file {
            Some(file) => self.table.link(directory, name, file),
            None => self.table.unlink(directory, name),
        }
        self.note_unlinked(replaced);
    }

    /// Records that `entry` no longer leads to the file. A lookup since the event may have found another there.
    fn leave(&mut self, entry: Option<KnownEntry>) {
        if let Some(KnownEntry { directory, name }) = entry
            && self.table.child(directory, name) == self.file
        {
            self.table.unlink(directory, name);
        }
    }

    /// Keeps a moved file watched, and has the guest find a moved directory, in which a process may be working.
    fn follow_move(&mut self, share: usize, new_entry: Option<KnownEntry>) {
        let Some(file) = self.file else { return };
        if new_entry.is_none() {
            self.table.mark_if_open(file);
        }
        if self.event.has(FAN_ONDIR)
            && let Some(path) = self.table.path_in_share(file)
            && let Some(change) = Change::moved(file, share, &path)
        {
            self.changes.push(change);
        }
    }

    fn note_unlinked(&mut self, nodeid: Option<u64>) {
        let Some(nodeid) = nodeid else { return };
        self.unlinked.push(nodeid);
        self.changes.push(Change::attributes(nodeid));
        // The change of the link count is an event only for a mark on the file itself.
        if self
            .table
            .get(nodeid)
            .is_some_and(|known| !known.cache.is_marked)
        {
            self.changes.push(Change::event(nodeid, c"", IN_ATTRIB, 0));
        }
    }

    fn notify_entry(&mut self, entry: Option<KnownEntry>, mask: u32, cookie: u32) {
        let kind = if self.event.has(FAN_ONDIR) {
            IN_ISDIR
        } else {
            0
        };
        if let Some(KnownEntry { directory, name }) = entry {
            self.changes
                .push(Change::event(directory, name, mask | kind, cookie));
        }
    }

    fn notify_file(&mut self, mask: u32) {
        if let Some(file) = self.file {
            self.changes.push(Change::event(file, c"", mask, 0));
        }
    }

    fn notify_file_and_parent(&mut self, entry: Option<KnownEntry>, mask: u32) {
        self.notify_entry(entry, mask, 0);
        // fanotify does not give a directory's name with an event on the directory itself.
        if entry.is_none()
            && self.event.has(FAN_ONDIR)
            && let Some(link) = self.file.and_then(|file| self.table.first_name(file))
        {
            self.notify_entry(
                Some(KnownEntry {
                    directory: link.parent,
                    name: &link.name,
                }),
                mask,
                0,
            );
        }
        self.notify_file(mask);
    }
}
