//! The file server's fanotify group, which needs no privilege as long as it marks single files and directories.

use std::collections::HashSet;
use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd};

use libc::*;
use rustix::event::{EventfdFlags, eventfd};
use tracing::{debug, warn};

use super::event::HostEvent;
use crate::files::node::Node;

/// What a directory's mark reports, of itself and its entries.
const DIRECTORY_EVENTS: u64 = FAN_CREATE
    | FAN_DELETE
    | FAN_RENAME
    | FAN_MODIFY
    | FAN_ATTRIB
    | FAN_CLOSE_WRITE
    | FAN_ONDIR
    | FAN_EVENT_ON_CHILD;
/// What a file's mark reports, by whichever name the file is used. Opens are among them, because a write through a
/// shared mapping raises no event.
const FILE_EVENTS: u64 = FAN_MODIFY | FAN_ATTRIB | FAN_OPEN | FAN_CLOSE_WRITE | FAN_CLOSE_NOWRITE;
/// The most files that one server marks. Each mark keeps an inode in the host's memory.
const MAX_FILE_MARKS: usize = 65_536;
/// A server marks files up to this fraction of the user's limit, which leaves room for directories and other servers.
const FILE_MARKS_DIVISOR: usize = 4;
const READ_SIZE: usize = 64 << 10;
/// More than the longest event, which has three handles and two names.
const MAX_EVENT_SIZE: usize = 2048;
/// The most reads in one turn, so that a flood of events cannot starve the guest. They cover a full queue.
const MAX_READS: usize = 256;

/// A fanotify group, with the flag that tells the runner of events that have left it but not yet reached the guest.
pub struct Group {
    /// The group itself, which is readable while it has events.
    pub events: File,
    /// An eventfd that is readable from before an event is read until the guest has applied it.
    pub unapplied: File,
}

impl Group {
    /// Creates a group. That needs Linux 5.17, and one of the user's `fs.fanotify.max_user_groups`.
    pub fn new() -> io::Result<Self> {
        let flags = FAN_CLASS_NOTIF | FAN_CLOEXEC | FAN_NONBLOCK | FAN_REPORT_DFID_NAME_TARGET;
        // SAFETY: the call takes no pointer.
        let descriptor = unsafe { fanotify_init(flags, O_RDONLY.cast_unsigned()) };
        if descriptor == -1 {
            return Err(io::Error::last_os_error());
        }
        Ok(Self {
            // SAFETY: the descriptor is new, and nothing else owns it.
            events: unsafe { File::from_raw_fd(descriptor) },
            unapplied: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?.into(),
        })
    }

    /// Sets the flag on behalf of a server that has yet to start, and whose guest is behind from the first.
    pub fn set_unapplied(&self) -> io::Result<()> {
        Ok(rustix::io::write(&self.unapplied, &1_u64.to_ne_bytes()).map(drop)?)
    }

