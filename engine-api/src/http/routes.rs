//! Which handler serves which path.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hyper::body::Incoming;

use super::request::Request;
use super::response::{self, Answer};
use super::{
    archive, attach, build, checkpoints, commit, containers, create, events, exec, image_archives,
    images, inspect, logs, metrics, networks, registries, scope, stats, system, top, volumes,
};
use crate::audit::Who;
use crate::engine::Engine;
use crate::error::{Error, Result};

pub const API_VERSION: &str = "1.45";
pub const MIN_API_VERSION: &str = "1.24";

type Handler = fn(Request) -> BoxFuture<'static, Result<Answer>>;

macro_rules! routes {
    ($($method:ident $path:literal => $handler:path,)*) => {
        &[$((stringify!($method), $path, |request| $handler(request).boxed()),)*]
    };
}

/// The first that fits is taken. A `{name}` may hold slashes, as images' names do.
const ROUTES: &[(&str, &str, Handler)] = routes![
    GET "/_ping" => system::ping,
    HEAD "/_ping" => system::ping,
    GET "/version" => system::version,
    GET "/info" => system::info,
    GET "/system/df" => system::disk_usage,
    GET "/metrics" => metrics::metrics,
    GET "/events" => events::follow,
    GET "/images/json" => images::list,
    POST "/images/create" => images::create,
    POST "/images/load" => image_archives::load,
    GET "/images/get" => image_archives::save,
    GET "/images/{name}/get" => image_archives::save,
    POST "/images/prune" => images::prune,
    GET "/images/{name}/json" => images::inspect,
    GET "/images/{name}/history" => images::history,
    POST "/images/{name}/push" => registries::push,
    GET "/images/search" => registries::search,
    GET "/distribution/{name}/json" => registries::inspect,
    POST "/auth" => registries::login,
    POST "/images/{name}/tag" => images::tag,
    DELETE "/images/{name}" => images::remove,
    POST "/build" => build::build,
    POST "/build/prune" => build::prune,
    POST "/commit" => commit::commit,
    GET "/containers/json" => inspect::list,
    POST "/containers/create" => create::create,
    POST "/containers/prune" => containers::prune,
    GET "/containers/{name}/json" => inspect::inspect,
    POST "/containers/{name}/start" => containers::start,
    POST "/containers/{name}/stop" => containers::stop,
    POST "/containers/{name}/restart" => containers::restart,
    POST "/containers/{name}/kill" => containers::kill,
    POST "/containers/{name}/pause" => containers::pause,
    POST "/containers/{name}/unpause" => containers::unpause,
    POST "/containers/{name}/wait" => containers::wait,
    POST "/containers/{name}/rename" => containers::rename,
    POST "/containers/{name}/update" => create::update,
    POST "/containers/{name}/attach" => attach::attach,
    POST "/containers/{name}/resize" => attach::resize,
    GET "/containers/{name}/logs" => logs::logs,
    GET "/containers/{name}/top" => top::top,
    GET "/containers/{name}/stats" => stats::stats,
    GET "/containers/{name}/changes" => archive::changes,
    GET "/containers/{name}/export" => archive::export,
    HEAD "/containers/{name}/archive" => archive::stat,
    GET "/containers/{name}/archive" => archive::read,
    PUT "/containers/{name}/archive" => archive::write,
    GET "/containers/{name}/checkpoints" => checkpoints::list,
    POST "/containers/{name}/checkpoints" => checkpoints::create,
    DELETE "/containers/{name}/checkpoints/{item}" => checkpoints::remove,
    DELETE "/containers/{name}" => containers::remove,
    POST "/containers/{name}/exec" => exec::create,
    POST "/exec/{name}/start" => exec::start,
    POST "/exec/{name}/resize" => exec::resize,
    GET "/exec/{name}/json" => exec::inspect,
    GET "/volumes" => volumes::list,
    POST "/volumes/create" => volumes::create,
    POST "/volumes/prune" => volumes::prune,
    GET "/volumes/{name}" => volumes::inspect,
    DELETE "/volumes/{name}" => volumes::remove,
    GET "/networks" => networks::list,
    GET "/networks/" => networks::list,
    POST "/networks/create" => networks::create,
    POST "/networks/prune" => networks::prune,
    GET "/networks/{name}" => networks::inspect,
    POST "/networks/{name}/connect" => networks::connect,
    POST "/networks/{name}/disconnect" => networks::disconnect,
    DELETE "/networks/{name}" => networks::remove,
];

