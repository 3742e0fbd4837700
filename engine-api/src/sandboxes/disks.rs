//! The writable disks of sandboxes. Each is a sparse file that starts as an empty ext4.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use bulkhead_vmm::disk::{BlankDisk, Purpose};
use rustix::fs::{MemfdFlags, memfd_create};
use tokio::sync::OnceCell;
use tokio::task::block_in_place;

use super::SandboxDirectory;
use super::disk_stack::DiskStack;
use crate::error::{Context, Result};
use crate::settings::Size;

/// Creates and opens disks.
pub struct Disks {
    mke2fs: PathBuf,
    /// An empty file system of the default size. It is formatted once, and copied for each disk.
    default_blank: OnceCell<BlankDisk>,
}

impl Disks {
    pub fn new(mke2fs: PathBuf) -> Self {
        Self {
            mke2fs,
            default_blank: OnceCell::new(),
        }
    }

    /// Opens and locks the files of a sandbox's disk, bottom first. It is created with `size` if it does not exist.
    ///
    /// The lock passes to the runner with the descriptor. So no two VMs ever have one disk, whatever became of the
    /// daemon that started the first.
    pub async fn open(
        &self,
        directory: &SandboxDirectory,
        size: Option<Size>,
    ) -> Result<Vec<File>> {
        let path = directory.disk();
        if !block_in_place(|| path.exists()) {
            let blank = match size {
                Some(size) => &self.format(Purpose::Limited(size.0))?,
                None => self.default_blank().await?,
            };
            block_in_place(|| create(&path, blank)).context("create the container's disk")?;
        }
        block_in_place(|| {
            let files = DiskStack::list(directory.path())?.open()?;
            // If a fork was cut short, the last VM has locked a file that is no longer the top one.
            (files.iter().rev().skip(1)).try_for_each(File::lock_shared)?;
            io::Result::Ok(files)
        })
        .context("open the container's disk")
    }

    /// An empty disk that exists in memory only.
    pub async fn in_memory(&self) -> Result<File> {
        let blank = self.default_blank().await?;
        let file = File::from(memfd_create("warm-up", MemfdFlags::CLOEXEC).context("make a disk")?);
        block_in_place(|| blank.write_flat(&file)).context("make a disk")?;
        Ok(file)
    }

    async fn default_blank(&self) -> Result<&BlankDisk> {
        self.default_blank
            .get_or_try_init(async || self.format(Purpose::Container))
            .await
    }

    fn format(&self, purpose: Purpose) -> Result<BlankDisk> {
        block_in_place(|| BlankDisk::format(&self.mke2fs, purpose))
            .context("make an empty file system")
    }
}

/// The disk appears under its name only once it is whole.
fn create(path: &Path, blank: &BlankDisk) -> io::Result<()> {
    let partial = path.with_extension("partial");
    let file = File::create(&partial)?;
    blank.write_flat(&file)?;
    file.sync_data()?;
    fs::rename(partial, path)
}
