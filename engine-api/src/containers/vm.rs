//! A container's VM, as the daemon holds it: booted with the container's root, then perhaps given its task.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_vmm::client::{Runner, Watch};
use bulkhead_vmm::disk::{BlankDisk, Purpose};
use bulkhead_vmm::machine::MachineConfig;
use bulkhead_vmm::records::JournalReader;
use tempfile::TempDir;
use tokio::task::block_in_place;

use super::checkpoints::Checkpoint;
use super::supply::{self, Source, Stopwatch};
use super::{Containers, Record};
use crate::error::{Context, Error, Result};
use crate::images::Pin;
use crate::settings::Size;
use crate::store::create_private_directory;

pub const DISK: &str = "disk";
pub const LOG: &str = "log";
const JOURNAL: &str = "journal";
/// How long a VM that was not booted for the purpose may take to mount a root, before a cold boot replaces it.
const CLAIM_PATIENCE: Duration = Duration::from_secs(60);
/// A container that ends this soon has a user waiting for it.
const URGENT_FOR: Duration = Duration::from_secs(2);

pub struct Vm {
    pub runner: Arc<Runner>,
    pub watch: Watch,
    pub memory_mib: u32,
    pub cpus: u8,
    pub stopwatch: Stopwatch,
    /// Holds the copy of a checkpoint's disk that the VM runs on, until that replaces the container's.
    restored: Option<TempDir>,
}

fn open_for_writing(path: &Path) -> io::Result<File> {
    OpenOptions::new()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .open(path)
}

/// The journal of the latest runner that was given the task.
pub fn read_journal(directory: &Path) -> Option<JournalReader> {
    File::open(directory.join(JOURNAL))
        .ok()
        .map(JournalReader::new)
}

/// Starts an empty journal for the next runner.
pub fn new_journal(directory: &Path) -> Result<File> {
    let _ = fs::remove_file(directory.join(JOURNAL));
    open_for_writing(&directory.join(JOURNAL)).context("create the journal")
}

pub fn open_log(directory: &Path) -> Result<File> {
    open_for_writing(&directory.join(LOG)).context("open the log")
}

impl Vm {
    fn new((runner, watch): (Runner, Watch), size: &MachineConfig) -> Self {
        Self {
            runner: Arc::new(runner),
            watch,
            memory_mib: size.memory_mib,
            cpus: size.cpus,
            stopwatch: Stopwatch::start(),
            restored: None,
        }
    }

    /// Every VM of a container comes from here.
    pub async fn boot(
        containers: &Containers,
        directory: &Path,
        record: &Record,
        layers: &Pin,
        checkpoint: Option<&Checkpoint>,
    ) -> Result<Self> {
        let _turn = containers.admission.turn_to_boot().await;
        let (urgency, mut stopwatch) = (containers.supply.urgency(), Stopwatch::start());
        create_private_directory(directory)?;
        let machine = MachineConfig {
            snapshot: checkpoint.map(Checkpoint::snapshot),
            ..record.machine(&containers.host)
        };
        let spawned;
        (spawned, stopwatch.source) = match checkpoint {
            Some(_) => (
                supply::spawn(directory, &machine).await?,
                Source::Checkpoint,
            ),
            None => containers.supply.take(directory, &machine).await?,
        };
        let mut vm = Self {
            stopwatch,
            ..Self::new(spawned, &machine)
        };
        let mut has_checked_disk = checkpoint.is_some();
        while let Err(error) = vm
            .furnish(containers, directory, record, layers, checkpoint)
            .await
        {
            vm.runner.discard().await;
            let was_warm = matches!(vm.stopwatch.source, Source::Pool | Source::Template);
            if !was_warm
                && (std::mem::replace(&mut has_checked_disk, true)
                    || !containers.images.drop_damaged_disk(layers))
            {
                return Err(error);
            }
            tracing::warn!(
                "container {} falls back to a cold boot: {error}",
                record.id.short()
            );
            vm = Self::new(supply::spawn(directory, &machine).await?, &machine);
        }
        if let Err(error) = containers.attach_mounts(&vm.runner, record).await {
            vm.runner.discard().await;
            return Err(error);
        }
        vm.stopwatch.lap("mounts");
        containers.supply.starts.note_boot(vm.stopwatch.source);
        let runner = vm.runner.clone();
        tokio::spawn(async move {
            let _ = tokio::time::timeout(URGENT_FOR, runner.ended()).await;
            drop(urgency);
        });
        Ok(vm)
    }

