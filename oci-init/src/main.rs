//! PID 1 of a Bulkhead guest. It boots knowing nothing of its container ([`boot`]), and then does what the host asks
//! over vsock ([`server`]). The requests are defined in the crate `bulkhead-protocol`.
//!
//! The same binary is also the init of `docker run --init` ([`mini_init`]).

mod affinity;
mod archive;
mod balloon;
mod boot;
mod cgroup;
mod changes;
mod chroot;
mod clock;
mod connection;
mod container;
mod copy;
mod disks;
mod emulators;
mod error;
mod file_ops;
mod kernel;
mod launch;
mod layer_input;
mod loop_device;
mod memory;
mod mini_init;
mod mounts;
mod namespaces;
mod network;
mod prepare;
mod process;
mod root;
mod runtime;
mod server;
mod top;
mod transfers;
mod trust;
mod users;
mod warm;
mod workspace;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks a mutex. A panic ends the guest, so no thread lives to see a poisoned one.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn main() {
    if std::env::args_os()
        .next()
        .is_some_and(|name| name == mini_init::PATH)
    {
        mini_init::run();
    }
    // Booting rearranges mounts, which would harm a real system.
    if std::process::id() != 1 {
        eprintln!("oci-init runs only as PID 1 of a Bulkhead guest");
        std::process::exit(2);
    }
    let Err(failure) = boot::set_up().and_then(|first| runtime::block_on(server::serve(first)));
    // The kernel panics when PID 1 exits, and the host reports the console.
    error::log(failure);
    std::process::exit(1);
}
