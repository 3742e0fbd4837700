//! The file server's FUSE session: it decodes each request, calls the part of the server that implements it, and
//! encodes the reply.
//!
//! Requests are served one at a time. The two kinds that can take long, waiting for a lock and syncing to disk, are set
//! aside and answered later.

mod sync_thread;

use std::io;

use bulkhead_protocol::mounts::{USER_ATTRIBUTE, WAITERS_ATTRIBUTE};
use libc::{S_IFDIR, S_IFLNK, S_IFMT, S_IFREG};
use rustix::fs::{
    AtFlags, FallocateFlags, OFlags, SeekFrom, fallocate, fdatasync, fsync, seek, syncfs,
};
use rustix::io::{Errno, Result, fcntl_dupfd_cloexec};
use tracing::{debug, warn};
use zerocopy::{Immutable, IntoBytes};

use self::sync_thread::{SyncJob, SyncThread};
use super::handles::{self, Handles};
use super::locks::Locks;
use super::replies::Replies;
use super::stat_override::{ACCESSPERMS, Owner};
use super::tree::{Location, NewFile, Tree};
use super::waiters::Waiters;
use super::wire::*;
use super::{Share, xattrs};

/// The features that the server accepts if the guest offers them. `FUSE_WRITEBACK_CACHE` is not one, so a write has
/// reached the host when it returns.
const FEATURES: u32 = FUSE_ASYNC_READ
    | FUSE_POSIX_LOCKS
    | FUSE_ATOMIC_O_TRUNC
    | FUSE_BIG_WRITES
    | FUSE_FLOCK_LOCKS
    | FUSE_AUTO_INVAL_DATA
    | FUSE_PARALLEL_DIROPS
    | FUSE_MAX_PAGES
    | FUSE_HANDLE_KILLPRIV_V2;

/// How a request that has not failed is answered.
enum Reply {
    /// With this body, now.
    Body(Vec<u8>),
    /// By the list of lock waiters or the sync thread, which now has the request.
    Later,
    /// Not at all, as the protocol says of a forget.
    None,
}

impl Reply {
    const EMPTY: Self = Self::Body(Vec::new());

    fn of(body: impl IntoBytes + Immutable) -> Self {
        Self::Body(body.as_bytes().to_vec())
    }
}

/// All the state of the file server for its one guest.
pub struct Session {
    tree: Tree,
    handles: Handles,
    locks: Locks,
    replies: Replies,
    waiters: Waiters,
    sync_thread: SyncThread,
}

/// Takes a name from `arguments`, as an entry of the directory `parent`.
fn take_location<'a>(parent: u64, arguments: &mut Arguments<'a>) -> Result<Location<'a>> {
    Ok(Location {
        parent,
        name: arguments.take_name()?,
    })
}

/// Takes the name of a file to create from `arguments`. The file belongs to the caller.
fn take_new_file<'a>(
    header: &InHeader,
    arguments: &mut Arguments<'a>,
    mode: u32,
) -> Result<NewFile<'a>> {
    Ok(NewFile {
        location: take_location(header.nodeid, arguments)?,
        mode,
        device: 0,
        owner: Owner {
            uid: header.uid,
            gid: header.gid,
        },
    })
}

/// Replies with an attribute's value or a list of names. A request of size zero asks only how large that is.
fn xattr_reply(value: Vec<u8>, request: GetxattrIn) -> Result<Reply> {
    match request.size as usize {
        0 => {
            let size = value.len().try_into().map_err(|_| Errno::RANGE)?;
            Ok(Reply::of(GetxattrOut { size, padding: 0 }))
        }
        size if size < value.len() => Err(Errno::RANGE),
        _ => Ok(Reply::Body(value)),
    }
}

/// Serves `FUSE_INIT`, which agrees on the version, the features and the limits.
fn negotiate(offer: InitIn) -> InitOut {
    InitOut {
        major: FUSE_KERNEL_VERSION,
        minor: FUSE_KERNEL_MINOR_VERSION,
        max_readahead: offer.max_readahead,
        flags: offer.flags & FEATURES,
        max_background: 64,
        congestion_threshold: 48,
        max_write: MAX_DATA,
        // Times are kept to the nanosecond.
        time_gran: 1,
        max_pages: MAX_PAGES,
        ..InitOut::default()
    }
}

impl Session {
    /// Creates a session that serves `shares` as the user `host_user`, and starts its sync thread.
    pub fn new(shares: Vec<Share>, host_user: u32, replies: Replies) -> io::Result<Self> {
        Ok(Self {
            tree: Tree::new(shares, host_user)?,
            handles: Handles::default(),
            locks: Locks::default(),
            waiters: Waiters::new(replies.clone()),
            sync_thread: SyncThread::start(replies.clone())?,
            replies,
        })
    }

