//! `RUN --mount`: gathers what a step's mounts need from the client and the cache, and gives it to the step's guest.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;

use bulkhead_dockerfile::{Access, Mount, MountKind};
use bulkhead_protocol::FailureKind;
use bulkhead_protocol::step::{StepMount, StepMounts, StepSource};
use bulkhead_tar::{Entry, EntryType};
use bulkhead_vmm::client::Relays;
use bulkhead_vmm::disk::{self, MAX_CACHES};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use super::Build;
use super::cache::{CacheMount, LockedMount};
use super::client::Client;
use super::file_ops::{Tar, send_sources};
use super::source::Source;
use crate::containers::{Container, StepGuest};
use crate::error::{Context, Error, Result};
use crate::settings::Size;

/// The most mounts that one step may have.
const MAX_MOUNTS: usize = 100;
/// The most connections that a step may have open to SSH agents. Further ones wait.
const MAX_AGENT_CONNECTIONS: usize = 64;
/// The longest `NAME=value` that Linux passes to a program, with its final NUL.
const MAX_ARG_STRLEN: usize = 128 << 10;
const AGENT_VARIABLE: &str = "SSH_AUTH_SOCK";

/// The mounts of one step, with all that they need but for the caches' disks.
#[derive(Default)]
pub struct RunMounts {
    for_guest: StepMounts,
    /// The files of the mounts that have some, in order.
    tars: Vec<Files>,
    /// The caches, each once. Each one's position decides its offset in the guest's drive.
    caches: Vec<CacheMount>,
    /// The ids of the SSH agents, by the numbers of their sockets.
    agents: Vec<String>,
}

enum Files {
    Bind(Box<Source>),
    Secret(Vec<u8>),
}

/// Returns the part of a tar that holds one regular file.
pub(super) fn tar_of_file(name: &str, mode: u32, content: &[u8]) -> io::Result<Vec<u8>> {
    let entry = Entry {
        size: content.len() as u64,
        ..Entry::new(EntryType::Regular, name, mode)
    };
    Ok([&entry.header()?, content, bulkhead_tar::padding(entry.size)].concat())
}

impl Tar for Files {
    fn write_tar(&self, sink: &mut impl Write) -> io::Result<()> {
        match self {
            Self::Bind(source) => source.write_tar(sink),
            Self::Secret(secret) => sink.write_all(&tar_of_file("secret", 0o400, secret)?),
        }
    }
}

/// The mounts of a step that is ready to run. Dropping this gives the caches to other steps, which cannot use them until
/// this step's VM has ended. So it is kept until the container has been removed.
pub struct AttachedMounts {
    guest: StepGuest,
    _caches: Vec<LockedMount>,
    /// Relays the connections to SSH agents until it is dropped.
    _relay: JoinSet<()>,
}

impl RunMounts {
    /// Whether the step gets anything that only the client should know or use.
    pub fn has_secrets(&self) -> bool {
        let is_secret = |files: &Files| matches!(files, Files::Secret(_));
        !self.for_guest.secrets.is_empty() || self.tars.iter().any(is_secret)
    }

    /// Sets an environment variable that nothing on the host records.
    pub fn add_variable(&mut self, name: &str, value: String) {
        self.for_guest.secrets.push((name.to_owned(), value));
    }

    /// Adds a mount. `target` is its absolute path, if it names one, and `files` are those of a bind.
    pub async fn add(
        &mut self,
        build: &Build,
        mount: &Mount,
        mut target: Option<String>,
        files: Option<Source>,
    ) -> Result<()> {
        if self.for_guest.mounts.len() + self.for_guest.secrets.len() >= MAX_MOUNTS {
            return Err(Error::Invalid(format!(
                "the step is over the limit of {MAX_MOUNTS} mounts"
            )));
        }
        let (source, access) = match &mount.kind {
            MountKind::Bind { source, .. } => {
                let files =
                    files.ok_or_else(|| Error::Invalid(format!("{source:?}: not found")))?;
                let kind = files.kind();
                self.tars.push(Files::Bind(Box::new(files)));
                (StepSource::Files(kind), None)
            }
            MountKind::Tmpfs { size } => {
                let size = size.as_deref().map(str::parse::<Size>).transpose()?;
                (StepSource::Tmpfs(size.map(|size| size.0)), None)
            }
            MountKind::Cache {
                id,
                is_private,
                access,
            } => {
                let id = id.as_ref().or(target.as_ref()).cloned().unwrap_or_default();
                let cache = CacheMount::new(build, &id, *access, *is_private);
                (self.add_cache(cache)?, Some(access))
            }
            MountKind::Secret {
                id,
                variable,
                is_required,
                access,
            } => {
                let Some(secret) = build.client()?.secret(id).await? else {
                    return skip_unless(*is_required, format!("secret {id}: not found"));
                };
                if let Some(name) = variable {
                    self.add_variable(name, variable_value(name, id, &secret)?);
                }
                self.tars
                    .extend(target.as_ref().map(|_| Files::Secret(secret)));
                (StepSource::Secret, Some(access))
            }
            MountKind::Ssh {
                id,
                is_required,
                access,
            } => {
                if !build.client()?.has_agent(id).await {
                    let cause = format!("unset ssh forward key {id}: give the build --ssh {id}");
                    return skip_unless(*is_required, cause);
                }
                (self.add_agent(id, &mut target)?, Some(access))
            }
        };
        self.for_guest.mounts.extend(target.map(|target| StepMount {
            target,
            source,
            read_only: mount.read_only,
            access: access.map(|Access { owner, mode }| (owner.0, owner.1, *mode)),
        }));
        Ok(())
    }

