//! Applies the operator's defaults and maxima for CPUs, memory and disk.

use bulkhead_vmm::machine::{MachineConfig, memory_mib_for};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::reference::Reference;
use crate::settings::{Cpus, ResourceSettings, Size, check_disk_size};

/// An amount of each resource, where `None` is unlimited. It is stored as part of a [`Policy`](super::Policy).
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Quota {
    pub cpus: Option<Cpus>,
    pub memory: Option<Size>,
    pub disk: Option<Size>,
}

/// The operator's quotas for the containers of one image.
pub struct Quotas {
    /// What a container gets where it does not ask.
    pub default: Quota,
    /// The most that it may ask for.
    pub max: Quota,
}

/// The stricter of two limits, where `None` is unlimited.
fn lowest<T: Ord>(first: Option<T>, second: Option<T>) -> Option<T> {
    first.into_iter().chain(second).min()
}

/// Refuses a request above `limit`, which the setting `key` has set. To ask for no limit is to ask for more.
fn check_at_most<T: Ord + std::fmt::Display>(
    key: &'static str,
    wanted: Option<T>,
    limit: Option<T>,
) -> Result<()> {
    match (wanted, limit) {
        (Some(wanted), Some(limit)) if wanted > limit => Err(Error::refused(
            key,
            format_args!("{wanted} is more than {limit}"),
        )),
        (None, Some(limit)) => Err(Error::refused(
            key,
            format_args!("the limit of {limit} cannot be lifted"),
        )),
        _ => Ok(()),
    }
}

impl Quota {
    /// Refuses a request for more CPUs or memory than this.
    pub fn check(&self, cpus: Option<Cpus>, memory: Option<Size>) -> Result<()> {
        check_at_most("max-cpus", cpus, self.cpus)?;
        check_at_most("max-memory", memory, self.memory)
    }

    /// Refuses a request for more disk than this, or for a size that no disk can have.
    pub fn check_disk(&self, disk: Option<Size>) -> Result<()> {
        check_at_most("max-disk", disk, self.disk)?;
        check_disk_size("StorageOpt size", disk)
    }

    /// Shrinks a VM to this quota. A hostile guest can lift its own cgroup's limits, but cannot have more than its VM.
    pub fn limit_machine(&self, machine: MachineConfig) -> MachineConfig {
        let cpus = self
            .cpus
            .and_then(|cpus| u8::try_from(cpus.rounded_up()).ok());
        let memory_mib = self
            .memory
            .map_or(u32::MAX, |memory| memory_mib_for(memory.0));
        MachineConfig {
            memory_mib: memory_mib.min(machine.memory_mib),
            max_memory_mib: memory_mib.min(machine.max_memory_mib),
            cpus: cpus.unwrap_or(u8::MAX).min(machine.cpus),
            ..machine
        }
    }

    /// The stricter of the two in each resource.
    fn at_most(self, other: Self) -> Self {
        Self {
            cpus: lowest(self.cpus, other.cpus),
            memory: lowest(self.memory, other.memory),
            disk: lowest(self.disk, other.disk),
        }
    }

    /// This, with `fallback`'s amount for each resource that it does not limit.
    fn or(self, fallback: Self) -> Self {
        Self {
            cpus: self.cpus.or(fallback.cpus),
            memory: self.memory.or(fallback.memory),
            disk: self.disk.or(fallback.disk),
        }
    }
}

impl Quotas {
    /// The quotas for an image with these names. The strictest of the patterns that match it takes the place of the
    /// general setting. Nothing is above `inherited`, which is the maximum of the container that makes the request.
    pub fn for_image(settings: &ResourceSettings, names: &[Reference], inherited: Quota) -> Self {
        let in_force = |quota_in: fn(&ResourceSettings) -> Quota| {
            settings
                .images
                .iter()
                .filter(|(pattern, _)| names.iter().any(|name| pattern.matches(name)))
                .map(|(_, of_image)| quota_in(of_image))
                .fold(Quota::default(), Quota::at_most)
                .or(quota_in(settings))
        };
        let max = in_force(|settings| Quota {
            cpus: settings.max_cpus,
            memory: settings.max_memory,
            disk: settings.max_disk,
        })
        .at_most(inherited);
        let default = in_force(|settings| Quota {
            cpus: settings.default_cpus,
            memory: settings.default_memory,
            disk: settings.default_disk,
        })
        .at_most(max);
        Self { default, max }
    }
}
