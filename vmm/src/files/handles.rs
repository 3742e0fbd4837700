//! The files and directories that the guest has open, by FUSE file handle (`fh`), and reading, writing and listing
//! them.

use std::collections::HashMap;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use libc::{S_IFDIR, S_IFMT, S_IFREG};
use rustix::buffer::spare_capacity;
use rustix::fs::{FileType, OFlags, RawDir, SeekFrom, seek};
use rustix::io::{Errno, ReadWriteFlags, Result, pread, pwrite, pwritev2};
use zerocopy::IntoBytes;

use super::node::{FileId, Node, kind_of_entry};
use super::tree::Tree;
use super::wire::{
    Dirent, FUSE_ROOT_ID, FUSE_WRITE_CACHE, FUSE_WRITE_KILL_SUIDGID, MAX_DATA, ReadIn, WriteIn,
};

/// An open file or directory.
pub struct Handle {
    pub node: Rc<Node>,
    /// A descriptor of its own, with the access that the guest asked for.
    pub file: OwnedFd,
}

/// The table of open files. Handles start at 1 and are never reused.
#[derive(Default)]
pub struct Handles {
    open: HashMap<u64, Handle>,
    last_fh: u64,
}

/// Returns those of the guest's open(2) flags that the host's open gets. `O_APPEND` is applied at each write instead.
pub fn host_open_flags(flags: u32) -> OFlags {
    OFlags::from_bits_retain(flags) & (OFlags::WRONLY | OFlags::RDWR | OFlags::TRUNC)
}

impl Handles {
    /// Adds `file`, which was opened from `node`, and returns its handle.
    pub fn add(&mut self, node: Rc<Node>, file: OwnedFd) -> u64 {
        self.last_fh += 1;
        self.open.insert(self.last_fh, Handle { node, file });
        self.last_fh
    }

    /// Returns an open file, or `EBADF`.
    pub fn get(&self, fh: u64) -> Result<&Handle> {
        self.open.get(&fh).ok_or(Errno::BADF)
    }

    /// Closes a file, if it is open.
    pub fn close(&mut self, fh: u64) {
        self.open.remove(&fh);
    }
}

impl Handle {
    /// Serves `FUSE_READ`. It reads until the request is full, because the guest takes a short read for the end of the
    /// file.
    pub fn read(&self, request: &ReadIn) -> Result<Vec<u8>> {
        let size = request.size.min(MAX_DATA) as usize;
        let mut data = Vec::with_capacity(size);
        while data.len() < size {
            let offset = request.offset.saturating_add(data.len() as u64);
            if pread(&self.file, spare_capacity(&mut data), offset)? == 0 {
                break;
            }
        }
        data.truncate(size);
        Ok(data)
    }

    /// Serves `FUSE_WRITE`, and returns the number of bytes written.
    pub fn write(&self, request: &WriteIn, data: &[u8]) -> Result<u32> {
        if request.write_flags & FUSE_WRITE_KILL_SUIDGID != 0 {
            self.node.kill_suidgid()?;
        }
        // An append ignores the guest's offset: if others append too, only the host knows where the end is. A page that
        // is written back from the guest's cache keeps its offset.
        let is_append = request.flags & OFlags::APPEND.bits() != 0
            && request.write_flags & FUSE_WRITE_CACHE == 0;
        let written = if is_append {
            pwritev2(&self.file, &[IoSlice::new(data)], 0, ReadWriteFlags::APPEND)?
        } else {
            pwrite(&self.file, data, request.offset)?
        };
        written.try_into().map_err(|_| Errno::IO)
    }

    /// Serves `FUSE_READDIR`. Its offsets are the host's own.
    pub fn read_directory(&self, tree: &mut Tree, request: &ReadIn) -> Result<Vec<u8>> {
        seek(&self.file, SeekFrom::Start(request.offset))?;
        let mut listing = Listing::new(request);
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut entries = RawDir::new(&self.file, &mut buffer);
        while let Some(entry) = entries.next().transpose()? {
            let name = entry.file_name().to_bytes();
            let kind = match entry.file_type() {
                FileType::Unknown => 0,
                kind if kind.as_raw_mode() == S_IFREG => kind_of_entry(&self.file, name),
                kind => kind.as_raw_mode(),
            };
            let ino = tree.guest_inode(FileId {
                inode: entry.ino(),
                ..self.node.id
            });
            if !listing.try_push(name, ino, kind, entry.next_entry_cookie()) {
                break;
            }
        }
        Ok(listing.bytes)
    }
}

/// Serves `FUSE_READDIR` for the root, which has an entry for each share, named by its index.
pub fn list_shares(tree: &Tree, request: &ReadIn) -> Vec<u8> {
    let mut listing = Listing::new(request);
    for (index, share) in (0..).zip(&tree.shares) {
        if index < request.offset {
            continue;
        }
        let name = index.to_string();
        // A share that is a single file is listed with an unknown type.
        let kind = share.host_kind & S_IFDIR;
        if !listing.try_push(name.as_bytes(), FUSE_ROOT_ID + 1 + index, kind, index + 1) {
            break;
        }
    }
    listing.bytes
}

/// The body of a reply to `FUSE_READDIR`, while it is built.
struct Listing {
    bytes: Vec<u8>,
    max_length: usize,
}

impl Listing {
    fn new(request: &ReadIn) -> Self {
        Self {
            bytes: Vec::new(),
            max_length: request.size.min(MAX_DATA) as usize,
        }
    }

    /// Appends an entry, and returns false if it does not fit. `kind` is one of `S_IF*`, or zero if it is unknown.
    fn try_push(&mut self, name: &[u8], ino: u64, kind: u32, next_offset: u64) -> bool {
        let end = (self.bytes.len() + size_of::<Dirent>() + name.len())
            .next_multiple_of(size_of::<u64>());
        if end > self.max_length {
            return false;
        }
        let dirent = Dirent {
            ino,
            off: next_offset,
            namelen: name.len().try_into().unwrap_or(0),
            // Each `DT_*` is its `S_IF*`, shifted down.
            type_: kind >> S_IFMT.trailing_zeros(),
        };
        self.bytes.extend(dirent.as_bytes());
        self.bytes.extend(name);
        self.bytes.resize(end, 0);
        true
    }
}
