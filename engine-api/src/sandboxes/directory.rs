//! The directory that holds a sandbox's files from one VM to the next: `containers/ID` in the data root.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bulkhead_vmm::client::TaskFiles;
use bulkhead_vmm::records::JournalReader;
use tokio::task::block_in_place;

use super::disk_stack::DiskStack;
use crate::error::{Context, Result};
use crate::store::create_private_directory;

/// The writable disk, which is the upper layer of the guest's root.
pub(super) const DISK: &str = "disk";
/// The workload's output.
const LOG: &str = "log";
/// The changes of the workload's status, as its latest runner recorded them.
const JOURNAL: &str = "journal";
/// `st_blocks` counts in these, whatever the file system's own block size.
const STAT_BLOCK_SIZE: u64 = 512;

/// The path of such a directory. It exists from the first boot on. The runner keeps its socket and its own log there
/// too.
#[derive(Clone)]
pub struct SandboxDirectory(PathBuf);

/// Opens a file for reading and writing, and creates it if need be.
pub(super) fn open_read_write(path: &Path) -> io::Result<File> {
    OpenOptions::new()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .open(path)
}

impl SandboxDirectory {
    pub fn new(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The start of the directory's name, which is its container's short id. It is for the daemon's log.
    pub(super) fn short_name(&self) -> String {
        let name = self.0.file_name().unwrap_or_default();
        format!("{:.12}", name.to_string_lossy())
    }

    pub(super) fn create(&self) -> Result<()> {
        create_private_directory(&self.0)
    }

    pub(super) fn disk(&self) -> PathBuf {
        self.0.join(DISK)
    }

    /// The bytes that the writable disk takes on the host. A file that it shares with forks counts in equal parts.
    pub fn disk_usage(&self) -> u64 {
        block_in_place(|| {
            let paths = DiskStack::list(&self.0).map_or_else(|_| Vec::new(), |stack| stack.paths());
            let files = paths.iter().filter_map(|path| path.metadata().ok());
            files
                .map(|file| file.blocks() * STAT_BLOCK_SIZE / file.nlink().max(1))
                .sum()
        })
    }

    /// Opens the files for a runner that is about to get its task.
    pub fn task_files(&self) -> Result<TaskFiles> {
        Ok(TaskFiles {
            journal: self.new_journal()?,
            log: block_in_place(|| open_read_write(&self.0.join(LOG))).context("open the log")?,
            reserve: block_in_place(|| tempfile::tempfile_in(&self.0)).context("create a file")?,
        })
    }

    /// Replaces the journal with an empty one.
    fn new_journal(&self) -> Result<File> {
        let path = self.0.join(JOURNAL);
        block_in_place(|| match fs::remove_file(&path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => open_read_write(&path),
        })
        .context("create the journal")
    }

    /// Opens the journal to read it from its start.
    pub fn read_journal(&self) -> Result<JournalReader> {
        let file =
            block_in_place(|| File::open(self.0.join(JOURNAL))).context("open the journal")?;
        Ok(JournalReader::new(file))
    }

    /// Opens the log for reading. There is none before the first start.
    pub fn read_log(&self) -> Result<Option<File>> {
        match block_in_place(|| File::open(self.0.join(LOG))) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            opened => opened.map(Some).context("read the log"),
        }
    }
}
