//! Who makes a request, and what of the host that lets it reach.

use std::sync::Arc;

use super::{Record, View};
use crate::error::{Error, Result};
use crate::mounts::{self, HostPath, Mount, Source};

#[derive(Clone, Default)]
pub enum Caller {
    /// Whoever can open the API socket.
    #[default]
    Owner,
    /// A container, through the socket that is bound in it.
    Container { view: Arc<View>, is_scoped: bool },
}

fn out_of_scope(path: &HostPath) -> Error {
    Error::Forbidden(format!(
        "the socket relay is scoped: the calling container has no such access to the host path {}",
        path.given.display()
    ))
}

impl Caller {
    /// The mounts beyond which it may not go.
    fn scope(&self) -> Option<&[Mount]> {
        match self {
            Self::Container {
                view,
                is_scoped: true,
            } => Some(&view.mounts),
            _ => None,
        }
    }

    /// To enter another container is to have what that one has.
    pub fn check_reach(&self, other: &Record) -> Result<()> {
        let beyond = self
            .scope()
            .and_then(|own| mounts::beyond(own, &other.mounts));
        beyond.map_or(Ok(()), |path| {
            Err(out_of_scope(path).prefixed(format_args!("container {}", other.name)))
        })
    }

    pub(super) fn admit_mount(&self, mount: &mut Mount) -> Result<()> {
        let Some(own) = self.scope() else {
            return Ok(());
        };
        mounts::beyond(own, std::slice::from_ref(mount))
            .map_or(Ok(()), |path| Err(out_of_scope(path)))?;
        if let Source::Bind { path, create } = &mut mount.source {
            *create &= own.iter().any(|own| own.gives(path, false, false));
        }
        mount
            .host_path_mut()
            .into_iter()
            .for_each(|path| path.is_fixed = true);
        Ok(())
    }

    /// For the directory that a new volume is to stand for.
    pub fn admit_device(&self, device: Option<HostPath>) -> Result<Option<HostPath>> {
        match (self.scope(), device) {
            (Some(own), Some(path)) if own.iter().any(|own| own.gives(&path, false, false)) => {
                Ok(Some(HostPath {
                    is_fixed: true,
                    ..path
                }))
            }
            (Some(_), Some(path)) => Err(out_of_scope(&path)),
            (_, device) => Ok(device),
        }
    }
}
