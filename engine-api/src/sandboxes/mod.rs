//! Every VM that the daemon starts: for containers, for copies, for builders, and those that wait in the pool.
//!
//! A *sandbox* is a VM together with its runner process. This module knows sizes and disks, and no option of Docker's.

mod affinity;
mod builders;
mod checkpoint;
mod directory;
mod disk_stack;
mod disks;
mod factory;
mod pool;
mod sandbox;
mod scratch;
mod source;
mod template_files;
mod templates;
mod timing;

use std::sync::Arc;
use std::time::Duration;

use bulkhead_protocol::{EtcFiles, Reply};
use bulkhead_vmm::client::Runner;
use bulkhead_vmm::machine::MachineConfig;
use tokio::sync::Semaphore;

pub use self::affinity::pin;
pub use self::builders::Builders;
pub use self::checkpoint::{Checkpoint, PendingCheckpoint, SaveRequest};
pub use self::directory::SandboxDirectory;
use self::factory::BlankVm;
pub use self::factory::VmFactory;
pub use self::sandbox::{Lease, Sandbox};
use self::source::VmSource;
pub use self::timing::{Origin, StartPhase, StartTimer};
use crate::error::{Error, Result};
use crate::host::Host;
use crate::images::{Images, LayerLease};
use crate::keyed_mutex::KeyedMutex;
use crate::metrics::Metrics;
use crate::settings::Size;

/// How long a VM from the pool or a template may take to mount a root, before a cold boot replaces it.
const WARM_VM_TIMEOUT: Duration = Duration::from_secs(60);
/// How long after its boot a VM still holds back the pool's refill. A container that ends this soon has a user waiting
/// for it.
const PRIORITY_AFTER_BOOT: Duration = Duration::from_secs(2);

/// How much longer it does so after that. The next step of a build or a script often follows at once, and is quicker with
/// a clone of its own than with a VM whose refill has only just begun.
const PRIORITY_AFTER_END: Duration = Duration::from_millis(150);

/// Boots sandboxes, and disposes of what they leave behind.
pub struct Sandboxes {
    images: Arc<Images>,
    metrics: Arc<Metrics>,
    factory: Arc<VmFactory>,
    source: Arc<VmSource>,
    /// The `concurrent-boots` setting. Slots are given in the order that they were asked for.
    boot_slots: Semaphore,
    /// Is held for a runner's pid while a container joins its VM, since the next may use the shares that it brings.
    joins: KeyedMutex<u32>,
}

/// What a sandbox is booted with.
pub struct BootRequest<'a> {
    pub directory: &'a SandboxDirectory,
    pub machine: MachineConfig,
    /// The image's layers, which become the read-only part of the root.
    pub layers: &'a LayerLease,
    /// The size of the writable disk, if it is limited. It matters only at the first boot, which creates the disk.
    pub disk_size: Option<Size>,
    pub etc_files: EtcFiles,
    /// The checkpoint to restore, in place of a fresh guest.
    pub checkpoint: Option<&'a Checkpoint>,
    /// The runner whose VM to join, in place of a VM of its own.
    pub joins: Option<&'a Runner>,
}

/// Waits for the answer to the first request of a VM that came from the pool or a template.
async fn answer_of_warm_vm(request: impl Future<Output = Reply<()>>) -> Result<()> {
    match tokio::time::timeout(WARM_VM_TIMEOUT, request).await {
        Ok(answer) => Ok(answer?),
        Err(_) => Err(Error::Internal("the guest did not answer".to_owned())),
    }
}

impl Sandboxes {
    /// `usual_machine` is the size of VM that most containers need, which is the size of the pool's.
    pub fn new(
        host: &Host,
        factory: Arc<VmFactory>,
        images: Arc<Images>,
        metrics: Arc<Metrics>,
        usual_machine: &MachineConfig,
    ) -> Self {
        let source = VmSource::new(host, factory.clone(), usual_machine);
        let boot_slots = host.settings.admission.concurrent_boots;
        let boot_slots = boot_slots.map_or(usize::MAX, usize::from);
        Self {
            images,
            metrics,
            factory,
            source: Arc::new(source),
            boot_slots: Semaphore::new(boot_slots.min(Semaphore::MAX_PERMITS)),
            joins: KeyedMutex::default(),
        }
    }

