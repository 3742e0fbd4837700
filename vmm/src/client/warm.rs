//! Requests about a VM that waits for a container, and about snapshots.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use bulkhead_protocol::{EtcFiles, Reply};

use super::{Connection, Runner, SOCKET, within};
use crate::disk::BuildId;
use crate::logging;
use crate::runner::protocol::Request;

/// Keeps a workload where its checkpoint has it.
pub struct Frozen(Connection);

impl Frozen {
    /// Returns once the workload runs again, or has gone.
    pub async fn thaw(mut self) {
        let _ = self.0.writer.end().await;
        let _ = self.0.reader.reply::<()>().await;
    }
}

impl Runner {
    /// Moves its socket to `directory`, where a later daemon will look for it.
    pub fn move_to(&self, directory: &Path) -> io::Result<Self> {
        let directory = File::open(directory)?;
        for name in [logging::FILE_NAME, SOCKET] {
            fs::rename(within(&self.directory, name), within(&directory, name))?;
        }
        Self::with_process(directory, self.pid, self.process.get_ref().try_clone()?)
    }

    /// Has the guest go through a start on two empty `disks`, so that the real one is quicker.
    pub async fn rehearse(&self, disks: [File; 2]) -> Reply<()> {
        self.order(&Request::Rehearse, &disks).await
    }

    /// Writes a snapshot of a VM that has had no container.
    pub async fn save_template(&self, snapshot: File) -> Reply<()> {
        self.order(&Request::SaveTemplate, &[snapshot]).await
    }

    /// Has a clone that has rehearsed note in its `template` which pages a start touches.
    pub async fn record_working_set(&self, template: File) -> Reply<()> {
        self.order(&Request::RecordWorkingSet, &[template]).await
    }

    /// Lets a VM that was spawned from a template run.
    pub async fn proceed(&self) -> Reply<()> {
        self.order(&Request::Proceed, &[]).await
    }

    /// Saves the VM and its disk as of one moment, and names the build of the image's disk that they rest on.
    /// `disk` must be all holes.
    pub async fn checkpoint(&self, snapshot: File, disk: File) -> Reply<(BuildId, Frozen)> {
        let saved = self.request(&Request::Checkpoint, &[snapshot, disk]).await;
        saved.map(|(image, connection)| (image, Frozen(connection)))
    }

    /// As [`create`](Self::create), for a VM that was spawned from a checkpoint.
    pub async fn restore(&self, disk: File, mut image: Vec<File>, files: EtcFiles) -> Reply<()> {
        image.insert(0, disk);
        self.order(&Request::Restore(files), &image).await
    }
}
