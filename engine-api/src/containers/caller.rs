//! Who makes a request, and what of the host that lets it reach.

use std::sync::Arc;

use super::{Record, View};
use crate::audit::Who;
use crate::error::{Error, Result};
use crate::mounts::{self, HostPath, Mount, Source};

#[derive(Clone)]
pub struct Caller {
    pub who: Who,
    /// The one through whose socket the request came.
    pub container: Option<Arc<View>>,
    pub(super) is_scoped: bool,
}

fn out_of_scope(path: &HostPath) -> Error {
    Error::refused(
        "socket-relay",
        format_args!(
            "the calling container has no such access to the host path {}",
            path.given.display()
        ),
    )
}

impl Caller {
    /// The mounts beyond which it may not go.
    fn scope(&self) -> Option<&[Mount]> {
        self.container
            .as_ref()
            .filter(|_| self.is_scoped)
            .map(|view| &view.mounts[..])
    }

    /// To enter another container is to have what that one has.
    pub fn check_reach(&self, other: &Record) -> Result<()> {
        if let Some(own) = self.container.as_ref().filter(|own| own.id != other.id) {
            if !own.policy.egress.includes(&other.policy.egress) {
                return Err(Error::refused(
                    "egress",
                    format_args!(
                        "container {} may reach more than the calling one",
                        other.name
                    ),
                ));
            }
            if other.has_secrets && other.policy.creator.as_ref() != Some(&own.id) {
                return Err(Error::refused(
                    "secret-env",
                    format_args!(
                        "container {} has secrets that the calling one did not give it",
                        other.name
                    ),
                ));
            }
        }
        let beyond = self
            .scope()
            .and_then(|own| mounts::beyond(own, &other.mounts));
        beyond.map_or(Ok(()), |path| {
            Err(out_of_scope(path).prefixed(format_args!("container {}", other.name)))
        })
    }

    /// The daemon must not become a guest's way round its egress list.
    pub fn check_registry(&self, domain: &str) -> Result<()> {
        self.container
            .as_ref()
            .map_or(Ok(()), |own| own.policy.check_destination(domain, 443))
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
