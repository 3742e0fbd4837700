//! Streams the entries of a tar.

use std::ffi::OsStr;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use tar_core::parse::{Limits, ParseEvent, ParsedEntry, Parser};
use tar_core::{EntryType, SparseEntry};

use crate::entry::{BLOCK, Entry, padding};
use crate::paths::check_length;

/// Reads one entry after another. As a reader itself, it gives the stored bytes of the latest.
pub struct Reader<R> {
    source: R,
    parser: Parser,
    /// What is left of the current entry's content.
    unread: u64,
    padding: u64,
    /// Where the current entry's stored bytes go, if it is sparse.
    pieces: Option<Vec<SparseEntry>>,
    buffer: Vec<u8>,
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

impl<R: Read> Reader<R> {
    /// `source` is a plain tar.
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
            pieces: None,
            buffer: vec![0; 64 << 10],
        }
    }

    /// The next entry. At the end the source is read dry, since archives may be padded.
    pub fn next_entry(&mut self) -> io::Result<Option<Entry>> {
        self.copy_out(self.unread, &mut io::sink())?;
        io::copy(&mut (&mut self.source).take(self.padding), &mut io::sink())?;
        let mut header = Vec::with_capacity(BLOCK);
        loop {
            let (parsed, sparse) = match self.parser.parse(&header).map_err(invalid)? {
                ParseEvent::NeedData { min_bytes } => {
                    let wanted = min_bytes.saturating_sub(header.len()).max(1);
                    let complete = (&mut self.source)
                        .take(wanted as u64)
                        .read_to_end(&mut header)?
                        == wanted;
                    match (complete, header.iter().all(|byte| *byte == 0)) {
                        (true, _) => continue,
                        // The end-of-archive blocks are optional.
                        (false, true) => return Ok(None),
                        (false, false) => return Err(invalid("unexpected EOF")),
                    }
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
            (self.unread, self.padding) = (entry.size, padding(entry.size).len() as u64);
            self.pieces = sparse.map(|(pieces, length)| {
                entry.size = length;
                pieces
            });
            return Ok(Some(entry));
        }
    }

    /// Appends the content of `entry`, which must be the latest, to `file`. Holes stay holes.
    pub fn write_content(
        &mut self,
        entry: &Entry,
        file: &mut (impl Write + Seek),
    ) -> io::Result<()> {
        let Some(pieces) = self.pieces.take() else {
            return self.copy_out(self.unread, file);
        };
        let mut position = 0;
        let skip = |file: &mut dyn Seek, length: u64| {
            file.seek(SeekFrom::Current(length.try_into().map_err(invalid)?))
        };
        for SparseEntry { offset, length } in pieces.into_iter().filter(|piece| piece.length > 0) {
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

    fn copy_out(&mut self, mut length: u64, sink: &mut impl Write) -> io::Result<()> {
        self.unread = self
            .unread
            .checked_sub(length)
            .ok_or_else(|| invalid("a sparse map exceeds its data"))?;
        while length > 0 {
            let count = (&mut self.source).take(length).read(&mut self.buffer)?;
            if count == 0 {
                return Err(invalid("unexpected EOF"));
            }
            sink.write_all(&self.buffer[..count])?;
            length -= count as u64;
        }
        Ok(())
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
