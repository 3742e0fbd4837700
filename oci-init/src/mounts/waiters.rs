//! Lets a signal interrupt a wait for a file lock, which virtio-fs by itself does not.

use std::time::Duration;
use std::{fs, thread};

use bulkhead_protocol::mounts::WAITERS_ATTRIBUTE;
use rustix::fs::{XattrFlags, getxattr, setxattr};

use super::SHARES;

/// There is no event for another process's signals. This runs only while some thread waits.
const INTERVAL: Duration = Duration::from_millis(50);

pub fn watch() {
    let (mut list, mut suspects) = (vec![0; 16 << 10], Vec::new());
    loop {
        let length = match getxattr(SHARES, WAITERS_ATTRIBUTE, &mut list[..]) {
            Ok(length) => length,
            Err(error) => return eprintln!("oci-init: list the waits for locks: {error}"),
        };
        let waiting = String::from_utf8_lossy(&list[..length]);
        let is_signalled = |thread: &&str| {
            fs::read_to_string(format!("/proc/{thread}/status"))
                .is_ok_and(|status| has_signal(&status))
        };
        let signalled: Vec<_> = waiting
            .split_whitespace()
            .filter(is_signalled)
            .map(str::to_owned)
            .collect();
        // A signal that another thread of the process takes is gone by the second look.
        for thread in signalled.iter().filter(|thread| suspects.contains(*thread)) {
            let _ = setxattr(
                SHARES,
                WAITERS_ATTRIBUTE,
                thread.as_bytes(),
                XattrFlags::empty(),
            );
        }
        suspects = signalled;
        thread::sleep(INTERVAL);
    }
}

fn has_signal(status: &str) -> bool {
    let set = |name: &str| {
        let digits = status.lines().find_map(|line| line.strip_prefix(name));
        digits
            .and_then(|digits| u64::from_str_radix(digits.trim(), 16).ok())
            .unwrap_or(0)
    };
    (set("SigPnd:") | set("ShdPnd:")) & !set("SigBlk:") != 0
}
