//! Checkpoints. Each is a directory with a snapshot of a sandbox's VM and a copy of its disk, both of one moment. Forks
//! start from a temporary one, which has the disk's own files in place of a copy.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bulkhead_vmm::client::{FrozenWorkload, SnapshotFiles};
use bulkhead_vmm::disk::{self, BuildId};
use bulkhead_vmm::machine::MachineConfig;
use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;

use super::directory::DISK;
use super::disk_stack::DiskStack;
use super::scratch::ScratchDirectory;
use super::{Sandbox, SandboxDirectory};
use crate::error::{Context, Error, Result};

const SNAPSHOT: &str = "snapshot";
/// The state of the file server, if the container has volumes or binds.
const FILE_SERVER: &str = "mounts.json";
const REQUIREMENTS: &str = "basis.json";

/// What must still be true for the saved guest to go on. It is stored, so its serialized names must never change.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Requirements {
    /// The build of the image's disk. The guest has blocks of that very build in its page cache.
    image: BuildId,
    /// Whether the VM had a network device.
    network: bool,
}

/// A checkpoint on disk, which can be restored any number of times.
#[derive(Clone)]
pub struct Checkpoint {
    directory: PathBuf,
    requirements: Requirements,
    /// For forks, this deletes the directory after the last has started.
    temporary: Option<Arc<ScratchDirectory>>,
}

/// A sandbox to be saved.
pub struct SaveRequest<'a> {
    pub sandbox: &'a Sandbox,
    pub directory: &'a SandboxDirectory,
    /// Whether its container has volumes or binds.
    pub has_file_server: bool,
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

impl SaveRequest<'_> {
    fn create_files(&self, directory: &Path) -> io::Result<SnapshotFiles> {
        let create = |name| File::create(directory.join(name));
        Ok(SnapshotFiles {
            snapshot: create(SNAPSHOT)?,
            file_server: self
                .has_file_server
                .then(|| create(FILE_SERVER))
                .transpose()?,
        })
    }

    fn requirements(&self, image: BuildId) -> Requirements {
        Requirements {
            image,
            network: self.sandbox.machine.network,
        }
    }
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
            temporary: None,
        }))
    }

    /// Saves a sandbox for forks to start from, and lets it go on.
    pub(super) async fn for_forks(
        request: SaveRequest<'_>,
        directory: ScratchDirectory,
    ) -> Result<Self> {
        let prepare = || {
            let mut stack = DiskStack::list(request.directory.path())?;
            stack.add_overlay()?;
            io::Result::Ok((
                request.create_files(directory.path())?,
                stack.open()?,
                stack,
            ))
        };
        let (files, disk, stack) =
            block_in_place(prepare).context("prepare the container's disk")?;
        let (image, frozen) = request.sandbox.runner.fork(files, disk).await?;
        frozen.thaw().await;
        // These links outlast the container's removal, and its next fork.
        block_in_place(|| stack.share_with(directory.path()))
            .context("share the container's disk")?;
        Ok(Self {
            directory: directory.path().to_owned(),
            requirements: request.requirements(image),
            temporary: Some(Arc::new(directory)),
        })
    }

    pub(super) fn is_for_forks(&self) -> bool {
        self.temporary.is_some()
    }

    /// Gives a fork the disk that it starts with.
    pub(super) fn share_disk_with(&self, fork: &SandboxDirectory) -> Result<()> {
        block_in_place(|| DiskStack::list(&self.directory)?.share_with(fork.path()))
            .context("share the container's disk")
    }

    pub(super) fn snapshot(&self) -> PathBuf {
        self.directory.join(SNAPSHOT)
    }

    /// Opens the state of the file server. The container must have volumes or binds.
    pub fn file_server(&self) -> Result<File> {
        block_in_place(|| File::open(self.directory.join(FILE_SERVER)))
            .context("read the checkpoint's mounts")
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
        request: SaveRequest<'_>,
        directory: ScratchDirectory,
    ) -> Result<Self> {
        let create = || {
            let disk = create_empty_disk(&directory.path().join(DISK), &request.directory.disk())?;
            io::Result::Ok((request.create_files(directory.path())?, disk))
        };
        let (files, disk) = block_in_place(create).context("create the checkpoint")?;
        let (image, frozen) = request.sandbox.runner.checkpoint(files, disk).await?;
        Ok(Self {
            files: CheckpointFiles {
                directory,
                requirements: request.requirements(image),
            },
            frozen,
        })
    }
}

impl CheckpointFiles {
    /// Syncs the files and moves them to `destination`, whose parent must exist.
    pub fn keep(self, destination: &Path) -> Result<()> {
        let directory = self.directory.path();
        let keep = || {
            fs::write(
                directory.join(REQUIREMENTS),
                serde_json::to_vec(&self.requirements)?,
            )?;
            for entry in fs::read_dir(directory)? {
                File::open(entry?.path())?.sync_all()?;
            }
            File::open(directory)?.sync_all()?;
            fs::rename(directory, destination)?;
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
