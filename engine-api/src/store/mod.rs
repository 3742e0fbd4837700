//! The data root: its lock, its directories, and the records in its SQLite database.

mod format;
mod reserve;
mod writer;

use rusqlite::Connection;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use tokio::task::block_in_place;

pub use self::format::check as check_format;
use self::reserve::Reserve;
pub use self::reserve::blame_full_disk;
use self::writer::Writer;
use crate::error::{Context, Error, Result};

const DATABASE: &str = "records/bulkhead.db";

/// The database's tables. Each maps a key to one JSON record.
#[derive(Clone, Copy)]
pub enum Table {
    Settings,
    Images,
    References,
    Layers,
    Containers,
    Networks,
    Volumes,
    BuildCache,
}

impl Table {
    const ALL: [Self; 8] = [
        Self::Settings,
        Self::Images,
        Self::References,
        Self::Layers,
        Self::Containers,
        Self::Networks,
        Self::Volumes,
        Self::BuildCache,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Settings => "settings",
            Self::Images => "images",
            Self::References => "image_references",
            Self::Layers => "layers",
            Self::Containers => "containers",
            Self::Networks => "networks",
            Self::Volumes => "volumes",
            Self::BuildCache => "build_cache",
        }
    }
}

/// One change to one record, as a part of a transaction.
pub struct Write {
    table: Table,
    key: String,
    /// The record as JSON, or `None` to delete it.
    record: Option<String>,
}

impl Write {
    pub fn put(table: Table, key: impl ToString, record: &impl Serialize) -> Result<Self> {
        Ok(Self {
            table,
            key: key.to_string(),
            record: Some(serde_json::to_string(record).context("encode a record")?),
        })
    }

    pub fn delete(table: Table, key: impl ToString) -> Self {
        Self {
            table,
            key: key.to_string(),
            record: None,
        }
    }
}

/// An open data root. Only one daemon at a time can have it.
pub struct Store {
    root: PathBuf,
    partial: PathBuf,
    writer: Writer,
    _lock: File,
}

/// Creates a directory, and any that are missing above it, that only the daemon's user can enter.
pub fn create_private_directory(path: &Path) -> Result<()> {
    block_in_place(|| DirBuilder::new().recursive(true).mode(0o700).create(path))
        .context(format_args!("create {}", path.display()))
}

/// Deletes a directory that is no longer needed, with all that it holds. A failure only wastes room, so it is logged.
pub fn delete_directory(path: &Path) {
    match block_in_place(|| fs::remove_dir_all(path)) {
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
            tracing::warn!("delete {}: {error}", path.display());
        }
        _ => {}
    }
}

impl Store {
    /// Opens and locks a data root, which is created if it does not exist.
    pub fn open(root: &Path) -> Result<Self> {
        block_in_place(|| Self::open_blocking(root))
    }

    fn open_blocking(root: &Path) -> Result<Self> {
        check_format(root)?;
        create_private_directory(root)?;
        let root = root.canonicalize().context("find the data root")?;
        let lock =
            File::create(root.join("lock")).context(format_args!("write to {}", root.display()))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                return Err(Error::Conflict(format!(
                    "another daemon is using the data root {}",
                    root.display()
                )));
            }
            locked => locked.context("lock the data root")?,
        }
        format::mark(&root)?;
        let partial = root.join("partial");
        delete_directory(&partial);
        create_private_directory(&root.join("records"))?;
        let reserve = Reserve::create_empty(&root.join("records/reserve"))?;
        let database = open_database(&root.join(DATABASE))?;
        create_private_directory(&partial)?;
        reserve.refill();
        Ok(Self {
            root,
            partial,
            writer: Writer::spawn(database, reserve)?,
            _lock: lock,
        })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Returns the path of a directory in the data root, which is created if need be.
    pub fn directory(&self, name: &str) -> Result<PathBuf> {
        let path = self.root.join(name);
        create_private_directory(&path).map(|()| path)
    }

    /// Returns the directory in which files are made before they are moved into place. It is emptied when the daemon
    /// starts.
    pub fn partial(&self) -> Result<PathBuf> {
        create_private_directory(&self.partial)?;
        Ok(self.partial.clone())
    }

    /// Reads all of a table's records, each with its key.
    pub fn load<T: DeserializeOwned>(&self, table: Table) -> Result<Vec<(String, T)>> {
        let read = || -> rusqlite::Result<Vec<(String, String)>> {
            // A reader with a connection of its own does not wait for the writer.
            let database = Connection::open(self.root.join(DATABASE))?;
            let mut statement =
                database.prepare(&format!("SELECT key, record FROM {}", table.name()))?;
            statement
                .query_map([], |row| Ok((row.get(0)?, row.get(1)?)))?
                .collect()
        };
        let decode = |(key, record): (String, String)| {
            let record = serde_json::from_str(&record)
                .context(format_args!("read {key} from {}", table.name()))?;
            Ok((key, record))
        };
        block_in_place(read)
            .context("read the database")?
            .into_iter()
            .map(decode)
            .collect()
    }

    /// Makes all of the writes or none, and returns once they are on disk. That takes an fsync, so the caller must not
    /// hold a lock that others need.
    pub fn commit(&self, writes: impl IntoIterator<Item = Write>) -> Result<()> {
        let writes = Vec::from_iter(writes);
        block_in_place(|| self.writer.commit(writes))
    }
}

/// Opens the database, and creates the tables that it lacks.
fn open_database(path: &Path) -> Result<Connection> {
    let database = Connection::open(path).context("open the database")?;
    let columns = "(key TEXT PRIMARY KEY, record TEXT NOT NULL)";
    let tables = Table::ALL
        .map(|table| format!("CREATE TABLE IF NOT EXISTS {} {columns};", table.name()))
        .concat();
    let schema = format!(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
         BEGIN; {tables} COMMIT;"
    );
    database
        .execute_batch(&schema)
        .context("set up the database")?;
    Ok(database)
}
