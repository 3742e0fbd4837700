//! What the host and the guest's init say to each other.
//!
//! Each operation has a vsock connection of its own, so one that stalls holds up no other. The host dials
//! [`INIT_PORT`] and sends a [`Request`]; the variant says what follows. A newer daemon may speak to an older init,
//! so messages are JSON, and a field that is added needs a default.

mod failure;
mod files;
pub mod frame;
pub mod mounts;
mod network;
mod process;
mod usage;
pub mod warm;

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

pub use failure::{Failure, FailureKind, Reply};
pub use files::{BUILD_SCRIPT, Change, ChangeKind, Extraction, PathStatus, Placement, SourceKind};
pub use network::{Interface, Interfaces, RESOLVER};
pub use process::{
    ExecRequest, Exit, Limits, Process, ProcessName, ResourceLimit, TerminalSize, Tmpfs, Workload,
};
pub use usage::{ProcessInfo, Usage};

/// Where init listens.
pub const INIT_PORT: u32 = 1024;
/// The host port that init dials once, to say that it listens.
pub const READY_PORT: u32 = 1025;

/// The first message of a connection. Each is answered by a [`Reply`], of `()` unless stated.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// Readies a guest that waits for a container, or one that is saved or restored.
    Warm(warm::Warming),
    /// Mounts the container's root from the two disks, which have just been given their backing.
    Prepare(Preparation),
    /// Makes the mounts known, once, after `Prepare`.
    Mount(mounts::Mounts),
    /// Copies what the image has at the target of this mount into it.
    FillMount(String),
    /// Starts the workload in fresh namespaces. After the reply, input and output frames flow, and an [`Exit`]
    /// follows the last byte of output.
    Run(Box<Workload>),
    /// Starts a process beside the workload. Frames as for `Run`.
    Exec(Box<ExecRequest>),
    /// Sends the workload this signal.
    Signal(i32),
    /// Resizes a process's terminal.
    Resize(ProcessName, TerminalSize),
    /// Replaces the limits of the workload's control group.
    SetLimits(Limits),
    /// Freezes or thaws the workload and its execs.
    SetFrozen(bool),
    /// Makes the interfaces and the files in `/etc` these.
    SetNetwork(Interfaces),
    /// Sets the wall clock.
    SetClock(SystemTime),
    /// Replies with [`Usage`].
    Usage,
    /// After the reply: a [`ProcessInfo`] for each process, then a second reply.
    Processes,
    /// After the reply: a [`Change`] for each path that differs from the image, then a second reply.
    Changes,
    /// After the reply: the root file system as a tar in data frames, then a second reply.
    Export,
    /// Replies with the [`PathStatus`] of a path.
    StatPath(String),
    /// Replies with the [`PathStatus`] of a path. Its tar follows as for `Export`.
    ReadArchive(String),
    /// After the reply the host sends a tar in data frames and an end frame. A second reply gives the result.
    WriteArchive(Extraction),
    /// Applies a layer to the image disk, and leaves that disk unmounted. Frames as for `WriteArchive`.
    ApplyLayer,
    /// After the reply, init waits for an end frame, and keeps the VM meanwhile even if the workload ends. It then
    /// syncs the disk, and sends the container's changes as a layer, as for `Export`: no bytes if there are none.
    Commit,
    /// After the reply the host sends a tar for each source, as for `WriteArchive`. The layer that puts them into the
    /// image follows as for `Commit`. The image disk is left unmounted, and is fit only to be thrown away.
    MakeLayer(Placement),
    /// After the reply: a tar, as for `Export`, of what these patterns match on the image disk. Each match has a
    /// numbered directory to itself.
    ReadSources(Vec<String>),
    /// Writes everything to disk, before the VM is ended.
    Finish,
}

/// What a guest, which boots knowing nothing, needs before it can run anything.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Preparation {
    /// The host's wall clock.
    pub time: SystemTime,
    /// A seed for the guest's random number generator.
    pub entropy: [u8; 32],
    /// The contents of `/etc/hostname`, `/etc/hosts` and `/etc/resolv.conf`.
    pub files: EtcFiles,
}

/// The files that the engine supplies, whatever the image has.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct EtcFiles {
    /// `/etc/hostname`
    pub hostname: String,
    /// `/etc/hosts`
    pub hosts: String,
    /// `/etc/resolv.conf`
    pub resolv_conf: String,
}
