//! Puts blobs and manifests in a repository.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;
use std::{io, iter};

use bytes::Bytes;
use futures_util::stream;
use http_body_util::StreamBody;
use hyper::body::Frame;
use reqwest::header::{CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, LOCATION};
use reqwest::{Body, Client, RequestBuilder, Response, StatusCode, Url};
use tokio::sync::watch;
use tokio::task::block_in_place;

use super::response::{check_status, header_text};
use super::retry::{Attempt, MAX_ATTEMPTS, RetryError, retry, retry_and_report};
use super::session::STALL_TIMEOUT;
use super::{Descriptor, RepositoryClient, TransferProgress};
use crate::error::{Error, Result};
use crate::reference::{Repository, Version};

const CHUNK_SIZE: usize = 256 << 10;
/// How much of a blob one request carries, if it is sent in parts.
const PART_SIZE: u64 = 16 << 20;
/// How long an upload may make no progress. After a blob's last byte, a registry may be silent for as long as it takes
/// to move the blob into place.
const UPLOAD_STALL_TIMEOUT: Duration = Duration::from_secs(300);

/// How a blob came to be in the repository.
pub enum UploadOutcome {
    /// The repository already had it.
    Present,
    /// The registry linked it from this other repository.
    Mounted(Repository),
    Uploaded,
}

/// Streams a range of `file`, and keeps `sent` at the offset up to which the connection has taken it.
fn file_body(file: Arc<File>, range: Range<u64>, sent: watch::Sender<u64>) -> Body {
    let mut offset = range.start;
    let mut next_frame = move || -> io::Result<_> {
        let mut chunk = vec![
            0;
            usize::try_from(range.end - offset)
                .map_or(CHUNK_SIZE, |left| left.min(CHUNK_SIZE))
        ];
        let length = block_in_place(|| file.read_at(&mut chunk, offset))?;
        chunk.truncate(length);
        offset += length as u64;
        sent.send_replace(offset);
        Ok((length > 0).then(|| Frame::data(Bytes::from(chunk))))
    };
    let frames = iter::from_fn(move || next_frame().transpose());
    Body::wrap(StreamBody::new(stream::iter(frames)))
}

/// Returns where to send the blob, from the response that began an upload.
fn upload_location(response: &Response) -> Result<Url> {
    header_text(response, LOCATION)
        .and_then(|location| response.url().join(location).ok())
        .ok_or_else(|| Error::Internal("the registry named no place for the upload".to_owned()))
}

