//! Downloads a layer's blob, resuming where a broken connection left off.

use std::time::Duration;

use reqwest::Response;
use reqwest::header::CONTENT_RANGE;

use super::response::{header_text, next_chunk, verify_digest};
use super::retry::{Attempt, MAX_ATTEMPTS, RetryError};
use super::session::STALL_TIMEOUT;
use super::{Descriptor, RepositoryClient, TransferProgress};
use crate::error::{Error, Result};
use crate::images::layer_writer::{HashedFile, LayerWriter};

/// Returns the offset in the blob of the response's first byte, if the server sent a range.
fn range_start(response: &Response) -> Option<u64> {
    let range = header_text(response, CONTENT_RANGE)?.strip_prefix("bytes ")?;
    let (start, _end) = range.split_once('-')?;
    start.parse().ok()
}

impl RepositoryClient<'_> {
    /// Writes a blob to `writer`, and returns the file once its digest is verified.
    pub async fn download(
        &self,
        blob: &Descriptor,
        mut writer: LayerWriter,
        report: impl Fn(TransferProgress),
    ) -> Result<HashedFile> {
        let mut failures = 0;
        loop {
            let length_before = writer.length();
            // A broken connection is replaced soon. A server that is silent on each new one gets ever more time.
            let stall_timeout = STALL_TIMEOUT * 2_u32.pow(failures);
            let Err(error) = self
                .download_rest(blob, &mut writer, stall_timeout, &report)
                .await
            else {
                break;
            };
            // A transfer that makes progress is worth keeping up, however often it breaks.
            if writer.length() > length_before {
                failures = 0;
            }
            failures += 1;
            let delay = error
                .into_delay(failures, MAX_ATTEMPTS)
                .map_err(|error| error.prefixed(format_args!("download layer {}", blob.digest)))?;
            report(TransferProgress::Retrying(delay));
            tokio::time::sleep(delay).await;
        }
        let file = writer.finish()?;
        verify_digest(&file.digest, &blob.digest, "filesystem layer")?;
        Ok(file)
    }

    /// Makes one request, for the part of the blob that `writer` lacks.
    async fn download_rest(
        &self,
        blob: &Descriptor,
        writer: &mut LayerWriter,
        stall_timeout: Duration,
        report: &impl Fn(TransferProgress),
    ) -> Attempt<()> {
        let path = format!("blobs/{}", blob.digest);
        let mut response = self.get(&path, writer.length()).await?;
        // A server may ignore the range, and start again from the first byte.
        let start = range_start(&response).unwrap_or(0);
        let mut left_to_skip = writer.length().saturating_sub(start);
        while writer.length() < blob.size {
            let Some(chunk) = next_chunk(&mut response, stall_timeout).await? else {
                return Err(RetryError::transient(Error::Internal(format!(
                    "it ends after {} of {} bytes",
                    writer.length(),
                    blob.size
                ))));
            };
            let skipped = chunk
                .len()
                .min(left_to_skip.try_into().unwrap_or(usize::MAX));
            left_to_skip -= skipped as u64;
            writer.append(&chunk[skipped..])?;
            report(TransferProgress::Bytes(writer.length()));
        }
        Ok(())
    }
}