    /// Serves one request. One without a whole header has no id to reply to, and is dropped.
    pub fn serve(&mut self, message: &[u8]) {
        let mut arguments = Arguments(message);
        let Ok(header) = arguments.take::<InHeader>() else {
            return;
        };
        match self.dispatch(&header, &mut arguments) {
            Ok(Reply::Body(body)) => self.replies.send(header.unique, Ok(&body)),
            Ok(Reply::Later | Reply::None) => {}
            Err(error) => {
                // Most errors are a program's own business. These are the host's, and may need the operator.
                if matches!(
                    error,
                    Errno::IO
                        | Errno::NOSPC
                        | Errno::DQUOT
                        | Errno::MFILE
                        | Errno::NFILE
                        | Errno::NOMEM
                ) {
                    warn!(opcode = header.opcode, %error, "a file request failed on the host");
                }
                self.replies.send(header.unique, Err(error));
            }
        }
    }

    /// Retries the requests that wait for a lock, and returns whether any still does.
    pub fn retry_locks(&mut self) -> bool {
        self.waiters.retry(|nodeid, request| {
            self.locks
                .set(nodeid, self.handles.get(request.fh)?, request)
        })
    }

    fn dispatch(&mut self, header: &InHeader, arguments: &mut Arguments) -> Result<Reply> {
        let nodeid = header.nodeid;
        let is_root = nodeid == FUSE_ROOT_ID;
        match header.opcode {
            FUSE_INIT => Ok(Reply::of(negotiate(arguments.take()?))),
            FUSE_DESTROY => Ok(Reply::EMPTY),

            // The root is virtual. It needs no handle, and its attributes are init's way to talk to the server.
            FUSE_OPENDIR if is_root => Ok(Reply::of(OpenOut::default())),
            FUSE_READDIR if is_root => Ok(Reply::Body(handles::list_shares(
                &self.tree,
                &arguments.take()?,
            ))),
            FUSE_GETXATTR if is_root => self.get_root_xattr(header, arguments),
            FUSE_SETXATTR if is_root => self.set_root_xattr(arguments),

            // Nodes and their attributes.
            FUSE_LOOKUP => self
                .tree
                .lookup(take_location(nodeid, arguments)?)
                .map(Reply::of),
            FUSE_FORGET => {
                let nlookup = arguments.take()?;
                self.tree.forget(nodeid, nlookup);
                Ok(Reply::None)
            }
            FUSE_BATCH_FORGET => self.batch_forget(arguments),
            FUSE_GETATTR => Ok(Reply::of(AttrOut::uncached(self.tree.getattr(nodeid)?))),
            FUSE_SETATTR => {
                let attr = self.tree.setattr(nodeid, &arguments.take()?)?;
                Ok(Reply::of(AttrOut::uncached(attr)))
            }
            FUSE_STATFS => self.tree.statfs(nodeid).map(Reply::of),
            FUSE_READLINK => self.tree.node(nodeid)?.link_target().map(Reply::Body),

            // Names.
            FUSE_SYMLINK => {
                let new = take_new_file(header, arguments, S_IFLNK | ACCESSPERMS)?;
                self.tree
                    .symlink(&new, arguments.take_string()?)
                    .map(Reply::of)
            }
            FUSE_MKNOD => self.mknod(header, arguments),
            FUSE_MKDIR => {
                let request: MkdirIn = arguments.take()?;
                let new = take_new_file(header, arguments, S_IFDIR | request.mode & !S_IFMT)?;
                self.tree.mkdir(&new).map(Reply::of)
            }
            FUSE_UNLINK => self.unlink(nodeid, arguments, AtFlags::empty()),
            FUSE_RMDIR => self.unlink(nodeid, arguments, AtFlags::REMOVEDIR),
            FUSE_RENAME => {
                let request = Rename2In {
                    newdir: arguments.take()?,
                    ..Rename2In::default()
                };
                self.rename(nodeid, request, arguments)
            }
            FUSE_RENAME2 => self.rename(nodeid, arguments.take()?, arguments),
            FUSE_LINK => {
                let oldnodeid = arguments.take()?;
                self.tree
                    .link(oldnodeid, take_location(nodeid, arguments)?)
                    .map(Reply::of)
            }

            // Open files.
            FUSE_OPEN | FUSE_OPENDIR => self.open(nodeid, arguments.take()?).map(Reply::of),
            FUSE_CREATE => self.create(header, arguments),
            FUSE_READ => {
                let request: ReadIn = arguments.take()?;
                self.handles
                    .get(request.fh)?
                    .read(&request)
                    .map(Reply::Body)
            }
            FUSE_READDIR => {
                let request: ReadIn = arguments.take()?;
                let handle = self.handles.get(request.fh)?;
                handle
                    .read_directory(&mut self.tree, &request)
                    .map(Reply::Body)
            }
            FUSE_WRITE => self.write(arguments),
            FUSE_FALLOCATE => self.fallocate(arguments.take()?),
            FUSE_LSEEK => self.lseek(arguments.take()?),
            FUSE_FSYNC | FUSE_FSYNCDIR => self.fsync(header, arguments.take()?),
            FUSE_SYNCFS => self.syncfs(header),
            FUSE_FLUSH => {
                let request: FlushIn = arguments.take()?;
                self.locks.release_owner(nodeid, request.lock_owner);
                Ok(Reply::EMPTY)
            }
            FUSE_RELEASE | FUSE_RELEASEDIR => {
                let request: ReleaseIn = arguments.take()?;
                self.locks.release_handle(request.fh);
                self.handles.close(request.fh);
                Ok(Reply::EMPTY)
            }

            // Locks.
            FUSE_GETLK => {
                let request: LkIn = arguments.take()?;
                self.locks
                    .test(nodeid, self.handles.get(request.fh)?, &request)
                    .map(Reply::of)
            }
            FUSE_SETLK | FUSE_SETLKW => self.set_lock(header, arguments.take()?),

            // Extended attributes.
            FUSE_GETXATTR => {
                let node = self.tree.node(nodeid)?;
                let request = arguments.take()?;
                xattr_reply(
                    xattrs::get(&node, arguments.take_string()?.to_bytes())?,
                    request,
                )
            }
            FUSE_LISTXATTR => {
                let node = self.tree.node(nodeid)?;
                let request = arguments.take()?;
                xattr_reply(xattrs::list(&node)?, request)
            }
            FUSE_SETXATTR => self.set_xattr(nodeid, arguments),
            FUSE_REMOVEXATTR => {
                let node = self.tree.node(nodeid)?;
                xattrs::remove(&node, arguments.take_string()?.to_bytes())?;
                Ok(Reply::EMPTY)
            }

            opcode => {
                debug!(opcode, "a file request is not supported");
                Err(Errno::NOSYS)
            }
        }
    }

