//! An image's disk: a stack of deltas, each holding the blocks that one layer wrote.
//!
//! A delta file has three parts: the data, a table of [`Extent`]s, and a [`Footer`]. Data roots store these files, so
//! the format is fixed. The footer names this build and the build below it, because building the same layer twice gives
//! different bytes, and a delta fits only the very build that it was made on.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;

use rangemap::RangeMap;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{Buffers, Disk, SIZE, WRITEBACK_STEP, Wait, range_within, start_writeback};
use crate::lock;

const MAGIC: [u8; 8] = *b"BLKHDLT2";
/// The most extents in a disk. It bounds the memory that a hostile builder can make us use by scattering its writes.
const MAX_EXTENTS: usize = 1 << 20;

/// A random id that is given to a delta when it is sealed.
pub type BuildId = [u8; 16];

/// The ids that say which deltas may be stacked on each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lineage {
    /// The id of this delta.
    pub id: BuildId,
    /// The id of the delta that this one was built on, or zeros at the bottom of a stack.
    pub parent: BuildId,
}

/// The last bytes of a sealed delta.
#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct Footer {
    id: BuildId,
    parent: BuildId,
    /// Where the data ends and the table of extents begins.
    table_offset: U64,
    magic: [u8; 8],
    /// The CRC-32 of all of the file that comes before it.
    checksum: U32,
}

/// An entry of a delta's table: a range of the disk, and where the file has its bytes.
#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct Extent {
    disk_offset: U64,
    length: U64,
    file_offset: U64,
}

/// Where a range of the disk is stored. Adjacent ranges that are also adjacent in one file have equal locations, so the
/// map merges them.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Location {
    /// An index into [`LayeredDisk::files`].
    file: usize,
    /// The offset in the file minus the offset on the disk, with wrapping.
    shift: u64,
}

/// A disk made of sealed deltas and at most one open delta, which takes all writes.
pub struct LayeredDisk {
    /// The deltas, bottom first. An open one is the last.
    files: Vec<File>,
    /// The id of the topmost sealed delta, which is the parent of the open one.
    top_id: BuildId,
    /// It is not locked while data is read or written.
    index: Mutex<Index>,
}

struct Index {
    /// The topmost location of each range of the disk that was ever written. The rest reads as zeros.
    map: RangeMap<u64, Location>,
    /// The length of the open delta, or `None` if the disk is read-only.
    open_length: Option<u64>,
}

fn damaged() -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        "a delta of the image's disk is damaged",
    )
}

/// Reads and checks a sealed delta's footer, and returns it with the number of extents before it.
fn read_footer(mut file: &File) -> io::Result<(Footer, usize)> {
    let file_length = file.seek(SeekFrom::End(0))?;
    let footer_offset = file_length
        .checked_sub(size_of::<Footer>() as u64)
        .ok_or_else(damaged)?;
    let mut footer = Footer::new_zeroed();
    file.read_exact_at(footer.as_mut_bytes(), footer_offset)?;
    let table_length = footer_offset
        .checked_sub(footer.table_offset.get())
        .ok_or_else(damaged)?;
    let count = usize::try_from(table_length).map_err(|_| damaged())? / size_of::<Extent>();
    if footer.magic != MAGIC || count > MAX_EXTENTS {
        return Err(damaged());
    }
    Ok((footer, count))
}

/// Reads the lineage of a sealed delta.
pub fn lineage(file: &File) -> io::Result<Lineage> {
    read_footer(file).map(|(footer, _)| Lineage {
        id: footer.id,
        parent: footer.parent,
    })
}

/// Computes the CRC-32 of the first `length` bytes of `file`.
fn checksum(mut file: &File, length: u64) -> io::Result<U32> {
    file.rewind()?;
    let mut reader = BufReader::with_capacity(256 << 10, file.take(length));
    let mut hasher = crc32fast::Hasher::new();
    while let chunk @ [_, ..] = reader.fill_buf()? {
        hasher.update(chunk);
        let count = chunk.len();
        reader.consume(count);
    }
    Ok(hasher.finalize().into())
}

/// Returns the offset of a sealed delta's checksum, which is the last field of the file.
fn checksum_offset(mut file: &File) -> io::Result<u64> {
    const CHECKSUM_SIZE: i64 = 4;
    file.seek(SeekFrom::End(-CHECKSUM_SIZE))
}