    /// Gives the VM the container's files. The disks are made ready while the guest boots.
    async fn furnish(
        &mut self,
        containers: &Containers,
        directory: &Path,
        record: &Record,
        layers: &Pin,
        checkpoint: Option<&Checkpoint>,
    ) -> Result<()> {
        self.stopwatch.lap("vm");
        let image = containers.images.root_disk(layers).await?;
        let files = record.etc_files(&containers.networks);
        if let Some(checkpoint) = checkpoint {
            checkpoint.check(record, &image)?;
            let place = self.restored.insert(containers.supply.scratch_directory()?);
            let disk = checkpoint.copy_disk(&place.path().join(DISK))?;
            self.stopwatch.lap("disks");
            self.runner.restore(disk, image, files).await?;
        } else {
            let disk = open_disk(containers, directory, record.policy.disk).await?;
            self.stopwatch.lap("disks");
            let patience = if self.stopwatch.source == Source::Cold {
                Duration::MAX
            } else {
                CLAIM_PATIENCE
            };
            let created =
                tokio::time::timeout(patience, self.runner.create(disk, image, files)).await;
            created.map_err(|_| Error::Internal("the guest did not answer".to_owned()))??;
        }
        self.stopwatch.lap("guest");
        Ok(())
    }

    /// Comes last before the workload resumes, so that a start that fails leaves the container's disk as it was.
    pub fn keep_restored_disk(&mut self, directory: &Path) -> Result<()> {
        let keep = |place: TempDir| fs::rename(place.path().join(DISK), directory.join(DISK));
        self.restored
            .take()
            .map_or(Ok(()), keep)
            .context("replace the container's disk")
    }

    /// The VM is known to be at least as large as `size`.
    pub async fn adopt(directory: &Path, pid: u32, size: &MachineConfig) -> Option<Self> {
        Runner::adopt(directory, pid)
            .await
            .ok()
            .map(|found| Self::new(found, size))
    }
}

/// Takes a removed container's directory out of the way. No client waits for its VM to end or its files to go.
pub fn tear_down(containers: &Containers, directory: &Path, vm: Option<Vm>) {
    let bin = containers.supply.scratch_directory();
    // A full disk has no room for the bin, and removing containers is how it gets room.
    if !bin
        .as_ref()
        .is_ok_and(|bin| fs::rename(directory, bin.path()).is_ok())
    {
        let _ = block_in_place(|| fs::remove_dir_all(directory));
    }
    tokio::spawn(async move {
        if let Some(vm) = vm {
            vm.runner.discard().await;
        }
        block_in_place(|| drop(bin));
    });
}

/// The lock passes to the runner with the descriptor, so no two VMs ever have one disk, whatever became of the daemon.
async fn open_disk(containers: &Containers, directory: &Path, size: Option<Size>) -> Result<File> {
    let path = directory.join(DISK);
    if !path.exists() {
        let blank = match size {
            Some(size) => &block_in_place(|| {
                BlankDisk::format(&containers.host.mke2fs, Purpose::Limited(size.0))
            })
            .context("make an empty file system")?,
            None => containers.supply.blank_disk().await?,
        };
        let create = || {
            let partial = path.with_extension("partial");
            let file = File::create(&partial)?;
            blank.write_flat(&file)?;
            file.sync_data()?;
            fs::rename(partial, &path)
        };
        block_in_place(create).context("create the container's disk")?;
    }
    let disk = open_for_writing(&path).context("open the container's disk")?;
    block_in_place(|| disk.lock())
        .context("lock the container's disk")
        .map(|()| disk)
}