    fn batch_forget(&mut self, arguments: &mut Arguments) -> Result<Reply> {
        // The length of the request decides how many there are, and not the count that it claims.
        let _: BatchForgetIn = arguments.take()?;
        for _ in 0..arguments.0.len() / size_of::<ForgetOne>() {
            let forget: ForgetOne = arguments.take()?;
            self.tree.forget(forget.nodeid, forget.nlookup);
        }
        Ok(Reply::None)
    }

    fn mknod(&mut self, header: &InHeader, arguments: &mut Arguments) -> Result<Reply> {
        let request: MknodIn = arguments.take()?;
        let new = NewFile {
            device: request.rdev,
            ..take_new_file(header, arguments, request.mode)?
        };
        let (entry, _file) = self.tree.create_file(&new, OFlags::RDONLY, &[])?;
        Ok(Reply::of(entry))
    }

    fn unlink(&self, parent: u64, arguments: &mut Arguments, flags: AtFlags) -> Result<Reply> {
        self.tree.unlink(take_location(parent, arguments)?, flags)?;
        Ok(Reply::EMPTY)
    }

    fn rename(&self, parent: u64, request: Rename2In, arguments: &mut Arguments) -> Result<Reply> {
        let old = take_location(parent, arguments)?;
        let new = take_location(request.newdir, arguments)?;
        self.tree.rename(old, new, request.flags)?;
        Ok(Reply::EMPTY)
    }

    fn open(&mut self, nodeid: u64, request: OpenIn) -> Result<OpenOut> {
        let node = self.tree.node(nodeid)?;
        let file = node.open(handles::host_open_flags(request.flags))?;
        if request.open_flags & FUSE_OPEN_KILL_SUIDGID != 0 {
            node.kill_suidgid()?;
        }
        Ok(OpenOut {
            fh: self.handles.add(node, file),
            ..OpenOut::default()
        })
    }

    fn create(&mut self, header: &InHeader, arguments: &mut Arguments) -> Result<Reply> {
        let CreateIn {
            flags,
            mode,
            open_flags,
            ..
        } = arguments.take()?;
        let new = take_new_file(header, arguments, S_IFREG | mode & !S_IFMT)?;
        let (entry, opened) =
            match self
                .tree
                .create_file(&new, handles::host_open_flags(flags), &[])
            {
                Ok((entry, file)) => {
                    let fh = self.handles.add(self.tree.node(entry.nodeid)?, file);
                    (
                        entry,
                        OpenOut {
                            fh,
                            ..OpenOut::default()
                        },
                    )
                }
                // Someone else has created the file since the guest looked for it, which matters only with `O_EXCL`.
                Err(Errno::EXIST) if flags & OFlags::EXCL.bits() == 0 => {
                    self.open_existing(new.location, OpenIn { flags, open_flags })?
                }
                Err(error) => return Err(error),
            };
        Ok(Reply::Body([entry.as_bytes(), opened.as_bytes()].concat()))
    }

