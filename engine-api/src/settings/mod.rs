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
    pub socket_relay: SocketRelay,
    pub registries: RegistrySettings,
    pub start: StartSettings,
}

/// What a container gets that binds the engine's socket.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SocketRelay {
    /// The API, without host paths beyond the container's own.
    #[default]
    Scoped,
    /// The whole API, and so the host's account.
    Full,
    Off,
}

impl Settings {
    pub fn check_socket_relay(&self, path: &str) -> Result<()> {
        if self.socket_relay == SocketRelay::Off {
            return Err(Error::Forbidden(format!(
                "{path} cannot be bound: socket-relay is off in the daemon's settings"
            )));
        }
        Ok(())
    }

    pub fn load(path: &Path) -> Result<Self> {
        let unusable =
            |cause: &dyn std::fmt::Display| Error::Invalid(format!("{}: {cause}", path.display()));
        let text = std::fs::read_to_string(path).map_err(|error| unusable(&error))?;
        toml::from_str(&text).map_err(|error| unusable(&error))
    }
}
