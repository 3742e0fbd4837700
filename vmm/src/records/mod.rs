//! The two files that a runner writes and the daemon reads: a container's log, and the journal of its status.
//! Both have the format of `ring`.

mod journal;
mod log;
mod ring;

pub use journal::JournalReader;
pub(crate) use journal::JournalWriter;
pub(crate) use log::LogWriter;
pub use log::{LogChunk, LogReader, Stream};
