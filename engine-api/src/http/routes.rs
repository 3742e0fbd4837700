//! The route table: which handler serves each method and path, and what a container may do through that route.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hyper::body::Incoming;

use super::request::{PathParams, Request};
use super::response::{self, Answer};
use super::scope::{self, Scope};
use super::{
    archive, attach, build, buildkit, checkpoints, commit, container_list, containers, create,
    events, exec, image_archives, images, info, inspect, logs, metrics, networks, policy,
    registries, stats, system, top, version, vm_routes, volumes,
};
use crate::audit::Who;
use crate::engine::Engine;
use crate::error::{Error, Result};

struct Route {
    method: &'static str,
    /// The path without its version prefix. A `{name}` matches any text, slashes included, because images' names have
    /// them. A final `{item}` matches the last segment.
    pattern: &'static str,
    handler: fn(Request) -> BoxFuture<'static, Result<Answer>>,
    scope: Scope,
}

/// Makes the table from lines of the form `METHOD "pattern" => handler, Scope;`. The scope has no default, so that a
/// route cannot be opened to containers by omission.
macro_rules! routes {
    ($($method:ident $pattern:literal => $handler:path, $scope:ident;)*) => {
        &[$(Route {
            method: stringify!($method),
            pattern: $pattern,
            handler: |request| $handler(request).boxed(),
            scope: Scope::$scope,
        },)*]
    };
}

/// Every route of the API. The first that matches a request serves it.
const ROUTES: &[Route] = routes![
    GET "/_ping" => system::ping, Unrestricted;
    HEAD "/_ping" => system::ping, Unrestricted;
    GET "/version" => info::version, Unrestricted;
    GET "/info" => info::info, Unrestricted;
    GET "/system/df" => system::disk_usage, Unrestricted;
    GET "/metrics" => metrics::metrics, Unrestricted;
    GET "/events" => events::follow, Unrestricted;
    GET "/plugins" => system::plugins, Unrestricted;
    GET "/images/json" => images::list, Unrestricted;
    POST "/images/create" => images::create, RegistryInQuery;
    POST "/images/load" => image_archives::load, Unrestricted;
    GET "/images/get" => image_archives::save, Unrestricted;
    GET "/images/{name}/get" => image_archives::save, Unrestricted;
    POST "/images/prune" => images::prune, Unrestricted;
    GET "/images/{name}/json" => images::inspect, Unrestricted;
    GET "/images/{name}/history" => images::history, Unrestricted;
    POST "/images/{name}/push" => registries::push, RegistryInPath;
    GET "/images/search" => registries::search, NeedsOpenEgress;
    GET "/distribution/{name}/json" => registries::inspect, RegistryInPath;
    POST "/auth" => registries::login, NeedsOpenEgress;
    POST "/images/{name}/tag" => images::tag, Unrestricted;
    DELETE "/images/{name}" => images::remove, Unrestricted;
    POST "/build" => build::build, CheckedByBuild;
    POST "/build/prune" => build::prune, Unrestricted;
    POST "/grpc" => buildkit::grpc, CheckedByBuild;
    POST "/session" => buildkit::session, OwnSession;
    POST "/commit" => commit::commit, ContainerInQuery;
    GET "/containers/json" => container_list::list, Unrestricted;
    POST "/containers/create" => create::create, CheckedByContainerCreate;
    POST "/containers/prune" => containers::prune, Unrestricted;
    GET "/containers/{name}/json" => inspect::inspect, Reaper;
    POST "/containers/{name}/start" => containers::start, ContainerInPath;
    POST "/containers/{name}/stop" => containers::stop, Reaper;
    POST "/containers/{name}/restart" => containers::restart, ContainerInPath;
    POST "/containers/{name}/kill" => containers::kill, Reaper;
    POST "/containers/{name}/pause" => containers::pause, ContainerInPath;
    POST "/containers/{name}/unpause" => containers::unpause, ContainerInPath;
    POST "/containers/{name}/wait" => containers::wait, Reaper;
    POST "/containers/{name}/rename" => containers::rename, ContainerInPath;
    POST "/containers/{name}/update" => create::update, ContainerInPath;
    POST "/containers/{name}/attach" => attach::attach, ContainerInPath;
    POST "/containers/{name}/resize" => attach::resize, ContainerInPath;
    GET "/containers/{name}/logs" => logs::logs, ContainerInPath;
    GET "/containers/{name}/top" => top::top, ContainerInPath;
    GET "/containers/{name}/stats" => stats::stats, ContainerInPath;
    GET "/containers/{name}/changes" => archive::changes, ContainerInPath;
    GET "/containers/{name}/export" => archive::export, ContainerInPath;
    HEAD "/containers/{name}/archive" => archive::stat, ContainerInPath;
    GET "/containers/{name}/archive" => archive::read, ContainerInPath;
    PUT "/containers/{name}/archive" => archive::write, ContainerInPath;
    GET "/containers/{name}/checkpoints" => checkpoints::list, ContainerInPath;
    POST "/containers/{name}/checkpoints" => checkpoints::create, ContainerInPath;
    DELETE "/containers/{name}/checkpoints/{item}" => checkpoints::remove, ContainerInPath;
    POST "/containers/{name}/suspend" => vm_routes::suspend, ContainerInPath;
    POST "/containers/{name}/resume" => vm_routes::resume, ContainerInPath;
    POST "/containers/{name}/fork" => vm_routes::fork, ContainerInPath;
    POST "/containers/{name}/policy" => policy::change, HostOnly;
    DELETE "/containers/{name}" => containers::remove, Reaper;
    POST "/containers/{name}/exec" => exec::create, ContainerInPath;
    POST "/exec/{name}/start" => exec::start, ExecInPath;
    POST "/exec/{name}/resize" => exec::resize, ExecInPath;
    POST "/exec/{name}/kill" => exec::kill, ExecInPath;
    GET "/exec/{name}/json" => exec::inspect, ExecInPath;
    GET "/volumes" => volumes::list, Unrestricted;
    POST "/volumes/create" => volumes::create, CheckedByVolumeCreate;
    POST "/volumes/prune" => volumes::prune, Unrestricted;
    GET "/volumes/{name}" => volumes::inspect, Unrestricted;
    DELETE "/volumes/{name}" => volumes::remove, Unrestricted;
    GET "/networks" => networks::list, Unrestricted;
    GET "/networks/" => networks::list, Unrestricted;
    POST "/networks/create" => networks::create, Unrestricted;
    POST "/networks/prune" => networks::prune, Unrestricted;
    GET "/networks/{name}" => networks::inspect, Unrestricted;
    POST "/networks/{name}/connect" => networks::connect, AnyContainerInBody;
    POST "/networks/{name}/disconnect" => networks::disconnect, AnyContainerInBody;
    DELETE "/networks/{name}" => networks::remove, Unrestricted;
];

