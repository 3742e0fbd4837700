//! The form in which a file holds pages of a guest's memory: a list of extents, each a run of pages after its offset and
//! length. An extent of length zero ends the list. Checkpoints have this format, so it is fixed.

use std::fs::File;
use std::io::{self, BufWriter, Write};

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const BUFFER_SIZE: usize = 1 << 20;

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

/// Calls `take` with the offset and the length of each extent in the file's next list. It must read or skip that many
/// bytes of the file.
pub fn read(file: &File, mut take: impl FnMut(u64, u64) -> io::Result<()>) -> io::Result<()> {
    loop {
        let header = Header::read_from_io(file)?;
        match header.length.get() {
            0 => return Ok(()),
            length => take(header.offset.get(), length)?,
        }
    }
}