fn parse_version(text: &str) -> Option<(u32, u32)> {
    let (major, minor) = text.split_once('.').unwrap_or((text, "0"));
    Some((major.parse().ok()?, minor.parse().ok()?))
}

/// The version that a path starts with, as written and as numbers, and the rest of the path.
pub fn split_version(path: &str) -> Option<(&str, (u32, u32), &str)> {
    let rest = path.strip_prefix("/v")?;
    let (text, rest) = rest.split_at(rest.find('/')?);
    Some((text, parse_version(text)?, rest))
}

/// The path without its version, which must be one that we speak.
fn strip_version(path: &str) -> Result<&str> {
    let Some((text, version, rest)) = split_version(path) else {
        return Ok(path);
    };
    if Some(version) > parse_version(API_VERSION) {
        return Err(Error::Invalid(format!(
            "client version {text} is too new. Maximum supported API version is {API_VERSION}"
        )));
    }
    if Some(version) < parse_version(MIN_API_VERSION) {
        return Err(Error::Invalid(format!(
            "client version {text} is too old. Minimum supported API version is {MIN_API_VERSION}, \
             please upgrade your client to a newer version"
        )));
    }
    Ok(rest)
}

/// The `{name}` and the final `{item}` of `path`, if it fits `pattern`.
fn fit<'a>(pattern: &str, path: &'a str) -> Option<(&'a str, &'a str)> {
    let (pattern, (path, item)) = match pattern.strip_suffix("/{item}") {
        Some(pattern) => (pattern, path.rsplit_once('/')?),
        None => (pattern, (path, "")),
    };
    let name = match pattern.split_once("{name}") {
        Some((before, after)) => path
            .strip_prefix(before)?
            .strip_suffix(after)
            .filter(|name| !name.is_empty()),
        None => (pattern == path).then_some(""),
    };
    Some((name?, item))
}

fn find(method: &str, path: &str) -> Result<(&'static str, Handler, (String, String))> {
    let decoded = percent_encoding::percent_decode_str(strip_version(path)?).decode_utf8_lossy();
    let mut routes = ROUTES.iter().filter(|(wanted, ..)| *wanted == method);
    let found = routes.find_map(|(_, pattern, handler)| {
        let (name, item) = fit(pattern, &decoded)?;
        Some((*pattern, *handler, (name.to_owned(), item.to_owned())))
    });
    found.ok_or_else(|| refusal(&decoded))
}

/// Clients tell a node outside any swarm by its 503, and take a 404 for a fault or for a missing object.
fn refusal(path: &str) -> Error {
    match path.split('/').nth(1) {
        Some("swarm" | "services" | "nodes" | "tasks" | "secrets" | "configs") => Error::Unavailable(
            "This node is not a swarm manager, and not part of a swarm: Bulkhead has no swarm mode".to_owned(),
        ),
        _ => Error::NotFound("page not found".to_owned()),
    }
}

pub async fn dispatch(engine: Arc<Engine>, who: Who, request: hyper::Request<Incoming>) -> Answer {
    let (method, uri) = (request.method().clone(), request.uri().clone());
    let handle = async {
        let (pattern, handler, names) = find(request.method().as_str(), request.uri().path())?;
        let caller = engine.containers.caller(who.clone())?;
        let mut request = Request::read(engine.clone(), caller, names, request).await?;
        scope::check(&mut request, pattern)?;
        handler(request).await
    };
    handle.await.unwrap_or_else(|error| {
        engine
            .audit
            .note_failure(&who, &format!("{method} {}", uri.path()), &error);
        response::failure(&error)
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_manual_lists_exactly_the_routes_that_are_served() {
        let manual = std::fs::read_to_string(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/../docs/compatibility.md"
        ))
        .unwrap();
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
            ROUTES
                .iter()
                .map(|(method, path, _)| format!("{method} {path}"))
                .collect()
        );
        for refused in routes_in("Refused routes") {
            let (method, path) = refused.split_once(' ').unwrap();
            assert!(find(method, path).is_err(), "{refused} is served");
        }
    }
}