    /// Looks up and opens a regular file, in place of creating it.
    fn open_existing(
        &mut self,
        location: Location,
        request: OpenIn,
    ) -> Result<(EntryOut, OpenOut)> {
        let entry = self.tree.lookup(location)?;
        let opened = if entry.attr.mode & S_IFMT == S_IFREG {
            self.open(entry.nodeid, request)
        } else {
            Err(Errno::EXIST)
        };
        if opened.is_err() {
            // The guest never gets the entry, so it will never forget it.
            self.tree.forget(entry.nodeid, 1);
        }
        Ok((entry, opened?))
    }

    fn write(&self, arguments: &mut Arguments) -> Result<Reply> {
        let request: WriteIn = arguments.take()?;
        let size = self
            .handles
            .get(request.fh)?
            .write(&request, arguments.data(request.size)?)?;
        Ok(Reply::of(WriteOut { size, padding: 0 }))
    }

    fn fallocate(&self, request: FallocateIn) -> Result<Reply> {
        let file = &self.handles.get(request.fh)?.file;
        let mode = FallocateFlags::from_bits_retain(request.mode);
        fallocate(file, mode, request.offset, request.length)?;
        Ok(Reply::EMPTY)
    }

    fn lseek(&self, request: LseekIn) -> Result<Reply> {
        let position = match request.whence {
            libc::SEEK_HOLE => SeekFrom::Hole(request.offset),
            _ => SeekFrom::Data(request.offset),
        };
        seek(&self.handles.get(request.fh)?.file, position).map(Reply::of)
    }

    fn fsync(&self, header: &InHeader, request: FsyncIn) -> Result<Reply> {
        // The thread gets a descriptor of its own, since the handle may be closed meanwhile.
        let file = fcntl_dupfd_cloexec(&self.handles.get(request.fh)?.file, 0)?;
        let is_data_only = request.fsync_flags & FUSE_FSYNC_FDATASYNC != 0;
        self.sync_thread.submit(SyncJob {
            unique: header.unique,
            sync: if is_data_only { fdatasync } else { fsync },
            files: vec![file],
        })?;
        Ok(Reply::Later)
    }

    /// Syncs the host's file system under each writable share.
    fn syncfs(&self, header: &InHeader) -> Result<Reply> {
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

    fn set_lock(&mut self, header: &InHeader, request: LkIn) -> Result<Reply> {
        let handle = self.handles.get(request.fh)?;
        match self.locks.set(header.nodeid, handle, &request) {
            Ok(()) => Ok(Reply::EMPTY),
            Err(Errno::AGAIN) if header.opcode == FUSE_SETLKW => {
                self.waiters.add(*header, request)?;
                Ok(Reply::Later)
            }
            Err(error) => Err(error),
        }
    }

    fn set_xattr(&self, nodeid: u64, arguments: &mut Arguments) -> Result<Reply> {
        let node = self.tree.node(nodeid)?;
        let request: SetxattrIn = arguments.take()?;
        let name = arguments.take_string()?.to_bytes();
        xattrs::set(&node, name, arguments.data(request.size)?, request.flags)?;
        Ok(Reply::EMPTY)
    }

    /// Serves init's request for the threads that wait for a lock.
    fn get_root_xattr(&mut self, header: &InHeader, arguments: &mut Arguments) -> Result<Reply> {
        let _: GetxattrIn = arguments.take()?;
        if arguments.take_string()?.to_bytes() != WAITERS_ATTRIBUTE.as_bytes() {
            return Err(Errno::NODATA);
        }
        self.waiters.watch(header.unique)?;
        Ok(Reply::Later)
    }

    /// Serves init's commands: to set the container's user, or to interrupt a thread's wait for a lock. Neither gives
    /// the guest any more access, so it does not matter who in the guest sends them.
    fn set_root_xattr(&mut self, arguments: &mut Arguments) -> Result<Reply> {
        let request: SetxattrIn = arguments.take()?;
        let name = arguments.take_string()?;
        let value = || str::from_utf8(arguments.data(request.size)?).map_err(|_| Errno::INVAL);
        match name.to_str() {
            Ok(USER_ATTRIBUTE) => {
                self.tree.container_user = Owner::parse(value()?).ok_or(Errno::INVAL)?
            }
            Ok(WAITERS_ATTRIBUTE) => {
                let thread = value()?.parse().map_err(|_| Errno::INVAL)?;
                self.waiters.interrupt(thread);
            }
            _ => return Err(Errno::NODATA),
        }
        Ok(Reply::EMPTY)
    }
}
