//! Makes the layer of a `COPY` of one directory without sending its files to a guest, which would only pack them again.
//!
//! Only a guest can tell where the destination leads in the image, and who a user's name is. So it is given the
//! directories alone, and a *marker*: one empty file beside the directory's own. The layer that it returns has every
//! directory that the step changes, and shows by the marker where the files go and whose they are. The host adds the
//! files to that, from one tar to another, and still unpacks nothing.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use bulkhead_protocol::Placement;
use bulkhead_tar::{END_OF_ARCHIVE, Entry, EntryType};

use super::BuildContext;
use super::file_ops::Tar;
use super::source::{CopyMode, Source};
use crate::digest::Id;
use crate::error::{Context, Error, Result};
use crate::images::{Images, LeasedLayer};

/// A directory that is being copied.
pub struct Tree {
    source: Source,
    /// The marker's name, which no file of the source has.
    marker: PathBuf,
    has_new_owner: bool,
    mode: Option<u32>,
}

/// What the guest is sent.
impl Tar for Arc<Tree> {
    fn write_tar(&self, sink: &mut impl Write) -> io::Result<()> {
        for (entry, _) in self.source.entries() {
            if entry.kind == EntryType::Directory {
                sink.write_all(&entry.header()?)?;
            }
        }
        sink.write_all(&Entry::new(EntryType::Regular, &self.marker, 0o600).header()?)
    }
}

impl Tree {
    pub fn new(source: Source, placement: &Placement) -> Arc<Self> {
        Arc::new(Self {
            source,
            marker: Id::random().as_str().into(),
            has_new_owner: placement.owner.is_some(),
            mode: placement.mode,
        })
    }

    /// Stores the layer that has the `directories` which the guest returned, and the source's files. This blocks.
    pub fn store(&self, directories: BuildContext, images: &Images) -> Result<LeasedLayer> {
        let directories = Source::at(&Arc::new(directories), "".as_ref(), CopyMode::KeepOwners)?;
        let is_marker = |entry: &Entry| entry.path.ends_with(&self.marker);
        let (marker, _) = directories
            .entries()
            .find(|(entry, _)| is_marker(entry))
            .ok_or_else(|| Error::Internal("the builder has lost a file".to_owned()))?;
        let files = self.source.entries();
        let files = files.filter(|(entry, _)| entry.kind != EntryType::Directory);
        images.write_layer(|sink| {
            let write = || -> io::Result<()> {
                directories.pack(
                    directories.entries().filter(|(entry, _)| !is_marker(entry)),
                    sink,
                )?;
                self.source.pack(
                    files.map(|(entry, node)| (self.placed(entry, &marker), node)),
                    sink,
                )?;
                sink.write_all(END_OF_ARCHIVE)
            };
            write().context("write the layer")
        })
    }

    /// Returns a file's entry as it is in the image, beside `marker`.
    fn placed(&self, mut entry: Entry, marker: &Entry) -> Entry {
        entry.path = marker.path.with_file_name(&entry.path);
        if entry.kind == EntryType::Link {
            entry.link_target = marker.path.with_file_name(&entry.link_target);
        }
        if self.has_new_owner {
            entry.owner = marker.owner;
        }
        entry.mode = match entry.kind {
            EntryType::Symlink => 0o777,
            _ => self.mode.unwrap_or(entry.mode),
        };
        entry
    }
}
