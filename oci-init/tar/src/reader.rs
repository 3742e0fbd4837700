//! Reads the entries of a tar from a stream, without seeking. The crate `tar-core` parses the headers.

use std::ffi::OsStr;
use std::io::{self, BufRead, Read, Seek, SeekFrom, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use tar_core::parse::{Limits, ParseEvent, ParsedEntry, Parser};
use tar_core::{EntryType, SparseEntry};

use crate::entry::{BLOCK_SIZE, Entry, padding};
use crate::paths::check_length;

/// Reads one entry after another. Through [`Read`] it gives the current entry's content as it is stored, which for a
/// sparse file is without the holes.
pub struct Reader<R> {
    source: R,
    parser: Parser,
    /// The number of bytes of the current entry's content that have not been read.
    unread: u64,
    /// The number of zeros between the current entry's content and the next header.
    padding: u64,
    /// Where in the file the current entry's stored bytes belong, if it is sparse.
    sparse_map: Option<Vec<SparseEntry>>,
}

fn invalid(cause: impl ToString) -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        format!("invalid tar: {}", cause.to_string()),
    )
}

impl Entry {
    fn from_parsed(parsed: &ParsedEntry) -> io::Result<Self> {
        let path = |bytes: &[u8]| {
            let path = PathBuf::from(OsStr::from_bytes(bytes));
            check_length(&path).map(|()| path)
        };
        let id = |id: u64| {
            u32::try_from(id).map_err(|_| invalid(format_args!("owner {id} is out of range")))
        };
        let kind = match parsed.entry_type {
            // Before ustar, a trailing slash was all that marked a directory.
            _ if parsed.is_file() && parsed.path.ends_with(b"/") => EntryType::Directory,
            EntryType::Continuous | EntryType::GnuSparse => EntryType::Regular,
            other => other,
        };
        let header_only = [
            EntryType::Directory,
            EntryType::Link,
            EntryType::Symlink,
            EntryType::Char,
            EntryType::Block,
            EntryType::Fifo,
        ];
        Ok(Self {
            kind,
            path: path(&parsed.path)?,
            link_target: path(parsed.link_target.as_deref().unwrap_or_default())?,
            mode: parsed.mode & 0o7777,
            owner: (id(parsed.uid)?, id(parsed.gid)?),
            modified: parsed.mtime.try_into().unwrap_or(0),
            device: (parsed.dev_major.unwrap_or(0), parsed.dev_minor.unwrap_or(0)),
            xattrs: parsed
                .xattrs
                .iter()
                .map(|(name, value)| (name.to_vec(), value.to_vec()))
                .collect(),
            size: if header_only.contains(&kind) {
                0
            } else {
                parsed.size
            },
        })
    }
}

impl<R: BufRead> Reader<R> {
    /// Starts reading `source`, which must be a tar that is not compressed.
    pub fn new(source: R) -> Self {
        let mut parser = Parser::new(Limits::default());
        parser.set_allow_empty_path(true);
        // Go's reader, which Docker uses, passes over empty and odd values.
        parser.set_ignore_pax_errors(true);
        Self {
            source,
            parser,
            unread: 0,
            padding: 0,
            sparse_map: None,
        }
    }

    /// Skips what is left of the current entry, and returns the next. At the end of the archive it reads `source` to
    /// its end too, since archives may be padded.
    pub fn next_entry(&mut self) -> io::Result<Option<Entry>> {
        self.copy_out(self.unread, &mut io::sink())?;
        self.pass_on(self.padding, &mut io::sink())?;
        let mut header = Vec::with_capacity(BLOCK_SIZE);
        loop {
            let (parsed, sparse) = match self.parser.parse(&header).map_err(invalid)? {
                ParseEvent::NeedData { min_bytes } => {
                    let wanted = min_bytes.saturating_sub(header.len()).max(1);
                    if self.pass_on(wanted as u64, &mut header)? == wanted as u64 {
                        continue;
                    }
                    // The end-of-archive blocks are optional.
                    if header.iter().all(|byte| *byte == 0) {
                        return Ok(None);
                    }
                    return Err(invalid("unexpected EOF"));
                }
                ParseEvent::GlobalExtensions { .. } => {
                    header.clear();
                    continue;
                }
                ParseEvent::End { .. } => {
                    return io::copy(&mut self.source, &mut io::sink()).map(|_| None);
                }
                ParseEvent::Entry { entry, .. } => (entry, None),
                ParseEvent::SparseEntry {
                    entry,
                    sparse_map,
                    real_size,
                    ..
                } => (entry, Some((sparse_map, real_size))),
            };
            let mut entry = Entry::from_parsed(&parsed)?;
            self.unread = entry.size;
            self.padding = padding(entry.size).len() as u64;
            self.sparse_map = None;
            if let Some((sparse_map, real_size)) = sparse {
                self.sparse_map = Some(sparse_map);
                entry.size = real_size;
            }
            return Ok(Some(entry));
        }
    }

    /// Appends the content of `entry`, which must be the current entry, to `file`. The holes of a sparse file stay
    /// holes.
    pub fn write_content(
        &mut self,
        entry: &Entry,
        file: &mut (impl Write + Seek),
    ) -> io::Result<()> {
        let Some(sparse_map) = self.sparse_map.take() else {
            return self.copy_out(self.unread, file);
        };
        let mut position = 0;
        let skip = |file: &mut dyn Seek, length: u64| {
            file.seek(SeekFrom::Current(length.try_into().map_err(invalid)?))
        };
        for SparseEntry { offset, length } in
            sparse_map.into_iter().filter(|piece| piece.length > 0)
        {
            let end = offset
                .checked_add(length)
                .filter(|end| position <= offset && *end <= entry.size);
            let end = end.ok_or_else(|| invalid("a sparse map is out of order"))?;
            skip(file, offset - position)?;
            self.copy_out(length, file)?;
            position = end;
        }
        if position < entry.size {
            skip(file, entry.size - position - 1)?;
            file.write_all(&[0])?;
        }
        Ok(())
    }

    /// Copies the next `length` bytes of the current entry's content to `sink`.
    fn copy_out(&mut self, length: u64, sink: &mut impl Write) -> io::Result<()> {
        self.unread = self
            .unread
            .checked_sub(length)
            .ok_or_else(|| invalid("a sparse map exceeds its data"))?;
        if self.pass_on(length, sink)? < length {
            return Err(invalid("unexpected EOF"));
        }
        Ok(())
    }

    /// Writes up to `length` bytes to `sink`, straight from the source's buffer, and returns how many there were.
    fn pass_on(&mut self, length: u64, sink: &mut impl Write) -> io::Result<u64> {
        let mut source = (&mut self.source).take(length);
        while let bytes @ [_, ..] = source.fill_buf()? {
            sink.write_all(bytes)?;
            let count = bytes.len();
            source.consume(count);
        }
        Ok(length - source.limit())
    }
}

impl<R: Read> Read for Reader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = (&mut self.source).take(self.unread).read(buffer)?;
        if count == 0 && self.unread > 0 && !buffer.is_empty() {
            return Err(invalid("unexpected EOF"));
        }
        self.unread -= count as u64;
        Ok(count)
    }
}
