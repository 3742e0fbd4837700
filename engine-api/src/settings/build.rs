//! `[build]`: the build cache.

use serde::Deserialize;

use super::Size;

/// What builds may keep.
#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct BuildSettings {
    /// The most that BuildKit builds may leave in steps and cache mounts, apart from the layers that images have.
    pub cache_size: Size,
}

impl Default for BuildSettings {
    fn default() -> Self {
        Self {
            cache_size: Size(20 << 30),
        }
    }
}
