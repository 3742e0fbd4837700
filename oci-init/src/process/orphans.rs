//! Reaps the orphans of containers that share init's PID namespace. In any other namespace, its own PID 1 does that.

use std::collections::BTreeSet;
use std::mem::MaybeUninit;
use std::sync::{Condvar, Mutex, MutexGuard, Once, PoisonError};
use std::thread;

use rustix::process::{Pid, RawPid, WaitOptions, waitpid};

use crate::error::{self, Context};
use crate::lock;

/// The children that a thread of init's waits for, and that the reaper must therefore leave alone.
static AWAITED: Mutex<BTreeSet<RawPid>> = Mutex::new(BTreeSet::new());
/// Is notified when one of them is added or removed.
static CHANGED: Condvar = Condvar::new();

/// Is held across a fork, so that the reaper cannot see the child before it is known.
pub struct Forking(MutexGuard<'static, BTreeSet<RawPid>>);

impl Forking {
    pub fn begin() -> Self {
        Self(lock(&AWAITED))
    }

    /// Notes that the caller will reap `child`, and call [`forget`] afterwards.
    pub fn end(mut self, child: Pid) {
        self.0.insert(child.as_raw_pid());
        CHANGED.notify_all();
    }
}

/// Notes that `child` has been reaped.
pub fn forget(child: Pid) {
    lock(&AWAITED).remove(&child.as_raw_pid());
    CHANGED.notify_all();
}

/// Starts the reaper's thread, unless it runs already.
pub fn start_reaper() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let spawned = thread::Builder::new().spawn(reap);
        error::log_if_failed(spawned.context("start the reaper"));
    });
}

/// Waits until some child has ended, and leaves it a zombie. Returns `None` if init has no child.
fn next_zombie() -> Option<Pid> {
    let mut info = MaybeUninit::<libc::siginfo_t>::zeroed();
    let options = libc::WEXITED | libc::WNOWAIT;
    // SAFETY: the kernel writes one `siginfo_t`, and its pid stays zero if the call fails.
    Pid::from_raw(unsafe {
        libc::waitid(libc::P_ALL, 0, info.as_mut_ptr(), options);
        info.assume_init().si_pid()
    })
}

fn reap() {
    loop {
        let zombie = next_zombie();
        let awaited = lock(&AWAITED);
        let is_stuck = |awaited: &mut BTreeSet<RawPid>| match zombie {
            Some(zombie) => awaited.contains(&zombie.as_raw_pid()),
            None => awaited.is_empty(),
        };
        let awaited = CHANGED.wait_while(awaited, is_stuck);
        drop(awaited.unwrap_or_else(PoisonError::into_inner));
        if zombie.is_some() {
            // This fails for a child that its own thread has reaped meanwhile.
            let _ = waitpid(zombie, WaitOptions::NOHANG);
        }
    }
}
