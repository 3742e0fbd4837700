//! One sandbox: a runner process with a microVM inside it.
//!
//! [`runner`] is that process, and [`client`] is how the daemon starts it and speaks to it. A runner has a CPU engine
//! (`kvm` or `qemu`, behind [`engines`]), the devices in `virtio`, and a `gateway` for its network, with a proxy for its
//! [`secrets`]. It runs a [`task`],
//! writes [`records`] of it, and is confined by [`jail`]. [`files`] is a second process, which serves the mounts,
//! and [`tmpfs`] makes those that live in the host's memory. [`binder`] is a third, for `--network host`.

pub mod binder;
pub mod client;
mod console;
mod descriptors;
pub mod disk;
pub mod egress;
pub mod engines;
pub mod files;
mod frames;
mod gateway;
pub mod heap;
pub mod jail;
mod kvm;
pub mod logging;
pub mod machine;
pub mod network;
pub mod procfs;
mod qemu;
pub mod records;
pub mod runner;
pub mod secrets;
pub mod sparse;
mod subprocess;
pub mod task;
pub mod tls;
pub mod tmpfs;
mod virtio;
mod wake;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use self::descriptors::path as descriptor_path;
#[cfg(feature = "fuzzing")]
pub use self::{
    files::fuzzing::fuzz_file_server, gateway::fuzzing::fuzz_gateway,
    secrets::fuzzing::fuzz_secrets, virtio::fuzzing::fuzz_devices,
};

/// Locks a mutex. A panic ends the runner, so no thread lives to see a poisoned one.
fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether `error` says only that the other end of a socket has gone.
fn is_disconnect(error: &std::io::Error) -> bool {
    use std::io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
}

/// Starts a named thread.
fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> std::io::Result<std::thread::JoinHandle<T>> {
    std::thread::Builder::new()
        .name(name.to_owned())
        .spawn(work)
}

/// Returns the settings of a property test, which is seeded so that a failure repeats.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
