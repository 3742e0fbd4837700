//! The runner: the process that holds one VM, serves the daemon's requests about it, and outlives the daemon.
//!
//! `guest` is the VM and the way to its init. Each `container` in it has a `server`, which takes the requests of
//! [`protocol`] on a socket of its own, and a `supervisor`, which owns the state of its workload once there is one.

mod accept;
mod clock;
mod container;
mod disks;
mod growth;
mod guest;
pub(crate) mod handshake;
mod occupancy;
pub mod protocol;
mod server;
pub(crate) mod shares;
mod snapshots;
mod streams;
mod supervisor;
mod suspension;
mod warm;

use std::convert::Infallible;
use std::fmt::Display;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;

use anyhow::Context;
use serde::{Deserialize, Serialize};

use self::container::Container;
use self::guest::Guest;
use self::protocol::PROTOCOL_VERSION;
use self::server::Server;
use crate::machine::MachineConfig;
use crate::{descriptors, logging, subprocess};

/// The name of the subcommand that must lead to [`main`].
pub const SUBCOMMAND: &str = "runner";

/// What a runner is started with.
#[derive(Serialize, Deserialize)]
pub(crate) struct Argument {
    pub machine: MachineConfig,
    /// Whether standard output is the memory that the clones of the machine's template share.
    pub has_shared_memory: bool,
}

/// Turns this process into a runner. `argument` is what followed the subcommand, and `init` is the guest's first
/// program. Standard input is the socket to listen on. The process must not have started a thread.
pub fn main(argument: &str, init: &[u8]) -> ! {
    std::panic::set_hook(Box::new(|panic| exit_with_failure(panic)));
    let Err(error) = run(argument, init);
    logging::flush();
    exit_with_failure(format_args!("{error:#}"))
}

/// Ends the process, and leaves `cause` in the log for the daemon to report.
fn exit_with_failure(cause: impl Display) -> ! {
    logging::write_fatal(&format!("the runner failed: {cause}"));
    std::process::exit(1)
}

fn run(argument: &str, init: &[u8]) -> anyhow::Result<Infallible> {
    let Argument {
        machine: config,
        has_shared_memory,
    } = subprocess::init(argument)?;
    let shared_memory = has_shared_memory
        .then(|| std::io::stdout().as_fd().try_clone_to_owned())
        .transpose()?;
    let listener = UnixListener::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    // Neither the daemon's terminal nor a signal to its process group should reach the runner.
    rustix::process::setsid().context("start a session")?;
    rustix::thread::set_name(c"bulkhead-runner")?;
    // An arena for each thread would cost more than a runner's whole heap.
    crate::heap::limit(1, 128 << 10);
    tracing::info!(
        protocol_version = PROTOCOL_VERSION,
        cpus = config.cpus,
        memory_mib = config.memory_mib,
        from_snapshot = config.snapshot.is_some(),
        "the runner started"
    );

    descriptors::read_limit();
    let guest = Guest::boot(&config, shared_memory.map(Into::into), init)?;
    accept::serve(&Server::new(Container::first(guest, listener)));
    // Other containers are still in the VM, and the last to leave ends the process.
    loop {
        std::thread::park();
    }
}
