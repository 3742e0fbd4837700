//! What a guest does before it has a container, and around a snapshot.

use serde::{Deserialize, Serialize};

use crate::{Interfaces, Limits, Preparation, Workload};

/// The one program on a rehearsal's disk: a copy of init, which under this name runs the command after `--`.
pub const STAND_IN: &str = "/sbin/docker-init";

/// A step of readying a guest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Warming {
    /// Goes through a start on two empty disks, and undoes it.
    Rehearse(Box<Rehearsal>),
    /// The guest is about to be saved as a template.
    BecomeTemplate,
    /// Freezes the workload, and replies once all that it has written is on its way to the host.
    Suspend,
    /// Brings a restored guest up to date. Its root is already mounted, and its workload stays frozen.
    Wake(Preparation),
    /// Thaws a restored workload, whose streams move to this connection. Frames as for `Run`.
    Resume(Limits),
}

/// The requests of a start, with nothing of any user's in them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rehearsal {
    /// As for `Prepare`.
    pub preparation: Preparation,
    /// As for `SetNetwork`.
    pub network: Interfaces,
    /// As for `Run`.
    pub workload: Workload,
}
