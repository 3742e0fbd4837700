//! `[registries."HOST"]`: the daemon's own credentials and certificates.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;

/// The settings for each registry, by its host name.
pub type RegistrySettings = BTreeMap<String, RegistryAccess>;

/// How the daemon reaches one registry. The password is in a file of its own, so that the settings hold no secret
/// and a short-lived one can be renewed.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct RegistryAccess {
    pub username: Option<String>,
    pub password_file: Option<PathBuf>,
    /// A PEM file of certificate authorities to trust besides the host's.
    pub ca_file: Option<PathBuf>,
}
