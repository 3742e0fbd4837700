//! What the daemon asks of a runner. Runners outlive upgrades, so this protocol only ever grows.
//!
//! Each request has a connection of its own. It opens with [`OPENING_BYTE`], which carries any files, and then uses
//! the frames of the guest's protocol. The verbs follow containerd's task API. Each container of a VM has a socket of its
//! own, and a request is about the one whose socket it came to.
//!
//! To add a request, or a field that an older runner or init must not ignore, add an [`Ability`] for it, list that in
//! [`Hello::current`], return it from [`Request::ability`] or [`Ability::for_init`], and raise [`PROTOCOL_VERSION`].

use std::collections::BTreeSet;
use std::fmt;
use std::time::{Duration, SystemTime};

use bulkhead_protocol::{EtcFiles, Interface, Limits, Request as InitRequest};
use serde::{Deserialize, Serialize};

pub use super::shares::{ShareClaim, ShareIdentity};
use crate::network::{Peer, Port, Settings};
use crate::secrets::ProxiedSecrets;
use crate::task::{RestartPolicy, StopReason, Task};

/// The first byte of every connection. Runners of version 1 read it as the protocol's version, so it stays 1.
pub const OPENING_BYTE: u8 = 1;
/// The version of the protocol that this binary speaks. It is for people to read: code tests for an [`Ability`].
pub const PROTOCOL_VERSION: u32 = 3;
/// The byte by which a runner tells a [`Request::Watch`] of a new entry in the journal.
pub const JOURNAL_CHANGED: u8 = 0;
/// The last byte that a [`Request::Watch`] gets if its container leaves a VM that goes on. Its disk is free by then.
pub const LEFT_VM: u8 = 1;

