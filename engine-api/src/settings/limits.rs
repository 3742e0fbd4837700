//! `[resources]` and `[admission]`: how much one container may have, and how many may run.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::ops::RangeInclusive;

use bulkhead_vmm::disk;
use serde::{Deserialize, Serialize};

use super::{Cpus, ImagePattern, Size};
use crate::error::{Error, Result};

/// Docker's lowest memory limit.
const MIN_MEMORY: Size = Size(6 << 20);
const DISK_SIZES: RangeInclusive<Size> = Size(64 << 20)..=Size(disk::SIZE);

/// What a container gets unless it asks, and the most that it may ask for.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct ResourceSettings {
    pub default_cpus: Option<Cpus>,
    pub default_memory: Option<Size>,
    pub default_disk: Option<Size>,
    pub max_cpus: Option<Cpus>,
    pub max_memory: Option<Size>,
    pub max_disk: Option<Size>,
    /// Settings that take the place of these for the images that match a pattern.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub images: BTreeMap<ImagePattern, Self>,
}

/// The conditions under which one more container may start.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct AdmissionSettings {
    pub max_running: Option<usize>,
    pub min_free_memory: Option<Size>,
    /// How many containers' VMs may boot at once. The others wait.
    pub concurrent_boots: Option<NonZeroUsize>,
}

/// Fails unless a container's disk can have this size. `key` names the setting or option for the message.
pub fn check_disk_size(key: &str, size: Option<Size>) -> Result<()> {
    match size {
        Some(size) if !DISK_SIZES.contains(&size) => Err(Error::Invalid(format!(
            "{key} must be from {} to {}",
            DISK_SIZES.start(),
            DISK_SIZES.end()
        ))),
        _ => Ok(()),
    }
}

fn check_default<T: Ord>(resource: &str, default: Option<T>, max: Option<T>) -> Result<()> {
    match default.zip(max) {
        Some((default, max)) if default > max => Err(Error::Invalid(format!(
            "default-{resource} is above max-{resource}"
        ))),
        _ => Ok(()),
    }
}

impl ResourceSettings {
    /// Fails if the settings contradict each other, or no container could meet them.
    pub(super) fn check(&self) -> Result<()> {
        check_default("cpus", self.default_cpus, self.max_cpus)?;
        check_default("memory", self.default_memory, self.max_memory)?;
        check_default("disk", self.default_disk, self.max_disk)?;
        let mut memory_limits = self.default_memory.into_iter().chain(self.max_memory);
        if memory_limits.any(|memory| memory < MIN_MEMORY) {
            return Err(Error::invalid(
                "default-memory and max-memory must be at least 6MiB",
            ));
        }
        if self.images.values().any(|image| !image.images.is_empty()) {
            return Err(Error::invalid(
                "an image's resources cannot have images of their own",
            ));
        }
        check_disk_size("default-disk", self.default_disk)?;
        check_disk_size("max-disk", self.max_disk)?;
        self.images.values().try_for_each(Self::check)
    }
}
