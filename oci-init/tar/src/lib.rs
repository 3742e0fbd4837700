//! Tar streams, and the paths in them. Nothing here touches a file system by a name that an archive gives.

mod entry;
mod paths;
mod pattern;
mod reader;

pub use entry::{END, Entry, padding};
pub use paths::{check_length, clean, resolve, rooted};
pub use pattern::{expand, has_wildcard, matches};
pub use reader::Reader;
pub use tar_core::EntryType;