/// The first message of a connection. The runner answers each with a `Reply`, of `()` unless the variant says otherwise.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Introduces a daemon that adopts the runner, which replies with its own [`Hello`]. A runner of version 1 replies
    /// with a failure, as it does to any request that it does not know, and carries on.
    Hello(Hello),
    /// Subscribes to the journal. There is no reply; the runner sends [`JOURNAL_CHANGED`] after each entry. A container
    /// without a task leaves its VM when this connection closes.
    Watch,
    /// Has the guest mount a container's root. Files: the container's disk, then the image's deltas.
    Create(EtcFiles),
    /// Has the guest go through a start and undo it, so that the real one is quicker. It does nothing if the VM
    /// already has a container. Files: two disks with empty file systems.
    #[serde(rename = "Rehearse")]
    WarmUp,
    /// Saves a VM that has had no container as a template. File: an empty one, for the snapshot.
    SaveTemplate,
    /// Records in a template which pages its clone, which has had no container, has touched. File: the template.
    RecordWorkingSet,
    /// Lets a VM that was restored from a template run.
    #[serde(rename = "Proceed")]
    ResumeClone,
    /// Gives the guest the time and entropy, which a container's guest gets with `Create`.
    Refresh,
    /// Saves the VM and its disk, and replies with the `BuildId` of the image's disk. The workload stays frozen until
    /// the daemon sends a frame or hangs up, and a second reply says that it has thawed. Files: an empty one for the
    /// snapshot, another for the state of the container's file server if it has one, and one of holes for the disk.
    Checkpoint,
    /// Does as `Checkpoint`, but stops writing to the disk's files in place of copying them. The last files are the stack
    /// that the container goes on with: those files, read-only, and an empty overlay.
    Fork,
    /// Precedes `Create` or `Restore` if the container's disk is an overlay. Files: those below it, bottom first.
    LowerDisks,
    /// Suspends the VM, with all of its containers. Files: an empty one for its memory, and `/proc/meminfo`.
    Suspend {
        /// The bytes of memory that a wake has to leave the host.
        min_free_memory: u64,
    },
    /// Wakes the VM, as any request of its init does too.
    Wake,
    /// Replies with what the container has used. Unlike init's request of that name, it does not wake the VM.
    Usage,
    /// Takes the place of `Create` in a VM that was restored from a checkpoint. `Start` then resumes its workload.
    Restore(EtcFiles),
    /// Replies with the [`ShareClaim`] that says where the guest will find these shares.
    ClaimShares(Vec<ShareIdentity>),
    /// Connects the guest's virtio-fs device to the new file server of that claim. Files: the socket to that server and, if it
    /// watches the shares, its fanotify group, that group's eventfd and the socket for the barrier's tickets.
    AttachFiles,
    /// Lets the guest connect to this many of the host's sockets. After the reply, the runner sends each such
    /// connection as a file, with the socket's number as the byte that carries it.
    Relay(u8),
    /// Has the runner hold the container's tmpfs volumes, for a later daemon. Files: the root of each.
    HoldTmpfs,
    /// Asks for the files of `HoldTmpfs`. There is no reply; the runner sends one byte, which carries them.
    HeldTmpfs,
    /// Corrects the guest's clock now. Otherwise that first happens some seconds after `Start`.
    SyncClock,
    /// Runs the task, and supervises it from then on. Files: the journal, the log, and an empty one beside the
    /// container's disk, in which the runner sets room aside.
    Start(Box<Task>),
    /// Replies with the number of bytes that the workload has written so far. Frames of its further output follow.
    Output,
    /// Passes the frames that follow to the workload's standard input, which an end frame closes. There is no reply.
    Input,
    /// Sends the workload a signal.
    Kill(Kill),
    /// Freezes the workload and stops the VM's CPUs.
    Pause,
    /// Undoes `Pause`.
    Resume,
    /// Changes the task, for this run and later ones.
    Update {
        /// The new limits of the workload's control group.
        limits: Limits,
        /// The new restart policy.
        restart: RestartPolicy,
    },
    /// Replaces the time at which the workload is stopped for good.
    SetExpiry(SystemTime),
    /// Replaces the gateway's settings.
    Network(Settings),
    /// Has the gateway put these secrets into the guest's requests. It is sent at most once.
    ProxySecrets {
        /// The secrets, with the container's own authority.
        secrets: ProxiedSecrets,
        /// The authorities that vouch for real servers, in PEM.
        authorities: String,
    },
    /// Connects the gateway to a peer, in place of any peer with that address. File: one end of the link.
    Link(Peer),
    /// Replaces the names of the peer with that address.
    RenamePeer(Peer),
    /// Publishes these ports of the guest. Files: a bound socket for each.
    Publish(Vec<Port>),
    /// Replies with the time since the last inbound connection or packet, if there has been one.
    #[serde(rename = "Quiet")]
    IdleTime,
    /// Replies once the guest has booted, and then joins the connection to the guest's init.
    Connect,
    /// Replies with the last lines of the guest's console.
    ConsoleTail,
    /// Gives a builder VM the disk that the next layer is applied to. Files: an empty delta for the writes, then the
    /// deltas below it.
    OpenLayer,
    /// After the reply, the data frames that follow become the contents of a builder's second drive, from which its
    /// guest reads the layer. An end frame closes them.
    LayerInput,
    /// Makes the delta of `OpenLayer` final.
    SealLayer,
    /// Puts a build step's caches into the drive that has the container's disk, the first at the offset
    /// [`SIZE`](crate::disk::SIZE) and each further one that much later. Files: the disk of each.
    AttachCaches,
    /// Gives a further container a slot in the VM, beside the one that this request is about. File: the socket to listen
    /// on for the requests about it, the first of which are those that a new runner gets.
    Join {
        /// Whether it has networks of its own, and so needs a gateway.
        has_network: bool,
    },
    /// Lets the guest bind the host's ports, for a container on the host's network. File: the socket to a binder.
    AttachBinder,
    /// Takes the container out of the VM. If it is the last, that ends the VM and the runner. There is no reply.
    Shutdown {
        /// Whether the guest first writes its cached data to its disk.
        save: bool,
    },
}

fn has_further_addresses(interface: &Interface) -> bool {
    interface.further_addresses().next().is_some()
}