    /// Starts to fill the warm pool, and keeps it full from then on.
    pub fn fill_pool(&self) {
        self.source.keep_pools_full();
    }

    /// One line on the warm pool, for `docker info`.
    pub fn describe_pool(&self) -> String {
        format!(
            "{} of {} ready; hits {}, misses {}",
            self.source.ready(),
            self.source.pool_size(),
            self.metrics.pool_hits.get(),
            self.metrics.pool_misses.get()
        )
    }

    /// Returns a sandbox whose guest has mounted its root and runs nothing yet. `attach_mounts` is the last step of
    /// the boot, except for a restored guest, which has its mounts already and must not run without them. An error names the phase that failed.
    pub async fn boot<F: Future<Output = Result<()>>>(
        &self,
        request: &BootRequest<'_>,
        attach_mounts: impl FnOnce(Arc<Runner>) -> F,
    ) -> Result<Sandbox> {
        let _join = match request.joins {
            Some(runner) => Some(self.joins.lock(&runner.pid()).await),
            None => None,
        };
        // Acquiring fails only on a semaphore that has been closed, and this one never is.
        let _slot = self.boot_slots.acquire().await;
        let priority = self.source.prioritize_start();
        let _turn = self.source.take_turn().await;
        let mut sandbox = self.first_vm(request).await?;
        let is_restored = sandbox.timer.origin.is_restored();
        if !is_restored {
            sandbox = self.give_root(sandbox, request).await?;
        }
        let attached = attach_mounts(sandbox.runner.clone()).await;
        if let Err(error) = sandbox.timer.end_phase(StartPhase::Mounts, attached) {
            sandbox.runner.discard().await;
            return Err(error);
        }
        if is_restored {
            sandbox = self.give_root(sandbox, request).await?;
        }
        match sandbox.timer.origin {
            Origin::Pool => self.metrics.pool_hits.inc(),
            Origin::Joined | Origin::Fork => 0,
            _ => self.metrics.pool_misses.inc(),
        };
        let runner = sandbox.runner.clone();
        tokio::spawn(async move {
            // Either outcome ends the priority.
            let _ = tokio::time::timeout(PRIORITY_AFTER_BOOT, runner.ended()).await;
            tokio::time::sleep(PRIORITY_AFTER_END).await;
            drop(priority);
        });
        Ok(sandbox)
    }

    /// Two failures are worth another try with a cold boot: that of a VM which had waited in the pool or came from a
    /// template, and, once, that of an image's disk which turns out to be damaged.
    async fn give_root(&self, mut sandbox: Sandbox, request: &BootRequest<'_>) -> Result<Sandbox> {
        let mut may_rebuild_image = request.checkpoint.is_none() && request.joins.is_none();
        let first_origin = sandbox.timer.origin;
        while let Err(error) = self.mount_root(&mut sandbox, request).await {
            sandbox.runner.discard().await;
            let should_retry = sandbox.timer.origin.is_warm()
                || (std::mem::take(&mut may_rebuild_image)
                    && self.images.drop_damaged_disk(request.layers));
            if !should_retry {
                return Err(error);
            }
            tracing::warn!(
                "container {} falls back to a cold boot: {error}",
                request.directory.short_name()
            );
            let mut timer = StartTimer::start();
            let spawned = factory::spawn(request.directory.path(), &request.machine).await;
            let vm = timer.end_phase(StartPhase::Vm, spawned)?;
            sandbox = Sandbox::new(vm, &request.machine, timer);
        }
        if (first_origin, sandbox.timer.origin) == (Origin::Template, Origin::Cold)
            && may_rebuild_image
        {
            self.factory.distrust_template(&request.machine);
        }
        Ok(sandbox)
    }

    async fn first_vm(&self, request: &BootRequest<'_>) -> Result<Sandbox> {
        let mut timer = StartTimer::start();
        let take = async {
            request.directory.create()?;
            let directory = request.directory.path();
            if let Some(runner) = request.joins {
                let joined = runner.join(directory, request.machine.network).await;
                let (runner, watch) = joined
                    .map_err(|failure| Error::from(failure).prefixed("join the other container"))?;
                return Ok((BlankVm { runner, watch }, Origin::Joined));
            }
            match request.checkpoint {
                Some(checkpoint) => {
                    let machine = MachineConfig {
                        snapshot: Some(checkpoint.snapshot()),
                        ..request.machine.clone()
                    };
                    let origin = if checkpoint.is_for_forks() {
                        Origin::Fork
                    } else {
                        Origin::Checkpoint
                    };
                    Ok((factory::spawn(directory, &machine).await?, origin))
                }
                None => self.source.take(directory, &request.machine).await,
            }
        };
        let (vm, origin) = timer.end_phase(StartPhase::Vm, take.await)?;
        timer.origin = origin;
        Ok(Sandbox::new(vm, &request.machine, timer))
    }

