//! `docker checkpoint`: a container's checkpoints by name. `sandboxes` writes and restores each one's files.

use std::fs;
use std::path::PathBuf;
use std::str::FromStr;

use tokio::task::block_in_place;

use super::lifecycle::Command;
use super::{Container, Name};
use crate::error::{Error, Result};
use crate::sandboxes::{Checkpoint, Sandboxes};

/// The directory, within a container's, that has one directory for each checkpoint.
const DIRECTORY: &str = "checkpoints";
/// Linux's `NAME_MAX`.
const MAX_NAME_LENGTH: usize = 255;

/// A valid name of a checkpoint, which is safe to use as the name of a directory.
pub struct CheckpointName(Name);

impl CheckpointName {
    pub fn as_str(&self) -> &str {
        self.0.as_str()
    }
}

impl FromStr for CheckpointName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.parse::<Name>() {
            // A container's name may have a slash in front, and a checkpoint's may not.
            Ok(name) if name.as_str() == text && text.len() <= MAX_NAME_LENGTH => Ok(Self(name)),
            _ => Err(Error::Invalid(format!(
                "Invalid checkpoint ID ({text}), only [a-zA-Z0-9][a-zA-Z0-9_.-] are allowed"
            ))),
        }
    }
}

/// What `docker checkpoint create` asks for.
pub struct CheckpointRequest {
    pub name: CheckpointName,
    /// Whether the workload goes on afterwards, or is stopped.
    pub leave_running: bool,
}

impl Container {
    pub(super) fn checkpoints_directory(&self) -> PathBuf {
        self.directory.path().join(DIRECTORY)
    }

    fn no_such_checkpoint(&self, name: &CheckpointName) -> Error {
        Error::NotFound(format!(
            "checkpoint {} does not exist for container {}",
            name.as_str(),
            self.view().name
        ))
    }

    /// Makes a checkpoint. Unless the container is left running, this returns once it has stopped.
    pub async fn checkpoint(&self, request: CheckpointRequest) -> Result<()> {
        let leave_running = request.leave_running;
        let runner_pid = self
            .send(|reply| Command::Checkpoint { request, reply })
            .await?;
        if !leave_running {
            let mut views = self.views.clone();
            // This fails only if the container has been removed, and then it has stopped too.
            let _ = views
                .wait_for(|view| {
                    view.runner
                        .as_ref()
                        .is_none_or(|now| now.pid() != runner_pid)
                })
                .await;
        }
        Ok(())
    }

    /// Starts the container from a checkpoint. Returns false if it was running already.
    pub async fn start_from(&self, name: &CheckpointName) -> Result<bool> {
        let checkpoint = Checkpoint::open(self.checkpoints_directory().join(name.as_str()))?
            .ok_or_else(|| self.no_such_checkpoint(name))?;
        self.send(|reply| Command::Start {
            checkpoint: Some(checkpoint),
            reply,
        })
        .await
    }

    /// The names of the container's checkpoints, sorted.
    pub fn checkpoints(&self) -> Vec<String> {
        let mut names: Vec<_> = block_in_place(|| {
            // The directory exists only from the first checkpoint on.
            let entries = fs::read_dir(self.checkpoints_directory())
                .into_iter()
                .flatten();
            entries
                .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
                .collect()
        });
        names.sort();
        names
    }

    pub fn remove_checkpoint(&self, name: &CheckpointName, sandboxes: &Sandboxes) -> Result<()> {
        if sandboxes.remove_checkpoint(&self.checkpoints_directory().join(name.as_str()))? {
            Ok(())
        } else {
            Err(self.no_such_checkpoint(name))
        }
    }
}
