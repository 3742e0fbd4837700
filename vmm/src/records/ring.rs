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
const FIRST_RECORD: u64 = 4096;
const MAX_RECORD: u32 = 1 << 20;
const OVERHEAD: u64 = 8;

#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct Header {
    magic: U64,
    first: U64,
    end: U64,
    /// Shows a read that overlapped a write.
    check: U64,
}

pub struct Ring(pub File);

impl Ring {
    /// Where the records are now. A new file has none.
    pub fn bounds(&self) -> io::Result<Range<u64>> {
        for _ in 0..8 {
            let mut header = Header::new_zeroed();
            self.0.read_at(header.as_mut_bytes(), 0)?;
            if header.magic == 0 {
                return Ok(FIRST_RECORD..FIRST_RECORD);
            }
            let (first, end) = (header.first.get(), header.end.get());
            if header.magic == MAGIC
                && header.check == first ^ end.rotate_left(32)
                && first <= end
                && end < 1 << 62
            {
                return Ok(first..end);
            }
        }
        Err(io::Error::new(
            io::ErrorKind::InvalidData,
            "the file's header is damaged",
        ))
    }

    fn word(&self, offset: u64) -> Option<u32> {
        let mut bytes = [0; 4];
        self.0
            .read_exact_at(&mut bytes, offset)
            .ok()
            .map(|()| u32::from_le_bytes(bytes))
    }

    /// The record at `offset`, and the offset after it.
    pub fn record_at(&self, offset: u64) -> Option<(Vec<u8>, u64)> {
        let length = self.word(offset).filter(|length| *length <= MAX_RECORD)?;
        let mut bytes = vec![0; length as usize + 4];
        self.0.read_exact_at(&mut bytes, offset + 4).ok()?;
        let trailer = bytes.split_off(length as usize);
        (trailer == (!length).to_le_bytes())
            .then_some((bytes, offset + u64::from(length) + OVERHEAD))
    }

    /// The record that ends at `offset`, and where it starts.
    pub fn record_before(&self, offset: u64) -> Option<(Vec<u8>, u64)> {
        let start =
            offset.checked_sub(u64::from(!self.word(offset.checked_sub(4)?)?) + OVERHEAD)?;
        self.record_at(start)
            .filter(|(_, end)| *end == offset)
            .map(|(bytes, _)| (bytes, start))
    }

    /// The record at `position`, or the oldest if that one is gone. Moves `position` past it.
    pub fn next(&self, position: &mut u64, end: u64) -> io::Result<Option<Vec<u8>>> {
        while *position < end {
            let record = self.record_at(*position);
            // Looked at afterwards, because the writer may have punched the record out while we read it.
            let first = self.bounds()?.start;
            if *position >= first {
                return Ok(record.map(|(bytes, after)| {
                    *position = after;
                    bytes
                }));
            }
            *position = first;
        }
        Ok(None)
    }
}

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
        // A host that lost power may have kept the header but not the records.
        if ring.record_before(bounds.end).is_none() {
            let ends = std::iter::successors(Some(bounds.start), |offset| {
                Some(ring.record_at(*offset)?.1)
            });
            bounds.end = ends.last().unwrap_or(bounds.start);
        }
        Ok(Self {
            ring,
            bounds,
            limit,
        })
    }

    /// Has the disk set aside room for this much more. Only a lack of room is an error.
    pub fn reserve(&self, bytes: u64) -> io::Result<()> {
        let mut ranges = [(0, FIRST_RECORD), (self.bounds.end, bytes)].into_iter();
        match ranges.try_for_each(|(offset, length)| {
            fallocate(&self.ring.0, FallocateFlags::KEEP_SIZE, offset, length)
        }) {
            Err(error @ (Errno::NOSPC | Errno::DQUOT)) => Err(error.into()),
            _ => Ok(()),
        }
    }

    pub fn append(&mut self, parts: &[&[u8]]) -> io::Result<()> {
        let content = parts.concat();
        let length = u32::try_from(content.len())
            .ok()
            .filter(|length| *length <= MAX_RECORD);
        let length = length.ok_or_else(|| io::Error::other("the record is too long"))?;
        let record = [
            &length.to_le_bytes()[..],
            &content,
            &(!length).to_le_bytes(),
        ]
        .concat();
        let Range {
            start: old_first,
            end: latest,
        } = self.bounds;
        self.ring.0.write_all_at(&record, latest)?;

        let (mut first, end) = (old_first, latest + record.len() as u64);
        if end - first > self.limit {
            // An eighth goes at once, so that holes are punched seldom.
            while first < latest && end - first > self.limit - self.limit / 8 {
                first = self.ring.word(first).map_or(latest, |length| {
                    latest.min(first + u64::from(length) + OVERHEAD)
                });
            }
        }
        self.bounds = first..end;
        let check = (first ^ end.rotate_left(32)).into();
        self.ring.0.write_all_at(
            Header {
                magic: MAGIC.into(),
                first: first.into(),
                end: end.into(),
                check,
            }
            .as_bytes(),
            0,
        )?;
        if first > old_first {
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            fallocate(&self.ring.0, hole, FIRST_RECORD, first - FIRST_RECORD)?;
        }
        Ok(())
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
        let (ring, mut position) = (Ring(file.try_clone()?), 0);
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
