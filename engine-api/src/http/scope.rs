//! Keeps a request that comes through a container's socket out of containers that have more than that one.

use super::request::Request;
use crate::containers::Caller;
use crate::error::Result;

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
    if matches!(request.caller, Caller::Owner) || OPEN_TO_ALL.contains(&pattern) {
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
        return Ok(());
    };
    request.caller.check_reach(&container.view())
}
