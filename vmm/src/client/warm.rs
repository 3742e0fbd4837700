//! The daemon's requests about a VM that waits for a container, and about templates and checkpoints.

use std::fs::File;
use std::io;
use std::path::Path;

use bulkhead_protocol::{EtcFiles, Reply};

use super::{Ability, Connection, Runner, register_pidfd};
use crate::disk::BuildId;
use crate::runner::protocol::Request;

/// The empty files that a VM with a container is saved to.
pub struct SnapshotFiles {
    /// Takes the VM's memory and devices.
    pub snapshot: File,
    /// Takes the state of the file server. It must be given if the container has volumes or binds, and only then.
    pub file_server: Option<File>,
}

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
    pub async fn checkpoint(
        &self,
        files: SnapshotFiles,
        disk: File,
    ) -> Reply<(BuildId, FrozenWorkload)> {
        self.save(&Request::Checkpoint, files, vec![disk]).await
    }

    /// Does as [`checkpoint`](Self::checkpoint), but keeps the disk's files as they are in place of copying them. The
    /// container goes on with `stack`, which is those files and an empty overlay.
    pub async fn fork(
        &self,
        files: SnapshotFiles,
        stack: Vec<File>,
    ) -> Reply<(BuildId, FrozenWorkload)> {
        self.save(&Request::Fork, files, stack).await
    }

    async fn save(
        &self,
        request: &Request,
        files: SnapshotFiles,
        disk: Vec<File>,
    ) -> Reply<(BuildId, FrozenWorkload)> {
        if files.file_server.is_some() {
            self.require(Ability::Forks).await?;
        }
        let files: Vec<_> = [files.snapshot]
            .into_iter()
            .chain(files.file_server)
            .chain(disk)
            .collect();
        let mut connection = self.send(request, &files).await?;
        let image = connection.reader.reply().await?;
        Ok((image, FrozenWorkload(connection)))
    }

    /// Takes the place of [`create`](Self::create) for a VM that was spawned from a checkpoint.
    pub async fn restore(&self, disk: Vec<File>, image: Vec<File>, files: EtcFiles) -> Reply<()> {
        self.give_disks(&Request::Restore(files), disk, image).await
    }
}
