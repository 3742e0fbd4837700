//! Where a container gets its VM: from the warm pool, from a template, or from a cold boot.

mod pool;
mod starts;
mod templates;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bulkhead_vmm::client::{Runner, Watch};
use bulkhead_vmm::disk::{BlankDisk, Purpose};
use bulkhead_vmm::machine::MachineConfig;
use rustix::fs::{MemfdFlags, memfd_create};
use tempfile::TempDir;
use tokio::sync::{OnceCell, watch};
use tokio::task::block_in_place;

use self::pool::Pool;
pub use self::starts::{Source, Starts, Stopwatch};
use self::templates::Templates;
use super::Resources;
use crate::error::{Context, Result};
use crate::host::Host;
use crate::policy::Ceiling;
use crate::store::Store;

pub struct Supply {
    pub starts: Starts,
    host: Arc<Host>,
    partial: PathBuf,
    blank_disk: OnceCell<BlankDisk>,
    pools: [Pool; 2],
    templates: Option<Templates>,
    /// How many containers are starting, or have only just started.
    urgent: watch::Sender<u32>,
}

/// While this lives, refilling leaves cores to a container.
pub struct Urgency(watch::Sender<u32>);

impl Drop for Urgency {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

pub async fn spawn(directory: &Path, machine: &MachineConfig) -> Result<(Runner, Watch)> {
    Runner::spawn(directory, machine)
        .await
        .context("start a runner")
}

impl Supply {
    pub fn new(host: Arc<Host>, store: &Store) -> Result<Arc<Self>> {
        let settings = &host.settings.start;
        let sizes = [
            (true, settings.pool_size),
            (false, settings.pool_size_without_network),
        ];
        let ((defaults, ceiling), mut resources) = (
            host.settings.resources.for_image(&[], Ceiling::default()),
            Resources::default(),
        );
        resources.fill_in(defaults, &host);
        let usual = ceiling.bound(resources.machine(&host));
        let pools = sizes.map(|(network, size)| {
            Pool::new(
                MachineConfig {
                    network,
                    ..usual.clone()
                },
                size,
            )
        });
        let has_templates = settings.templates && host.can_save_vms();
        if !has_templates {
            let _ = std::fs::remove_dir_all(store.root().join(templates::DIRECTORY));
        }
        Ok(Arc::new(Self {
            starts: Starts::default(),
            partial: store.partial()?,
            blank_disk: OnceCell::new(),
            pools,
            templates: has_templates.then(|| Templates::new(store)).transpose()?,
            urgent: watch::Sender::new(0),
            host,
        }))
    }

    pub fn keep_pools_full(self: &Arc<Self>) {
        for index in 0..self.pools.len() {
            let supply = self.clone();
            tokio::spawn(async move { supply.pools[index].keep_full(&supply).await });
        }
    }

    /// For `docker info`.
    pub fn describe_pool(&self) -> String {
        let sum = |count: fn(&Pool) -> usize| self.pools.iter().map(count).sum::<usize>();
        let [hits, misses] = [&self.starts.pool_hits, &self.starts.pool_misses]
            .map(|count| count.load(Ordering::Relaxed));
        format!(
            "{} of {} ready; hits {hits}, misses {misses}",
            sum(Pool::ready),
            sum(Pool::size)
        )
    }

    pub fn urgency(&self) -> Urgency {
        self.urgent.send_modify(|count| *count += 1);
        Urgency(self.urgent.clone())
    }

    /// A process cannot take back a priority that it has given up, so refilling yields by not beginning. Each urgent
    /// container is left two cores: one for its VM, and one for its client and us.
    async fn spare_core(&self) {
        let _ = self
            .urgent
            .subscribe()
            .wait_for(|count| count * 2 < self.host.cpus)
            .await;
    }

    /// The quickest VM to be had, with its socket in `directory`.
    pub async fn take(
        &self,
        directory: &Path,
        machine: &MachineConfig,
    ) -> Result<((Runner, Watch), Source)> {
        match self.pools.iter().find(|pool| pool.serves(machine)) {
            Some(pool) => match pool.claim(directory) {
                Some(vm) => Ok((vm, Source::Pool)),
                None => self.make(directory, machine).await,
            },
            // Other sizes are too many to keep a template of each.
            None => Ok((spawn(directory, machine).await?, Source::Cold)),
        }
    }

    async fn make(
        &self,
        directory: &Path,
        machine: &MachineConfig,
    ) -> Result<((Runner, Watch), Source)> {
        if let Some(templates) = &self.templates
            && let Some(vm) = templates.spawn(self, directory, machine).await
        {
            return Ok((vm, Source::Template));
        }
        Ok((spawn(directory, machine).await?, Source::Cold))
    }

    pub async fn blank_disk(&self) -> Result<&BlankDisk> {
        let format =
            async || block_in_place(|| BlankDisk::format(&self.host.mke2fs, Purpose::Container));
        self.blank_disk
            .get_or_try_init(format)
            .await
            .context("make an empty file system")
    }

    /// Gone at the next start of the daemon, at the latest.
    pub fn scratch_directory(&self) -> Result<TempDir> {
        TempDir::new_in(&self.partial).context("create a directory")
    }

    async fn rehearse(&self, runner: &Runner) -> Result<()> {
        let blank = self.blank_disk().await?;
        let disk = || {
            let file =
                File::from(memfd_create("rehearsal", MemfdFlags::CLOEXEC).context("make a disk")?);
            blank
                .write_flat(&file)
                .context("make a disk")
                .map(|()| file)
        };
        Ok(runner.rehearse([disk()?, disk()?]).await?)
    }
}
