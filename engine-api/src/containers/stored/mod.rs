//! A container's record as the database has it.
//!
//! These types are the stored format, and are apart from the API's so that a change to a request cannot change it.
//! Every release has to read what earlier ones wrote: never rename or remove a serialized name, and give a new field a
//! default. The types that are used here as they are, such as [`Mount`], say in their own comments that they are stored.

mod config;
mod mirror;

use std::time::SystemTime;

use bulkhead_vmm::task::Status;
use serde::{Deserialize, Serialize};

use self::config::{StoredOptions, StoredResources, StoredRunConfig};
use self::mirror::Convert;
use super::links::ResolvedLinks;
use super::secrets::Secrets;
use super::{Name, Record};
use crate::digest::{Digest, Id};
use crate::mounts::Mount;
use crate::networks::{Attachment, Published};
use crate::policy::Policy;

/// One row of the table of containers. [`Record`] describes the fields that it has too.
#[derive(Serialize, Deserialize)]
pub struct StoredContainer {
    id: Id,
    name: Name,
    created: SystemTime,
    image: Digest,
    layers: Vec<Digest>,
    #[serde(default)]
    architecture: String,
    config: StoredRunConfig,
    options: StoredOptions,
    resources: StoredResources,
    attachments: Vec<Attachment>,
    mounts: Vec<Mount>,
    policy: Policy,
    /// Whether the container's directory has a file of secret variables.
    has_secrets: bool,
    #[serde(default)]
    is_temporary: bool,
    published: Vec<Published>,
    linked: ResolvedLinks,
    /// If there is a runner, this is from before its start, and its journal has what has happened since.
    status: Status,
    /// The pid of the runner that has the container's task.
    runner: Option<u32>,
}

impl StoredContainer {
    pub fn new(record: Record, runner_pid: Option<u32>) -> Self {
        Self {
            has_secrets: record.has_secrets(),
            id: record.id,
            name: record.name,
            created: record.created,
            image: record.image,
            layers: record.layers,
            architecture: record.architecture,
            config: record.config.convert(),
            options: record.options.convert(),
            resources: record.resources.convert(),
            attachments: record.attachments,
            mounts: record.mounts,
            policy: record.policy,
            is_temporary: record.is_temporary,
            published: record.published,
            linked: record.links,
            status: record.status,
            runner: runner_pid,
        }
    }

    /// Returns the record and the runner's pid. `read_secrets` is called if the container has any.
    pub fn into_record(self, read_secrets: impl Fn(&Id) -> Secrets) -> (Record, Option<u32>) {
        let record = Record {
            secrets: if self.has_secrets {
                read_secrets(&self.id)
            } else {
                Secrets::None
            },
            id: self.id,
            name: self.name,
            created: self.created,
            image: self.image,
            layers: self.layers,
            architecture: self.architecture,
            config: self.config.convert(),
            options: self.options.convert(),
            resources: self.resources.convert(),
            attachments: self.attachments,
            mounts: self.mounts,
            policy: self.policy,
            is_temporary: self.is_temporary,
            published: self.published,
            links: self.linked,
            status: self.status,
        };
        (record, self.runner)
    }
}
