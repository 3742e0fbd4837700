//! BuildKit's protocol, which `docker buildx`, `docker build` and `docker compose build` speak. For a Dockerfile they
//! send only options and files, so our own executor answers them, with no `buildkitd` and no LLB.
//!
//! A client upgrades two kinds of connection to HTTP/2:
//!
//! - On `/grpc` we are the server. `rpc.rs` routes the calls, `jobs.rs` joins the several calls of one build, `solve.rs`
//!   runs it with the `options.rs` that they give, and `export.rs` delivers the result. `status.rs` renders the progress.
//! - On `/session` we are the client, and call back for files, secrets, SSH agents and credentials (`session.rs`).

mod export;
mod failure;
mod files;
mod housekeeping;
mod jobs;
mod options;
mod rpc;
mod session;
mod sessions;
mod solve;
mod status;

use std::time::SystemTime;

use bollard_buildkit_proto::google::protobuf::Timestamp;
use futures_util::FutureExt;

use self::session::Session;
use super::h2c;
use super::request::Request;
use super::response::Answer;
use crate::error::{Error, Result};

/// The longest id or key by which a client may name a session, a folder or a build.
const MAX_ID_LENGTH: usize = 1024;

/// Handles `POST /grpc`.
pub async fn grpc(request: Request) -> Result<Answer> {
    let server = rpc::Server::new(request.engine.clone(), request.caller.who.clone());
    h2c::upgrade(&request, |stream| server.serve(stream).boxed())
}

/// Handles `POST /session`.
pub async fn session(request: Request) -> Result<Answer> {
    let header = |name: &str| {
        let value = request.headers.get(name);
        let text = String::from_utf8_lossy(value.map_or(&[], |value| value.as_bytes()));
        checked_id(name, &text).map(str::to_owned)
    };
    let id = header("x-docker-expose-session-uuid")?;
    if id.is_empty() {
        return Err(Error::invalid("the session has no id"));
    }
    let shared_key = header("x-docker-expose-session-sharedkey")?;
    let services = request.engine.build_services();
    let who = request.caller.who.clone();
    h2c::upgrade(&request, |stream| {
        Session::serve(stream, services, who, id, shared_key).boxed()
    })
}

fn checked_id<'a>(name: &str, id: &'a str) -> Result<&'a str> {
    if id.len() > MAX_ID_LENGTH {
        return Err(Error::Invalid(format!(
            "{name} is over the limit of {MAX_ID_LENGTH} bytes"
        )));
    }
    Ok(id)
}

fn timestamp(time: SystemTime) -> Option<Timestamp> {
    let time = jiff::Timestamp::try_from(time).ok()?;
    Some(Timestamp {
        seconds: time.as_second(),
        nanos: time.subsec_nanosecond(),
    })
}
