//! Streams the entries of a tar.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use tar_core::parse::{Limits, ParseEvent, ParsedEntry, Parser};
use tar_core::{EntryType, SparseEntry};

const BLOCK: usize = 512;

pub struct Entry {
    pub kind: EntryType,
    pub path: PathBuf,
    pub link_target: PathBuf,
    pub mode: u32,
    pub owner: (u32, u32),
    pub modified: i64,
    pub device: (u32, u32),
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
    /// For a sparse file: where the stored bytes go, and the full length.
    sparse: Option<(Vec<SparseEntry>, u64)>,
}

pub struct Reader<R> {
    source: R,
    parser: Parser,
    /// What is left of the current entry's content.
    unread: u64,
    padding: u64,
    buffer: Vec<u8>,
}

fn invalid(cause: impl ToString) -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        format!("invalid tar: {}", cause.to_string()),
    )
}

impl Entry {
    fn new(parsed: &ParsedEntry, sparse: Option<(Vec<SparseEntry>, u64)>) -> io::Result<Self> {
        let path = |bytes: &[u8]| PathBuf::from(OsStr::from_bytes(bytes));
        let id = |id: u64| {
            u32::try_from(id).map_err(|_| invalid(format_args!("owner {id} is out of range")))
        };
        // Before ustar, a trailing slash was all that marked a directory.
        let old_directory = parsed.is_file() && parsed.path.ends_with(b"/");
        Ok(Self {
            kind: if old_directory {
                EntryType::Directory
            } else {
                parsed.entry_type
            },
            path: path(&parsed.path),
            link_target: path(parsed.link_target.as_deref().unwrap_or_default()),
            mode: parsed.mode & 0o7777,
            owner: (id(parsed.uid)?, id(parsed.gid)?),
            modified: parsed.mtime.try_into().unwrap_or(0),
            device: (parsed.dev_major.unwrap_or(0), parsed.dev_minor.unwrap_or(0)),
            xattrs: parsed
                .xattrs
                .iter()
                .map(|(name, value)| (name.to_vec(), value.to_vec()))
                .collect(),
            sparse,
        })
    }
}

impl<R: Read> Reader<R> {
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
            let entry = Entry::new(&parsed, sparse)?;
            let header_only = [
                EntryType::Directory,
                EntryType::Link,
                EntryType::Symlink,
                EntryType::Char,
                EntryType::Block,
                EntryType::Fifo,
            ];
            self.unread = if header_only.contains(&entry.kind) {
                0
            } else {
                parsed.size
            };
            self.padding = self.unread.wrapping_neg() % BLOCK as u64;
            return Ok(Some(entry));
        }
    }

    /// Writes the content of `entry`, which must be the latest, to `file`.
    pub fn write_content(&mut self, entry: &Entry, file: &mut File) -> io::Result<()> {
        let Some((pieces, length)) = &entry.sparse else {
            return self.copy_out(self.unread, file);
        };
        for piece in pieces {
            file.seek(SeekFrom::Start(piece.offset))?;
            self.copy_out(piece.length, file)?;
        }
        file.set_len(*length)
    }

    fn copy_out(&mut self, mut length: u64, sink: &mut impl io::Write) -> io::Result<()> {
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
