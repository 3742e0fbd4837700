//! The host paths that the operator lets containers bind.

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::mounts::{HostPath, Mount, Source};

/// `PATH` or `PATH:ro`. Its links are resolved once, when the daemon starts.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct AllowedBind {
    path: HostPath,
    read_only: bool,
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

pub fn admit_bind(allowed: &[AllowedBind], mount: &mut Mount) -> Result<()> {
    // Nothing makes a socket read-only.
    let writes = !mount.read_only || matches!(mount.source, Source::Socket(_));
    let Some(path) = mount.host_path_mut() else {
        return Ok(());
    };
    let allows = |writes: bool| {
        allowed
            .iter()
            .any(|own| path.resolved.starts_with(&own.path.resolved) && !(writes && own.read_only))
    };
    if !allows(writes) {
        let how = if allows(false) { " for writing" } else { "" };
        return Err(Error::refused(
            "allowed-binds",
            format_args!("{} may not be bound{how}", path.given.display()),
        ));
    }
    let is_writable = allows(true);
    path.is_fixed = true;
    if let Source::Bind { create, .. } = &mut mount.source {
        *create &= is_writable;
    }
    Ok(())
}