    fn add_cache(&mut self, cache: CacheMount) -> Result<StepSource> {
        let known = self
            .caches
            .iter()
            .position(|other| other.key() == cache.key());
        let position = known.unwrap_or(self.caches.len());
        if position == MAX_CACHES {
            return Err(Error::Invalid(format!(
                "the step is over the limit of {MAX_CACHES} cache mounts"
            )));
        }
        self.caches.extend(known.is_none().then_some(cache));
        Ok(StepSource::Cache((position as u64 + 1) * disk::SIZE))
    }

    /// Also gives `target` its default. The first agent is the one that programs find.
    fn add_agent(&mut self, id: &str, target: &mut Option<String>) -> Result<StepSource> {
        let number = u8::try_from(self.agents.len()).context("number the SSH agents")?;
        let path = target.get_or_insert_with(|| format!("/run/buildkit/ssh_agent.{number}"));
        if number == 0 {
            self.add_variable(AGENT_VARIABLE, path.clone());
        }
        self.agents.push(id.to_owned());
        Ok(StepSource::Socket(number))
    }

    /// Waits for the caches to be free, and sets the mounts up in the guest of `container`, which has not started.
    pub async fn attach(self, build: &Build, container: &Container) -> Result<AttachedMounts> {
        let size = container.view().policy.disk;
        // Every step locks its caches in the same order, so that no two wait for each other.
        let mut sorted: Vec<_> = self.caches.iter().enumerate().collect();
        sorted.sort_by_key(|(_, cache)| cache.key());
        let mut locked = BTreeMap::new();
        for (position, cache) in sorted {
            locked.insert(position, cache.open(build, size).await?);
        }
        let (caches, disks): (Vec<LockedMount>, Vec<File>) = locked.into_values().unzip();

        let sockets = u8::try_from(self.agents.len()).context("number the SSH agents")?;
        let (mut guest, relays) = container
            .mount_for_step(self.for_guest, &disks, sockets)
            .await?;
        send_sources(self.tars, &mut guest.connection.writer).await?;
        if let Err(failure) = guest.connection.reader.reply::<()>().await {
            // The cause may be a damaged cache, which would otherwise fail every later build too.
            if failure.kind != FailureKind::Invalid {
                caches.iter().for_each(LockedMount::delete);
            }
            return Err(failure.into());
        }
        let mut relay = JoinSet::new();
        relay.spawn(relay_to_agents(
            relays,
            self.agents,
            build.client()?.clone(),
        ));
        Ok(AttachedMounts {
            guest,
            _caches: caches,
            _relay: relay,
        })
    }
}

impl AttachedMounts {
    /// Once the step has exited, has the guest write the caches to disk and remove the mounts' traces.
    pub async fn release(&mut self) -> Result<()> {
        let connection = &mut self.guest.connection;
        // If this fails, the VM has gone, and the read below says why.
        let _ = connection.writer.end().await;
        Ok(connection.reader.reply().await?)
    }
}

/// A secret or an agent that the client does not have is left out, unless the step says that it is required.
fn skip_unless(is_required: bool, cause: String) -> Result<()> {
    if is_required {
        Err(Error::Invalid(cause))
    } else {
        Ok(())
    }
}

fn variable_value(name: &str, id: &str, secret: &[u8]) -> Result<String> {
    match str::from_utf8(secret) {
        Ok(text) if !text.contains('\0') && name.len() + text.len() + 2 <= MAX_ARG_STRLEN => {
            Ok(text.to_owned())
        }
        _ => Err(Error::Invalid(format!(
            "secret {id} cannot be a variable: it must be UTF-8 text of less than {MAX_ARG_STRLEN} bytes"
        ))),
    }
}

/// Passes each connection that the guest makes to one of its sockets on to the agent with that number.
async fn relay_to_agents(relays: Relays, agents: Vec<String>, client: Arc<dyn Client>) {
    let permits = Arc::new(Semaphore::new(MAX_AGENT_CONNECTIONS));
    let mut connections = JoinSet::new();
    while let Ok(permit) = permits.clone().acquire_owned().await
        && let Ok((number, stream)) = relays.accept().await
        && let Some(id) = agents.get(usize::from(number))
    {
        let relay = client.clone().relay_to_agent(id.clone(), stream);
        connections.spawn(async move {
            if let Err(error) = relay.await {
                tracing::debug!("relay a connection to an SSH agent: {error}");
            }
            drop(permit);
        });
        while connections.try_join_next().is_some() {}
    }
}
