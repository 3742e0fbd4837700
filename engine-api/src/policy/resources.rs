//! The operator's defaults and maxima for CPUs, memory and disk.

use bulkhead_vmm::disk;
use bulkhead_vmm::machine::MachineConfig;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::host::mebibytes_for;
use crate::images::Reference;
use crate::settings::{Cpus, ResourceSettings, Size};

const MIN_MEMORY: Size = Size(6 << 20);
const DISKS: std::ops::RangeInclusive<Size> = Size(64 << 20)..=Size(disk::SIZE);

/// The most that a container may be given.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Ceiling {
    pub cpus: Option<Cpus>,
    pub memory: Option<Size>,
    pub disk: Option<Size>,
}

fn lowest<T: Ord>(first: Option<T>, second: Option<T>) -> Option<T> {
    first.into_iter().chain(second).min()
}

fn check_disk(key: &str, size: Option<Size>) -> Result<()> {
    match size {
        Some(size) if !DISKS.contains(&size) => Err(Error::Invalid(format!(
            "{key} must be from {} to {}",
            DISKS.start(),
            DISKS.end()
        ))),
        _ => Ok(()),
    }
}

fn check_below<T: Ord + std::fmt::Display>(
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

impl Ceiling {
    pub fn check(&self, cpus: Option<Cpus>, memory: Option<Size>) -> Result<()> {
        check_below("max-cpus", cpus, self.cpus).and(check_below("max-memory", memory, self.memory))
    }

    pub fn check_disk(&self, disk: Option<Size>) -> Result<()> {
        check_below("max-disk", disk, self.disk).and(check_disk("StorageOpt size", disk))
    }

    /// A guest can lift its own limits, but cannot have more than its VM.
    pub fn bound(&self, machine: MachineConfig) -> MachineConfig {
        let cpus = self
            .cpus
            .and_then(|cpus| u8::try_from(cpus.0.div_ceil(1_000_000_000)).ok());
        MachineConfig {
            memory_mib: self
                .memory
                .map_or(u32::MAX, |memory| mebibytes_for(memory.0))
                .min(machine.memory_mib),
            cpus: cpus.unwrap_or(u8::MAX).min(machine.cpus),
            ..machine
        }
    }
}

impl ResourceSettings {
    pub fn check(&self) -> Result<()> {
        let rules = [
            (
                self.default_cpus
                    .zip(self.max_cpus)
                    .is_some_and(|(default, max)| default > max),
                "default-cpus is above max-cpus",
            ),
            (
                self.default_memory
                    .zip(self.max_memory)
                    .is_some_and(|(default, max)| default > max),
                "default-memory is above max-memory",
            ),
            (
                self.default_disk
                    .zip(self.max_disk)
                    .is_some_and(|(default, max)| default > max),
                "default-disk is above max-disk",
            ),
            (
                lowest(self.default_memory, self.max_memory)
                    .is_some_and(|memory| memory < MIN_MEMORY),
                "default-memory and max-memory must be at least 6MiB",
            ),
            (
                self.images.values().any(|image| !image.images.is_empty()),
                "an image's resources cannot have images of their own",
            ),
        ];
        rules
            .iter()
            .find(|(broken, _)| *broken)
            .map_or(Ok(()), |(_, rule)| Err(Error::invalid(rule)))?;
        check_disk("default-disk", self.default_disk).and(check_disk("max-disk", self.max_disk))?;
        self.images.values().try_for_each(Self::check)
    }

    /// The defaults and the maxima for an image with these names, where neither is above `inherited`.
    pub fn for_image(&self, names: &[Reference], inherited: Ceiling) -> (Ceiling, Ceiling) {
        fn pick<T: Ord>(
            general: &ResourceSettings,
            own: &[&ResourceSettings],
            key: fn(&ResourceSettings) -> Option<T>,
        ) -> Option<T> {
            own.iter().filter_map(|own| key(own)).min().or(key(general))
        }
        let fitting = self
            .images
            .iter()
            .filter(|(pattern, _)| names.iter().any(|name| pattern.fits(name)));
        let own: Vec<_> = fitting.map(|(_, own)| own).collect();
        let maxima = Ceiling {
            cpus: lowest(pick(self, &own, |limits| limits.max_cpus), inherited.cpus),
            memory: lowest(
                pick(self, &own, |limits| limits.max_memory),
                inherited.memory,
            ),
            disk: lowest(pick(self, &own, |limits| limits.max_disk), inherited.disk),
        };
        let defaults = Ceiling {
            cpus: lowest(pick(self, &own, |limits| limits.default_cpus), maxima.cpus),
            memory: lowest(
                pick(self, &own, |limits| limits.default_memory),
                maxima.memory,
            ),
            disk: lowest(pick(self, &own, |limits| limits.default_disk), maxima.disk),
        };
        (defaults, maxima)
    }
}