    /// Opens the disks, while the guest may still be booting, and has the guest mount them.
    async fn mount_root(&self, sandbox: &mut Sandbox, request: &BootRequest<'_>) -> Result<()> {
        let open_disks = async {
            let image = self.images.root_disk(request.layers).await?;
            let disk = match request.checkpoint {
                Some(checkpoint) if checkpoint.is_for_forks() => {
                    checkpoint.check_fits(&request.machine, &image)?;
                    checkpoint.share_disk_with(request.directory)?;
                    self.factory.disks.open(request.directory, None).await?
                }
                Some(checkpoint) => {
                    checkpoint.check_fits(&request.machine, &image)?;
                    let copy = sandbox
                        .restored_disk
                        .insert(self.factory.scratch.new_directory()?);
                    vec![checkpoint.copy_disk_into(copy.path())?]
                }
                None => {
                    self.factory
                        .disks
                        .open(request.directory, request.disk_size)
                        .await?
                }
            };
            Ok((disk, image))
        };
        let opened = open_disks.await;
        let (disk, image) = sandbox.timer.end_phase(StartPhase::Disks, opened)?;

        let (runner, etc_files) = (&sandbox.runner, request.etc_files.clone());
        let mounted = match sandbox.timer.origin {
            Origin::Checkpoint | Origin::Fork => runner
                .restore(disk, image, etc_files)
                .await
                .map_err(Error::from),
            Origin::Cold | Origin::Joined => runner
                .create(disk, image, etc_files)
                .await
                .map_err(Error::from),
            Origin::Pool | Origin::Template => {
                answer_of_warm_vm(runner.create(disk, image, etc_files)).await
            }
        };
        sandbox.timer.end_phase(StartPhase::Guest, mounted)
    }

    /// Opens and locks the writable disk in `directory`, for a VM to get beside its own. If there is none, an empty one
    /// is made, with `size` if that is given.
    pub async fn open_disk(
        &self,
        directory: &SandboxDirectory,
        size: Option<Size>,
    ) -> Result<std::fs::File> {
        directory.create()?;
        // Nothing forks such a disk, so it is one file.
        Ok(self
            .factory
            .disks
            .open(directory, size)
            .await?
            .swap_remove(0))
    }

    /// Logs and counts the times of a start that has succeeded in this sandbox.
    pub fn report_start(&self, sandbox: &Sandbox, container: &str) {
        sandbox.timer.report(container, &self.metrics);
    }

    /// Saves a running sandbox and its disk as of one moment. See [`PendingCheckpoint`] for what has to follow.
    pub async fn begin_checkpoint(&self, request: SaveRequest<'_>) -> Result<PendingCheckpoint> {
        PendingCheckpoint::save(request, self.factory.scratch.new_directory()?).await
    }

    /// Saves a running sandbox, which goes on, and returns what forks of it start from.
    pub async fn save_for_forks(&self, request: SaveRequest<'_>) -> Result<Checkpoint> {
        Checkpoint::for_forks(request, self.factory.scratch.new_directory()?).await
    }

    /// Deletes a checkpoint. It first leaves its place in one step, so that none is ever half there.
    pub fn remove_checkpoint(&self, checkpoint: &std::path::Path) -> Result<bool> {
        checkpoint::remove(checkpoint, self.factory.scratch.new_directory()?)
    }

    /// Takes a removed container's directory out of the way at once. Ending its sandbox and deleting its files go on
    /// in the background, so that no client waits for them. A copy that is under way finishes first.
    pub fn tear_down(&self, directory: &SandboxDirectory, sandbox: Option<Sandbox>) {
        let trash = self.factory.scratch.move_to_trash(directory.path());
        tokio::spawn(async move {
            if let Some(sandbox) = sandbox {
                if sandbox.is_leased() {
                    sandbox.until_unused().await;
                }
                sandbox.runner.discard().await;
            }
            drop(trash);
        });
    }
}