/// Reads the whole of a sealed delta, and returns whether it matches its checksum. An unreadable one does not.
pub fn is_intact(file: &File) -> bool {
    let verify = || -> io::Result<bool> {
        let (footer, _) = read_footer(file)?;
        Ok(checksum(file, checksum_offset(file)?)? == footer.checksum)
    };
    verify().unwrap_or_else(|error| {
        tracing::warn!(%error, "could not verify a delta of an image's disk");
        false
    })
}

/// Returns the indices of `part` in a buffer that holds the disk's range `whole`. `part` must lie within `whole`.
fn buffer_range(whole: &Range<u64>, part: &Range<u64>) -> Range<usize> {
    let index = |offset: u64| usize::try_from(offset - whole.start).unwrap_or(usize::MAX);
    index(part.start)..index(part.end)
}

impl LayeredDisk {
    /// Stacks the `sealed` deltas, which come bottom first. Writes go to `open`, an empty file, and fail without one.
    pub fn new(sealed: Vec<File>, open: Option<File>) -> io::Result<Self> {
        let mut map = RangeMap::new();
        let mut top_id = BuildId::default();
        for (index, file) in sealed.iter().enumerate() {
            let (footer, count) = read_footer(file)?;
            if footer.parent != top_id {
                return Err(io::Error::other(
                    "a delta of the image's disk was built on another parent",
                ));
            }
            top_id = footer.id;
            let mut table =
                Extent::new_vec_zeroed(count).map_err(|_| io::ErrorKind::OutOfMemory)?;
            file.read_exact_at(table.as_mut_bytes(), footer.table_offset.get())?;
            for extent in table {
                let range = match range_within(extent.disk_offset.get(), extent.length.get(), SIZE)
                {
                    Ok(range) if !range.is_empty() => range,
                    _ => return Err(damaged()),
                };
                let shift = extent.file_offset.get().wrapping_sub(range.start);
                map.insert(range, Location { file: index, shift });
            }
        }
        let open_length = open.as_ref().map(|_| 0);
        Ok(Self {
            files: sealed.into_iter().chain(open).collect(),
            top_id,
            index: Mutex::new(Index { map, open_length }),
        })
    }
}

impl Index {
    /// Returns where the open delta, which is the file `top`, has each piece of `whole`. A piece that it does not have
    /// yet gets room at its end.
    fn allocate(&mut self, whole: &Range<u64>, top: usize) -> io::Result<Vec<(Range<u64>, u64)>> {
        let mut length = self.open_length.ok_or(io::ErrorKind::ReadOnlyFilesystem)?;
        let mut places = Vec::new();
        for (range, location) in self.pieces(whole) {
            if let Some(Location { shift, .. }) = location.filter(|location| location.file == top) {
                places.push((range.clone(), range.start.wrapping_add(shift)));
            } else if self.map.len() < MAX_EXTENTS {
                let shift = length.wrapping_sub(range.start);
                self.map
                    .insert(range.clone(), Location { file: top, shift });
                places.push((range.clone(), length));
                length += range.end - range.start;
                self.open_length = Some(length);
            } else {
                return Err(io::Error::other("the image's disk is too fragmented"));
            }
        }
        Ok(places)
    }

    /// Splits `whole` into ascending pieces that each have one location, or none if they were never written.
    fn pieces(&self, whole: &Range<u64>) -> Vec<(Range<u64>, Option<Location>)> {
        let clip = |range: &Range<u64>| range.start.max(whole.start)..range.end.min(whole.end);
        let stored = self
            .map
            .overlapping(whole)
            .map(|(range, location)| (clip(range), Some(*location)));
        let mut pieces: Vec<_> = stored
            .chain(self.map.gaps(whole).map(|gap| (gap, None)))
            .collect();
        pieces.retain(|(range, _)| !range.is_empty());
        pieces.sort_by_key(|(range, _)| range.start);
        pieces
    }
}

/// A flush does nothing: an unsealed delta is thrown away after a crash, so only sealing needs to sync.
impl Disk for LayeredDisk {
    fn read(&self, offset: u64, buffers: &Buffers, wait: Wait) -> io::Result<()> {
        let whole = range_within(offset, buffers.len() as u64, SIZE)?;
        let pieces = lock(&self.index).pieces(&whole);
        for (range, location) in pieces {
            let part = buffers.part(buffer_range(&whole, &range));
            match location {
                Some(Location { file, shift }) => {
                    part.read_from(&self.files[file], range.start.wrapping_add(shift), wait)?
                }
                None => part.fill_with_zeros(),
            }
        }
        Ok(())
    }

