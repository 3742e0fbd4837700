//! The body of an answer on its way to the guest, with the secrets taken out.

use std::error::Error as _;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::HeaderMap;
use hyper::body::{Body, Frame, Incoming};

use super::rewrite::scrub_headers;
use super::substitution::Substitutions;

/// Passes each piece on as it comes, but for an end that may be the start of a secret.
pub struct ScrubbedBody {
    /// It is `None` once its data has ended.
    source: Option<Incoming>,
    substitutions: Substitutions,
    held: Vec<u8>,
    trailers: Option<HeaderMap>,
    /// Whether the server ends the body by closing the connection.
    ends_with_connection: bool,
}

impl ScrubbedBody {
    pub fn new(source: Incoming, substitutions: Substitutions, ends_with_connection: bool) -> Self {
        Self {
            source: Some(source),
            substitutions,
            held: Vec::new(),
            trailers: None,
            ends_with_connection,
        }
    }
}

/// Whether the server has closed its socket without TLS's `close_notify`. Many do, and clients put up with it.
fn is_abrupt_close(error: &hyper::Error) -> bool {
    let cause = error
        .source()
        .and_then(|cause| cause.downcast_ref::<io::Error>());
    cause.is_some_and(|cause| cause.kind() == io::ErrorKind::UnexpectedEof)
}

impl Body for ScrubbedBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let this = self.get_mut();
        let data = |bytes: Vec<u8>| Poll::Ready(Some(Ok(Frame::data(bytes.into()))));
        while let Some(source) = &mut this.source {
            match ready!(Pin::new(source).poll_frame(context))
                .map(|frame| frame.map(Frame::into_data))
            {
                Some(Ok(Ok(piece))) => {
                    this.held.extend_from_slice(&piece);
                    let (output, rest) = this.substitutions.apply_to_start(&this.held);
                    this.held = rest.to_vec();
                    if !output.is_empty() {
                        return data(output);
                    }
                    continue;
                }
                Some(Ok(Err(frame))) => this.trailers = frame.into_trailers().ok(),
                Some(Err(error)) if !this.ends_with_connection || !is_abrupt_close(&error) => {
                    return Poll::Ready(Some(Err(error)));
                }
                Some(Err(_)) | None => {}
            }
            this.source = None;
        }
        if !this.held.is_empty() {
            return data(this.substitutions.apply(&std::mem::take(&mut this.held)));
        }
        Poll::Ready(this.trailers.take().map(|mut trailers| {
            scrub_headers(&mut trailers, &this.substitutions);
            Ok(Frame::trailers(trailers))
        }))
    }

    fn is_end_stream(&self) -> bool {
        let is_drained = self.held.is_empty() && self.trailers.is_none();
        is_drained && self.source.as_ref().is_none_or(Incoming::is_end_stream)
    }
}
