//! Copies a sparse file, such as a container's disk for a checkpoint, without filling its holes.

use std::fs::File;
use std::io::{self, Read};

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

/// Copies the data of `source` into `target`, which must be all holes and of the same length. A file system that can
/// share blocks between files does so.
pub fn copy(source: &File, mut target: &File) -> io::Result<()> {
    let mut end = 0;
    loop {
        let start = match seek(source, SeekFrom::Data(end)) {
            // There is no more data after `end`.
            Err(Errno::NXIO) => return Ok(()),
            found => found?,
        };
        end = seek(source, SeekFrom::Hole(start))?;
        seek(source, SeekFrom::Start(start))?;
        seek(target, SeekFrom::Start(start))?;
        io::copy(&mut source.take(end - start), &mut target)?;
    }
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