impl Request {
    /// Returns the ability that a runner needs to serve this request.
    pub fn ability(&self) -> Ability {
        match self {
            Self::Hello(_) => Ability::Handshake,
            Self::Watch
            | Self::Create(_)
            | Self::WarmUp
            | Self::Start(_)
            | Self::Output
            | Self::Input
            | Self::Kill(_)
            | Self::Pause
            | Self::Resume
            | Self::Update { .. }
            | Self::Connect
            | Self::Shutdown { .. } => Ability::Lifecycle,
            Self::SaveTemplate
            | Self::RecordWorkingSet
            | Self::ResumeClone
            | Self::Checkpoint
            | Self::Restore(_) => Ability::Snapshots,
            Self::Network(settings) if settings.interfaces().any(has_further_addresses) => {
                Ability::Ipv6
            }
            Self::AttachFiles | Self::Relay(_) => Ability::Mounts,
            Self::Join { .. } | Self::ClaimShares(_) => Ability::SharedVm,
            Self::AttachBinder => Ability::HostNetwork,
            Self::Network(_)
            | Self::Link(_)
            | Self::RenamePeer(_)
            | Self::Publish(_)
            | Self::IdleTime => Ability::Networks,
            Self::ConsoleTail => Ability::ConsoleTail,
            Self::SyncClock => Ability::SyncClock,
            Self::HoldTmpfs | Self::HeldTmpfs => Ability::TmpfsVolumes,
            Self::OpenLayer | Self::SealLayer => Ability::Layers,
            Self::Refresh | Self::LayerInput => Ability::ClonedBuilders,
            Self::AttachCaches => Ability::StepMounts,
            Self::ProxySecrets { .. } => Ability::SecretProxy,
            Self::SetExpiry(_) => Ability::PolicyChanges,
            Self::Fork | Self::LowerDisks => Ability::Forks,
            Self::Suspend { .. } | Self::Wake | Self::Usage => Ability::Suspension,
        }
    }
}

/// A group of requests that a runner and its guest's init understand. An ability never grows once it is released,
/// because the runners that already claim it would not serve the addition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Ability {
    /// Creating, starting, attaching to, signalling, pausing, updating and ending a container.
    Lifecycle,
    /// Running further processes in a container.
    Exec,
    /// Reading and writing a container's files as archives, and listing its changes.
    Archives,
    /// Reporting a container's resource usage and processes.
    Stats,
    /// Bind mounts, volumes and relayed sockets.
    Mounts,
    /// Networks, peers and published ports.
    Networks,
    /// Applying and making image layers.
    Layers,
    /// Templates and checkpoints. On QEMU, a runner of version 1 understands these requests, but refuses them.
    Snapshots,
    /// Answering [`Request::Hello`]. Since version 2.
    Handshake,
    /// Answering [`Request::ConsoleTail`]. Since version 2.
    ConsoleTail,
    /// Answering [`Request::SyncClock`], and init's request of that name. Since version 3.
    SyncClock,
    /// Holding tmpfs volumes and handing them back. Since version 3.
    TmpfsVolumes,
    /// Being a builder that is a clone, and reads its layers from a drive. Since version 3.
    ClonedBuilders,
    /// The mounts of a build's `RUN` step, and reading whole trees of an image. Since version 3.
    StepMounts,
    /// Holding several containers. Since version 3.
    SharedVm,
    /// Imitating the host's network. Since version 3.
    HostNetwork,
    /// IPv6 and link-local addresses. Since version 3.
    Ipv6,
    /// Running programs of other architectures. Since version 3.
    Emulators,
    /// Growing the VM's memory while it runs. Since version 3.
    GrowingMemory,
    /// Suspending the VM and waking it. Since version 3.
    Suspension,
    /// Forks, disks that are stacks, and snapshots of a container with mounts. Since version 3.
    Forks,
    /// A workspace, and copies that reach it and the tmpfs mounts under a read-only root. Since version 3.
    Workspace,
    /// Moving the expiry, and ending the flows that a new egress list does not allow. Since version 3.
    PolicyChanges,
    /// Signalling an exec. Since version 3.
    ExecSignals,
    /// Secrets that stay outside the VM, and the guest's trust in the container's authority. Since version 3.
    SecretProxy,
    /// Any ability of a newer peer. No request needs it.
    #[serde(other)]
    Unknown,
}

impl Ability {
    /// The abilities of a runner of version 1, which cannot state them. This list is final.
    pub const VERSION_1: [Self; 8] = [
        Self::Lifecycle,
        Self::Exec,
        Self::Archives,
        Self::Stats,
        Self::Mounts,
        Self::Networks,
        Self::Layers,
        Self::Snapshots,
    ];

