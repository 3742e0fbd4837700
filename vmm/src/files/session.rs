//! Answers each request: at once, or later if it waits for a lock or for the disk.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::mpsc::{self, SyncSender};

use bulkhead_protocol::mounts::{USER_ATTRIBUTE, WAITERS_ATTRIBUTE};
use libc::{S_IFDIR, S_IFLNK, S_IFMT, S_IFREG};
use rustix::fs::{FallocateFlags, OFlags, SeekFrom, fallocate, fdatasync, fsync, seek, syncfs};
use rustix::io::{Errno, Result, fcntl_dupfd_cloexec};
use zerocopy::{Immutable, IntoBytes};

use super::guise::parse_owner;
use super::handles::{self, Handles};
use super::locks::Locks;
use super::replies::Replies;
use super::tree::{Creation, Tree};
use super::waiters::Waiters;
use super::wire::opcode::*;
use super::wire::{
    self, Arguments, Entry, Init, InitLimits, Lock, Name, ROOT, RequestHeader, Transfer, feature,
};
use super::{Share, xattrs};

const MAX_PENDING_SYNCS: usize = 64;

/// A reply's body, or `None` if there is to be none yet.
type Outcome = Result<Option<Vec<u8>>>;
type Flush = (u64, fn(OwnedFd) -> Result<()>, Vec<OwnedFd>);

pub struct Session {
    tree: Tree,
    handles: Handles,
    locks: Locks,
    replies: Replies,
    waiters: Waiters,
    flusher: SyncSender<Flush>,
}

fn reply(value: impl IntoBytes + Immutable) -> Outcome {
    Ok(Some(value.as_bytes().to_vec()))
}

/// A size of zero asks how large the value is.
fn reply_within(value: Vec<u8>, size: u32) -> Outcome {
    match size as usize {
        0 => reply(value.len() as u64),
        size if size < value.len() => Err(Errno::RANGE),
        _ => Ok(Some(value)),
    }
}

fn reply_in_parts(first: &[u8], second: &[u8]) -> Outcome {
    Ok(Some([first, second].concat()))
}

fn creation<'a>(header: &RequestHeader, name: Name<'a>, mode: u32, device: u32) -> Creation<'a> {
    Creation {
        parent: header.node,
        name,
        mode,
        device,
        owner: (header.uid, header.gid),
    }
}

impl Session {
    pub fn new(shares: Vec<Share>, host_user: u32, replies: Replies) -> io::Result<Self> {
        let (flusher, flushes) = mpsc::sync_channel::<Flush>(MAX_PENDING_SYNCS);
        let late = replies.clone();
        crate::spawn("flush", move || {
            for (unique, flush, files) in flushes {
                late.send(
                    unique,
                    files.into_iter().try_for_each(flush).map(|()| &[][..]),
                );
            }
        })?;

        Ok(Self {
            tree: Tree::new(shares, host_user)?,
            handles: Handles::default(),
            locks: Locks::default(),
            waiters: Waiters::new(replies.clone()),
            replies,
            flusher,
        })
    }

    pub fn serve(&mut self, message: &[u8]) {
        let mut arguments = Arguments(message);
        if let Ok(header) = arguments.take::<RequestHeader>()
            && let Some(outcome) = self.answer(&header, &mut arguments).transpose()
        {
            self.replies
                .send(header.unique, outcome.as_deref().map_err(|error| *error));
        }
    }

    fn answer(&mut self, header: &RequestHeader, arguments: &mut Arguments) -> Outcome {
        match header.opcode {
            INIT => Self::negotiate(arguments.take()?),
            DESTROY => reply(()),
            GETXATTR | SETXATTR if header.node == ROOT => self.answer_init(header, arguments),
            GETXATTR | LISTXATTR | SETXATTR | REMOVEXATTR => {
                self.answer_about_xattrs(header, arguments)
            }
            GETLK | SETLK | SETLKW => self.answer_about_locks(header, arguments.take()?),
            OPEN | OPENDIR | CREATE | READ | WRITE | READDIR | FLUSH | RELEASE | RELEASEDIR
            | FALLOCATE | LSEEK => self.answer_about_handles(header, arguments),
            FSYNC | FSYNCDIR | SYNCFS => self.flush(header, arguments),
            _ => self.answer_about_nodes(header, arguments),
        }
    }

    /// There is no write-back cache, so a write has reached the host when it returns.
    fn negotiate(offer: Init) -> Outcome {
        let wanted = feature::ASYNC_READ
            | feature::POSIX_LOCKS
            | feature::ATOMIC_O_TRUNC
            | feature::BIG_WRITES
            | feature::FLOCK_LOCKS
            | feature::AUTO_INVAL_DATA
            | feature::PARALLEL_DIROPS
            | feature::MAX_PAGES
            | feature::HANDLE_KILLPRIV_V2;
        let accepted = Init {
            major: 7,
            minor: 38,
            features: offer.features & wanted,
            ..offer
        };
        let limits = InitLimits {
            max_background: 64,
            congestion_threshold: 48,
            max_write: wire::MAX_DATA,
            time_granularity: 1,
            max_pages: wire::MAX_PAGES,
            ..InitLimits::default()
        };
        reply_in_parts(accepted.as_bytes(), limits.as_bytes())
    }

