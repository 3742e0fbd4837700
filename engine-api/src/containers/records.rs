//! Keeps the containers' records in the database, and their secrets beside it.

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use tokio::task::block_in_place;

use super::secrets::Secrets;
use super::stored::StoredContainer;
use super::{AnonymousVolumes, Record, Services};
use crate::digest::Id;
use crate::error::{Context, Result};
use crate::policy::SecretStore;
use crate::sandboxes::SandboxDirectory;
use crate::store::{Store, Table, Write, delete_directory};
use crate::volumes::orphans;

/// Reads and writes records. Each write returns once it is on disk.
pub struct Records {
    store: Arc<Store>,
    secrets: SecretStore,
    /// Has a directory for each container, named by its id.
    directory: PathBuf,
}

impl Records {
    pub fn new(services: &Services) -> Result<Self> {
        Ok(Self {
            store: services.store.clone(),
            secrets: SecretStore {
                key_file: services.host.settings.secret_key_file.clone(),
            },
            directory: services.store.directory("containers")?,
        })
    }

    /// The directory that has a container's files.
    pub fn directory_of(&self, id: &Id) -> SandboxDirectory {
        SandboxDirectory::new(self.directory.join(id.as_str()))
    }

    /// Reads every record, each with the pid of the runner that was last given its task, if that one may still run.
    /// Directories that belong to no record are deleted: a removal was cut short there.
    pub fn load(&self) -> Result<Vec<(Record, Option<u32>)>> {
        let stored = self.store.load::<StoredContainer>(Table::Containers)?;
        let ids: HashSet<_> = stored.iter().map(|(id, _)| id.as_str()).collect();
        block_in_place(|| self.delete_directories_except(&ids))?;
        let read_secrets = |id: &Id| match self.secrets.load(self.directory_of(id).path()) {
            Ok(variables) => Secrets::Variables(variables),
            Err(error) => Secrets::Unreadable(error),
        };
        Ok(stored
            .into_iter()
            .map(|(_, container)| container.into_record(read_secrets))
            .collect())
    }

    fn delete_directories_except(&self, ids: &HashSet<&str>) -> Result<()> {
        let entries = fs::read_dir(&self.directory).context("list the containers' directories")?;
        for entry in entries.flatten() {
            let id = entry.file_name().to_string_lossy().into_owned();
            if !ids.contains(id.as_str()) && !self.store.damaged.has(Table::Containers, &id) {
                delete_directory(&entry.path());
            }
        }
        Ok(())
    }

    /// Stores a new container. Its secrets come first, so that no record is ever without them.
    pub fn create(&self, record: &Record) -> Result<()> {
        if let Secrets::Variables(variables) = &record.secrets {
            self.secrets
                .save(self.directory_of(&record.id).path(), variables)?;
        }
        let claims = record.anonymous_volumes().map(orphans::unmark);
        self.store.commit(claims.chain([put(record, None)?]))
    }

    /// Replaces a record. `runner_pid` is the runner that has the container's task, for a later daemon to find.
    pub fn save(&self, record: &Record, runner_pid: Option<u32>) -> Result<()> {
        self.store.commit([put(record, runner_pid)?])
    }

    /// Deletes a record. The anonymous volumes that are to follow it are marked, for a later daemon to remove if this one
    /// does not get to.
    pub fn delete(&self, record: &Record, volumes: AnonymousVolumes) -> Result<()> {
        let mut writes = vec![Write::delete(Table::Containers, &record.id)];
        if volumes == AnonymousVolumes::Remove {
            for name in record.anonymous_volumes() {
                writes.push(orphans::mark(name)?);
            }
        }
        self.store.commit(writes)
    }
}

fn put(record: &Record, runner_pid: Option<u32>) -> Result<Write> {
    Write::put(
        Table::Containers,
        &record.id,
        &StoredContainer::new(record.clone(), runner_pid),
    )
}
