//! The daemon's requests about a VM that waits for a container, and about templates and checkpoints.

use std::fs::File;
use std::io;
use std::path::Path;

use bulkhead_protocol::{EtcFiles, Reply};

use super::{Connection, Runner, register_pidfd};
use crate::disk::BuildId;
use crate::runner::protocol::Request;

/// Keeps a workload frozen in the state that its checkpoint holds. Dropping it thaws the workload too.
pub struct FrozenWorkload(Connection);

impl FrozenWorkload {
    /// Returns once the workload runs again, or has gone.
    pub async fn thaw(mut self) {
        let thawed = async {
            self.0.writer.end().await?;
            self.0.reader.reply::<()>().await
        };
        // This fails whenever the workload was ended after its checkpoint.
        if let Err(failure) = thawed.await {
            tracing::debug!("thaw a workload after its checkpoint: {failure}");
        }
    }
}

impl Runner {
    /// Moves the runner's socket and log to `directory`, where a later daemon will look for them, and returns a handle
    /// that uses the new place. It blocks for two renames.
    pub fn move_to(&self, directory: &Path) -> io::Result<Self> {
        Ok(Self {
            directory: self.directory.move_files_to(directory)?,
            pid: self.pid,
            process: register_pidfd(self.process.get_ref().try_clone()?)?,
            handshake: self.handshake.clone(),
            presence: self.presence.clone(),
        })
    }

    /// Has the guest go through a start on two empty `disks`, so that the real one is quicker.
    pub async fn warm_up(&self, disks: [File; 2]) -> Reply<()> {
        self.call(&Request::WarmUp, &disks).await
    }

    /// Writes a snapshot of a VM that has had no container.
    pub async fn save_template(&self, snapshot: File) -> Reply<()> {
        self.call(&Request::SaveTemplate, &[snapshot]).await
    }

    /// Has a clone that has been warmed up record in its `template` which pages a start touches.
    pub async fn record_working_set(&self, template: File) -> Reply<()> {
        self.call(&Request::RecordWorkingSet, &[template]).await
    }

    /// Lets a VM that was spawned from a template run.
    pub async fn resume_clone(&self) -> Reply<()> {
        self.call(&Request::ResumeClone, &[]).await
    }

    /// Gives a guest that will have no container the time and entropy of its own.
    pub async fn refresh(&self) -> Reply<()> {
        self.call(&Request::Refresh, &[]).await
    }

    /// Saves the VM and its disk as of one moment, and returns the build of the image's disk that they rest on.
    /// `disk` must be all holes.
    pub async fn checkpoint(&self, snapshot: File, disk: File) -> Reply<(BuildId, FrozenWorkload)> {
        let mut connection = self.send(&Request::Checkpoint, &[snapshot, disk]).await?;
        let image = connection.reader.reply().await?;
        Ok((image, FrozenWorkload(connection)))
    }

    /// Takes the place of [`create`](Self::create) for a VM that was spawned from a checkpoint.
    pub async fn restore(&self, disk: File, mut image: Vec<File>, files: EtcFiles) -> Reply<()> {
        image.insert(0, disk);
        self.call(&Request::Restore(files), &image).await
    }
}
