//! The operator's settings, from a TOML file.

mod registries;
mod start;

use std::path::Path;

use serde::Deserialize;

pub use self::registries::{RegistryAccess, RegistrySettings};
pub use self::start::StartSettings;
use crate::error::{Error, Result};

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Settings {
    pub registries: RegistrySettings,
    pub start: StartSettings,
}

impl Settings {
    pub fn load(path: &Path) -> Result<Self> {
        let unusable =
            |cause: &dyn std::fmt::Display| Error::Invalid(format!("{}: {cause}", path.display()));
        let text = std::fs::read_to_string(path).map_err(|error| unusable(&error))?;
        toml::from_str(&text).map_err(|error| unusable(&error))
    }
}
