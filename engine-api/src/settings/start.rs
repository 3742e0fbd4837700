//! `[start]`: the size of a VM, the warm pool and templates.

use std::num::NonZeroU8;

use serde::Deserialize;

const MIN_MEMORY_MIB: u32 = 256;

/// How containers get their VMs.
#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct StartSettings {
    /// How many booted VMs wait for a container.
    pub pool_size: u8,
    /// The same for `--network none`. Its VMs have no network device, so they need a pool of their own.
    pub pool_size_without_network: u8,
    /// Whether VMs are cloned from a snapshot of a booted guest, where the engine can do that.
    pub templates: bool,
    /// A VM's memory, unless its container needs more. The host pays only for what a guest touches, and for 16 MiB of
    /// page metadata in each GiB.
    #[serde(deserialize_with = "enough_memory")]
    pub memory_mib: u32,
    /// A VM's CPUs, unless its container needs more or the host has fewer.
    pub cpus: NonZeroU8,
}

impl Default for StartSettings {
    fn default() -> Self {
        Self {
            pool_size: 2,
            pool_size_without_network: 0,
            templates: true,
            memory_mib: 4096,
            cpus: const { NonZeroU8::new(8).expect("8 is not zero") },
        }
    }
}

fn enough_memory<'de, D: serde::Deserializer<'de>>(source: D) -> Result<u32, D::Error> {
    Some(u32::deserialize(source)?)
        .filter(|mebibytes| *mebibytes >= MIN_MEMORY_MIB)
        .ok_or_else(|| {
            serde::de::Error::custom(format!("a VM needs at least {MIN_MEMORY_MIB} MiB"))
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_that_no_vm_can_have_are_refused() {
        let read = toml::from_str::<StartSettings>;
        assert_eq!(read("memory-mib = 256").unwrap().memory_mib, 256);
        for bad in [
            "memory-mib = 255",
            "cpus = 0",
            "pool-size = -1",
            "pool-size = 256",
        ] {
            assert!(read(bad).is_err(), "{bad}");
        }
    }
}
