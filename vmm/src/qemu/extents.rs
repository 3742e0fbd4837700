//! The form in which a file holds pages of a guest's memory: a list of extents, each a run of pages after its offset and
//! length. An extent of length zero ends the list. Checkpoints have this format, so it is fixed.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// It is small enough to stay in the CPU's cache between a read and a write.
const BUFFER_SIZE: usize = 256 << 10;

#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct Header {
    offset: U64,
    length: U64,
}

/// Appends one list to a file.
pub struct Writer<'a>(BufWriter<&'a File>);

impl<'a> Writer<'a> {
    pub fn new(file: &'a File) -> Self {
        Self(BufWriter::with_capacity(BUFFER_SIZE, file))
    }

    /// Adds `pages`, which belong at `offset`.
    pub fn add(&mut self, offset: u64, pages: &[u8]) -> io::Result<()> {
        let header = Header {
            offset: offset.into(),
            length: (pages.len() as u64).into(),
        };
        self.0.write_all(header.as_bytes())?;
        self.0.write_all(pages)
    }

    /// Ends the list.
    pub fn finish(mut self) -> io::Result<()> {
        self.add(0, &[])?;
        self.0.flush()
    }
}

/// Calls `take` with the pages of the file's next list, a part at a time, each after its offset.
pub fn read(mut file: &File, mut take: impl FnMut(u64, &[u8]) -> io::Result<()>) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER_SIZE];
    loop {
        let header = Header::read_from_io(file)?;
        let (offset, length) = (header.offset.get(), header.length.get());
        if length == 0 {
            return Ok(());
        }
        for start in (0..length).step_by(BUFFER_SIZE) {
            let left = usize::try_from(length - start).unwrap_or(usize::MAX);
            let part = &mut buffer[..left.min(BUFFER_SIZE)];
            file.read_exact(part)?;
            take(offset.saturating_add(start), part)?;
        }
    }
}
