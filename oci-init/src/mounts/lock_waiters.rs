//! Lets a signal interrupt a wait for a file lock in a volume or a bind, which virtio-fs by itself does not. Init asks
//! the file server which threads wait, and has it end the wait of those that have a signal pending. A freeze counts as
//! one: the thread stops on its way out of the kernel, and asks for the lock again when it is thawed.

use std::time::Duration;
use std::{fs, thread};

use bulkhead_protocol::mounts::WAITERS_ATTRIBUTE;
use rustix::fs::{XattrFlags, getxattr, setxattr};

use rustix::io::Errno;

use crate::{cgroup, error};

/// How often the waiting threads are checked, since there is no event for another process's signals. Nothing is
/// checked while no thread waits.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Watches the threads that wait for locks, for as long as the file server with the directory `server` answers.
pub fn watch(server: &str) {
    let mut list = vec![0; 16 << 10];
    let mut signalled_before = Vec::new();
    loop {
        // This blocks until some thread waits.
        let length = match getxattr(server, WAITERS_ATTRIBUTE, &mut list[..]) {
            Ok(length) => length,
            // No container needs the server any more.
            Err(Errno::SHUTDOWN | Errno::NOENT) => return,
            Err(error) => return error::log(format_args!("list the waits for locks: {error}")),
        };
        let signalled: Vec<_> = String::from_utf8_lossy(&list[..length])
            .split_whitespace()
            .filter(|thread| has_pending_signal(thread) || cgroup::is_freezing(thread))
            .map(str::to_owned)
            .collect();
        for thread in &signalled {
            // A signal must be seen twice, because one that another thread of the process takes is gone by then.
            if signalled_before.contains(thread) {
                // The wait may have ended by itself. If it has not, the next round tries again.
                let _ = setxattr(
                    server,
                    WAITERS_ATTRIBUTE,
                    thread.as_bytes(),
                    XattrFlags::empty(),
                );
            }
        }
        signalled_before = signalled;
        thread::sleep(POLL_INTERVAL);
    }
}

/// Whether the thread with this id, or its process, has a signal pending that the thread does not block.
fn has_pending_signal(thread: &str) -> bool {
    let Ok(status) = fs::read_to_string(format!("/proc/{thread}/status")) else {
        return false;
    };
    let set = |name: &str| {
        let digits = status.lines().find_map(|line| line.strip_prefix(name));
        digits
            .and_then(|digits| u64::from_str_radix(digits.trim(), 16).ok())
            .unwrap_or(0)
    };
    (set("SigPnd:") | set("ShdPnd:")) & !set("SigBlk:") != 0
}
