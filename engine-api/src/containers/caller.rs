//! Who makes a request, and what that lets it reach.
//!
//! A container that has the API socket bound in it can make requests too. Unless the operator allows more, its socket
//! is *scoped*: it cannot use the API to get host paths, network destinations or secrets that it does not have itself.

use std::sync::Arc;

use super::index::Index;
use super::{Record, View};
use crate::audit::Who;
use crate::error::{Error, Result};
use crate::host_path::HostPath;
use crate::mounts::{self, Access, Mount, Source};

const HTTPS_PORT: u16 = 443;

/// The maker of a request.
#[derive(Clone)]
pub struct Caller {
    pub who: Who,
    /// The container through whose socket the request came, or `None` for a client on the host.
    pub container: Option<Arc<View>>,
    /// Whether such a container is kept to the host paths that it has itself. `socket-relay = "full"` turns that off.
    pub(super) is_scoped: bool,
    /// For finding the containers that share a VM.
    pub(super) index: Arc<Index>,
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
    /// The caller's own mounts, if it is kept to the host paths that they give it.
    fn scope(&self) -> Option<&[Mount]> {
        self.container
            .as_ref()
            .filter(|_| self.is_scoped)
            .map(|view| &view.mounts[..])
    }

    /// Refuses to let a container enter, read or change another that has more than it has: a wider egress list,
    /// secrets from elsewhere, the host's network, or further host paths. To enter a container is to enter its VM, so
    /// those that share that count too, unless the caller is among them.
    pub fn check_reach(&self, other: &Record) -> Result<()> {
        let Some(own) = &self.container else {
            return Ok(());
        };
        self.check_reach_of_one(other)?;
        let sharers = self.index.sharers_of(other);
        if own.id == other.id || sharers.iter().any(|sharer| sharer.id == own.id) {
            return Ok(());
        }
        sharers
            .iter()
            .try_for_each(|sharer| self.check_reach_of_one(sharer))
    }

    /// Refuses a container on the host's network to a caller that is scoped, and is not on it.
    pub(super) fn check_host_network(&self, other: &Record) -> Result<()> {
        let Some(own) = self
            .container
            .as_ref()
            .filter(|_| self.is_scoped && other.is_on_host_network())
        else {
            return Ok(());
        };
        if self
            .index
            .network_owner_of(own)
            .as_ref()
            .unwrap_or(own)
            .is_on_host_network()
        {
            return Ok(());
        }
        Err(Error::refused(
            "socket-relay",
            "the calling container is not on the host's network",
        ))
    }

    fn check_reach_of_one(&self, other: &Record) -> Result<()> {
        self.check_host_network(other)?;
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
            if other.has_secrets() && other.policy.creator.as_ref() != Some(&own.id) {
                return Err(Error::refused(
                    "secret-env",
                    format_args!(
                        "container {} has secrets that the calling one did not give it",
                        other.name
                    ),
                ));
            }
        }
        match self
            .scope()
            .and_then(|own| mounts::first_not_granted(own, &other.mounts))
        {
            Some(path) => {
                Err(out_of_scope(path).prefixed(format_args!("container {}", other.name)))
            }
            None => Ok(()),
        }
    }

    /// Refuses to have the daemon contact a registry that the calling container's egress list does not allow.
    pub fn check_registry(&self, domain: &str) -> Result<()> {
        match &self.container {
            Some(own) => own.policy.check_destination(domain, HTTPS_PORT),
            None => Ok(()),
        }
    }

    /// Refuses a mount of a host path that the caller does not have. One that is allowed is tied to where its path
    /// leads now, so that the caller cannot redirect it with a link later.
    pub(super) fn admit_mount(&self, mount: &mut Mount) -> Result<()> {
        let Some(own) = self.scope() else {
            return Ok(());
        };
        if let Some(path) = mounts::first_not_granted(own, std::slice::from_ref(mount)) {
            return Err(out_of_scope(path));
        }
        if let Source::Bind { path, create } = &mut mount.source {
            *create &= own.iter().any(|own| own.grants(path, Access::Write));
        }
        if let Some(path) = mount.host_path_mut() {
            path.is_fixed = true;
        }
        Ok(())
    }

    /// The same for the host's directory that a new volume is to stand for, to which the caller must be able to write.
    pub fn admit_device(&self, device: Option<HostPath>) -> Result<Option<HostPath>> {
        match (self.scope(), device) {
            (Some(own), Some(path)) if own.iter().any(|own| own.grants(&path, Access::Write)) => {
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
