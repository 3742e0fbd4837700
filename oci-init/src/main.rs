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
mod clock;
mod connection;
mod copy;
mod disks;
mod error;
mod file_ops;
mod layer_input;
mod loop_device;
mod mini_init;
mod mounts;
mod netlink;
mod network;
mod process;
mod root;
mod runtime;
mod server;
mod top;
mod users;
mod warm;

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
    let Err(failure) = boot::set_up().and_then(|()| runtime::block_on(server::serve()));
    // The kernel panics when PID 1 exits, and the host reports the console.
    error::log(failure);
    std::process::exit(1);
}
