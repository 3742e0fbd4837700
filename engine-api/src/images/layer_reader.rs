//! Reads a layer's file as an uncompressed tar, and verifies its diff id on the way.

use std::io::{self, Read};

use tokio::sync::mpsc;

use super::layer_writer::check_layer_size;
use crate::compression;
use crate::digest::{Digest, Hasher};
use crate::error::{Context, Error, Result};

/// A layer's tar, which gives an error in place of its end unless it has the expected digest.
pub struct LayerReader {
    chunks: mpsc::Receiver<io::Result<Vec<u8>>>,
    hasher: Hasher,
    diff_id: Digest,
}

impl LayerReader {
    /// Starts to decompress `file`, whose tar is expected to have the digest `diff_id`.
    pub fn new(file: impl Read + Send + 'static, diff_id: &Digest) -> Self {
        Self {
            chunks: compression::decompress_in_background(file),
            hasher: Hasher::default(),
            diff_id: diff_id.clone(),
        }
    }

    /// Returns the next part of the tar, or `None` once all of it has been read and verified.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        if let Some(chunk) = self.chunks.recv().await {
            let chunk = chunk.context(format_args!("decompress layer {}", self.diff_id))?;
            self.hasher.update(&chunk);
            check_layer_size(self.hasher.length)?;
            return Ok(Some(chunk));
        }
        let found = std::mem::take(&mut self.hasher).finish();
        if found != self.diff_id {
            return Err(Error::Internal(format!(
                "layer verification failed: its diff id is {found}, not {}",
                self.diff_id
            )));
        }
        Ok(None)
    }

    /// Reads the whole tar to verify it, and returns its length.
    pub async fn verify(mut self) -> Result<u64> {
        let mut length = 0;
        while let Some(chunk) = self.next().await? {
            length += chunk.len() as u64;
        }
        Ok(length)
    }
}
