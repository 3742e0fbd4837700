//! Checkpoints. Each is a directory with a snapshot of a sandbox's VM and a copy of its disk, both of one moment.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use bulkhead_vmm::client::FrozenWorkload;
use bulkhead_vmm::disk::{self, BuildId};
use bulkhead_vmm::machine::MachineConfig;
use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;

use super::directory::DISK;
use super::scratch::ScratchDirectory;
use super::{Sandbox, SandboxDirectory};
use crate::error::{Context, Error, Result};

const SNAPSHOT: &str = "snapshot";
const REQUIREMENTS: &str = "basis.json";

/// What must still be true for the saved guest to go on. It is stored, so its serialized names must never change.
#[derive(Serialize, Deserialize)]
struct Requirements {
    /// The build of the image's disk. The guest has blocks of that very build in its page cache.
    image: BuildId,
    /// Whether the VM had a network device.
    network: bool,
}

/// A checkpoint on disk, which can be restored any number of times.
pub struct Checkpoint {
    directory: PathBuf,
    requirements: Requirements,
}

/// A checkpoint that has been written to a temporary place, and is not durable yet.
pub struct PendingCheckpoint {
    pub files: CheckpointFiles,
    /// The workload stays frozen at the moment of the checkpoint until this is thawed.
    pub frozen: FrozenWorkload,
}

/// The files of a pending checkpoint, which are deleted unless they are kept.
pub struct CheckpointFiles {
    directory: ScratchDirectory,
    requirements: Requirements,
}

/// Creates a file of holes as large as the disk `model`, since a disk's size is what limits it.
fn create_empty_disk(path: &Path, model: &Path) -> io::Result<File> {
    let file = File::options()
        .read(true)
        .write(true)
        .create_new(true)
        .open(path)?;
    file.set_len(model.metadata()?.len())?;
    Ok(file)
}

impl Checkpoint {
    /// Returns `None` if there is no checkpoint in `directory`.
    pub fn open(directory: PathBuf) -> Result<Option<Self>> {
        let bytes = match block_in_place(|| fs::read(directory.join(REQUIREMENTS))) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.context("read the checkpoint")?,
        };
        Ok(Some(Self {
            directory,
            requirements: serde_json::from_slice(&bytes).context("read the checkpoint")?,
        }))
    }

    pub(super) fn snapshot(&self) -> PathBuf {
        self.directory.join(SNAPSHOT)
    }

    /// Fails unless the saved guest can go on in `machine`, on the `image`'s deltas.
    pub(super) fn check_fits(&self, machine: &MachineConfig, image: &[File]) -> Result<()> {
        let top = block_in_place(|| image.last().map(disk::lineage).transpose())
            .context("read the image's disk")?;
        let change = if top.is_none_or(|top| top.id != self.requirements.image) {
            "the image's disk has been rebuilt"
        } else if machine.network != self.requirements.network {
            "the container has joined or left the network none"
        } else {
            return Ok(());
        };
        Err(Error::Conflict(format!(
            "cannot start from the checkpoint: {change} since it was made"
        )))
    }

    /// Copies the checkpoint's disk for a VM to run on, and returns the copy open and locked.
    pub(super) fn copy_disk_into(&self, directory: &Path) -> Result<File> {
        let original = self.directory.join(DISK);
        let copy = || {
            let file = create_empty_disk(&directory.join(DISK), &original)?;
            bulkhead_vmm::sparse::copy(&File::open(&original)?, &file)?;
            file.sync_data()?;
            file.lock()?;
            io::Result::Ok(file)
        };
        block_in_place(copy).context("copy the checkpoint's disk")
    }
}

impl PendingCheckpoint {
    pub(super) async fn save(
        sandbox: &Sandbox,
        sandbox_directory: &SandboxDirectory,
        directory: ScratchDirectory,
    ) -> Result<Self> {
        let create = || {
            let snapshot = File::create(directory.path().join(SNAPSHOT))?;
            let disk = create_empty_disk(&directory.path().join(DISK), &sandbox_directory.disk())?;
            io::Result::Ok((snapshot, disk))
        };
        let (snapshot, disk) = block_in_place(create).context("create the checkpoint")?;
        let (image, frozen) = sandbox.runner.checkpoint(snapshot, disk).await?;
        let requirements = Requirements {
            image,
            network: sandbox.machine.network,
        };
        Ok(Self {
            files: CheckpointFiles {
                directory,
                requirements,
            },
            frozen,
        })
    }
}

impl CheckpointFiles {
    /// Syncs the files and moves them to `destination`, whose parent must exist.
    pub fn keep(self, destination: &Path) -> Result<()> {
        let path = |name| self.directory.path().join(name);
        let keep = || {
            fs::write(path(REQUIREMENTS), serde_json::to_vec(&self.requirements)?)?;
            for name in [SNAPSHOT, DISK, REQUIREMENTS, "."] {
                File::open(path(name))?.sync_all()?;
            }
            fs::rename(self.directory.path(), destination)?;
            File::open(destination.join(".."))?.sync_all()
        };
        block_in_place(keep).context("keep the checkpoint")
    }
}

/// Deletes a checkpoint by way of `trash`. Returns false if there was none.
pub(super) fn remove(checkpoint: &Path, trash: ScratchDirectory) -> Result<bool> {
    block_in_place(|| match fs::rename(checkpoint, trash.path()) {
        Ok(()) => fs::remove_dir_all(trash.path()).map(|()| true),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        Err(error) => Err(error),
    })
    .context("remove the checkpoint")
}
