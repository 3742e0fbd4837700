//! `allowed-binds`: the host paths that the operator lets containers bind.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::host_path::HostPath;

/// One entry of the list, written `PATH` or `PATH:ro`. Its links are resolved once, when the daemon starts.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct AllowedBind {
    path: HostPath,
    pub read_only: bool,
}

impl AllowedBind {
    /// Whether a path, with its links resolved, is this one or lies below it.
    pub fn contains(&self, resolved: &Path) -> bool {
        resolved.starts_with(&self.path.resolved)
    }
}

impl TryFrom<String> for AllowedBind {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let path = text
            .strip_suffix(":ro")
            .or(text.strip_suffix(":rw"))
            .unwrap_or(&text);
        Ok(Self {
            path: HostPath::new(path)?,
            read_only: text.ends_with(":ro"),
        })
    }
}

impl From<AllowedBind> for String {
    fn from(bind: AllowedBind) -> Self {
        format!(
            "{}{}",
            bind.path.given.display(),
            if bind.read_only { ":ro" } else { "" }
        )
    }
}
