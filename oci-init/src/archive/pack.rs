//! Writes files as a tar, for `docker cp`, `docker export` and image layers.

use std::collections::hash_map::{self, HashMap};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bulkhead_protocol::Reply;
use bulkhead_protocol::frame::MAX_DATA;
use bulkhead_tar::{END_OF_ARCHIVE, Entry, EntryType, padding};
use rustix::fs::{FileType, lgetxattr, major, minor};

use super::unpack::WHITEOUT_PREFIX;
use crate::error::Context;

/// The one extended attribute that Docker puts in an archive.
const CAPABILITY_XATTR: &str = "security.capability";

/// Writes a tar, one file or tree at a time.
pub struct Packer<'a> {
    sink: &'a mut dyn Write,
    /// The name under which each file with several hard links was first packed, by its device and inode. Its other
    /// names become links to that one.
    first_names: HashMap<(u64, u64), PathBuf>,
    buffer: Vec<u8>,
}

/// Packs `source` under `name`. With an empty name, only what `source` holds is packed.
pub fn pack(source: &Path, name: &Path, sink: &mut dyn Write) -> Reply<()> {
    let mut packer = Packer::new(sink);
    packer.add_tree(source, name)?;
    packer.finish()
}

/// Takes a missing file for an empty result, since a running workload may remove what has just been listed.
fn ignore_not_found<T: Default>(result: io::Result<T>) -> io::Result<T> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(T::default()),
        other => other,
    }
}

fn sorted_names(directory: &Path) -> io::Result<Vec<OsString>> {
    let mut names = fs::read_dir(directory)?
        .map(|child| Ok(child?.file_name()))
        .collect::<io::Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}

impl<'a> Packer<'a> {
    /// Starts an archive that goes to `sink`.
    pub fn new(sink: &'a mut dyn Write) -> Self {
        Self {
            sink,
            first_names: HashMap::new(),
            buffer: vec![0; MAX_DATA],
        }
    }

    /// Writes the end of the archive.
    pub fn finish(self) -> Reply<()> {
        Ok(self.sink.write_all(END_OF_ARCHIVE)?)
    }

    /// Adds `source` under `name` with all that it holds, depth first and sorted by name.
    pub fn add_tree(&mut self, source: &Path, name: &Path) -> Reply<()> {
        let mut pending = vec![(source.to_owned(), name.to_owned())];
        while let Some((path, name)) = pending.pop() {
            let children = self.write_entry(&path, &name).and_then(|is_directory| {
                if is_directory {
                    sorted_names(&path)
                } else {
                    Ok(Vec::new())
                }
            });
            let children = ignore_not_found(children).context(format_args!("pack {path:?}"))?;
            pending.extend(
                children
                    .iter()
                    .rev()
                    .map(|child| (path.join(child), name.join(child))),
            );
        }
        Ok(())
    }

    /// Adds a file, or a directory without what it holds.
    pub fn add_one(&mut self, path: &Path, name: &Path) -> io::Result<()> {
        ignore_not_found(self.write_entry(path, name)).map(drop)
    }

    /// Adds the whiteout by which a layer deletes `name`.
    pub fn add_whiteout(&mut self, name: &Path) -> io::Result<()> {
        let mut mark = OsString::from(WHITEOUT_PREFIX);
        mark.push(name.file_name().unwrap_or_default());
        self.sink
            .write_all(&Entry::new(EntryType::Regular, name.with_file_name(mark), 0o600).header()?)
    }

    /// Writes the header and content of `path` under `name`, and returns whether it is a directory. Sockets are left
    /// out, since tar has no type for them.
    fn write_entry(&mut self, path: &Path, name: &Path) -> io::Result<bool> {
        let metadata = fs::symlink_metadata(path)?;
        let (mut kind, mut link_target) = match FileType::from_raw_mode(metadata.mode()) {
            FileType::RegularFile => (EntryType::Regular, PathBuf::new()),
            FileType::Directory => (EntryType::Directory, PathBuf::new()),
            FileType::Symlink => (EntryType::Symlink, fs::read_link(path)?),
            FileType::CharacterDevice => (EntryType::Char, PathBuf::new()),
            FileType::BlockDevice => (EntryType::Block, PathBuf::new()),
            FileType::Fifo => (EntryType::Fifo, PathBuf::new()),
            FileType::Socket | FileType::Unknown => return Ok(false),
        };
        if metadata.is_file() && metadata.nlink() > 1 {
            match self.first_names.entry((metadata.dev(), metadata.ino())) {
                hash_map::Entry::Occupied(first) => {
                    kind = EntryType::Link;
                    link_target = first.get().clone();
                }
                hash_map::Entry::Vacant(first) => {
                    first.insert(name.to_owned());
                }
            }
        }
        let content = match kind {
            EntryType::Regular => Some(File::open(path)?),
            _ => None,
        };
        let mut entry = Entry {
            link_target,
            owner: (metadata.uid(), metadata.gid()),
            modified: metadata.mtime(),
            device: (major(metadata.rdev()), minor(metadata.rdev())),
            size: content.as_ref().map_or(0, |_| metadata.len()),
            ..Entry::new(kind, name, metadata.mode() & 0o7777)
        };
        let mut capabilities = [0; 64];
        if let Ok(length) = lgetxattr(path, CAPABILITY_XATTR, &mut capabilities) {
            entry
                .xattrs
                .push((CAPABILITY_XATTR.into(), capabilities[..length].to_vec()));
        }
        if !name.as_os_str().is_empty() {
            self.sink.write_all(&entry.header()?)?;
        }
        if let Some(file) = content {
            self.write_content(file, entry.size)?;
        }
        Ok(metadata.is_dir())
    }

    /// Writes exactly the `size` bytes that the header has promised, even if the file has changed since.
    fn write_content(&mut self, file: File, size: u64) -> io::Result<()> {
        let mut content = file.chain(io::repeat(0)).take(size);
        while content.limit() > 0 {
            let count = content.read(&mut self.buffer)?;
            self.sink.write_all(&self.buffer[..count])?;
        }
        self.sink.write_all(padding(size))
    }
}
