//! A file of records with a bounded size. Records are appended for ever and the oldest are punched out, so the writer
//! needs only one descriptor and a reader's offset never goes stale.
//!
//! A header holds the offsets of the first record and of the end. A record is its length, its bytes, and the
//! complement of its length, so that it can be read from either side and zeros are never taken for one.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const MAGIC: u64 = u64::from_le_bytes(*b"BLKHRNG1");
/// The offset at which a new file's records start. The header has a block to itself, which is never punched out.
const FIRST_RECORD: u64 = 4096;
/// The most bytes that one record holds.
const MAX_RECORD: u32 = 1 << 20;
/// The size of a record's length, and of the complement that ends it.
const LENGTH_SIZE: u64 = 4;
/// The bytes that a record takes beyond its content.
const OVERHEAD: u64 = 2 * LENGTH_SIZE;
/// No valid offset is this large, so sums of offsets and lengths cannot overflow.
const MAX_OFFSET: u64 = 1 << 62;
/// How often a header is read before it counts as damaged, and not as caught in the middle of a write.
const HEADER_READ_ATTEMPTS: usize = 8;

/// The start of the file.
#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct Header {
    magic: U64,
    /// The offset of the oldest record.
    first: U64,
    /// The offset after the newest record.
    end: U64,
    /// A checksum of both offsets, which shows a read that overlapped a write.
    checksum: U64,
}

impl Header {
    fn new(bounds: &Range<u64>) -> Self {
        Self {
            magic: MAGIC.into(),
            first: bounds.start.into(),
            end: bounds.end.into(),
            checksum: checksum(bounds).into(),
        }
    }

    /// Returns the offsets, if the header is valid.
    fn bounds(&self) -> Option<Range<u64>> {
        let bounds = self.first.get()..self.end.get();
        let is_valid = self.magic == MAGIC
            && self.checksum == checksum(&bounds)
            && bounds.start <= bounds.end
            && bounds.end < MAX_OFFSET;
        is_valid.then_some(bounds)
    }
}

fn checksum(bounds: &Range<u64>) -> u64 {
    bounds.start ^ bounds.end.rotate_left(32)
}

/// One record, and its place in the file.
pub struct Record {
    /// The record's content.
    pub bytes: Vec<u8>,
    /// The offset of the record's length.
    pub start: u64,
    /// The offset of the next record.
    pub end: u64,
}

/// Reads such a file, even while it is being written. A damaged record is never returned.
pub struct Ring(pub File);

impl Ring {
    /// Returns the offsets between which the records are now. A new file has none.
    pub fn bounds(&self) -> io::Result<Range<u64>> {
        for _ in 0..HEADER_READ_ATTEMPTS {
            let mut header = Header::new_zeroed();
            self.0.read_at(header.as_mut_bytes(), 0)?;
            if header.magic == 0 {
                return Ok(FIRST_RECORD..FIRST_RECORD);
            }
            if let Some(bounds) = header.bounds() {
                return Ok(bounds);
            }
        }
        Err(io::Error::new(
            io::ErrorKind::InvalidData,
            "the file's header is damaged",
        ))
    }

    fn u32_at(&self, offset: u64) -> Option<u32> {
        let mut bytes = [0; 4];
        self.0.read_exact_at(&mut bytes, offset).ok()?;
        Some(u32::from_le_bytes(bytes))
    }

    /// Returns the record that starts at `start`.
    fn record_at(&self, start: u64) -> Option<Record> {
        let length = self.u32_at(start).filter(|length| *length <= MAX_RECORD)?;
        let mut bytes = vec![0; length as usize + size_of::<u32>()];
        self.0.read_exact_at(&mut bytes, start + LENGTH_SIZE).ok()?;
        let trailer = bytes.split_off(length as usize);
        if trailer != (!length).to_le_bytes() {
            return None;
        }
        let end = start + u64::from(length) + OVERHEAD;
        Some(Record { bytes, start, end })
    }

    /// Returns the record that ends at `end`.
    pub fn record_before(&self, end: u64) -> Option<Record> {
        let length = !self.u32_at(end.checked_sub(LENGTH_SIZE)?)?;
        let start = end.checked_sub(u64::from(length) + OVERHEAD)?;
        self.record_at(start).filter(|record| record.end == end)
    }

    /// Returns the content of the record at `position`, or of the oldest if that one is gone, and moves `position` past
    /// it. It returns no record from `end` on.
    pub fn next(&self, position: &mut u64, end: u64) -> io::Result<Option<Vec<u8>>> {
        while *position < end {
            let record = self.record_at(*position);
            // The bounds are read afterwards, because the writer may have punched the record out during the read.
            let first = self.bounds()?.start;
            if *position < first {
                *position = first;
                continue;
            }
            let Some(record) = record else {
                break;
            };
            *position = record.end;
            return Ok(Some(record.bytes));
        }
        Ok(None)
    }
}

/// The one writer of such a file.
pub struct RingWriter {
    ring: Ring,
    bounds: Range<u64>,
    limit: u64,
}

