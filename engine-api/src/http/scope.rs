//! Keeps a request that comes through a container's socket out of containers and registries that are beyond it.

use super::request::Request;
use crate::error::{Error, Result};
use crate::images::split_reference;

/// What a reaper needs. None of these runs anything in the container, or shows its files or its output.
const OPEN_TO_ALL: [&str; 5] = [
    "/containers/{name}/json",
    "/containers/{name}/stop",
    "/containers/{name}/kill",
    "/containers/{name}/wait",
    "/containers/{name}",
];

/// The container's name is replaced by its id, so that a rename cannot put another in its place.
pub fn check(request: &mut Request, pattern: &str) -> Result<()> {
    if request.caller.container.is_none() || OPEN_TO_ALL.contains(&pattern) {
        return Ok(());
    }
    let containers = request.engine.containers.clone();
    let container = if pattern.starts_with("/containers/{name}") {
        request
            .container()
            .inspect(|container| request.name = container.id.to_string())?
    } else if pattern.starts_with("/exec/{name}") {
        containers.find_exec(&request.name)?.container.clone()
    } else if pattern == "/commit" {
        let container = containers.find(request.text("container").unwrap_or_default())?;
        request.set_text("container", container.id.as_str());
        container
    } else {
        return check_registry(request, pattern);
    };
    request.caller.check_reach(&container.view())
}

fn check_registry(request: &Request, pattern: &str) -> Result<()> {
    let is_limited = request
        .caller
        .container
        .as_ref()
        .is_some_and(|own| !own.policy.egress.is_open());
    let image = match pattern {
        "/images/create" => request.text("fromImage"),
        "/images/{name}/push" | "/distribution/{name}/json" => Some(request.name.as_str()),
        "/auth" | "/images/search" if is_limited => {
            return Err(Error::refused(
                "egress",
                "a container with an egress list cannot log in or search",
            ));
        }
        _ => None,
    };
    image.map_or(Ok(()), |image| {
        request
            .caller
            .check_registry(split_reference(image)?.0.domain())
    })
}