    /// Adds or removes a node's mark, as `action` says.
    fn change_mark(&self, action: c_uint, node: &Node) -> io::Result<()> {
        let mask = if node.is_directory() {
            DIRECTORY_EVENTS
        } else {
            FILE_EVENTS
        };
        let path = CString::new(node.proc_path())?;
        // SAFETY: the path is a C string that outlives the call.
        match unsafe {
            fanotify_mark(
                self.events.as_raw_fd(),
                action,
                mask,
                AT_FDCWD,
                path.as_ptr(),
            )
        } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// Marks files and directories, and reads their events.
pub struct Watcher {
    /// The group, or the reason why there is none.
    group: Result<Group, String>,
    is_unapplied_set: bool,
    file_marks_left: usize,
    own_pid: u32,
    buffer: Vec<u8>,
    /// The reasons for not watching that the log already has.
    logged_reasons: HashSet<String>,
}

impl Watcher {
    /// Creates a watcher. It reads the user's limit on marks, so it must be called before the process is confined.
    pub fn new(group: Result<Group, String>) -> Self {
        let limit = fs::read_to_string("/proc/sys/fs/fanotify/max_user_marks");
        let limit = limit
            .ok()
            .and_then(|text| text.trim().parse().ok())
            .unwrap_or(usize::MAX);
        Self {
            group,
            is_unapplied_set: false,
            file_marks_left: MAX_FILE_MARKS.min(limit / FILE_MARKS_DIVISOR),
            own_pid: std::process::id(),
            buffer: vec![0; READ_SIZE],
            logged_reasons: HashSet::new(),
        }
    }

    /// Returns a descriptor that is readable while there are events.
    pub fn events(&self) -> Option<BorrowedFd<'_>> {
        self.group.as_ref().ok().map(|group| group.events.as_fd())
    }

    /// Logs, once for each reason, that something cannot be watched.
    pub fn log_unwatched(&mut self, reason: &str) {
        if !self.logged_reasons.contains(reason) {
            self.logged_reasons.insert(reason.to_owned());
            warn!(
                "cannot watch part of a mount, so it is slower and may raise no inotify events: {reason}"
            );
        }
    }

    /// Starts watching a node, and returns whether that was possible.
    pub fn mark(&mut self, node: &Node) -> bool {
        let is_file = !node.is_directory();
        let reason = match &self.group {
            Err(reason) => format!("no fanotify group (see fs.fanotify.max_user_groups): {reason}"),
            Ok(_) if is_file && self.file_marks_left == 0 => {
                "it has used its share of fs.fanotify.max_user_marks".to_owned()
            }
            Ok(group) => match group.change_mark(FAN_MARK_ADD, node) {
                Ok(()) => {
                    self.file_marks_left -= usize::from(is_file);
                    return true;
                }
                Err(error) if error.raw_os_error() == Some(ENOSPC) => {
                    "the user has used all of fs.fanotify.max_user_marks".to_owned()
                }
                Err(error) => error.to_string(),
            },
        };
        self.log_unwatched(&reason);
        false
    }

    /// Removes a node's mark. One that stays costs only events that nothing matches.
    pub fn unmark(&self, node: &Node) {
        if let Ok(group) = &self.group
            && let Err(error) = group.change_mark(FAN_MARK_REMOVE, node)
        {
            debug!(%error, "could not remove a fanotify mark");
        }
    }

    /// Lets another file have the mark that one no longer needs.
    pub fn release_file_mark(&mut self) {
        self.file_marks_left += 1;
    }

    /// Takes all the events so far. The runner holds back the guest's input until [`Self::set_unapplied`] says that
    /// they have been applied.
    pub(super) fn take_events(&mut self) -> io::Result<Vec<HostEvent>> {
        self.set_unapplied(true)?;
        let mut events = Vec::new();
        let Ok(group) = &self.group else {
            return Ok(events);
        };
        for _ in 0..MAX_READS {
            let length = match rustix::io::read(&group.events, &mut self.buffer[..]) {
                Err(rustix::io::Errno::AGAIN) => break,
                outcome => outcome?,
            };
            let mut unread = &self.buffer[..length];
            events.extend(std::iter::from_fn(|| {
                HostEvent::take(&mut unread, self.own_pid)
            }));
            // A read ends early only when the queue is empty.
            if length + MAX_EVENT_SIZE <= READ_SIZE {
                break;
            }
        }
        Ok(events)
    }

    /// Tells the runner whether there are changes that the guest has yet to apply.
    pub fn set_unapplied(&mut self, is_unapplied: bool) -> io::Result<()> {
        if let Ok(group) = &self.group
            && is_unapplied != self.is_unapplied_set
        {
            if is_unapplied {
                group.set_unapplied()?;
            } else {
                rustix::io::read(&group.unapplied, &mut [0; size_of::<u64>()])?;
            }
            self.is_unapplied_set = is_unapplied;
        }
        Ok(())
    }
}
