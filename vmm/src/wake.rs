//! The signal by which a gateway wakes a suspended VM.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::event::{EventfdFlags, eventfd};

/// A descriptor that becomes readable when something arrives for the guest. That costs nothing until it is armed.
pub struct WakeSignal {
    is_armed: AtomicBool,
    event: OwnedFd,
}

impl WakeSignal {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            is_armed: false.into(),
            event: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        })
    }

    /// Forgets any earlier signal, and takes the next.
    pub fn arm(&self) {
        // This fails only if there is none.
        let _ = rustix::io::read(&self.event, &mut [0; size_of::<u64>()]);
        self.is_armed.store(true, Ordering::SeqCst);
    }

    pub fn is_armed(&self) -> bool {
        self.is_armed.load(Ordering::SeqCst)
    }

    /// Makes the descriptor readable, if the signal is armed.
    pub fn raise(&self) {
        if self.is_armed() && self.is_armed.swap(false, Ordering::SeqCst) {
            // This fails only if the counter is full, and then it is readable.
            let _ = rustix::io::write(&self.event, &1_u64.to_ne_bytes());
        }
    }
}

impl AsFd for WakeSignal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}
