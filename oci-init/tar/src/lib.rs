//! Reads and writes tar streams, and handles the paths in them. The daemon and the guest's init share this crate, so
//! that both read an archive alike. Nothing here touches a file system by a name that an archive gives.

mod entry;
mod paths;
mod pattern;
mod reader;

pub use entry::{END_OF_ARCHIVE, Entry, padding};
pub use paths::{check_length, clean, resolve, rooted};
pub use pattern::{expand, has_wildcard, matches};
pub use reader::Reader;
pub use tar_core::EntryType;
