//! How an error reaches a BuildKit client: as a gRPC status, whose details may have the Dockerfile's lines to show.

use base64::prelude::{BASE64_STANDARD, Engine};
use bollard_buildkit_proto::google::protobuf::Any;
use bollard_buildkit_proto::google::rpc;
use prost::Message;
use serde::Serialize;
use tonic::{Code, Status};

use crate::error::Error;

/// The type of the detail from which a client prints an excerpt of the Dockerfile.
const SOURCE_DETAIL: &str = "github.com/moby/buildkit/errdefs.Source+json";
/// The most of a Dockerfile that goes into a status. That travels in a header, which clients limit.
const MAX_EXCERPT_BYTES: usize = 1 << 20;
/// How many lines after the failed statement are sent, for the client to show as context.
const LINES_AFTER: usize = 4;

#[derive(Serialize)]
struct Source<'a> {
    info: SourceInfo<'a>,
    ranges: Vec<Range>,
}

#[derive(Serialize)]
struct SourceInfo<'a> {
    filename: &'a str,
    /// The file's text, in base64.
    data: String,
}

#[derive(Serialize)]
struct Range {
    start: Position,
    end: Position,
}

#[derive(Serialize)]
struct Position {
    line: usize,
}

/// BuildKit gives every failure of a build the same code.
pub fn status_of(error: Error) -> Status {
    Status::unknown(error.to_string())
}

/// Makes the status of an `error` at these `lines` of the Dockerfile with this name and text.
pub fn status_with_source(
    error: &Error,
    filename: &str,
    text: &str,
    lines: &std::ops::RangeInclusive<usize>,
) -> Status {
    let shown = text.split_inclusive('\n').take(lines.end() + LINES_AFTER);
    let shown: String = shown.collect();
    let source = Source {
        info: SourceInfo {
            filename,
            data: BASE64_STANDARD.encode(&shown),
        },
        ranges: vec![Range {
            start: Position {
                line: *lines.start(),
            },
            end: Position { line: *lines.end() },
        }],
    };
    let detail = serde_json::to_vec(&source).ok().map(|value| Any {
        type_url: SOURCE_DETAIL.to_owned(),
        value,
    });
    from_message(rpc::Status {
        code: Code::Unknown.into(),
        message: error.to_string(),
        details: Vec::from_iter(detail.filter(|_| shown.len() <= MAX_EXCERPT_BYTES)),
    })
}

/// Converts the form in which a status is part of a message.
pub fn from_message(status: rpc::Status) -> Status {
    let details = status.encode_to_vec().into();
    Status::with_details(Code::from(status.code), status.message, details)
}