    fn answer_about_nodes(&mut self, header: &RequestHeader, arguments: &mut Arguments) -> Outcome {
        let (tree, node) = (&mut self.tree, header.node);

        match header.opcode {
            LOOKUP => reply(tree.look_up(node, arguments.name()?)?),
            FORGET => {
                tree.forget(node, arguments.take()?);
                Ok(None)
            }
            BATCH_FORGET => {
                let _count: u64 = arguments.take()?;
                while let Ok([node, lookups]) = arguments.take::<[u64; 2]>() {
                    tree.forget(node, lookups);
                }
                Ok(None)
            }
            GETATTR => Ok(Some(tree.attributes(node)?.with_no_timeout())),
            SETATTR => Ok(Some(
                tree.set_attributes(node, &arguments.take()?)?
                    .with_no_timeout(),
            )),
            STATFS => reply(tree.space(node)?),
            READLINK => tree.node(node)?.link_target().map(Some),
            SYMLINK => reply(tree.create_link(
                &creation(header, arguments.name()?, S_IFLNK | 0o777, 0),
                arguments.text()?,
            )?),
            MKNOD => {
                let [mode, device, _, _]: [u32; 4] = arguments.take()?;
                reply(
                    tree.create_file(
                        &creation(header, arguments.name()?, mode, device),
                        OFlags::RDONLY,
                        &[],
                    )?
                    .0,
                )
            }
            MKDIR => {
                let [mode, _]: [u32; 2] = arguments.take()?;
                reply(tree.create_directory(&creation(
                    header,
                    arguments.name()?,
                    S_IFDIR | mode & !S_IFMT,
                    0,
                ))?)
            }
            UNLINK | RMDIR => {
                reply(tree.remove(node, arguments.name()?, header.opcode == RMDIR)?)
            }
            RENAME | RENAME2 => {
                let target = arguments.take()?;
                let [flags, _]: [u32; 2] = if header.opcode == RENAME2 {
                    arguments.take()?
                } else {
                    [0; 2]
                };
                reply(tree.rename(
                    (node, arguments.name()?),
                    (target, arguments.name()?),
                    flags,
                )?)
            }
            LINK => reply(tree.link(arguments.take()?, node, arguments.name()?)?),
            _ => Err(Errno::NOSYS),
        }
    }

    fn answer_about_handles(
        &mut self,
        header: &RequestHeader,
        arguments: &mut Arguments,
    ) -> Outcome {
        match header.opcode {
            OPENDIR if header.node == ROOT => reply([0_u64; 2]),
            READDIR if header.node == ROOT => {
                Ok(Some(handles::list_shares(&self.tree, &arguments.take()?)))
            }
            OPEN | OPENDIR => {
                let [flags, more]: [u32; 2] = arguments.take()?;
                reply([self.open(header.node, flags, more)?, 0])
            }
            CREATE => {
                let [flags, mode, _, more]: [u32; 4] = arguments.take()?;
                let (entry, handle) = self.create(
                    &creation(header, arguments.name()?, S_IFREG | mode & !S_IFMT, 0),
                    flags,
                    more,
                )?;
                reply_in_parts(entry.as_bytes(), [handle, 0].as_bytes())
            }
            READ | WRITE | READDIR => {
                let transfer: Transfer = arguments.take()?;
                let handle = self.handles.get(transfer.handle)?;
                match header.opcode {
                    READ => handle.read(&transfer).map(Some),
                    WRITE => reply([handle.write(&transfer, arguments.bytes(transfer.size)?)?, 0]),
                    _ => handle.list(&mut self.tree, &transfer).map(Some),
                }
            }
            FLUSH => {
                let [_, _, owner]: [u64; 3] = arguments.take()?;
                self.locks.drop_owner(header.node, owner);
                reply(())
            }
            FALLOCATE => {
                let ([handle, offset, length], mode): ([u64; 3], u32) =
                    (arguments.take()?, arguments.take()?);
                reply(fallocate(
                    &self.handles.get(handle)?.file,
                    FallocateFlags::from_bits_retain(mode),
                    offset,
                    length,
                )?)
            }
            LSEEK => {
                let ([handle, offset], whence): ([u64; 2], i32) =
                    (arguments.take()?, arguments.take()?);
                let position = if whence == libc::SEEK_HOLE {
                    SeekFrom::Hole(offset)
                } else {
                    SeekFrom::Data(offset)
                };
                reply(seek(&self.handles.get(handle)?.file, position)?)
            }
            _ => {
                let handle = arguments.take()?;
                self.locks.drop_handle(handle);
                self.handles.close(handle);
                reply(())
            }
        }
    }