    /// Returns the ability that a runner needs for its guest's init to serve `request`. A runner brings its own init,
    /// so the two are of the same age, unless the guest was restored from a checkpoint.
    pub fn for_init(request: &InitRequest) -> Self {
        match request {
            InitRequest::Prepare(_)
            | InitRequest::Run(_)
            | InitRequest::Signal(_)
            | InitRequest::Resize(..)
            | InitRequest::SetLimits(_)
            | InitRequest::SetFrozen(_)
            | InitRequest::SetClock(_)
            | InitRequest::Finish => Self::Lifecycle,
            InitRequest::SyncClock => Self::SyncClock,
            InitRequest::Exec(_) => Self::Exec,
            InitRequest::SignalExec(..) => Self::ExecSignals,
            InitRequest::PrepareWorkspace(_) => Self::Workspace,
            InitRequest::Changes
            | InitRequest::Export
            | InitRequest::StatPath(_)
            | InitRequest::ReadArchive(_)
            | InitRequest::WriteArchive(_) => Self::Archives,
            InitRequest::Usage | InitRequest::Processes => Self::Stats,
            InitRequest::Mount(_) | InitRequest::FillMount(_) => Self::Mounts,
            InitRequest::SetNetwork(_) => Self::Networks,
            InitRequest::ApplyLayer
            | InitRequest::Commit
            | InitRequest::MakeLayer(_)
            | InitRequest::ReadSources(_) => Self::Layers,
            InitRequest::ReadTrees(_) | InitRequest::MountForStep(_) => Self::StepMounts,
            InitRequest::Warm(_) => Self::Snapshots,
            InitRequest::OpenSlot(_) | InitRequest::Release => Self::SharedVm,
            InitRequest::AddEmulator(_) => Self::Emulators,
        }
    }
}

/// Names the feature for a user, to follow "does not support".
impl fmt::Display for Ability {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Lifecycle => "running a container",
            Self::Exec => "exec",
            Self::Archives => "copying files",
            Self::Stats => "statistics and process lists",
            Self::Mounts => "mounts",
            Self::Networks => "networks",
            Self::Layers | Self::ClonedBuilders => "making image layers",
            Self::Snapshots => "checkpoints and templates",
            Self::Handshake => "reporting its version",
            Self::ConsoleTail => "reading the guest's console",
            Self::SyncClock => "synchronizing the guest's clock",
            Self::TmpfsVolumes => "tmpfs volumes",
            Self::StepMounts => "the mounts of a build step",
            Self::SharedVm => "being joined by another container",
            Self::HostNetwork => "the host's network",
            Self::Ipv6 => "IPv6 and link-local addresses",
            Self::Emulators => "other architectures",
            Self::GrowingMemory => "growing its memory",
            Self::Suspension => "being suspended",
            Self::Forks => "forks, or checkpoints with volumes and binds",
            Self::Workspace => "a workspace",
            Self::PolicyChanges => "changes to its policy",
            Self::ExecSignals => "signals for an exec",
            Self::SecretProxy => "secret-hosts",
            Self::Unknown => "an unknown feature",
        })
    }
}

/// What a daemon and a runner tell each other of themselves.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hello {
    /// The sender's [`PROTOCOL_VERSION`].
    pub version: u32,
    /// What a runner can serve, or what a daemon may ask for.
    pub abilities: BTreeSet<Ability>,
}

impl Hello {
    /// Describes this binary.
    pub fn current() -> Self {
        let since_version_1 = [
            Ability::Handshake,
            Ability::ConsoleTail,
            Ability::SyncClock,
            Ability::TmpfsVolumes,
            Ability::ClonedBuilders,
            Ability::StepMounts,
            Ability::SharedVm,
            Ability::HostNetwork,
            Ability::Ipv6,
            Ability::Emulators,
            Ability::GrowingMemory,
            Ability::Suspension,
            Ability::Forks,
            Ability::Workspace,
            Ability::PolicyChanges,
            Ability::ExecSignals,
            Ability::SecretProxy,
        ];
        Self {
            version: PROTOCOL_VERSION,
            abilities: Ability::VERSION_1
                .into_iter()
                .chain(since_version_1)
                .collect(),
        }
    }

    /// Describes a runner that does not know [`Request::Hello`].
    pub fn version_1() -> Self {
        Self {
            version: 1,
            abilities: Ability::VERSION_1.into(),
        }
    }
}

/// A signal for the workload.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Kill {
    /// The signal's number.
    pub signal: i32,
    /// What the sender means by it, which decides whether the restart policy still applies.
    pub intent: Intent,
    /// How long the workload has to exit before it gets SIGKILL. With `None`, no SIGKILL follows.
    pub deadline: Option<Duration>,
    /// Why policy stops the workload, if it does.
    #[serde(default)]
    pub reason: Option<StopReason>,
}

/// What a signal is meant to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Intent {
    /// The signal is only delivered. If the workload exits, its restart policy applies as usual.
    Notify,
    /// The user wants the workload to end, and not to be restarted.
    Stop,
    /// The engine is shutting down. The workload ends, and its restart policy applies when the engine is back.
    #[serde(rename = "Suspend")]
    EngineShutdown,
}
