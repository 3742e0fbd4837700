//! What a container may do through the API socket that is mounted in it. Each entry of the table in `routes` names a
//! [`Scope`], which is checked here before the handler runs. Clients on the host are not restricted.

use super::request::Request;
use crate::error::{Error, Result};
use crate::reference::split_reference;

/// What a container may do through one route.
///
/// Another container is *within reach* of the caller if entering it gains the caller nothing: it has no wider egress
/// list, no secrets from someone else and, unless `socket-relay` is `full`, no other host paths. `Caller::check_reach`
/// decides that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// The caller may do all that a client on the host may. The route names no container, host path or remote host.
    Unrestricted,
    /// The path may name any container, within reach or not. A reaper, which cleans up after other containers, needs
    /// these routes, and none of them runs anything in the container or shows its files or its output.
    Reaper,
    /// The body may name any container, within reach or not. The route changes only which networks it is on.
    AnyContainerInBody,
    /// The container that the path names must be within reach.
    ContainerInPath,
    /// The container that the query's `container` names must be within reach.
    ContainerInQuery,
    /// The exec that the path names must belong to a container within reach.
    ExecInPath,
    /// The caller's egress list must allow the registry of the image that the path names.
    RegistryInPath,
    /// The caller's egress list must allow the registry of the query's `fromImage`. An import has a URL instead, which
    /// the handler fetches under the caller's policy.
    RegistryInQuery,
    /// No container may use the route.
    HostOnly,
    /// The caller must have no egress list. Login and search use this.
    NeedsOpenEgress,
    /// Nothing is checked here. Creating the container gives it the caller's policy, and refuses mounts of host paths
    /// that the caller lacks and volumes from containers out of reach.
    CheckedByContainerCreate,
    /// Nothing is checked here. The handler refuses a volume on a host path that the caller lacks, with
    /// `Caller::admit_device`.
    CheckedByVolumeCreate,
    /// Nothing is checked here. The build pulls, fetches and creates its steps' containers under the caller's policy.
    CheckedByBuild,
    /// Nothing is checked here. Only the builds of the same container can use the session that it opens.
    OwnSession,
}

/// Refuses a container's request if it goes beyond `scope`.
///
/// A container that has been checked is named by its id in `request` from then on, so that a rename cannot put another
/// in its place before the handler looks it up.
pub fn check(scope: Scope, request: &mut Request) -> Result<()> {
    let Some(calling_container) = &request.caller.container else {
        return Ok(());
    };
    match scope {
        Scope::Unrestricted
        | Scope::Reaper
        | Scope::AnyContainerInBody
        | Scope::CheckedByContainerCreate
        | Scope::CheckedByVolumeCreate
        | Scope::CheckedByBuild
        | Scope::OwnSession => Ok(()),
        Scope::ContainerInPath => {
            let container = request.container()?;
            request.name = container.id.to_string();
            request.caller.check_reach(&container.view())
        }
        Scope::ContainerInQuery => {
            let name = request.param("container").unwrap_or_default();
            let container = request.engine.containers.find(name)?;
            request.override_param("container", container.id.as_str());
            request.caller.check_reach(&container.view())
        }
        Scope::ExecInPath => {
            let exec = request.engine.containers.execs.find(&request.name)?;
            request.caller.check_reach(&exec.container.view())
        }
        Scope::RegistryInPath => check_registry_of(&request.name, request),
        Scope::RegistryInQuery => match request.param("fromImage") {
            Some(image) => check_registry_of(image, request),
            None => Ok(()),
        },
        Scope::HostOnly => Err(Error::refused(
            "socket-relay",
            "no container can change a container's policy",
        )),
        Scope::NeedsOpenEgress if calling_container.policy.egress.is_open() => Ok(()),
        Scope::NeedsOpenEgress => Err(Error::refused(
            "egress",
            "a container with an egress list cannot log in or search",
        )),
    }
}

fn check_registry_of(image: &str, request: &Request) -> Result<()> {
    let (repository, _) = split_reference(image)?;
    request.caller.check_registry(repository.domain())
}
