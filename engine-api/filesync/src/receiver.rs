//! The receiving side of a transfer. The sender is not trusted.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;

use bollard_buildkit_proto::fsutil::types::Stat;
use bulkhead_tar::{Entry, EntryType};

use crate::{Packet, PacketType, packet, stat};

/// What a packet from the sender has brought.
pub enum Event {
    /// The next entry of the tree. Its path lies within the tree, comes after all earlier ones, and has a directory
    /// for its parent.
    Entry {
        /// The entry's metadata.
        entry: Entry,
        /// Its time of modification in nanoseconds, where `entry` has only seconds.
        modified_nanos: i64,
    },
    /// Bytes of a requested file, all of which lie within the range that was given for it.
    Data {
        /// Where they belong: the offset given to [`Receiver::request`], plus the file's bytes so far.
        offset: u64,
        /// The bytes.
        bytes: Vec<u8>,
    },
}

/// A file that has been requested, and has not arrived whole.
struct Requested {
    path: PathBuf,
    offset: u64,
    missing_bytes: u64,
}

/// Follows one transfer. It takes memory for each requested file, so the caller has to limit their number.
#[derive(Default)]
pub struct Receiver {
    last_path: PathBuf,
    /// The size of the last entry.
    last_size: u64,
    /// The last entry if that is a directory, or else its parent.
    last_directory: PathBuf,
    entries: u32,
    has_whole_list: bool,
    requested: HashMap<u32, Requested>,
}

impl Receiver {
    /// Checks the sender's next packet.
    pub fn accept(&mut self, packet: Packet) -> io::Result<Option<Event>> {
        match (PacketType::try_from(packet.r#type), packet.stat) {
            (Ok(PacketType::PacketStat), None) => {
                self.has_whole_list = true;
                Ok(None)
            }
            (Ok(PacketType::PacketStat), Some(stat)) if !self.has_whole_list => {
                self.accept_entry(stat).map(Some)
            }
            (Ok(PacketType::PacketData), _) => self.accept_data(packet.id, packet.data),
            (Ok(PacketType::PacketErr), _) => {
                Err(io::Error::other(String::from_utf8_lossy(&packet.data)))
            }
            _ => Err(io::Error::other("the client sent an unexpected packet")),
        }
    }

    fn accept_entry(&mut self, stat: Stat) -> io::Result<Event> {
        let modified_nanos = stat.mod_time;
        let entry = stat::to_entry(stat)?;
        let parent = entry.path.parent().unwrap_or(&entry.path);
        if entry.path <= self.last_path || !self.last_directory.starts_with(parent) {
            return Err(io::Error::other(format!(
                "the client listed {:?} out of order",
                entry.path
            )));
        }
        self.last_directory = match entry.kind {
            EntryType::Directory => entry.path.clone(),
            _ => parent.to_owned(),
        };
        self.last_path.clone_from(&entry.path);
        self.last_size = entry.size;
        let entries = self.entries.checked_add(1);
        self.entries = entries.ok_or_else(|| io::Error::other("there are too many files"))?;
        Ok(Event::Entry {
            entry,
            modified_nanos,
        })
    }

    fn accept_data(&mut self, id: u32, bytes: Vec<u8>) -> io::Result<Option<Event>> {
        let Some(file) = self.requested.get_mut(&id) else {
            return Err(io::Error::other(
                "the client sent a file that was not asked for",
            ));
        };
        let length = bytes.len() as u64;
        if length > file.missing_bytes || (length == 0 && file.missing_bytes > 0) {
            // A client sends a file that it cannot open as an empty one.
            return Err(io::Error::other(format!(
                "{:?} is not readable, or has changed while it was being sent",
                file.path
            )));
        }
        if length == 0 {
            self.requested.remove(&id);
            return Ok(None);
        }
        let offset = file.offset;
        file.offset = offset.saturating_add(length);
        file.missing_bytes -= length;
        Ok(Some(Event::Data { offset, bytes }))
    }

    /// Returns the packet that asks for the last entry, a regular file, whose bytes are to go to `offset` and on.
    pub fn request(&mut self, offset: u64) -> Packet {
        let id = self.entries.saturating_sub(1);
        let file = Requested {
            path: self.last_path.clone(),
            offset,
            missing_bytes: self.last_size,
        };
        self.requested.insert(id, file);
        packet(PacketType::PacketReq, id, Vec::new())
    }

    /// Whether the list has ended, and every requested file has arrived.
    pub fn is_complete(&self) -> bool {
        self.has_whole_list && self.requested.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stat_packet;

    /// A name that ends in a slash is a directory, and any other is a file of three bytes.
    fn list(names: &[&str]) -> io::Result<Receiver> {
        let mut receiver = Receiver::default();
        for name in names {
            let entry = match name.strip_suffix('/') {
                Some(name) => Entry::new(EntryType::Directory, name, 0o755),
                None => Entry {
                    size: 3,
                    ..Entry::new(EntryType::Regular, name, 0o644)
                },
            };
            receiver.accept(stat_packet(&entry)?)?;
        }
        Ok(receiver)
    }

    fn data(id: u32, text: &str) -> Packet {
        packet(PacketType::PacketData, id, text.into())
    }

    #[test]
    fn a_directorys_entries_come_before_its_siblings() {
        assert!(list(&["a/", "a/b/", "a/b/c", "a/d", "a.txt", "b"]).is_ok());
    }

    #[test]
    fn a_list_that_is_no_tree_is_refused() {
        for names in [
            &["../a"][..],
            &["/a"],
            &["a/", "a/./b"],
            &["a/b"],
            &["a", "a/b"],
            &["a", "a"],
            &["b", "a"],
        ] {
            assert!(list(names).is_err(), "{names:?}");
        }
    }

    #[test]
    fn a_transfer_is_complete_when_its_list_and_files_have_ended() {
        let mut receiver = list(&["a", "b"]).unwrap();
        assert_eq!(receiver.request(10).id, 1);
        receiver.accept(Packet::default()).unwrap();
        receiver.accept(data(1, "x")).unwrap();
        let second = receiver.accept(data(1, "yz")).unwrap();
        assert!(matches!(second, Some(Event::Data { offset: 11, .. })));
        assert!(!receiver.is_complete());
        receiver.accept(data(1, "")).unwrap();
        assert!(receiver.is_complete());
    }

    #[test]
    fn bytes_must_be_those_that_were_listed_and_requested() {
        for wrong in [data(0, "four"), data(0, ""), data(1, "x")] {
            let mut receiver = list(&["a"]).unwrap();
            receiver.request(0);
            assert!(receiver.accept(wrong).is_err());
        }
    }
}
