//! The `bulkhead` binary: a Docker engine that runs every container in its own microVM.

#![forbid(unsafe_code)]

mod audit;
mod build;
mod chunks;
mod cli;
mod compression;
mod containers;
mod cpu_set;
mod digest;
mod emulators;
mod engine;
mod error;
mod events;
mod filters;
mod go_json;
mod host;
mod host_path;
mod http;
mod images;
mod kernel;
mod keyed_mutex;
mod metrics;
mod mounts;
mod networks;
mod policy;
mod procfs;
mod reference;
mod sandboxes;
mod settings;
mod store;
mod volumes;
mod xdg;

use std::process::ExitCode;
use std::sync::{Mutex, MutexGuard, PoisonError};

use bulkhead_vmm::{binder, files, heap, runner, tmpfs};

static OCI_INIT: &[u8] = include_bytes!(env!("OCI_INIT"));

fn main() -> ExitCode {
    // Before anything else: a runner has to be small, and to have no thread until it is in its jail.
    if let [_, subcommand, argument] = &std::env::args_os().collect::<Vec<_>>()[..] {
        match subcommand.to_str() {
            Some(runner::SUBCOMMAND) => runner::main(&argument.to_string_lossy(), OCI_INIT),
            Some(files::SUBCOMMAND) => files::main(&argument.to_string_lossy()),
            Some(binder::SUBCOMMAND) => binder::main(&argument.to_string_lossy()),
            Some(tmpfs::SUBCOMMAND) => tmpfs::main(&argument.to_string_lossy()),
            _ => {}
        }
    }
    // The spare room holds the buffers of a transfer, which would otherwise be mapped anew all the time.
    heap::limit(2, 4 << 20);
    cli::run().unwrap_or_else(|error| {
        eprintln!("bulkhead: {error:#}");
        ExitCode::FAILURE
    })
}

/// Locks a mutex. One request's panic must not fail every later one.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Property tests are seeded, so that a failure repeats.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
