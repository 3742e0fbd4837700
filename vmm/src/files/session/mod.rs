//! The file server's FUSE session: it decodes each request, calls the part of the server that implements it, and
//! encodes the reply.
//!
//! Requests are served one at a time. Those that can take long are set aside and answered later: waiting for a lock or
//! for the host's changes, and syncing to disk.

mod cache;
mod open_files;
mod saving;
mod sync_thread;

use std::collections::VecDeque;
use std::io;

use bulkhead_protocol::mounts::{USER_ATTRIBUTE, WAITERS_ATTRIBUTE};
use libc::{S_IFDIR, S_IFLNK, S_IFMT};
use rustix::fs::{AtFlags, OFlags};
use rustix::io::{Errno, Result};
use tracing::{debug, warn};
use zerocopy::{Immutable, IntoBytes};

use self::sync_thread::SyncThread;
use super::handles::Handles;
use super::locks::Locks;
use super::replies::Replies;
use super::stat_override::{ACCESSPERMS, Owner};
use super::tree::{ListingKind, Location, NewFile, Tree};
use super::waiters::Waiters;
use super::watch::{ChangeQueue, Translator};
use super::wire::*;
use super::xattrs;

/// The features that the server accepts if the guest offers them. `FUSE_WRITEBACK_CACHE` is not one, so a write has
/// reached the host when it returns. They suit a guest that caches nothing; one that does changes some for itself.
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
    /// By the part of the session that now has the request.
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
    translator: Translator,
    changes: ChangeQueue,
    /// The ids of the requests whose locks have been granted since the last flush.
    granted_locks: Vec<u64>,
    /// Those granted earlier, each after the position that the guest must reach in `changes` before it gets the reply.
    held_locks: VecDeque<(u64, u64)>,
}

/// Takes a name from `arguments`, as an entry of the directory `parent`.
fn take_location<'a>(parent: u64, arguments: &mut Arguments<'a>) -> Result<Location<'a>> {
    Ok(Location {
        parent,
        name: arguments.take_name()?,
    })
}

fn caller(header: &InHeader) -> Owner {
    Owner {
        uid: header.uid,
        gid: header.gid,
    }
}

/// Describes a file that belongs to the caller.
fn new_file(header: &InHeader, mode: u32) -> NewFile {
    NewFile {
        mode,
        device: 0,
        owner: caller(header),
    }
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
        max_write: u32::from(INITIAL_MAX_PAGES) * PAGE_SIZE,
        // Times are kept to the nanosecond.
        time_gran: 1,
        max_pages: INITIAL_MAX_PAGES,
        ..InitOut::default()
    }
}

