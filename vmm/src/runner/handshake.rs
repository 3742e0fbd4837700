//! How a runner deals with a daemon of another version: it introduces itself, and refuses what it cannot read.

use std::fs::File;
use std::io;
use std::os::unix::net::UnixStream;

use bulkhead_protocol::{Failure, Reply, frame};

use super::protocol::{Hello, PROTOCOL_VERSION, Request};
use crate::descriptors;

/// Reads the request that opens a connection, with its files. A request that this runner does not know, or has no
/// descriptors for, is answered with a failure, and returned as an error.
pub fn receive_request(daemon: &UnixStream) -> io::Result<(Request, Vec<File>)> {
    let opening = descriptors::receive(daemon);
    let request = frame::read(daemon)?;
    let (_opening_byte, files) = opening.or_else(|error| {
        let failure = Failure::other(format!(
            "the container's runner cannot take the request's files: {error}"
        ));
        frame::send(daemon, &Reply::<()>::Err(failure)).and(Err(error))
    })?;
    match request.message() {
        Ok(request) => Ok((request, files)),
        Err(error) => {
            let failure = Failure::other(format!(
                "the container's runner (protocol version {PROTOCOL_VERSION}) does not understand this request; \
                 restart the container to give it a current runner ({error})"
            ));
            frame::send(daemon, &Reply::<()>::Err(failure))?;
            Err(error)
        }
    }
}

/// Answers the [`Request::Hello`] of a daemon that adopts this runner.
pub fn answer_hello(daemon: &UnixStream, theirs: &Hello) -> io::Result<()> {
    tracing::info!("adopted by a daemon of protocol version {}", theirs.version);
    tracing::debug!("the daemon's abilities are {:?}", theirs.abilities);
    frame::send(daemon, &Reply::Ok(Hello::current()))
}
