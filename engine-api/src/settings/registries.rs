//! The `[registries."HOST"]` sections of the settings file: the credentials that the daemon uses at a registry when a
//! client sends none, and the certificate authorities that it trusts there.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;

/// The settings for each registry, by its `HOST` or `HOST:PORT`.
pub type RegistrySettings = BTreeMap<String, RegistryAccess>;

/// How the daemon reaches one registry. The password is in a file of its own, so that the settings hold no secret
/// and a short-lived one can be renewed.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct RegistryAccess {
    /// The user to log in as. It is given together with `password_file`, or not at all.
    pub username: Option<String>,
    /// A file that holds the password or token. It is read at each use.
    pub password_file: Option<PathBuf>,
    /// A PEM file of certificate authorities to trust besides the host's.
    pub ca_file: Option<PathBuf>,
}
