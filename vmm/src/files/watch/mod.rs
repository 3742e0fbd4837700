//! Keeps the guest's cache of the shares right. docs/internals/mount-cache.md has the design.
//!
//! [`Watcher`] hears from the host's kernel what others have changed. [`translate`] turns that into changes of the
//! nodes that the guest knows, which wait in the [`ChangeQueue`] for the guest to fetch them. The [`barrier`] holds back
//! the guest's input until it has.

pub mod barrier;
mod event;
mod fid;
mod mount_table;
mod queue;
mod translate;
mod watcher;

pub use self::fid::{Fid, Fids};
pub use self::mount_table::MountTable;
pub use self::queue::{Change, ChangeQueue};
pub use self::translate::Translator;
pub use self::watcher::{Group, Watcher};
