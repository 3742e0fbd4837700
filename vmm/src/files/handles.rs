//! The files and directories that the guest has open, by FUSE file handle (`fh`), and reading and writing them.

use std::collections::HashMap;
use std::io::IoSlice;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use rustix::buffer::spare_capacity;
use rustix::fs::OFlags;
use rustix::io::{Errno, ReadWriteFlags, Result, pread, pwrite, pwritev2};

use super::node::Node;
use super::wire::{FUSE_WRITE_CACHE, FUSE_WRITE_KILL_SUIDGID, MAX_DATA, ReadIn, WriteIn};

/// An open file or directory.
pub struct Handle {
    pub node: Rc<Node>,
    /// A descriptor of its own, with the access that the guest asked for.
    pub file: OwnedFd,
    /// That access, as flags of open(2).
    pub access: OFlags,
    /// What this handle adds to the node's count of writers: one or zero.
    writers: u32,
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.node.guest_writers.update(|count| count - self.writers);
    }
}

/// The table of open files. Handles start at 1 and are never reused.
#[derive(Default)]
pub struct Handles {
    open: HashMap<u64, Rc<Handle>>,
    pub last_fh: u64,
}

/// Returns those of the guest's open(2) flags that the host's open gets. `O_APPEND` is applied at each write instead.
pub fn host_open_flags(flags: u32) -> OFlags {
    OFlags::from_bits_retain(flags) & (OFlags::WRONLY | OFlags::RDWR | OFlags::TRUNC)
}

impl Handles {
    /// Adds an open file, and returns its `fh`.
    pub fn add(&mut self, handle: Handle) -> u64 {
        self.last_fh += 1;
        self.insert(self.last_fh, handle);
        self.last_fh
    }

    /// Adds an open file under an `fh` that has been given out.
    pub fn insert(&mut self, fh: u64, handle: Handle) {
        self.open.insert(fh, Rc::new(handle));
    }

    /// Returns an open file. A guest names one that is not open only if that had gone when the guest was restored.
    pub fn get(&self, fh: u64) -> Result<&Rc<Handle>> {
        let was_given_out = (1..=self.last_fh).contains(&fh);
        (self.open.get(&fh)).ok_or(if was_given_out {
            Errno::STALE
        } else {
            Errno::BADF
        })
    }

    /// Returns each open file, after its `fh`.
    pub fn iter(&self) -> impl Iterator<Item = (u64, &Handle)> {
        self.open.iter().map(|(fh, handle)| (*fh, &**handle))
    }

    /// Closes a file, if it is open.
    pub fn close(&mut self, fh: u64) {
        self.open.remove(&fh);
    }
}

impl Handle {
    /// Wraps `file`, which was opened from `node` with `flags`.
    pub fn new(node: Rc<Node>, file: OwnedFd, flags: OFlags) -> Self {
        let writers = flags.intersects(OFlags::WRONLY | OFlags::RDWR).into();
        node.guest_writers.update(|count| count + writers);
        Self {
            node,
            file,
            access: flags & (OFlags::WRONLY | OFlags::RDWR),
            writers,
        }
    }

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
}
