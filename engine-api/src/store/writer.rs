//! The one thread that writes to the database.
//!
//! A commit takes an fsync. Callers queue their transactions here and hold no lock meanwhile, and those that arrive
//! during one fsync share the next.

use std::sync::mpsc::{self, Receiver, Sender};

use rusqlite::{Connection, ErrorCode};

use super::Write;
use super::reserve::Reserve;
use crate::error::{Context, Result};

/// One caller's writes, which are made together or not at all.
struct Transaction {
    writes: Vec<Write>,
    reply: Sender<Result<()>>,
}

/// The callers' end of the queue. The thread ends when this is dropped.
pub struct Writer(Sender<Transaction>);

struct WriterThread {
    database: Connection,
    reserve: Reserve,
}

impl Writer {
    pub fn spawn(database: Connection, reserve: Reserve) -> Result<Self> {
        let (sender, queue) = mpsc::channel();
        std::thread::Builder::new()
            .name("store".to_owned())
            .spawn(move || WriterThread { database, reserve }.run(&queue))
            .context("start the database's thread")?;
        Ok(Self(sender))
    }

    /// Blocks until the writes are on disk.
    pub fn commit(&self, writes: Vec<Write>) -> Result<()> {
        let (reply, committed) = mpsc::channel();
        self.0
            .send(Transaction { writes, reply })
            .context("write the database")?;
        committed.recv().context("write the database")?
    }
}

impl Transaction {
    fn only_deletes(&self) -> bool {
        self.writes.iter().all(|write| write.record.is_none())
    }
}

impl WriterThread {
    fn run(mut self, queue: &Receiver<Transaction>) {
        while let Ok(first) = queue.recv() {
            let batch: Vec<_> = [first].into_iter().chain(queue.try_iter()).collect();
            // If the batch fails, each is tried alone, so that one's failure is not the others'.
            let is_committed = batch.len() > 1 && self.write(&batch).is_ok();
            for transaction in batch {
                let result = if is_committed {
                    Ok(())
                } else {
                    self.write_alone(&transaction)
                };
                if result.is_ok() && !transaction.only_deletes() {
                    self.reserve.refill();
                }
                // The caller waits for this, unless it has panicked.
                let _ = transaction.reply.send(result.context("write the database"));
            }
        }
    }

    /// On a full disk, a transaction that only deletes is given room from the reserve until it fits.
    fn write_alone(&mut self, transaction: &Transaction) -> rusqlite::Result<()> {
        loop {
            let result = self.write(std::slice::from_ref(transaction));
            // SQLite reports an exceeded quota as an I/O failure.
            let is_full = matches!(
                result.as_ref().map_err(rusqlite::Error::sqlite_error_code),
                Err(Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure))
            );
            if !(is_full && transaction.only_deletes() && self.reserve.release_step()) {
                return result;
            }
        }
    }

    fn write(&mut self, batch: &[Transaction]) -> rusqlite::Result<()> {
        let sql = self.database.transaction()?;
        for Write { table, key, record } in batch.iter().flat_map(|transaction| &transaction.writes)
        {
            let table = table.name();
            match record {
                Some(record) => sql.execute(
                    &format!("REPLACE INTO {table} VALUES (?, ?)"),
                    [key, record],
                ),
                None => sql.execute(&format!("DELETE FROM {table} WHERE key = ?"), [key]),
            }?;
        }
        sql.commit()
    }
}
