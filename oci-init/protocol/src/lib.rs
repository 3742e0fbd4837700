//! The protocol between the host and the guest's init.
//!
//! Each operation has a vsock connection of its own, so one that stalls holds up no other. The host connects to
//! [`INIT_PORT`] and sends a [`Request`], whose variant says what follows. A newer daemon may speak to an older init,
//! so messages are JSON, a field that is added needs a default, and a renamed one keeps its old name on the wire.
//!
//! The *workload* is the container's main process, and an *exec* is a process that is started beside it. A VM may hold
//! further containers, each in a [`Slot`] with a port of its own, and a request is about the one whose port it came to.

pub mod clock;
mod failure;
mod files;
pub mod frame;
pub mod layer;
pub mod memory;
pub mod mounts;
mod network;
mod process;
mod slot;
pub mod step;
mod usage;
pub mod warm;

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

pub use failure::{Failure, FailureKind, Reply};
pub use files::{
    BUILD_SCRIPT, Change, ChangeKind, Extraction, PathStatus, Placement, SourceKind,
    WorkspaceRequest,
};
pub use network::{Interface, Interfaces, Ipv6Address, RESOLVER, ROUTED_RESOLVER, is_link_local};
pub use process::{
    Device, DeviceRule, Emulator, ExecRequest, Exit, IpcMode, Limits, Namespaces, PidMode, Process,
    ProcessName, ResourceLimit, TerminalSize, Tmpfs, TrustBundle, TrustRequest, Workload,
};
pub use slot::{Slot, WINDOW_SIZE};
pub use usage::{ProcessInfo, Usage};

/// The guest's vsock port on which init listens for requests.
pub const INIT_PORT: u32 = 1024;
/// The host's vsock port that init connects to once, to say that it has booted and listens.
pub const READY_PORT: u32 = 1025;

/// The first message of a connection. Each is answered by a [`Reply`], of `()` unless stated.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// Readies a guest that waits for a container, or one that is saved or restored.
    Warm(warm::WarmRequest),
    /// Mounts the container's root from the two drives, into which the host has just put the disks.
    Prepare(Preparation),
    /// Sets up the container's volumes, binds and relayed sockets. It is sent at most once, after `Prepare`.
    Mount(mounts::Mounts),
    /// Gives the user of a container with a read-only root a home and a working directory. It is sent at most once, after
    /// `Prepare`.
    PrepareWorkspace(WorkspaceRequest),
    /// Fills the empty volume that is mounted at this path with what the image has there.
    FillMount(String),
    /// Starts the workload in fresh namespaces. After the reply, input and output frames flow, and an [`Exit`]
    /// follows the last byte of output.
    Run(Box<Workload>),
    /// Starts a process in the workload's namespaces. The same frames follow as for `Run`.
    Exec(Box<ExecRequest>),
    /// Sends the workload this signal.
    Signal(i32),
    /// Sends the exec with this id, and its process group, this signal.
    SignalExec(String, i32),
    /// Resizes a process's terminal.
    Resize(ProcessName, TerminalSize),
    /// Replaces the limits of the workload's control group.
    SetLimits(Limits),
    /// Freezes or thaws the workload and its execs.
    SetFrozen(bool),
    /// Replaces the container's network interfaces and its files in `/etc`.
    SetNetwork(Interfaces),
    /// Sets the wall clock, which can take it back. It is for a guest with no workload, and for an init that is older
    /// than `SyncClock`.
    SetClock(SystemTime),
    /// Has init compare its wall clock with the host's, and correct it. The frames of [`clock`] follow the reply.
    SyncClock,
    /// Replies with [`Usage`].
    Usage,
    /// Lists the container's processes. After the reply comes a [`ProcessInfo`] for each, and then a second reply.
    Processes,
    /// Lists the paths that differ from the image. After the reply comes a [`Change`] for each, and then a second
    /// reply.
    Changes,
    /// Reads the whole root file system. After the reply comes a tar in data frames, and then a second reply.
    Export,
    /// Replies with the [`PathStatus`] of a path.
    StatPath(String),
    /// Replies with the [`PathStatus`] of a path. Its tar follows as for `Export`.
    ReadArchive(String),
    /// Unpacks a tar in the container. After the reply, the host sends the tar in data frames and an end frame. A
    /// second reply gives the result.
    WriteArchive(Extraction),
    /// Applies the [`layer`] on the second drive to the image disk, and leaves that disk unmounted. A second reply gives
    /// the result.
    ApplyLayer,
    /// Makes a layer of the container's changes. After the reply, init waits for an end frame, and keeps the VM
    /// meanwhile even if the workload ends. It then syncs the disk and sends the layer as for `Export`, or no bytes if
    /// nothing has changed.
    Commit,
    /// Makes the layer of a Dockerfile's file step. After the reply, the host sends a tar for each source, as for
    /// `WriteArchive`. The layer that puts them into the image follows as for `Commit`. The image disk is left
    /// unmounted, and is fit only to be thrown away.
    MakeLayer(Placement),
    /// Reads what these patterns match on the image disk, for `COPY --from`. A tar follows as for `Export`, in which
    /// each match has a numbered directory to itself.
    ReadSources(Vec<String>),
    /// Reads these paths of the image disk, with all that they hold and the directories above them. A tar follows as
    /// for `Export`, with each under the path by which it was asked for. A path that leads to nothing is left out.
    ReadTrees(Vec<String>),
    /// Sets up the mounts of a Dockerfile's `RUN`, before its workload starts. After the reply, the host sends a tar
    /// for each mount that has files, as for `WriteArchive`, and a second reply says that all are ready. Init then waits
    /// for an end frame, and keeps the VM meanwhile as for `Commit`. A third reply says that the caches are on disk, and
    /// that the mounts have left no trace among the container's changes.
    MountForStep(step::StepMounts),
    /// Writes everything to disk, before the VM is ended. It fails if any of the container's writes has been lost.
    Finish,
    /// Has init take requests for a further container, on this slot's port.
    OpenSlot(Slot),
    /// Takes the container out of a VM that goes on for others: kills what is left of it, unmounts its disks, and closes
    /// its slot. Replies with [`Released`].
    Release,
    /// Has the kernel run another architecture's programs through an emulator. After the reply, the host sends the
    /// emulator's static program in data frames and an end frame. A second reply gives the result.
    AddEmulator(Emulator),
}

/// What a container has left behind in its slot.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Released {
    /// Whether other containers are still on the host's network through its gateway.
    pub is_gateway_in_use: bool,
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

/// The files in `/etc` that the daemon supplies, and that cover whatever the image has there.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct EtcFiles {
    /// The contents of `/etc/hostname`.
    pub hostname: String,
    /// The contents of `/etc/hosts`.
    pub hosts: String,
    /// The contents of `/etc/resolv.conf`.
    pub resolv_conf: String,
    /// The container's id, which names the files' directory. It is empty for a guest that has no container.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub container_id: String,
    /// The id of the container whose network this one joins. If that is in the VM, the two have the same files.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shared_with: Option<String>,
}