impl Session {
    /// Creates a session that serves `tree`, and starts its sync thread.
    pub fn new(tree: Tree, replies: Replies) -> io::Result<Self> {
        Ok(Self {
            tree,
            translator: Translator::default(),
            changes: ChangeQueue::new(replies.clone()),
            granted_locks: Vec::new(),
            held_locks: VecDeque::new(),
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
        self.translator.requested_share =
            self.tree.table.get(header.nodeid).map(|known| known.share);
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

    fn dispatch(&mut self, header: &InHeader, arguments: &mut Arguments) -> Result<Reply> {
        let nodeid = header.nodeid;
        let is_root = nodeid == FUSE_ROOT_ID;
        match header.opcode {
            FUSE_INIT => Ok(Reply::of(negotiate(arguments.take()?))),
            FUSE_DESTROY => Ok(Reply::EMPTY),
            FUSE_SAVE_STATE => self.save(header.unique),
            FUSE_HOSTCACHE_INIT => self.start_caching(arguments.take()?),
            FUSE_HOSTCACHE_CHANGES => self.changes.request(header.unique).map(|()| Reply::Later),

            // The root is virtual. It needs no handle, and its attributes are init's way to talk to the server.
            FUSE_OPENDIR if is_root => Ok(Reply::of(OpenOut::default())),
            FUSE_GETXATTR if is_root => self.get_root_xattr(header, arguments),
            FUSE_SETXATTR if is_root => self.set_root_xattr(arguments),

            // Nodes and their attributes.
            FUSE_LOOKUP => self
                .tree
                .lookup(take_location(nodeid, arguments)?)
                .map(Reply::of),
            FUSE_FORGET => {
                let nlookup = arguments.take()?;
                self.tree.table.forget(nodeid, nlookup);
                Ok(Reply::None)
            }
            FUSE_BATCH_FORGET => self.batch_forget(arguments),
            FUSE_GETATTR => self.tree.getattr(nodeid).map(Reply::of),
            FUSE_SETATTR => self.setattr(header, &arguments.take()?),
            FUSE_STATFS => self.tree.statfs(nodeid).map(Reply::of),
            FUSE_READLINK => self.tree.table.open(nodeid)?.link_target().map(Reply::Body),

            // Names.
            FUSE_SYMLINK => {
                let location = take_location(nodeid, arguments)?;
                let new = new_file(header, S_IFLNK | ACCESSPERMS);
                self.tree
                    .symlink(location, new, arguments.take_string()?)
                    .map(Reply::of)
            }
            FUSE_MKNOD => self.mknod(header, arguments),
            FUSE_MKDIR => {
                let request: MkdirIn = arguments.take()?;
                let new = new_file(header, S_IFDIR | request.mode & !S_IFMT);
                self.tree
                    .mkdir(take_location(nodeid, arguments)?, new)
                    .map(Reply::of)
            }
            FUSE_UNLINK => self.unlink(nodeid, arguments, AtFlags::empty()),
            FUSE_RMDIR => self.unlink(nodeid, arguments, AtFlags::REMOVEDIR),
            FUSE_RENAME => {
                let request = Rename2In {
                    newdir: arguments.take()?,
                    ..Rename2In::default()
                };
                self.rename(header, request, arguments)
            }
            FUSE_RENAME2 => self.rename(header, arguments.take()?, arguments),
            FUSE_LINK => {
                let oldnodeid = arguments.take()?;
                self.tree
                    .link(oldnodeid, take_location(nodeid, arguments)?)
                    .map(Reply::of)
            }

            // Open files.
            FUSE_OPEN | FUSE_OPENDIR => self.open(nodeid, arguments.take()?).map(Reply::of),
            FUSE_CREATE => self.create(header, arguments),
            FUSE_TMPFILE => self.tmpfile(header, arguments.take()?),
            FUSE_READ => self.read(nodeid, arguments.take()?),
            FUSE_READDIR => self.list(nodeid, arguments.take()?, ListingKind::Names),
            FUSE_READDIRPLUS => self.list(nodeid, arguments.take()?, ListingKind::NamesAndEntries),
            FUSE_WRITE => self.write(arguments),
            FUSE_FALLOCATE => self.fallocate(arguments.take()?),
            FUSE_LSEEK => self.lseek(nodeid, arguments.take()?),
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
                let node = self.tree.table.open(nodeid)?;
                let request = arguments.take()?;
                xattr_reply(
                    xattrs::get(&node, arguments.take_string()?.to_bytes())?,
                    request,
                )
            }
            FUSE_LISTXATTR => {
                let node = self.tree.table.open(nodeid)?;
                let request = arguments.take()?;
                xattr_reply(xattrs::list(&node)?, request)
            }
            FUSE_SETXATTR => self.set_xattr(nodeid, arguments),
            FUSE_REMOVEXATTR => {
                let node = self.tree.table.open(nodeid)?;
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
            self.tree.table.forget(forget.nodeid, forget.nlookup);
        }
        Ok(Reply::None)
    }

    fn setattr(&mut self, header: &InHeader, request: &SetattrIn) -> Result<Reply> {
        let handle = self
            .handles
            .get(request.fh)
            .ok()
            .filter(|_| request.has(FATTR_FH));
        let file = handle.map(|handle| &handle.file);
        self.tree
            .setattr(header.nodeid, caller(header), request, file)
            .map(Reply::of)
    }

    fn mknod(&mut self, header: &InHeader, arguments: &mut Arguments) -> Result<Reply> {
        let request: MknodIn = arguments.take()?;
        let new = NewFile {
            device: request.rdev,
            ..new_file(header, request.mode)
        };
        let location = take_location(header.nodeid, arguments)?;
        let (entry, _file) = self.tree.create_file(location, new, OFlags::RDONLY, &[])?;
        Ok(Reply::of(entry))
    }

    fn unlink(&mut self, parent: u64, arguments: &mut Arguments, flags: AtFlags) -> Result<Reply> {
        self.tree.unlink(take_location(parent, arguments)?, flags)?;
        Ok(Reply::EMPTY)
    }

    fn rename(
        &mut self,
        header: &InHeader,
        request: Rename2In,
        arguments: &mut Arguments,
    ) -> Result<Reply> {
        let old = take_location(header.nodeid, arguments)?;
        let new = take_location(request.newdir, arguments)?;
        self.tree.rename(old, new, request.flags, caller(header))?;
        Ok(Reply::EMPTY)
    }

    fn set_xattr(&mut self, nodeid: u64, arguments: &mut Arguments) -> Result<Reply> {
        let node = self.tree.table.open(nodeid)?;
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
                self.tree.container_user = Owner::parse(value()?).ok_or(Errno::INVAL)?;
                self.announce_owners();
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
