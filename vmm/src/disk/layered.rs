//! An image's disk: a stack of deltas, each holding the blocks that one layer wrote.
//!
//! A delta file is its data, a table of extents, and a footer. The footer names this build and the build below it,
//! because building the same layer twice gives different bytes, and a delta fits only the very one that it was made on.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rangemap::RangeMap;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{Disk, SIZE, range_within};

const MAGIC: [u8; 8] = *b"BLKHDLT2";
/// Bounds the memory that a hostile builder can make us use by scattering its writes.
const MAX_EXTENTS: usize = 1 << 20;

/// Names one build of one delta.
pub type BuildId = [u8; 16];

/// Where a delta stands in its stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lineage {
    /// This build.
    pub id: BuildId,
    /// The build that it was made on; zeros for the bottom one.
    pub parent: BuildId,
}

#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct Footer {
    id: BuildId,
    parent: BuildId,
    table_offset: U64,
    magic: [u8; 8],
    /// The CRC-32 of all of the file that comes before it.
    checksum: U32,
}

#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct Extent {
    disk_offset: U64,
    length: U64,
    file_offset: U64,
}

/// Where a range of the disk is kept. Neighbours that continue each other are equal, and so merge.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Place {
    file: usize,
    /// The offset in the file less the offset on the disk, wrapping.
    shift: u64,
}

pub struct LayeredDisk {
    files: Vec<File>,
    map: RangeMap<u64, Place>,
    top_id: BuildId,
    /// While the last file is being written: its length.
    open_length: Option<u64>,
}

fn damaged() -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        "a delta of the image's disk is damaged",
    )
}

/// The footer, and the number of extents before it.
fn read_footer(mut file: &File) -> io::Result<(Footer, usize)> {
    let offset = file
        .seek(SeekFrom::End(0))?
        .checked_sub(size_of::<Footer>() as u64)
        .ok_or_else(damaged)?;
    let mut footer = Footer::new_zeroed();
    file.read_exact_at(footer.as_mut_bytes(), offset)?;
    let table_length = offset
        .checked_sub(footer.table_offset.get())
        .and_then(|length| usize::try_from(length).ok());
    match table_length.map(|length| length / size_of::<Extent>()) {
        Some(count) if footer.magic == MAGIC && count <= MAX_EXTENTS => Ok((footer, count)),
        _ => Err(damaged()),
    }
}

/// Reads the lineage of a sealed delta.
pub fn lineage(file: &File) -> io::Result<Lineage> {
    read_footer(file).map(|(footer, _)| Lineage {
        id: footer.id,
        parent: footer.parent,
    })
}

/// Where a sealed delta has its checksum, and what that should be.
fn checksum(mut file: &File) -> io::Result<(u64, U32)> {
    let end = file.seek(SeekFrom::End(-4))?;
    file.rewind()?;
    let (mut covered, mut hasher) = (
        BufReader::with_capacity(256 << 10, file.take(end)),
        crc32fast::Hasher::new(),
    );
    while let chunk @ [_, ..] = covered.fill_buf()? {
        hasher.update(chunk);
        let count = chunk.len();
        covered.consume(count);
    }
    Ok((end, hasher.finalize().into()))
}

/// Reads a sealed delta through, and says whether it is as it was made.
pub fn is_intact(file: &File) -> bool {
    read_footer(file)
        .is_ok_and(|(footer, _)| checksum(file).is_ok_and(|(_, found)| found == footer.checksum))
}

/// The part of a request's buffer that belongs to `part`, which lies within `whole`.
fn span(whole: &Range<u64>, part: &Range<u64>) -> Range<usize> {
    let index = |offset: u64| usize::try_from(offset - whole.start).unwrap_or(usize::MAX);
    index(part.start)..index(part.end)
}

impl LayeredDisk {
    /// Stacks the sealed deltas, bottom first. Writes go to `open`, an empty file, or fail without one.
    pub fn new(sealed: Vec<File>, open: Option<File>) -> io::Result<Self> {
        let mut map = RangeMap::new();
        let mut top_id = BuildId::default();
        for (index, file) in sealed.iter().enumerate() {
            let (footer, count) = read_footer(file)?;
            if std::mem::replace(&mut top_id, footer.id) != footer.parent {
                return Err(io::Error::other(
                    "a delta of the image's disk was built on another parent",
                ));
            }
            let mut table =
                Extent::new_vec_zeroed(count).map_err(|_| io::ErrorKind::OutOfMemory)?;
            file.read_exact_at(table.as_mut_bytes(), footer.table_offset.get())?;
            for Extent {
                disk_offset,
                length,
                file_offset,
            } in table
            {
                let range = range_within(disk_offset.get(), length.get(), SIZE)
                    .ok()
                    .filter(|range| !range.is_empty());
                let shift = file_offset.get().wrapping_sub(disk_offset.get());
                map.insert(range.ok_or_else(damaged)?, Place { file: index, shift });
            }
        }
        let open_length = open.as_ref().map(|_| 0);
        Ok(Self {
            files: sealed.into_iter().chain(open).collect(),
            map,
            top_id,
            open_length,
        })
    }

