//! Records that cannot be decoded. Each is moved out of the database into a file, `records/damaged/TABLE/KEY`, which the
//! operator can read, mend or delete. One that has been mended goes back when its table is next loaded.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use super::Table;
use crate::error::{Error, Result};
use crate::lock;

/// The characters of a key that are escaped in its file's name.
const ESCAPED: &AsciiSet = &CONTROLS.add(b'/').add(b'%').add(b'.');

/// The files, and what is wrong with each.
pub struct DamagedRecords {
    directory: PathBuf,
    /// The table of each record that is still damaged, and a message that names it, by its file.
    found: Mutex<BTreeMap<PathBuf, (Table, String)>>,
}

impl DamagedRecords {
    pub(super) fn new(data_root: &Path) -> Self {
        Self {
            directory: data_root.join("records/damaged"),
            found: Mutex::default(),
        }
    }

    fn file(&self, table: Table, key: &str) -> PathBuf {
        let name = utf8_percent_encode(key, ESCAPED).to_string();
        self.directory.join(table.name()).join(name)
    }

    /// Reads the keys and texts of the records that have been set aside from a table.
    pub(super) fn read(&self, table: Table) -> Vec<(String, Vec<u8>)> {
        let files = fs::read_dir(self.directory.join(table.name()));
        let read = |file: fs::DirEntry| {
            let key = percent_decode_str(&file.file_name().to_string_lossy())
                .decode_utf8_lossy()
                .into_owned();
            // A file that cannot be read counts as damaged too.
            (key, fs::read(file.path()).unwrap_or_default())
        };
        files.into_iter().flatten().flatten().map(read).collect()
    }

    /// Writes a record's file, durably.
    pub(super) fn write(&self, table: Table, key: &str, text: &[u8]) -> io::Result<()> {
        let path = self.file(table, key);
        fs::create_dir_all(self.directory.join(table.name()))?;
        File::create(&path)?.write_all(text)?;
        // The file, and each directory up to `records`.
        path.ancestors()
            .take(4)
            .try_for_each(|path| File::open(path)?.sync_all())
    }

    /// Notes that a record is damaged, and logs that once.
    pub(super) fn report(&self, table: Table, key: &str, cause: &Error) {
        let file = self.file(table, key);
        let message = format!(
            "the record {key} of {} is damaged ({cause}); mend or delete {}, and restart the daemon",
            table.name(),
            file.display()
        );
        if lock(&self.found)
            .insert(file, (table, message.clone()))
            .is_none()
        {
            tracing::warn!("{message}");
        }
    }

    /// Deletes the file of a record that is in the database again.
    pub(super) fn forget(&self, table: Table, key: &str) -> io::Result<()> {
        let file = self.file(table, key);
        lock(&self.found).remove(&file);
        fs::remove_file(file)
    }

    /// Returns a message for each damaged record.
    pub fn messages(&self) -> Vec<String> {
        lock(&self.found)
            .values()
            .map(|(_, message)| message.clone())
            .collect()
    }

    /// Whether the record with this key is damaged.
    pub fn has(&self, table: Table, key: &str) -> bool {
        lock(&self.found).contains_key(&self.file(table, key))
    }

    /// Fails if a record of one of these tables is damaged. Nothing that such a record could be using may be taken for
    /// unused.
    pub fn check_none_in(&self, tables: &[Table]) -> Result<()> {
        match lock(&self.found)
            .values()
            .find(|(table, _)| tables.contains(table))
        {
            Some((_, message)) => Err(Error::Conflict(format!(
                "cannot tell what is unused: {message}"
            ))),
            None => Ok(()),
        }
    }
}
