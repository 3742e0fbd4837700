//! The data root: its lock, its directories, and the records in its SQLite database.

mod damaged;
mod file_system;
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

use self::damaged::DamagedRecords;
pub use self::file_system::missing_features;
pub use self::format::check as check_format;
use self::reserve::Reserve;
pub use self::reserve::blame_full_disk;
use self::writer::Writer;
use crate::error::{Context, Error, Result};

const DATABASE: &str = "records/bulkhead.db";

/// The database's tables. Each maps a key to one JSON record.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Table {
    Settings,
    Images,
    References,
    Layers,
    Containers,
    Networks,
    Volumes,
    OrphanVolumes,
    BuildCache,
}

impl Table {
    const ALL: [Self; 9] = [
        Self::Settings,
        Self::Images,
        Self::References,
        Self::Layers,
        Self::Containers,
        Self::Networks,
        Self::Volumes,
        Self::OrphanVolumes,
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
            Self::OrphanVolumes => "orphan_volumes",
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
    /// The records that were left out when their tables were loaded.
    pub damaged: DamagedRecords,
    /// What the data root's file system lacks, in words for the user.
    pub missing_features: Vec<&'static str>,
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
            damaged: DamagedRecords::new(&root),
            // The trial fails on a full disk, where the daemon still has to start.
            missing_features: missing_features(&partial).unwrap_or_default(),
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

    /// Marks the data root as one that only this release and later ones can read. That must precede a fork.
    pub fn raise_format(&self) -> Result<()> {
        block_in_place(|| format::raise(&self.root))
    }

    /// Returns the directory in which files are made before they are moved into place. It is emptied when the daemon
    /// starts.
    pub fn partial(&self) -> Result<PathBuf> {
        create_private_directory(&self.partial)?;
        Ok(self.partial.clone())
    }

    /// Creates a file with no name in [`partial`](Self::partial). An error says that it was for `purpose`.
    pub fn temporary_file(&self, purpose: &str) -> Result<File> {
        let directory = self.partial()?;
        block_in_place(|| tempfile::tempfile_in(directory))
            .context(format_args!("create a file for {purpose}"))
    }

    /// Reads all of a table's records, each with its key. One that cannot be decoded is set aside, and left out.
    pub fn load<T: DeserializeOwned>(&self, table: Table) -> Result<Vec<(String, T)>> {
        self.load_with(table, |key, record| Ok((key.to_owned(), record)))
    }

    /// Does as [`load`](Self::load), and passes each record through `convert`. If that fails, the record is damaged.
    pub fn load_with<T: DeserializeOwned, U>(
        &self,
        table: Table,
        convert: impl Fn(&str, T) -> Result<U>,
    ) -> Result<Vec<U>> {
        let decode = |key: &str, text: &[u8]| {
            let decoded = serde_json::from_slice(text)
                .map_err(Error::invalid)
                .and_then(|record| convert(key, record));
            decoded
                .inspect_err(|cause| self.damaged.report(table, key, cause))
                .ok()
        };
        block_in_place(|| {
            let rows = self.read_rows(table).context("read the database")?;
            let mut records = Vec::new();
            for (key, text) in self.damaged.read(table) {
                // A record that has been made anew, as by pulling an image again, takes the damaged one's place.
                if rows.iter().all(|(other, _)| *other != key)
                    && let Some(record) = decode(&key, &text)
                {
                    self.put_back(table, &key, &text)?;
                    records.push(record);
                }
            }
            for (key, text) in &rows {
                if let Some(record) = decode(key, text) {
                    records.push(record);
                } else if let Err(error) = self.set_aside(table, key, text) {
                    // It stays in the database, for the next daemon to try again.
                    tracing::warn!("set the record {key} aside: {error}");
                }
            }
            Ok(records)
        })
    }

    fn read_rows(&self, table: Table) -> rusqlite::Result<Vec<(String, Vec<u8>)>> {
        // A reader with a connection of its own does not wait for the writer.
        let database = Connection::open(self.root.join(DATABASE))?;
        let columns = "CAST(key AS BLOB), CAST(record AS BLOB)";
        let mut statement = database.prepare(&format!("SELECT {columns} FROM {}", table.name()))?;
        let read = |row: &rusqlite::Row| {
            let key: Vec<u8> = row.get(0)?;
            Ok((String::from_utf8_lossy(&key).into_owned(), row.get(1)?))
        };
        statement.query_map([], read)?.collect()
    }

    fn set_aside(&self, table: Table, key: &str, text: &[u8]) -> Result<()> {
        self.damaged
            .write(table, key, text)
            .context("write its file")?;
        self.commit([Write::delete(table, key)])
    }

    fn put_back(&self, table: Table, key: &str, text: &[u8]) -> Result<()> {
        self.commit([Write {
            table,
            key: key.to_owned(),
            record: Some(String::from_utf8_lossy(text).into_owned()),
        }])?;
        tracing::info!("the record {key} of {} has been mended", table.name());
        self.damaged
            .forget(table, key)
            .context("delete a mended record's file")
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
