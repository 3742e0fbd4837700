//! All that the daemon knows of one container. `stored` has its form on disk.

use std::time::{Duration, SystemTime};

use bulkhead_vmm::machine::MachineConfig;
use bulkhead_vmm::task::Status;

use super::links::ResolvedLinks;
use super::secrets::Secrets;
use super::{Name, Options, Resources, linux};
use crate::digest::{Digest, Id};
use crate::emulators::Architecture;
use crate::error::Result;
use crate::host::Host;
use crate::images::RunConfig;
use crate::mounts::{Mount, Source};
use crate::networks::{Attachment, Published};
use crate::policy::Policy;
use crate::volumes::VolumeName;

/// The seconds between the stop signal and SIGKILL, unless the container or the request says otherwise.
pub const DEFAULT_STOP_TIMEOUT: i64 = 10;

/// A container's settings and its status.
#[derive(Clone)]
pub struct Record {
    pub id: Id,
    pub name: Name,
    pub created: SystemTime,
    /// The id of its image.
    pub image: Digest,
    /// The diff ids of the image's layers, which the container keeps even if the image is removed by force.
    pub layers: Vec<Digest>,
    /// The image's architecture, such as `arm64`. It is empty in a record of the first release.
    pub architecture: String,
    /// Docker's `Config`, merged with the image's.
    pub config: RunConfig,
    /// Docker's `HostConfig`, without the limits.
    pub options: Options,
    /// The limits of `HostConfig`.
    pub resources: Resources,
    /// The networks that it is connected to.
    pub attachments: Vec<Attachment>,
    pub mounts: Vec<Mount>,
    pub policy: Policy,
    pub secrets: Secrets,
    /// Whether it runs a step of a build, and so has no use once that build's daemon has gone.
    pub is_temporary: bool,
    /// The host's ports that lead to it, while it runs.
    pub published: Vec<Published>,
    /// What `--link` gave it at its last start.
    pub links: ResolvedLinks,
    /// While the container has a runner, this follows the runner's journal.
    pub status: Status,
}

impl Record {
    /// The value that its `config` gives an environment variable, unless that is empty.
    pub(super) fn variable(&self, name: &str) -> Option<&str> {
        let mut entries = self.config.env.iter().rev();
        let value = entries.find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='));
        value.filter(|value| !value.is_empty())
    }

    /// Whether it has a volume or a bind, which a file server gives its guest.
    pub fn has_shares(&self) -> bool {
        (self.mounts.iter())
            .any(|mount| matches!(mount.source, Source::Volume { .. } | Source::Bind { .. }))
    }

    /// The volumes that were made for it, or for a container whose volumes it has.
    pub fn anonymous_volumes(&self) -> impl Iterator<Item = &VolumeName> {
        self.mounts.iter().filter_map(|mount| match &mount.source {
            Source::Volume {
                name,
                is_anonymous: true,
                ..
            } => Some(name),
            _ => None,
        })
    }

    /// The entrypoint, followed by the command.
    pub fn command(&self) -> Vec<String> {
        self.config
            .entrypoint
            .iter()
            .chain(&self.config.cmd)
            .flatten()
            .cloned()
            .collect()
    }

    /// The VM that the container needs.
    pub fn machine(&self, host: &Host) -> MachineConfig {
        MachineConfig {
            network: self.has_network_device(),
            ..self.policy.max.limit_machine(self.resources.machine(host))
        }
    }

    /// The architecture that its programs have to be emulated for, if any.
    pub fn emulated_architecture(&self) -> Option<&'static Architecture> {
        Architecture::named(&self.architecture)
    }

    /// The number of the signal that `docker stop` sends first.
    pub fn stop_signal(&self) -> Result<i32> {
        if self.config.stop_signal.is_empty() {
            Ok(linux::SIGTERM)
        } else {
            linux::signal(&self.config.stop_signal)
        }
    }

    /// The time until SIGKILL in a stop that no user asked for. Such a stop never waits for ever, whatever the container
    /// says.
    pub fn stop_timeout(&self) -> Duration {
        let seconds = self.config.stop_timeout.filter(|seconds| *seconds >= 0);
        Duration::from_secs(seconds.unwrap_or(DEFAULT_STOP_TIMEOUT).unsigned_abs())
    }
}