    /// Splits `whole` into pieces that each have one place, or none.
    fn pieces(&self, whole: &Range<u64>) -> Vec<(Range<u64>, Option<Place>)> {
        let clip = |range: &Range<u64>| range.start.max(whole.start)..range.end.min(whole.end);
        let kept = self
            .map
            .overlapping(whole)
            .map(|(range, place)| (clip(range), Some(*place)));
        let mut pieces: Vec<_> = kept
            .chain(self.map.gaps(whole).map(|gap| (gap, None)))
            .collect();
        pieces.retain(|(range, _)| !range.is_empty());
        pieces.sort_by_key(|(range, _)| range.start);
        pieces
    }
}

impl Disk for LayeredDisk {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let whole = range_within(offset, buffer.len() as u64, SIZE)?;
        for (range, place) in self.pieces(&whole) {
            let part = &mut buffer[span(&whole, &range)];
            match place {
                Some(Place { file, shift }) => {
                    self.files[file].read_exact_at(part, range.start.wrapping_add(shift))?
                }
                None => part.fill(0),
            }
        }
        Ok(())
    }

    fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<()> {
        let mut length = self.open_length.ok_or(io::ErrorKind::ReadOnlyFilesystem)?;
        let (top, whole) = (
            self.files.len() - 1,
            range_within(offset, data.len() as u64, SIZE)?,
        );
        for (range, place) in self.pieces(&whole) {
            let part = &data[span(&whole, &range)];
            if let Some(Place { shift, .. }) = place.filter(|place| place.file == top) {
                self.files[top].write_all_at(part, range.start.wrapping_add(shift))?;
            } else if self.map.len() < MAX_EXTENTS {
                self.files[top].write_all_at(part, length)?;
                self.map.insert(
                    range.clone(),
                    Place {
                        file: top,
                        shift: length.wrapping_sub(range.start),
                    },
                );
                length += part.len() as u64;
                self.open_length = Some(length);
            } else {
                return Err(io::Error::other("the image's disk is too fragmented"));
            }
        }
        Ok(())
    }

    /// An unsealed delta is thrown away after a crash, so only sealing needs to reach the disk.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn discard(&mut self, _offset: u64, _length: u64) -> io::Result<()> {
        Ok(())
    }

    fn seal(&mut self) -> io::Result<()> {
        let table_offset = self
            .open_length
            .take()
            .ok_or(io::ErrorKind::ReadOnlyFilesystem)?;
        let top = self.files.len() - 1;
        let mut tail = Vec::new();
        for (range, place) in self.map.iter().filter(|(_, place)| place.file == top) {
            let extent = Extent {
                disk_offset: range.start.into(),
                length: (range.end - range.start).into(),
                file_offset: range.start.wrapping_add(place.shift).into(),
            };
            tail.extend(extent.as_bytes());
        }
        let mut id = BuildId::default();
        rustix::rand::getrandom(&mut id, rustix::rand::GetRandomFlags::empty())?;
        tail.extend(
            Footer {
                id,
                parent: self.top_id,
                table_offset: table_offset.into(),
                magic: MAGIC,
                checksum: U32::ZERO,
            }
            .as_bytes(),
        );
        self.files[top].write_all_at(&tail, table_offset)?;
        let (place, checksum) = checksum(&self.files[top])?;
        self.files[top].write_all_at(checksum.as_bytes(), place)?;
        self.files[top].sync_data()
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

    fn build(below: &[File], writes: &[(u16, Vec<u8>)]) -> File {
        let file = tempfile::tempfile().unwrap();
        let mut disk = LayeredDisk::new(copies(below), Some(file.try_clone().unwrap())).unwrap();
        writes
            .iter()
            .for_each(|(offset, data)| disk.write((*offset).into(), data).unwrap());
        disk.seal().unwrap();
        assert!(disk.write(0, b"late").is_err());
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
            let (mut model, mut stack) = (vec![0; 380], Vec::new());
            for writes in &layers {
                stack.push(build(&stack, writes));
                for (offset, data) in writes {
                    model[usize::from(*offset)..][..data.len()].copy_from_slice(data);
                }
            }
            let mut seen = vec![0xff; 380 - from];
            LayeredDisk::new(stack, None).unwrap().read(from as u64, &mut seen).unwrap();
            prop_assert_eq!(&seen[..], &model[from..]);
        }
    }
}