impl Route {
    /// Returns the values of the pattern's placeholders, or `None` if `path` does not match it.
    fn match_path(&self, path: &str) -> Option<PathParams> {
        let mut pattern = self.pattern;
        let mut path = path;
        let mut item = "";
        if let Some(parent) = pattern.strip_suffix("/{item}") {
            pattern = parent;
            (path, item) = path.rsplit_once('/')?;
        }
        let name = match pattern.split_once("{name}") {
            Some((before, after)) => path
                .strip_prefix(before)?
                .strip_suffix(after)
                .filter(|name| !name.is_empty())?,
            None if pattern == path => "",
            None => return None,
        };
        Some(PathParams {
            name: name.to_owned(),
            item: item.to_owned(),
        })
    }
}

fn find(method: &str, path: &str) -> Result<(&'static Route, PathParams)> {
    let path =
        percent_encoding::percent_decode_str(version::strip_prefix(path)?).decode_utf8_lossy();
    ROUTES
        .iter()
        .filter(|route| route.method == method)
        .find_map(|route| Some((route, route.match_path(&path)?)))
        .ok_or_else(|| no_route_error(&path))
}

/// Returns the error for a path that no route serves. Swarm's paths get a 503, by which clients recognise a node that is
/// in no swarm; they would take a 404 for a fault or for a missing object.
fn no_route_error(path: &str) -> Error {
    match path.split('/').nth(1) {
        Some("swarm" | "services" | "nodes" | "tasks" | "secrets" | "configs") => Error::Unavailable(
            "This node is not a swarm manager, and not part of a swarm: Bulkhead has no swarm mode".to_owned(),
        ),
        _ => Error::NotFound("page not found".to_owned()),
    }
}

/// Finds the request's route, checks its scope and runs its handler. An error becomes an answer with a status code, and
/// a refusal by policy also goes to the audit log.
pub async fn dispatch(engine: Arc<Engine>, who: Who, request: hyper::Request<Incoming>) -> Answer {
    let method = request.method().clone();
    let uri = request.uri().clone();
    let handle = async {
        let (route, params) = find(method.as_str(), uri.path())?;
        let caller = engine.containers.caller(who.clone())?;
        let mut request = Request::read(engine.clone(), caller, params, request).await?;
        scope::check(route.scope, &mut request)?;
        (route.handler)(request).await
    };
    handle.await.unwrap_or_else(|error| {
        engine
            .audit
            .record_if_refusal(&who, &format!("{method} {}", uri.path()), &error);
        response::failure(&error)
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn method_and_pattern(route: &Route) -> String {
        format!("{} {}", route.method, route.pattern)
    }

    #[test]
    fn a_container_or_exec_in_the_path_is_checked_except_for_a_reaper() {
        let mut unchecked = Vec::new();
        for route in ROUTES {
            let expected = if route.pattern.starts_with("/containers/{") {
                Scope::ContainerInPath
            } else if route.pattern.starts_with("/exec/{") {
                Scope::ExecInPath
            } else {
                assert_ne!(route.scope, Scope::Reaper, "{}", route.pattern);
                continue;
            };
            if ![expected, Scope::HostOnly].contains(&route.scope) {
                assert_eq!(route.scope, Scope::Reaper, "{}", route.pattern);
                unchecked.push(method_and_pattern(route));
            }
        }
        assert_eq!(
            unchecked,
            [
                "GET /containers/{name}/json",
                "POST /containers/{name}/stop",
                "POST /containers/{name}/kill",
                "POST /containers/{name}/wait",
                "DELETE /containers/{name}",
            ]
        );
    }

    #[test]
    fn the_manual_lists_exactly_the_routes_that_are_served() {
        let manual = std::fs::read_to_string("../docs/compatibility.md").unwrap();
        let section = |title| {
            manual
                .split("\n## ")
                .find(|section| section.starts_with(title))
                .unwrap()
        };
        let routes_in = |title| -> BTreeSet<String> {
            let cells = section(title)
                .lines()
                .filter_map(|row| row.split('|').nth(1));
            cells
                .flat_map(|cell| cell.split('`').skip(1).step_by(2))
                .map(str::to_owned)
                .collect()
        };
        assert_eq!(
            routes_in("Routes"),
            ROUTES.iter().map(method_and_pattern).collect()
        );
        for refused in routes_in("Refused routes") {
            let (method, path) = refused.split_once(' ').unwrap();
            assert!(find(method, path).is_err(), "{refused} is served");
        }
    }
}
