//! The line that is logged, at debug level, for each request: `GET /_ping 200 0.2ms from uid 1000 pid 42 "docker"`.
//!
//! The query, the headers and the body are never logged, because they can hold secrets such as build arguments and
//! registry passwords.

use std::fmt::Display;
use std::time::Instant;

use hyper::{Method, StatusCode};

use crate::audit::Who;

/// What is kept of a request until its answer is known.
#[derive(Clone)]
pub struct RequestLog {
    method: Method,
    path: String,
    client: String,
    received: Instant,
}

impl RequestLog {
    /// Starts timing a request whose head has just arrived from `client`.
    pub fn start<B>(request: &hyper::Request<B>, client: impl Display) -> Self {
        Self {
            method: request.method().clone(),
            path: request.uri().path().to_owned(),
            client: client.to_string(),
            received: Instant::now(),
        }
    }

    /// Logs the line. It is called when the answer's head is ready, so the time leaves out a stream that follows.
    pub fn finish(self, status: StatusCode) {
        tracing::debug!(
            "{} {} {} {:.1}ms from {}",
            self.method,
            self.path,
            status.as_u16(),
            self.received.elapsed().as_secs_f64() * 1000.0,
            self.client
        );
    }
}

/// Names a client for the log. A process chooses its own name, so that is quoted and escaped.
pub fn describe(who: &Who) -> String {
    match who {
        Who::Client {
            uid,
            pid: Some(pid),
            program,
        } => format!("uid {uid} pid {pid} {program:?}"),
        Who::Client { uid, pid: None, .. } => format!("uid {uid}"),
        Who::Remote { subject, address } => format!("{subject:?} at {address}"),
        Who::Guest { container } => format!("container {}", container.short()),
    }
}