impl RingWriter {
    /// Appends to `file`, keeping at most `limit` bytes but always the latest record.
    pub fn new(file: File, limit: u64) -> io::Result<Self> {
        let ring = Ring(file);
        let mut bounds = ring.bounds()?;
        // A host that lost power may have kept the header but not the last records.
        if ring.record_before(bounds.end).is_none() {
            bounds.end = bounds.start;
            while let Some(record) = ring.record_at(bounds.end) {
                bounds.end = record.end;
            }
        }
        Ok(Self {
            ring,
            bounds,
            limit,
        })
    }

    /// Has the disk set aside room for the header and for this much more. Only a lack of room is an error, because
    /// some file systems cannot set room aside at all.
    pub fn reserve(&self, bytes: u64) -> io::Result<()> {
        let allocate =
            |offset, length| fallocate(&self.ring.0, FallocateFlags::KEEP_SIZE, offset, length);
        match allocate(0, FIRST_RECORD).and_then(|()| allocate(self.bounds.end, bytes)) {
            Err(error @ (Errno::NOSPC | Errno::DQUOT)) => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// Appends one record that holds `parts`, one after the other, and drops the oldest records if need be.
    pub fn append(&mut self, parts: &[&[u8]]) -> io::Result<()> {
        let content = parts.concat();
        let Ok(length @ ..=MAX_RECORD) = u32::try_from(content.len()) else {
            return Err(io::Error::other("the record is too long"));
        };
        let record = [
            &length.to_le_bytes()[..],
            &content,
            &(!length).to_le_bytes(),
        ]
        .concat();
        self.ring.0.write_all_at(&record, self.bounds.end)?;

        let old_first = self.bounds.start;
        let end = self.bounds.end + record.len() as u64;
        let first = self.first_to_keep(end);
        self.bounds = first..end;
        let header = Header::new(&self.bounds);
        self.ring.0.write_all_at(header.as_bytes(), 0)?;
        if first > old_first {
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            fallocate(&self.ring.0, hole, FIRST_RECORD, first - FIRST_RECORD)?;
        }
        Ok(())
    }

    /// Returns the offset of the oldest record that stays, once a record has been added that ends at `new_end`.
    fn first_to_keep(&self, new_end: u64) -> u64 {
        let mut first = self.bounds.start;
        if new_end - first <= self.limit {
            return first;
        }
        // An eighth of the limit goes at once, so that holes are punched seldom.
        let target = self.limit - self.limit / 8;
        let newest = self.bounds.end;
        while first < newest && new_end - first > target {
            first = match self.ring.u32_at(first) {
                Some(length) => newest.min(first + u64::from(length) + OVERHEAD),
                None => newest,
            };
        }
        first
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn open(file: &File, limit: u64) -> RingWriter {
        RingWriter::new(file.try_clone().unwrap(), limit).unwrap()
    }

    fn read_all(file: &File) -> io::Result<Vec<Vec<u8>>> {
        let ring = Ring(file.try_clone()?);
        let mut position = 0;
        let end = ring.bounds()?.end;
        std::iter::from_fn(|| ring.next(&mut position, end).transpose()).collect()
    }

    #[test]
    fn the_disk_in_use_stays_near_the_limit() {
        let file = tempfile::tempfile().unwrap();
        let mut writer = open(&file, 64 << 10);
        (0..2000).for_each(|_| writer.append(&[&[7; 1000]]).unwrap());
        assert!(file.metadata().unwrap().blocks() * 512 <= 80 << 10);
    }

    #[test]
    fn writing_goes_on_after_a_lost_tail() {
        let file = tempfile::tempfile().unwrap();
        let mut writer = open(&file, 1 << 20);
        [b"kept", b"lost"]
            .iter()
            .for_each(|record| writer.append(&[*record]).unwrap());
        file.set_len(file.metadata().unwrap().len() - 3).unwrap();
        open(&file, 1 << 20).append(&[b"new"]).unwrap();
        assert_eq!(read_all(&file).unwrap(), [&b"kept"[..], b"new"]);
    }

    proptest! {
        #![proptest_config(crate::seeded(100))]

        #[test]
        fn the_newest_records_are_kept(
            records in vec(vec(any::<u8>(), 0..200), 1..40),
            limit in 1..3000_u64,
        ) {
            let file = tempfile::tempfile().unwrap();
            records.iter().for_each(|record| open(&file, limit).append(&[record]).unwrap());
            let kept = read_all(&file).unwrap();
            prop_assert!(!kept.is_empty() && records.ends_with(&kept));
            prop_assert!(kept.len() == 1 || kept.concat().len() as u64 <= limit);
        }

        #[test]
        fn damage_never_adds_a_record(
            position in prop_oneof![0..32_u64, 4096..4200_u64],
            junk in vec(any::<u8>(), 1..9),
        ) {
            let file = tempfile::tempfile().unwrap();
            (0..5).for_each(|_| open(&file, 1 << 20).append(&[b"a record"]).unwrap());
            file.write_all_at(&junk, position).unwrap();
            prop_assert!(read_all(&file).map_or(0, |records| records.len()) <= 5);
        }
    }
}
