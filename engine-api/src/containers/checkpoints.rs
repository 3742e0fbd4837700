//! A container's checkpoints: each a directory with a snapshot of its VM and a copy of its disk.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use bulkhead_vmm::client::{Intent, Kill, Runner};
use bulkhead_vmm::disk::{self, BuildId};
use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;

use super::lifecycle::Command;
use super::supply::Supply;
use super::vm::DISK;
use super::{Container, Name, Record, linux};
use crate::error::{Context, Error, Result};
use crate::store::create_private_directory;

const DIRECTORY: &str = "checkpoints";
const SNAPSHOT: &str = "snapshot";
const BASIS: &str = "basis.json";
const MAX_NAME: usize = 255;

pub struct CheckpointName(Name);

impl FromStr for CheckpointName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text
            .parse::<Name>()
            .ok()
            .filter(|name| name.as_str() == text && text.len() <= MAX_NAME);
        name.map(Self).ok_or_else(|| {
            Error::Invalid(format!(
                "Invalid checkpoint ID ({text}), only [a-zA-Z0-9][a-zA-Z0-9_.-] are allowed"
            ))
        })
    }
}

/// What the saved guest takes for granted.
#[derive(Serialize, Deserialize)]
struct Basis {
    /// It has blocks of this very build in its cache.
    image: BuildId,
    network: bool,
}

pub struct Checkpoint {
    directory: PathBuf,
    basis: Basis,
}

/// Of the same size as `model`, since its size is what bounds a disk.
fn blank_disk(path: &Path, model: &Path) -> io::Result<File> {
    let file = File::options()
        .read(true)
        .write(true)
        .create_new(true)
        .open(path)?;
    file.set_len(model.metadata()?.len()).map(|()| file)
}

impl Checkpoint {
    pub fn snapshot(&self) -> PathBuf {
        self.directory.join(SNAPSHOT)
    }

    pub fn check(&self, record: &Record, image: &[File]) -> Result<()> {
        let top = image
            .last()
            .map(disk::lineage)
            .transpose()
            .context("read the image's disk")?;
        let change = if top.is_none_or(|top| top.id != self.basis.image) {
            "the image's disk has been rebuilt"
        } else if record.has_network_device() != self.basis.network {
            "the container has joined or left the network none"
        } else {
            return Ok(());
        };
        Err(Error::Conflict(format!(
            "cannot start from the checkpoint: {change} since it was made"
        )))
    }

    /// The checkpoint stays as it is, so that it can be used again.
    pub fn copy_disk(&self, path: &Path) -> Result<File> {
        let copy = || {
            let file = blank_disk(path, &self.directory.join(DISK))?;
            bulkhead_vmm::sparse::copy(&File::open(self.directory.join(DISK))?, &file)?;
            file.sync_data()?;
            file.lock().map(|()| file)
        };
        block_in_place(copy).context("copy the checkpoint's disk")
    }
}

impl Container {
    fn checkpoint_directory(&self, name: &CheckpointName) -> PathBuf {
        self.directory.join(DIRECTORY).join(name.0.as_str())
    }

    fn no_such_checkpoint(&self, name: &CheckpointName) -> Error {
        Error::NotFound(format!(
            "checkpoint {} does not exist for container {}",
            name.0.as_str(),
            self.view().name
        ))
    }

    pub async fn checkpoint(&self, name: CheckpointName, stop: bool) -> Result<()> {
        let mut views = self.views.clone();
        let runner = self
            .command(|answer| Command::Checkpoint(name, stop, answer))
            .await?;
        if stop {
            let _ = views
                .wait_for(|view| view.runner.as_ref().is_none_or(|now| now.pid() != runner))
                .await;
        }
        Ok(())
    }

    /// Says whether it had to be started.
    pub async fn start_from(&self, name: &CheckpointName) -> Result<bool> {
        let directory = self.checkpoint_directory(name);
        let basis = match fs::read(directory.join(BASIS)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Err(self.no_such_checkpoint(name));
            }
            read => serde_json::from_slice(&read.context("read the checkpoint")?)
                .context("read the checkpoint")?,
        };
        self.command(|answer| Command::Restore(Checkpoint { directory, basis }, answer))
            .await
    }

    pub fn checkpoints(&self) -> Vec<String> {
        let entries = fs::read_dir(self.directory.join(DIRECTORY))
            .into_iter()
            .flatten()
            .flatten();
        let mut names: Vec<_> = entries
            .filter_map(|entry| entry.file_name().into_string().ok())
            .collect();
        names.sort();
        names
    }

    /// It leaves its place in one step, so that none is ever half there.
    pub fn remove_checkpoint(&self, name: &CheckpointName, supply: &Supply) -> Result<()> {
        let bin = supply.scratch_directory()?;
        match fs::rename(self.checkpoint_directory(name), bin.path()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Err(self.no_such_checkpoint(name))
            }
            moved => moved
                .and_then(|()| block_in_place(|| bin.close()))
                .context("remove the checkpoint"),
        }
    }

    /// Only the lifecycle calls this, so no two are made at once.
    pub(super) async fn save_checkpoint(
        &self,
        name: &CheckpointName,
        stop: bool,
        runner: &Runner,
        supply: &Supply,
    ) -> Result<()> {
        let (directory, view) = (self.checkpoint_directory(name), self.view());
        if directory.exists() {
            return Err(Error::Conflict(format!(
                "checkpoint with name {} already exists for container {}",
                name.0.as_str(),
                view.name
            )));
        }
        create_private_directory(&self.directory.join(DIRECTORY))?;
        let partial = supply.scratch_directory()?;
        let path = |name| partial.path().join(name);
        let snapshot = File::create(path(SNAPSHOT)).context("create the checkpoint")?;
        let (image, frozen) = runner
            .checkpoint(
                snapshot,
                blank_disk(&path(DISK), &self.directory.join(DISK))
                    .context("create the checkpoint")?,
            )
            .await?;
        let keep = || {
            fs::write(
                path(BASIS),
                serde_json::to_vec(&Basis {
                    image,
                    network: view.has_network_device(),
                })?,
            )?;
            [SNAPSHOT, DISK, BASIS, "."]
                .into_iter()
                .try_for_each(|name| File::open(path(name))?.sync_all())?;
            fs::rename(partial.path(), &directory)?;
            File::open(self.directory.join(DIRECTORY))?.sync_all()
        };
        let keep = || block_in_place(keep).context("keep the checkpoint");
        if !stop {
            frozen.thaw().await;
            return keep();
        }
        // The workload is given up only for a checkpoint that is on the disk.
        let kept = keep();
        if kept.is_ok() {
            let _ = runner
                .kill(Kill {
                    signal: linux::SIGKILL,
                    intent: Intent::Stop,
                    deadline: Some(Duration::ZERO),
                })
                .await;
        }
        frozen.thaw().await;
        kept
    }
}
