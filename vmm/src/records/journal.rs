//! The changes of a container's status, kept so that a daemon that was away can catch up.

use std::fs::File;
use std::io;

use super::ring::{Ring, RingWriter};
use crate::task::{Cause, Change};

const LIMIT: u64 = 1 << 20;
/// Set aside ahead of the end, so that an exit can be recorded on a full disk.
const HEADROOM: u64 = 64 << 10;

pub struct JournalWriter(RingWriter);

impl JournalWriter {
    pub fn new(file: File) -> io::Result<Self> {
        let ring = RingWriter::new(file, LIMIT)?;
        ring.reserve(HEADROOM).map(|()| Self(ring))
    }

    pub fn append(&mut self, change: &Change) -> io::Result<()> {
        match self.0.reserve(HEADROOM) {
            // These keep coming, and the next change has the whole status anyway.
            Err(error) if matches!(change.cause, Cause::Probed | Cause::Refused) => Err(error),
            _ => self.0.append(&[&serde_json::to_vec(change)?]),
        }
    }
}

/// Reads a journal while it is being written.
pub struct JournalReader {
    ring: Ring,
    position: u64,
}

impl JournalReader {
    /// Starts at the oldest change.
    pub fn new(file: File) -> Self {
        Self {
            ring: Ring(file),
            position: 0,
        }
    }

    /// The next change, if it has been written.
    pub fn next_change(&mut self) -> io::Result<Option<Change>> {
        let record = self
            .ring
            .next(&mut self.position, self.ring.bounds()?.end)?;
        Ok(record
            .map(|record| serde_json::from_slice(&record))
            .transpose()?)
    }
}