    fn write(&self, offset: u64, buffers: &Buffers) -> io::Result<()> {
        let top = self.files.len().saturating_sub(1);
        let whole = range_within(offset, buffers.len() as u64, SIZE)?;
        let places = lock(&self.index).allocate(&whole, top)?;
        for (range, file_offset) in places {
            let part = buffers.part(buffer_range(&whole, &range));
            part.write_to(&self.files[top], file_offset)?;
            if file_offset % WRITEBACK_STEP + part.len() as u64 >= WRITEBACK_STEP {
                start_writeback(&self.files[top]);
            }
        }
        Ok(())
    }

    fn seal(&self) -> io::Result<()> {
        let mut index = lock(&self.index);
        let table_offset = index
            .open_length
            .take()
            .ok_or(io::ErrorKind::ReadOnlyFilesystem)?;
        let top = self.files.len() - 1;
        let mut tail = Vec::new();
        for (range, location) in index
            .map
            .iter()
            .filter(|(_, location)| location.file == top)
        {
            let extent = Extent {
                disk_offset: range.start.into(),
                length: (range.end - range.start).into(),
                file_offset: range.start.wrapping_add(location.shift).into(),
            };
            tail.extend(extent.as_bytes());
        }
        let mut id = BuildId::default();
        rustix::rand::getrandom(&mut id, rustix::rand::GetRandomFlags::empty())?;
        let footer = Footer {
            id,
            parent: self.top_id,
            table_offset: table_offset.into(),
            magic: MAGIC,
            checksum: U32::ZERO,
        };
        tail.extend(footer.as_bytes());

        let file = &self.files[top];
        file.write_all_at(&tail, table_offset)?;
        let offset = checksum_offset(file)?;
        file.write_all_at(checksum(file, offset)?.as_bytes(), offset)?;
        file.sync_data()
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn copies(files: &[File]) -> Vec<File> {
        files.iter().map(|file| file.try_clone().unwrap()).collect()
    }

    /// Returns a sealed delta on top of `below` that holds `writes`, each an offset and its data.
    fn build(below: &[File], writes: &[(u16, Vec<u8>)]) -> File {
        let file = tempfile::tempfile().unwrap();
        let disk = LayeredDisk::new(copies(below), Some(file.try_clone().unwrap())).unwrap();
        let write =
            |offset: u16, data: &[u8]| disk.write(offset.into(), &(&mut data.to_vec()[..]).into());
        for (offset, data) in writes {
            write(*offset, data).unwrap();
        }
        disk.seal().unwrap();
        assert!(write(0, b"late").is_err());
        file
    }

    #[test]
    fn a_delta_does_not_fit_a_rebuilt_parent() {
        let child = build(&[build(&[], &[])], &[]);
        let error = LayeredDisk::new(vec![build(&[], &[]), child], None)
            .err()
            .unwrap();
        assert!(error.to_string().contains("another parent"));
    }

    #[test]
    fn a_truncated_delta_has_no_lineage() {
        let delta = build(&[], &[(0, vec![1; 100])]);
        delta.set_len(120).unwrap();
        assert!(lineage(&delta).is_err());
    }

    #[test]
    fn a_change_to_any_byte_of_a_delta_is_found() {
        let delta = build(&[], &[(0, vec![1; 100])]);
        for offset in 0..delta.metadata().unwrap().len() {
            let mut byte = [0];
            assert!(is_intact(&delta));
            delta.read_exact_at(&mut byte, offset).unwrap();
            delta.write_all_at(&[!byte[0]], offset).unwrap();
            assert!(!is_intact(&delta), "{offset}");
            delta.write_all_at(&byte, offset).unwrap();
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(60))]

        #[test]
        fn a_stack_reads_like_one_array(
            layers in vec(vec((0..300_u16, vec(any::<u8>(), 0..80)), 0..10), 1..4),
            from in 0..380_usize,
        ) {
            let mut model = vec![0; 380];
            let mut stack = Vec::new();
            for writes in &layers {
                stack.push(build(&stack, writes));
                for (offset, data) in writes {
                    model[usize::from(*offset)..][..data.len()].copy_from_slice(data);
                }
            }
            let mut seen = vec![0xff; 380 - from];
            let (first, second) = seen.split_at_mut((380 - from) / 3);
            let buffers = Buffers(vec![first.into(), second.into()]);
            LayeredDisk::new(stack, None).unwrap().read(from as u64, &buffers, Wait::Allowed).unwrap();
            prop_assert_eq!(&seen[..], &model[from..]);
        }
    }
}
