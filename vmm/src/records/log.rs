//! A container's log, which holds its output for `docker logs`.
//!
//! A record is the stream's number in one byte, the time as little-endian 64-bit nanoseconds since the epoch, and whole
//! lines. Lines that arrive together share a record, so that heavy output costs little.

use std::fs::File;
use std::io;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::ring::{Ring, RingWriter};

/// The length of a record's stream and time.
const RECORD_HEADER_LENGTH: usize = 1 + size_of::<u64>();
/// How much of an unfinished line is held back. As on Docker, a longer line is logged in pieces.
const MAX_PARTIAL_LINE: usize = 16 << 10;

/// Where output was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    /// Standard output, or the terminal.
    Stdout = 1,
    /// Standard error.
    Stderr = 2,
}

/// Lines that arrived together. Only the last may lack its newline.
#[derive(Debug)]
pub struct LogChunk {
    /// The stream that the workload wrote them to.
    pub stream: Stream,
    /// When the host got them.
    pub time: SystemTime,
    /// The lines, as the workload wrote them.
    pub bytes: Vec<u8>,
}

impl LogChunk {
    fn decode(record: &[u8]) -> Option<Self> {
        let (&[stream, ref time @ ..], bytes) =
            record.split_first_chunk::<RECORD_HEADER_LENGTH>()?;
        Some(Self {
            stream: if stream == Stream::Stderr as u8 {
                Stream::Stderr
            } else {
                Stream::Stdout
            },
            time: UNIX_EPOCH + Duration::from_nanos(u64::from_le_bytes(*time)),
            bytes: bytes.to_vec(),
        })
    }

    /// Returns each line, with its newline.
    pub fn lines(&self) -> impl Iterator<Item = &[u8]> {
        self.bytes.split_inclusive(|byte| *byte == b'\n')
    }
}

/// The runner's end of a log.
pub struct LogWriter {
    ring: RingWriter,
    /// A record ends at the first newline from this length on. It is small beside the limit, because
    /// whole records are what gets dropped.
    record_size: usize,
    /// The start of an unfinished line, for standard output and for standard error.
    partial: [Vec<u8>; 2],
}

impl LogWriter {
    /// Continues the log in `file`, and keeps its last `limit` bytes.
    pub fn new(file: File, limit: u64) -> io::Result<Self> {
        let record_size = usize::try_from(limit / 8).unwrap_or(usize::MAX).max(1);
        Ok(Self {
            ring: RingWriter::new(file, limit)?,
            record_size,
            partial: Default::default(),
        })
    }

    /// Logs the lines that `bytes` finish, and holds back the start of the next.
    pub fn write(&mut self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        let pending = &mut self.partial[stream as usize - 1];
        pending.extend(bytes);
        let finished = pending
            .iter()
            .rposition(|byte| *byte == b'\n')
            .map_or(0, |last| last + 1);
        let rest = if pending.len() - finished < MAX_PARTIAL_LINE {
            pending.split_off(finished)
        } else {
            Vec::new()
        };
        let ready = std::mem::replace(pending, rest);
        self.append(stream, &ready)
    }

    /// Logs the lines that were never finished, at the end of a run.
    pub fn finish(&mut self) -> io::Result<()> {
        let [stdout, stderr] = std::mem::take(&mut self.partial);
        self.append(Stream::Stdout, &stdout)
            .and(self.append(Stream::Stderr, &stderr))
    }

    fn append(&mut self, stream: Stream, mut lines: &[u8]) -> io::Result<()> {
        let time =
            u64::try_from(UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos()).unwrap_or(u64::MAX);
        while !lines.is_empty() {
            let line_end = lines
                .iter()
                .skip(self.record_size - 1)
                .position(|byte| *byte == b'\n');
            let (record, rest) =
                lines.split_at(line_end.map_or(lines.len(), |end| self.record_size + end));
            self.ring
                .append(&[&[stream as u8], &time.to_le_bytes(), record])?;
            lines = rest;
        }
        Ok(())
    }
}

/// Reads a log while it is being written.
pub struct LogReader {
    ring: Ring,
    position: u64,
    /// The bytes to leave out of the next chunk, because a tail starts in the middle of it.
    skip: usize,
}

impl LogReader {
    /// Starts at the last `tail` lines, or at the oldest.
    pub fn new(file: File, tail: Option<usize>) -> io::Result<Self> {
        let ring = Ring(file);
        let bounds = ring.bounds()?;
        let Some(mut wanted) = tail else {
            return Ok(Self {
                ring,
                position: bounds.start,
                skip: 0,
            });
        };
        let mut position = bounds.end;
        let mut skip = 0;
        while wanted > 0 && position > bounds.start {
            let Some(record) = ring.record_before(position) else {
                break;
            };
            let Some(chunk) = LogChunk::decode(&record.bytes) else {
                break;
            };
            let count = chunk.lines().count();
            skip = chunk
                .lines()
                .take(count.saturating_sub(wanted))
                .map(<[u8]>::len)
                .sum();
            position = record.start;
            wanted = wanted.saturating_sub(count);
        }
        Ok(Self {
            ring,
            position,
            skip,
        })
    }

    /// Returns the offset at which the log ends now.
    pub fn end(&self) -> io::Result<u64> {
        Ok(self.ring.bounds()?.end)
    }

    /// Returns the next chunk before the offset `end`, if there is one.
    pub fn next_chunk(&mut self, end: u64) -> io::Result<Option<LogChunk>> {
        let record = self.ring.next(&mut self.position, end)?;
        let mut chunk = record.and_then(|record| LogChunk::decode(&record));
        if let Some(chunk) = &mut chunk {
            chunk
                .bytes
                .drain(..std::mem::take(&mut self.skip).min(chunk.bytes.len()));
        }
        Ok(chunk)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(200))]

        #[test]
        fn a_tail_is_the_last_lines_however_the_writes_were_cut(
            writes in vec("[ab\n]{0,30}", 0..12),
            tail in 0..20_usize,
        ) {
            let file = tempfile::tempfile().unwrap();
            let mut writer = LogWriter::new(file.try_clone().unwrap(), 1 << 20).unwrap();
            writes.iter().for_each(|text| writer.write(Stream::Stderr, text.as_bytes()).unwrap());
            writer.finish().unwrap();

            let mut reader = LogReader::new(file, Some(tail)).unwrap();
            let end = reader.end().unwrap();
            let chunks = std::iter::from_fn(|| reader.next_chunk(end).unwrap());
            let read: Vec<u8> = chunks.flat_map(|chunk| chunk.bytes).collect();
            let text = writes.concat();
            let lines: Vec<_> = text.split_inclusive('\n').collect();
            prop_assert_eq!(String::from_utf8(read).unwrap(), lines[lines.len().saturating_sub(tail)..].concat());
        }
    }
}
