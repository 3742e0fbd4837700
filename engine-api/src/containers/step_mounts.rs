//! Gives the container of a build step the mounts of `RUN --mount`. They are not in its record: they last for one run,
//! and some are secret.

use std::fs::File;

use bulkhead_protocol::Request;
use bulkhead_protocol::step::StepMounts;
use bulkhead_vmm::client::{Connection, Relays};

use super::Container;
use super::files::FileAccess;
use crate::error::Result;

/// A guest that has been told of a step's mounts. Its VM stays while this lives.
pub struct StepGuest {
    /// The rest of [`Request::MountForStep`] goes over this.
    pub connection: Connection,
    _access: FileAccess,
}

impl Container {
    /// Boots the container's VM, and gives it the disks of `caches`, this many relayed `sockets`, and `mounts`. It also
    /// returns the step's connections to those sockets.
    pub async fn mount_for_step(
        &self,
        mounts: StepMounts,
        caches: &[File],
        sockets: u8,
    ) -> Result<(StepGuest, Relays)> {
        let lease = self.lease_sandbox().await?;
        lease.runner.attach_caches(caches).await?;
        let relays = lease.runner.relay(sockets).await?;
        let ((), connection, _access) = self.request_files(&Request::MountForStep(mounts)).await?;
        Ok((
            StepGuest {
                connection,
                _access,
            },
            relays,
        ))
    }
}
