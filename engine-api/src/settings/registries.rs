//! `[registries."HOST"]`: the daemon's own credentials and certificates.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;

pub type RegistrySettings = BTreeMap<String, RegistryAccess>;

/// The password is in a file of its own, so that the settings hold no secret and a short-lived one can be renewed.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct RegistryAccess {
    pub username: Option<String>,
    pub password_file: Option<PathBuf>,
    /// Authorities to trust besides the host's, in PEM.
    pub ca_file: Option<PathBuf>,
}
