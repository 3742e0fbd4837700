//! A container's VM, as the daemon holds it: booted with the container's root, then perhaps given its task.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::path::Path;
use std::sync::Arc;

use bulkhead_vmm::client::{Runner, Watch};
use bulkhead_vmm::disk::{BlankDisk, Purpose};
use bulkhead_vmm::machine::MachineConfig;
use bulkhead_vmm::records::JournalReader;
use tokio::task::block_in_place;

use super::{Containers, Record};
use crate::error::{Context, Result};
use crate::images::Pin;
use crate::store::create_private_directory;

pub const DISK: &str = "disk";
pub const LOG: &str = "log";
const JOURNAL: &str = "journal";

pub struct Vm {
    pub runner: Arc<Runner>,
    pub watch: Watch,
    pub memory_mib: u32,
    pub cpus: u8,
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
        }
    }

    /// The disks are made ready while the guest boots.
    pub async fn boot(
        containers: &Containers,
        directory: &Path,
        record: &Record,
        layers: &Pin,
    ) -> Result<Self> {
        create_private_directory(directory)?;
        let machine = record.machine(&containers.host);
        let vm = Self::new(
            Runner::spawn(directory, &machine)
                .await
                .context("start a runner")?,
            &machine,
        );
        let create = async {
            let (disk, image) = (
                open_disk(containers, directory).await?,
                containers.images.root_disk(layers).await?,
            );
            Ok(vm
                .runner
                .create(disk, image, record.etc_files(&containers.networks))
                .await?)
        };
        if let Err(error) = create.await {
            vm.runner.discard().await;
            return Err(error);
        }
        Ok(vm)
    }

    /// The VM is known to be at least as large as `size`.
    pub async fn adopt(directory: &Path, pid: u32, size: &MachineConfig) -> Option<Self> {
        Runner::adopt(directory, pid)
            .await
            .ok()
            .map(|found| Self::new(found, size))
    }
}

/// The lock passes to the runner with the descriptor, so no two VMs ever have one disk, whatever became of the daemon.
async fn open_disk(containers: &Containers, directory: &Path) -> Result<File> {
    let path = directory.join(DISK);
    if !path.exists() {
        let format = async || {
            block_in_place(|| BlankDisk::format(&containers.host.mke2fs, Purpose::Container))
        };
        let blank = containers
            .blank_disk
            .get_or_try_init(format)
            .await
            .context("make an empty file system")?;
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
