//! Puts blobs and manifests in a repository.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use http_body_util::StreamBody;
use hyper::body::Frame;
use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE, LOCATION};
use reqwest::{Body, Client, Response, StatusCode, Url};
use tokio::sync::watch;

use super::session::STALL;
use super::setback::{Attempt, Setback, persevere};
use super::{ATTEMPTS, Descriptor, Registry, Transfer};
use crate::error::{Error, Result};
use crate::images::{Repository, Version};

const CHUNK: usize = 256 << 10;
/// After a blob's last byte, a registry may be silent for as long as it takes to move it into place.
const UPLOAD_STALL: Duration = Duration::from_secs(300);

/// How a blob came to be in the repository.
pub enum Delivery {
    Present,
    Mounted(Repository),
    Uploaded,
}

/// `sent` follows the bytes that the connection has taken.
fn body(file: Arc<File>, sent: watch::Sender<u64>) -> Body {
    let mut offset = 0;
    let mut next = move || -> io::Result<_> {
        let mut chunk = vec![0; CHUNK];
        let length = file.read_at(&mut chunk, offset)?;
        chunk.truncate(length);
        offset += length as u64;
        sent.send_replace(offset);
        Ok((length > 0).then(|| Frame::data(Bytes::from(chunk))))
    };
    Body::wrap(StreamBody::new(stream::iter(std::iter::from_fn(
        move || next().transpose(),
    ))))
}

impl Registry<'_> {
    /// `source` is another repository in this registry that probably has the blob.
    pub async fn upload(
        &self,
        blob: &Descriptor,
        file: File,
        source: Option<&Repository>,
        report: impl Fn(Transfer),
    ) -> Result<Delivery> {
        let file = Arc::new(file);
        let waiting = |wait| report(Transfer::Retrying(wait));
        persevere(ATTEMPTS, waiting, || {
            self.deliver(blob, &file, source, &report)
        })
        .await
    }

    async fn deliver(
        &self,
        blob: &Descriptor,
        file: &Arc<File>,
        source: Option<&Repository>,
        report: &impl Fn(Transfer),
    ) -> Attempt<Delivery> {
        let url = self.url(&format!("blobs/{}", blob.digest))?;
        if self
            .session
            .send(|client| client.head(url.clone()).timeout(STALL))
            .await?
            .status()
            .is_success()
        {
            return Ok(Delivery::Present);
        }
        let mut begun = None;
        if let Some(source) = source {
            // A registry that will not mount it begins an upload instead, or refuses.
            begun = self
                .begin(&[("mount", &blob.digest.to_string()), ("from", source.path())])
                .await
                .ok();
            if begun
                .as_ref()
                .is_some_and(|answer| answer.status() == StatusCode::CREATED)
            {
                return Ok(Delivery::Mounted(source.clone()));
            }
        }
        let begun = match begun {
            Some(begun) => begun,
            None => self.begin(&[]).await?,
        };
        let location = begun
            .headers()
            .get(LOCATION)
            .and_then(|location| begun.url().join(location.to_str().ok()?).ok());
        let location = location.ok_or_else(|| {
            Error::Internal("the registry named no place for the upload".to_owned())
        })?;
        self.put(location, blob, file, report)
            .await
            .map(|()| Delivery::Uploaded)
    }

    async fn begin(&self, query: &[(&str, &str)]) -> Attempt<Response> {
        let url = self.url("blobs/uploads/")?;
        let request = |client: &Client| {
            client
                .post(url.clone())
                .query(query)
                .header(CONTENT_LENGTH, 0)
                .timeout(STALL)
        };
        Setback::unless_success(self.session.send(request).await?).await
    }

    async fn put(
        &self,
        url: Url,
        blob: &Descriptor,
        file: &Arc<File>,
        report: &impl Fn(Transfer),
    ) -> Attempt<()> {
        let (sender, mut sent) = watch::channel(0);
        let request = |client: &Client| {
            client
                .put(url.clone())
                .query(&[("digest", &blob.digest)])
                .header(CONTENT_TYPE, "application/octet-stream")
                .header(CONTENT_LENGTH, blob.size)
                .body(body(file.clone(), sender.clone()))
        };
        let sending = async { Setback::unless_success(self.session.send(request).await?).await };
        let stalling = async {
            while let Ok(Ok(())) = tokio::time::timeout(UPLOAD_STALL, sent.changed()).await {
                report(Transfer::Moved(*sent.borrow()));
            }
        };
        tokio::select! {
            answer = sending => answer.map(drop),
            () = stalling => Err(Setback::Passing(Error::Internal("the upload has stalled".to_owned()), None)),
        }
    }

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
                .timeout(STALL)
        };
        let attempt = || async { Setback::unless_success(self.session.send(request).await?).await };
        persevere(ATTEMPTS, drop, attempt).await.map(drop)
    }
}
