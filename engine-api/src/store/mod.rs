//! The data root: its lock, its directories, and the records in its SQLite database.

mod format;
mod reserve;

use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use rusqlite::{Connection, ErrorCode};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::format::check as check_format;
use self::reserve::Reserve;
pub use self::reserve::blame_full_disk;
use crate::error::{Context, Error, Result};
use crate::lock;

const DATABASE: &str = "records/bulkhead.db";

/// Each table maps a key to one JSON record.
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

/// One part of a transaction.
pub struct Write {
    table: Table,
    key: String,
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

pub struct Store {
    root: PathBuf,
    database: Mutex<Connection>,
    reserve: Reserve,
    _lock: File,
}

pub fn create_private_directory(path: &Path) -> Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .context(format_args!("create {}", path.display()))
}

impl Store {
    pub fn open(root: &Path) -> Result<Self> {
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
        let _ = fs::remove_dir_all(root.join("partial"));
        create_private_directory(&root.join("records"))?;
        let reserve = Reserve::emptied(&root.join("records/reserve"))?;
        let store = Self {
            database: Mutex::new(open_database(&root.join(DATABASE))?),
            root,
            reserve,
            _lock: lock,
        };
        store.partial()?;
        store.reserve.refill();
        Ok(store)
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// A directory of the data root, created if need be.
    pub fn directory(&self, name: &str) -> Result<PathBuf> {
        let path = self.root.join(name);
        create_private_directory(&path).map(|()| path)
    }

    /// Where things are made before they are moved into place. It is emptied when the daemon starts.
    pub fn partial(&self) -> Result<PathBuf> {
        self.directory("partial")
    }

    pub fn load<T: DeserializeOwned>(&self, table: Table) -> Result<Vec<(String, T)>> {
        let read = || -> rusqlite::Result<Vec<(String, String)>> {
            let database = lock(&self.database);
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
        read()
            .context("read the database")?
            .into_iter()
            .map(decode)
            .collect()
    }

    /// Makes all of the writes or none, and returns once they are on disk.
    pub fn commit(&self, writes: impl IntoIterator<Item = Write>) -> Result<()> {
        let writes = Vec::from_iter(writes);
        let transact = || -> rusqlite::Result<()> {
            let mut database = lock(&self.database);
            let transaction = database.transaction()?;
            for Write { table, key, record } in &writes {
                let table = table.name();
                match record {
                    Some(record) => transaction.execute(
                        &format!("REPLACE INTO {table} VALUES (?, ?)"),
                        [key, record],
                    ),
                    None => {
                        transaction.execute(&format!("DELETE FROM {table} WHERE key = ?"), [key])
                    }
                }?;
            }
            transaction.commit()
        };
        let frees_room = writes.iter().all(|write| write.record.is_none());
        let commit = || loop {
            let outcome = transact();
            match outcome.as_ref().map_err(rusqlite::Error::sqlite_error_code) {
                // The second is how SQLite reports a quota.
                Err(Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure))
                    if frees_room && self.reserve.draw() =>
                {
                    continue;
                }
                Ok(()) if !frees_room => self.reserve.refill(),
                _ => {}
            }
            return outcome;
        };
        tokio::task::block_in_place(commit).context("write the database")
    }
}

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
