//! The requests that ready a guest before it has a container, and those that surround a snapshot.

use serde::{Deserialize, Serialize};

use crate::{Interfaces, Limits, Preparation, Workload};

/// The one program on a rehearsal's image. It is a copy of init, which under this name runs the command after `--`.
pub const REHEARSAL_PROGRAM: &str = "/sbin/docker-init";

/// A request for a guest that waits in the pool, or that is about to be saved or has been restored.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum WarmRequest {
    /// Goes through a container's start on two empty disks and undoes it, so that the real start finds the emulator's
    /// and the kernel's caches warm.
    Rehearse(Box<Rehearsal>),
    /// Tells init that the guest is about to be saved as a template.
    BecomeTemplate,
    /// Gives a builder, which may be a clone, the time and entropy. It has no use for the files.
    Refresh(Preparation),
    /// Freezes the workload for a checkpoint or a fork, and replies once all of its output is on its way to the host.
    #[serde(rename = "Suspend")]
    PrepareCheckpoint,
    /// Brings the clock, entropy and `/etc` files of a guest restored from a checkpoint up to date. Its root is already
    /// mounted, and its workload stays frozen. If the files name another container, the guest is a fork, and takes that
    /// one's id and host name.
    #[serde(rename = "Wake")]
    FinishRestore(Preparation),
    /// Thaws a restored workload under these limits, and moves its streams to this connection. The same frames follow
    /// as for `Run`.
    Resume(Limits),
    /// Writes the container's cached files to its disk, while its workload goes on.
    SyncDisk,
    /// Writes back what a frozen workload has changed through shared mappings of its volumes and binds. Each guest that is
    /// restored from a snapshot would otherwise write that again.
    SyncMappings,
    /// Keeps every container's processes from running, or lets them again, whether or not the container is paused. It
    /// surrounds a suspension, so that none runs before the clock is right.
    SetAllFrozen(bool),
}

/// The requests of a trial start, with nothing of any user's in them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rehearsal {
    /// What a `Prepare` request would carry.
    pub preparation: Preparation,
    /// What a `SetNetwork` request would carry.
    pub network: Interfaces,
    /// What a `Run` request would carry.
    pub workload: Workload,
}
