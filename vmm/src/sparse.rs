//! Copies sparse files, such as a container's disk or a guest's memory, without filling their holes.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

/// The size of a page, on the host and in the guest.
pub(crate) const PAGE_SIZE: usize = 4096;

/// Returns the ranges of `file` that are not holes, in order. It moves the file's offset.
pub(crate) fn data_ranges(file: &File) -> impl Iterator<Item = io::Result<Range<u64>>> {
    data_ranges_from(file, 0)
}

/// Does as [`data_ranges`], for what lies from `offset` on.
pub(crate) fn data_ranges_from(
    file: &File,
    offset: u64,
) -> impl Iterator<Item = io::Result<Range<u64>>> {
    let mut end = offset;
    let mut next = move || {
        let start = match seek(file, SeekFrom::Data(end)) {
            // There is no more data after `end`.
            Err(Errno::NXIO) => return Ok(None),
            found => found?,
        };
        end = seek(file, SeekFrom::Hole(start))?;
        Ok(Some(start..end))
    };
    std::iter::from_fn(move || next().transpose())
}

/// Returns each run of pages in `bytes` that are not all zeros, after its offset.
pub(crate) fn nonzero_pages(bytes: &[u8]) -> impl Iterator<Item = (u64, &[u8])> {
    let is_zero = |page: &[u8; PAGE_SIZE]| *page == [0; PAGE_SIZE];
    let mut end = 0;
    let (pages, _) = bytes.as_chunks();
    pages
        .chunk_by(move |one, next| is_zero(one) == is_zero(next))
        .filter_map(move |run| {
            let start = end;
            end += size_of_val(run) as u64;
            (!is_zero(&run[0])).then_some((start, run.as_flattened()))
        })
}

/// Copies the data of `source` into `target`, which must be all holes and of the same length. A file system that can
/// share blocks between files does so.
pub fn copy(source: &File, target: &File) -> io::Result<()> {
    data_ranges(source).try_for_each(|range| copy_range(source, target, range?))
}

/// Copies one range of `source` to the same place in `target`.
pub(crate) fn copy_range(source: &File, mut target: &File, range: Range<u64>) -> io::Result<()> {
    seek(source, SeekFrom::Start(range.start))?;
    seek(target, SeekFrom::Start(range.start))?;
    io::copy(&mut source.take(range.end - range.start), &mut target).map(drop)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{FileExt, MetadataExt};

    use super::*;

    #[test]
    fn data_keeps_its_place_and_holes_take_no_room() {
        let [source, target] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        let places = [0, 5 << 20, (1 << 30) - 4];
        for place in places {
            source.write_all_at(b"data", place).unwrap();
        }
        target.set_len(1 << 30).unwrap();
        copy(&source, &target).unwrap();
        for place in places {
            let mut found = [0; 4];
            target.read_exact_at(&mut found, place).unwrap();
            assert_eq!(&found, b"data");
        }
        assert!(target.metadata().unwrap().blocks() * 512 < 16 << 20);
    }
}
