//! The daemon's requests about [`tmpfs`](crate::tmpfs) volumes. Such a volume has no path, so a later daemon can get it
//! only from the runner of a container that uses it.

use std::fs::File;

use bulkhead_protocol::{Reply, frame};
use tokio::io::{AsyncWriteExt, Interest};

use super::Runner;
use crate::descriptors;
use crate::runner::protocol::Request;

impl Runner {
    /// Has the runner hold the roots of its container's tmpfs volumes for as long as it lives.
    pub async fn hold_tmpfs(&self, roots: &[File]) -> Reply<()> {
        self.call(&Request::HoldTmpfs, roots).await
    }

    /// Returns the files that [`hold_tmpfs`](Self::hold_tmpfs) gave the runner.
    pub async fn held_tmpfs(&self) -> Reply<Vec<File>> {
        let request = Request::HeldTmpfs;
        self.require(request.ability()).await?;
        // A `Connection` reads with a call that drops the files.
        let exchange = async {
            let mut stream = self.directory.connect(&[]).await?;
            let mut encoded = Vec::new();
            frame::send(&mut encoded, &request)?;
            stream.write_all(&encoded).await?;
            let receive = || descriptors::receive(&stream);
            stream.async_io(Interest::READABLE, receive).await
        };
        match exchange.await {
            Ok((_, roots)) => Ok(roots),
            Err(error) => Err(self.directory.explain(error).await),
        }
    }
}
