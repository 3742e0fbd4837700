//! Applies the operator's `allowed-binds` to a mount.

use crate::error::{Error, Result};
use crate::mounts::{Access, Mount, Source};
use crate::settings::AllowedBind;

/// Refuses a mount of a host path that the list does not allow. One that is allowed is tied to where its path leads
/// now, so that a link which is changed later cannot take it elsewhere.
pub fn admit_bind(allowed: &[AllowedBind], mount: &mut Mount) -> Result<()> {
    // A socket needs a writable entry, since nothing makes a connection read-only.
    let needs_write = mount.access() != Access::Read;
    let Some(path) = mount.host_path_mut() else {
        return Ok(());
    };
    let entries = || {
        allowed
            .iter()
            .filter(|entry| entry.contains(&path.resolved))
    };
    let is_listed = entries().next().is_some();
    let is_writable = entries().any(|entry| !entry.read_only);
    if !is_listed || (needs_write && !is_writable) {
        let how = if is_listed { " for writing" } else { "" };
        return Err(Error::refused(
            "allowed-binds",
            format_args!("{} may not be bound{how}", path.given.display()),
        ));
    }
    path.is_fixed = true;
    if let Source::Bind { create, .. } = &mut mount.source {
        *create &= is_writable;
    }
    Ok(())
}