    fn open(&mut self, node: u64, flags: u32, more_flags: u32) -> Result<u64> {
        let node = self.tree.node(node)?;
        let file = node.open(handles::access(flags))?;
        if more_flags & wire::OPEN_KILL_SUIDGID != 0 {
            node.drop_privileges()?;
        }
        Ok(self.handles.add(node, file))
    }

    fn create(&mut self, creation: &Creation, flags: u32, more_flags: u32) -> Result<(Entry, u64)> {
        match self.tree.create_file(creation, handles::access(flags), &[]) {
            Ok((entry, file)) => Ok((entry, self.handles.add(self.tree.node(entry.node)?, file))),
            // Someone else has made it since the guest looked.
            Err(Errno::EXIST) if flags & OFlags::EXCL.bits() == 0 => {
                let entry = self.tree.look_up(creation.parent, creation.name)?;
                let is_regular = entry.attributes.mode & S_IFMT == S_IFREG;
                let opened = if is_regular {
                    self.open(entry.node, flags, more_flags)
                } else {
                    Err(Errno::EXIST)
                };
                Ok((
                    entry,
                    opened.inspect_err(|_| self.tree.forget(entry.node, 1))?,
                ))
            }
            Err(error) => Err(error),
        }
    }

    fn flush(&mut self, header: &RequestHeader, arguments: &mut Arguments) -> Outcome {
        let work: Flush = if header.opcode == SYNCFS {
            let writable = self
                .tree
                .shares
                .iter()
                .filter(|share| !share.rules.read_only);
            (
                header.unique,
                syncfs,
                writable
                    .filter_map(|share| share.open(OFlags::RDONLY).ok())
                    .collect(),
            )
        } else {
            let (handle, flags): (u64, u32) = (arguments.take()?, arguments.take()?);
            let file = fcntl_dupfd_cloexec(&self.handles.get(handle)?.file, 0)?;
            (
                header.unique,
                if flags & wire::SYNC_DATA_ONLY == 0 {
                    fsync
                } else {
                    fdatasync
                },
                vec![file],
            )
        };
        self.flusher
            .send(work)
            .map(|()| None)
            .map_err(|_| Errno::IO)
    }

    fn answer_about_xattrs(
        &mut self,
        header: &RequestHeader,
        arguments: &mut Arguments,
    ) -> Outcome {
        let node = self.tree.node(header.node)?;
        if header.opcode == REMOVEXATTR {
            return reply(xattrs::remove(&node, arguments.text()?.to_bytes())?);
        }
        let [size, flags]: [u32; 2] = arguments.take()?;
        match header.opcode {
            GETXATTR => reply_within(xattrs::get(&node, arguments.text()?.to_bytes())?, size),
            LISTXATTR => reply_within(xattrs::list(&node)?, size),
            _ => reply(xattrs::set(
                &node,
                arguments.text()?.to_bytes(),
                arguments.bytes(size)?,
                flags,
            )?),
        }
    }

    /// Init speaks to the server through attributes of the root. Nothing it says gives the guest more than it has.
    fn answer_init(&mut self, header: &RequestHeader, arguments: &mut Arguments) -> Outcome {
        let [size, _]: [u32; 2] = arguments.take()?;
        let name = arguments.text()?.to_str().unwrap_or_default();
        let value = || str::from_utf8(arguments.bytes(size)?).map_err(|_| Errno::INVAL);
        match (header.opcode, name) {
            (SETXATTR, USER_ATTRIBUTE) => {
                self.tree.container_user = parse_owner(value()?).ok_or(Errno::INVAL)?
            }
            (SETXATTR, WAITERS_ATTRIBUTE) => self
                .waiters
                .interrupt(value()?.parse().map_err(|_| Errno::INVAL)?),
            (GETXATTR, WAITERS_ATTRIBUTE) => {
                return self.waiters.watch(header.unique).map(|()| None);
            }
            _ => return Err(Errno::NODATA),
        }
        reply(())
    }

    fn answer_about_locks(&mut self, header: &RequestHeader, lock: Lock) -> Outcome {
        let handle = self.handles.get(lock.handle)?;
        if header.opcode == GETLK {
            return reply(self.locks.test(header.node, handle, &lock)?);
        }
        match self.locks.set(header.node, handle, &lock) {
            Err(Errno::AGAIN) if header.opcode == SETLKW => {
                self.waiters.add(*header, lock).map(|()| None)
            }
            outcome => reply(outcome?),
        }
    }

    /// Says whether any request still waits.
    pub fn retry_locks(&mut self) -> bool {
        self.waiters
            .retry(|node, lock| self.locks.set(node, self.handles.get(lock.handle)?, lock))
    }
}
