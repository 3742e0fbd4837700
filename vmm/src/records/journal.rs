//! A container's journal: each change of its status as JSON, kept so that a daemon that was away can catch up.

use std::fs::File;
use std::io;

use super::ring::{Ring, RingWriter};
use crate::task::{Cause, JournalEntry};

/// How many bytes of entries are kept.
const LIMIT: u64 = 1 << 20;
/// How many bytes are set aside ahead of the end, so that an exit can be recorded on a full disk.
const HEADROOM: u64 = 64 << 10;

/// The runner's end of a journal.
pub struct JournalWriter(RingWriter);

impl JournalWriter {
    /// Continues the journal in `file`. It fails if the disk has no room to record an exit.
    pub fn new(file: File) -> io::Result<Self> {
        let ring = RingWriter::new(file, LIMIT)?;
        ring.reserve(HEADROOM)?;
        Ok(Self(ring))
    }

    /// Appends an entry. On a full disk, only entries that matter may use up the headroom.
    pub fn append(&mut self, entry: &JournalEntry) -> io::Result<()> {
        match self.0.reserve(HEADROOM) {
            // These can keep coming, and the next entry has the whole status anyway.
            Err(error)
                if matches!(
                    entry.cause,
                    Cause::Probed | Cause::Refused | Cause::SecretUsed
                ) =>
            {
                Err(error)
            }
            _ => self.0.append(&[&serde_json::to_vec(entry)?]),
        }
    }
}

/// Reads a journal while it is being written.
pub struct JournalReader {
    ring: Ring,
    position: u64,
}

impl JournalReader {
    /// Starts at the oldest entry.
    pub fn new(file: File) -> Self {
        Self {
            ring: Ring(file),
            position: 0,
        }
    }

    /// Returns the next change of status, if it has been written.
    pub fn next_change(&mut self) -> io::Result<Option<JournalEntry>> {
        let record = self
            .ring
            .next(&mut self.position, self.ring.bounds()?.end)?;
        Ok(record
            .map(|record| serde_json::from_slice(&record))
            .transpose()?)
    }
}
