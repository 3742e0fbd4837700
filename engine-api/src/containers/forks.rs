//! Forks: new running containers that have another's memory, processes and files as of one moment.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use bulkhead_vmm::task::Status;
use futures_util::future::join_all;
use tokio::task::block_in_place;

use super::lifecycle::Command;
use super::{AnonymousVolumes, Caller, Container, Containers, Force, Record};
use crate::digest::Id;
use crate::error::{Context, Error, Result};
use crate::networks::Attachment;
use crate::sandboxes::Checkpoint;

/// The most forks that one request can make.
const MAX_FORKS: usize = 256;
/// The directory in the data root that has a file for each request under way, with the ids of its forks.
const UNFINISHED: &str = "forks";

impl Record {
    /// Returns the record of a new fork that `caller` makes. It has nothing that only one container can have.
    fn for_fork(&self, caller: &Caller) -> Self {
        let mut fork = Self {
            id: Id::random(),
            created: SystemTime::now(),
            published: Vec::new(),
            status: Status::default(),
            ..self.clone()
        };
        if fork.options.uts_mode != "host" {
            fork.config.hostname = fork.id.short().to_owned();
        }
        for attachment in &mut fork.attachments {
            *attachment = Attachment {
                network: attachment.network.clone(),
                links: attachment.links.clone(),
                options: attachment.options.clone(),
                gateway_priority: attachment.gateway_priority,
                ..Attachment::default()
            };
        }
        let bindings = fork.options.port_bindings.values_mut().flatten().flatten();
        bindings.for_each(|binding| binding.host_port.clear());
        if let Some(own) = &caller.container {
            // What a container creates does not outlive it, and follows its policy.
            fork.policy.expires = fork
                .policy
                .expires
                .into_iter()
                .chain(own.policy.expires)
                .min();
            let ancestors = own.policy.ancestors().chain([&own.id]);
            fork.policy.earlier_creators.extend(ancestors.cloned());
        }
        fork
    }
}

/// Writes the ids of `forks` to a new file in `directory`, and returns once that is on disk.
fn write_list(directory: &Path, forks: &[Record]) -> io::Result<PathBuf> {
    let path = directory.join(Id::random().as_str());
    let mut file = File::create(&path)?;
    let lines: String = forks.iter().map(|fork| format!("{}\n", fork.id)).collect();
    file.write_all(lines.as_bytes())?;
    file.sync_all()?;
    File::open(directory)?.sync_all()?;
    Ok(path)
}

fn delete_list(path: &Path) -> io::Result<()> {
    fs::remove_file(path)?;
    File::open(path.with_file_name("."))?.sync_all()
}

impl Containers {
    /// Makes `count` forks of a running container, and returns their ids. Either all start, or none stays.
    pub async fn fork(
        self: &Arc<Self>,
        parent: &Container,
        count: usize,
        caller: &Caller,
    ) -> Result<Vec<Id>> {
        if !(1..=MAX_FORKS).contains(&count) {
            return Err(Error::Invalid(format!(
                "count must be from 1 to {MAX_FORKS}"
            )));
        }
        let _busy = parent.activity.begin();
        parent.runner()?;
        // Each start is admitted anew. This refuses a count that cannot fit before anything is done.
        let view = parent.view();
        let permits = (0..count).map(|_| self.launcher.admit(&view.for_fork(caller)));
        drop(permits.collect::<Result<Vec<_>>>()?);

        let (record, checkpoint) = parent.send(|reply| Command::SaveForForks { reply }).await?;
        let forks: Vec<_> = (0..count).map(|_| record.for_fork(caller)).collect();
        let ids: Vec<_> = forks.iter().map(|fork| fork.id.clone()).collect();
        let directory = self.services.store.directory(UNFINISHED)?;
        let list = block_in_place(|| write_list(&directory, &forks)).context("note the forks")?;
        let starts = forks
            .into_iter()
            .map(|fork| self.start_fork(fork, &checkpoint, caller));
        let started: Result<()> = join_all(starts).await.into_iter().collect();
        let kept =
            started.and_then(|()| block_in_place(|| delete_list(&list)).context("keep the forks"));
        match &kept {
            Ok(()) => parent.emit_event("fork", [("count", count.to_string())]),
            Err(_) => self.remove_listed_forks(&list).await,
        }
        kept.map(|()| ids)
    }

    async fn start_fork(
        self: &Arc<Self>,
        mut record: Record,
        checkpoint: &Checkpoint,
        caller: &Caller,
    ) -> Result<()> {
        let layers = self.services.images.lease(&record.layers);
        self.mounter.reclaim_volumes(&record);
        self.name_and_store(&mut record, None)
            .inspect_err(|_| self.mounter.release_volumes(&record))?;
        let fork = self.activate(record, layers, &caller.who);
        let checkpoint = Some(checkpoint.clone());
        fork.send(|reply| Command::Start { checkpoint, reply })
            .await
            .map(drop)
    }

    /// Removes the forks of requests that an earlier daemon did not finish.
    pub(super) async fn remove_unfinished_forks(&self) -> Result<()> {
        let directory = self.services.store.directory(UNFINISHED)?;
        for list in block_in_place(|| fs::read_dir(directory))
            .context("list unfinished forks")?
            .flatten()
        {
            self.remove_listed_forks(&list.path()).await;
        }
        Ok(())
    }

    /// Removes the containers that `list` names, and then the list. After a failure the next daemon tries again.
    async fn remove_listed_forks(&self, list: &Path) {
        let remove = async {
            let ids = block_in_place(|| fs::read_to_string(list)).context("read the list")?;
            let all = self.all();
            let forks = all
                .iter()
                .filter(|fork| ids.lines().any(|id| id == fork.id.as_str()));
            let removals = forks.map(async |fork| {
                match fork.remove(Force::Yes, AnonymousVolumes::Keep).await {
                    Err(error) if !fork.is_removed() => Err(error),
                    _ => Ok(()),
                }
            });
            join_all(removals)
                .await
                .into_iter()
                .collect::<Result<()>>()?;
            block_in_place(|| delete_list(list)).context("delete the list")
        };
        if let Err(error) = remove.await {
            tracing::warn!("remove the forks of a request that has failed: {error}");
        }
    }
}