impl RepositoryClient<'_> {
    /// Makes sure that the repository has a blob, whose content is in `file`. An upload that breaks starts again.
    ///
    /// `mount_source` is another repository in this registry that probably has the blob.
    pub async fn upload(
        &self,
        blob: &Descriptor,
        file: File,
        mount_source: Option<&Repository>,
        report: impl Fn(TransferProgress),
    ) -> Result<UploadOutcome> {
        let file = Arc::new(file);
        let report_delay = |delay| report(TransferProgress::Retrying(delay));
        let attempt = || self.try_upload(blob, &file, mount_source, &report);
        retry_and_report(MAX_ATTEMPTS, report_delay, attempt).await
    }

    async fn try_upload(
        &self,
        blob: &Descriptor,
        file: &Arc<File>,
        mount_source: Option<&Repository>,
        report: &impl Fn(TransferProgress),
    ) -> Attempt<UploadOutcome> {
        if self.has_blob(blob).await? {
            return Ok(UploadOutcome::Present);
        }
        let digest = blob.digest.to_string();
        // A registry that will not mount the blob either begins an ordinary upload or refuses the request.
        let begun = if let Some(source) = mount_source
            && let Ok(response) = self
                .begin_upload(&[("mount", &digest), ("from", source.path())])
                .await
        {
            if response.status() == StatusCode::CREATED {
                return Ok(UploadOutcome::Mounted(source.clone()));
            }
            response
        } else {
            self.begin_upload(&[]).await?
        };
        let location = upload_location(&begun)?;
        let put = |client: &Client| {
            client
                .put(location.clone())
                .query(&[("digest", &blob.digest)])
        };
        match self.send_range(put, file, 0..blob.size, report).await {
            // Behind a proxy that passes on only whole requests, a token can expire while the blob is on its way.
            Err(RetryError::Permanent(Error::Unauthorized(_))) if blob.size > PART_SIZE => {
                self.upload_in_parts(blob, file, report).await?;
            }
            sent => drop(sent?),
        }
        Ok(UploadOutcome::Uploaded)
    }

    /// Makes what the specification calls a chunked upload. Not every registry has that, so it is not tried first.
    async fn upload_in_parts(
        &self,
        blob: &Descriptor,
        file: &Arc<File>,
        report: &impl Fn(TransferProgress),
    ) -> Attempt<()> {
        let mut location = upload_location(&self.begin_upload(&[]).await?)?;
        let mut start = 0;
        while start < blob.size {
            let end = blob.size.min(start + PART_SIZE);
            let patch = |client: &Client| {
                client
                    .patch(location.clone())
                    .header(CONTENT_RANGE, format!("{start}-{}", end - 1))
            };
            location = upload_location(&self.send_range(patch, file, start..end, report).await?)?;
            start = end;
        }
        let put = |client: &Client| {
            client
                .put(location.clone())
                .query(&[("digest", &blob.digest)])
        };
        self.send_range(put, file, start..start, report)
            .await
            .map(drop)
    }

    async fn has_blob(&self, blob: &Descriptor) -> Attempt<bool> {
        let url = self.url(&format!("blobs/{}", blob.digest))?;
        let request = |client: &Client| client.head(url.clone()).timeout(STALL_TIMEOUT);
        Ok(self.session.send(request).await?.status().is_success())
    }

    async fn begin_upload(&self, query: &[(&str, &str)]) -> Attempt<Response> {
        let url = self.url("blobs/uploads/")?;
        let request = |client: &Client| {
            client
                .post(url.clone())
                .query(query)
                .header(CONTENT_LENGTH, 0)
                .timeout(STALL_TIMEOUT)
        };
        check_status(self.session.send(request).await?).await
    }

    /// Sends the request that `begin` makes, with a range of `file` as its body.
    async fn send_range(
        &self,
        begin: impl Fn(&Client) -> RequestBuilder,
        file: &Arc<File>,
        range: Range<u64>,
        report: &impl Fn(TransferProgress),
    ) -> Attempt<Response> {
        let (sender, mut sent) = watch::channel(range.start);
        let request = |client: &Client| {
            begin(client)
                .header(CONTENT_TYPE, "application/octet-stream")
                .header(CONTENT_LENGTH, range.end - range.start)
                .body(file_body(file.clone(), range.clone(), sender.clone()))
        };
        let send = async { check_status(self.session.send(request).await?).await };
        let report_until_stalled = async {
            while let Ok(Ok(())) = tokio::time::timeout(UPLOAD_STALL_TIMEOUT, sent.changed()).await
            {
                report(TransferProgress::Bytes(*sent.borrow()));
            }
            RetryError::transient(Error::Internal("the upload has stalled".to_owned()))
        };
        tokio::select! {
            response = send => response,
            error = report_until_stalled => Err(error),
        }
    }

    /// Stores a manifest under a tag. The repository must already have every blob that it names.
    pub async fn put_manifest(
        &self,
        version: &Version,
        media_type: &str,
        manifest: &[u8],
    ) -> Result<()> {
        let url = self.url(&format!("manifests/{version}"))?;
        let request = |client: &Client| {
            client
                .put(url.clone())
                .header(CONTENT_TYPE, media_type)
                .body(manifest.to_vec())
                .timeout(STALL_TIMEOUT)
        };
        let attempt = || async { check_status(self.session.send(request).await?).await };
        retry(MAX_ATTEMPTS, attempt).await?;
        Ok(())
    }
}
