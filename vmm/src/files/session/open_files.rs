//! The requests that open files, and those on files that are open.

use std::os::fd::OwnedFd;
use std::rc::Rc;

use libc::{S_IFMT, S_IFREG};
use rustix::fs::{FallocateFlags, OFlags, SeekFrom, fallocate, fdatasync, fsync, seek, syncfs};
use rustix::io::{Errno, Result, fcntl_dupfd_cloexec};
use tracing::debug;
use zerocopy::IntoBytes;

use super::sync_thread::SyncJob;
use super::{Reply, Session, new_file, take_location};
use crate::files::handles::{Handle, host_open_flags};
use crate::files::tree::{ListingKind, Location};
use crate::files::wire::*;

/// The handle of a file or directory that the guest has opened without telling the server.
const NO_HANDLE: u64 = 0;

fn created(entry: EntryOut, opened: OpenOut) -> Reply {
    Reply::Body([entry.as_bytes(), opened.as_bytes()].concat())
}

impl Session {
    /// Returns an open file. For [`NO_HANDLE`] the node is opened for reading, just for this request.
    fn handle(&mut self, nodeid: u64, fh: u64) -> Result<Rc<Handle>> {
        if fh != NO_HANDLE {
            return self.handles.get(fh).cloned();
        }
        let node = self.tree.table.open(nodeid)?;
        let file = node.open(OFlags::RDONLY)?;
        Ok(Rc::new(Handle::new(node, file, OFlags::RDONLY)))
    }

    pub(super) fn open(&mut self, nodeid: u64, request: OpenIn) -> Result<OpenOut> {
        let node = self.tree.table.open(nodeid)?;
        let flags = host_open_flags(request.flags);
        // The guest has come by a name that is out of date, and what it wrote would be lost. It now looks again.
        let is_deleted = self
            .tree
            .table
            .get(nodeid)
            .is_some_and(|known| known.cache.is_deleted);
        if is_deleted && !flags.is_empty() && node.guest_writers.get() == 0 {
            return Err(Errno::STALE);
        }
        let open_flags = self.tree.table.prepare_open(nodeid, &node);
        let file = node.open(flags)?;
        if request.open_flags & FUSE_OPEN_KILL_SUIDGID != 0 {
            node.kill_suidgid()?;
        }
        Ok(OpenOut {
            fh: self.handles.add(Handle::new(node, file, flags)),
            open_flags,
            padding: 0,
        })
    }

    /// Gives the guest a handle to the file that it has just created.
    fn add_new_file(&mut self, entry: EntryOut, file: OwnedFd, flags: OFlags) -> Result<Reply> {
        let handle = Handle::new(self.tree.table.open(entry.nodeid)?, file, flags);
        Ok(created(
            entry,
            OpenOut {
                fh: self.handles.add(handle),
                ..OpenOut::default()
            },
        ))
    }

    pub(super) fn create(&mut self, header: &InHeader, arguments: &mut Arguments) -> Result<Reply> {
        let CreateIn {
            flags,
            mode,
            open_flags,
            ..
        } = arguments.take()?;
        let location = take_location(header.nodeid, arguments)?;
        let new = new_file(header, S_IFREG | mode & !S_IFMT);
        match self
            .tree
            .create_file(location, new, host_open_flags(flags), &[])
        {
            Ok((entry, file)) => self.add_new_file(entry, file, host_open_flags(flags)),
            // Someone else has created the file since the guest looked for it, which matters only with `O_EXCL`.
            Err(Errno::EXIST) if flags & OFlags::EXCL.bits() == 0 => {
                self.open_existing(location, OpenIn { flags, open_flags })
            }
            Err(error) => Err(error),
        }
    }

    /// Looks up and opens a regular file, in place of creating it.
    fn open_existing(&mut self, location: Location, request: OpenIn) -> Result<Reply> {
        let entry = self.tree.lookup(location)?;
        let opened = match entry.attr.mode & S_IFMT {
            S_IFREG => self.open(entry.nodeid, request),
            // This makes the guest look up the name again.
            _ => Err(Errno::STALE),
        };
        if opened.is_err() {
            // The guest never gets the entry, so it will never forget it.
            self.tree.table.forget(entry.nodeid, 1);
        }
        Ok(created(entry, opened?))
    }

    pub(super) fn tmpfile(&mut self, header: &InHeader, request: CreateIn) -> Result<Reply> {
        let flags = host_open_flags(request.flags) - OFlags::TRUNC;
        let new = new_file(header, S_IFREG | request.mode & !S_IFMT);
        let (entry, file) = self.tree.tmpfile(header.nodeid, new, flags)?;
        self.add_new_file(entry, file, flags)
    }

    pub(super) fn read(&mut self, nodeid: u64, request: ReadIn) -> Result<Reply> {
        self.handle(nodeid, request.fh)?
            .read(&request)
            .map(Reply::Body)
    }

    pub(super) fn list(
        &mut self,
        nodeid: u64,
        request: ReadIn,
        kind: ListingKind,
    ) -> Result<Reply> {
        if nodeid == FUSE_ROOT_ID {
            return Ok(Reply::Body(self.tree.list_shares(&request, kind)));
        }
        let handle = self.handle(nodeid, request.fh)?;
        self.tree
            .list(nodeid, &handle.file, &request, kind)
            .map(Reply::Body)
    }

    pub(super) fn write(&self, arguments: &mut Arguments) -> Result<Reply> {
        let request: WriteIn = arguments.take()?;
        let size = self
            .handles
            .get(request.fh)?
            .write(&request, arguments.data(request.size)?)?;
        Ok(Reply::of(WriteOut { size, padding: 0 }))
    }

    pub(super) fn fallocate(&self, request: FallocateIn) -> Result<Reply> {
        let file = &self.handles.get(request.fh)?.file;
        let mode = FallocateFlags::from_bits_retain(request.mode);
        fallocate(file, mode, request.offset, request.length)?;
        Ok(Reply::EMPTY)
    }

    pub(super) fn lseek(&mut self, nodeid: u64, request: LseekIn) -> Result<Reply> {
        let position = match request.whence {
            libc::SEEK_HOLE => SeekFrom::Hole(request.offset),
            _ => SeekFrom::Data(request.offset),
        };
        seek(&self.handle(nodeid, request.fh)?.file, position).map(Reply::of)
    }

    pub(super) fn fsync(&mut self, header: &InHeader, request: FsyncIn) -> Result<Reply> {
        // The thread gets a descriptor of its own, since the handle may be closed meanwhile.
        let file = fcntl_dupfd_cloexec(&self.handle(header.nodeid, request.fh)?.file, 0)?;
        let is_data_only = request.fsync_flags & FUSE_FSYNC_FDATASYNC != 0;
        self.sync_thread.submit(SyncJob {
            unique: header.unique,
            sync: if is_data_only { fdatasync } else { fsync },
            files: vec![file],
        })?;
        Ok(Reply::Later)
    }

    /// Syncs the host's file system under each writable share.
    pub(super) fn syncfs(&self, header: &InHeader) -> Result<Reply> {
        let mut files = Vec::new();
        for share in self
            .tree
            .shares
            .iter()
            .filter(|share| !share.rules.read_only)
        {
            match share.open(OFlags::RDONLY) {
                Ok(file) => files.push(file),
                Err(error) => {
                    debug!(share = share.share, %error, "could not open a share to sync it")
                }
            }
        }
        self.sync_thread.submit(SyncJob {
            unique: header.unique,
            sync: syncfs,
            files,
        })?;
        Ok(Reply::Later)
    }
}
