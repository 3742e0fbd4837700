//! A build context: the files that `COPY` and `ADD` can take.
//!
//! The host never unpacks them. Their bytes go end to end into one unnamed temporary file, and an [`Index`] in memory
//! stands for the tree. A heredoc, a download and the files that `COPY --from` reads are each held as a context too.

mod dockerfile;
mod folders;
mod ignore;
mod index;
#[cfg(test)]
pub mod tests;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use bulkhead_protocol::Failure;
use bulkhead_tar::{Entry, EntryType, Reader};
use tokio::task::block_in_place;

pub use self::dockerfile::IGNORE_FILE;
pub use self::folders::{FolderTransfer, Folders};
pub use self::ignore::{covers, ignore_rules, is_excluded};
use self::index::Index;
pub use self::index::Node;
use super::fetch::{Fetched, fetch};
use super::{Services, on_blocking_thread};
use crate::compression::decompress;
use crate::containers::Caller;
use crate::digest::Digest;
use crate::error::{Context, Error, Result};
use crate::lock;
use crate::store::Store;

/// The most bytes that a context's files may add up to. No image could hold more.
pub const MAX_BYTES: u64 = bulkhead_vmm::disk::SIZE;
/// The size of the buffers through which a context's bytes are read and written.
pub const BUFFER_BYTES: usize = 64 << 10;
/// How much of a file is read to see whether it is a tar. A header takes a few blocks, and without a limit a file of
/// zeros would be read to its end.
const MAX_PROBE_BYTES: u64 = 2 << 20;
/// The one extended attribute that is copied into images. It holds a program's file capabilities.
const XATTR_NAME_CAPS: &[u8] = b"security.capability";

/// How many digests one file of contents remembers.
const MAX_KNOWN_DIGESTS: usize = 1000;

/// A tree of files, from which steps copy.
pub struct BuildContext {
    contents: Arc<Contents>,
    pub(super) index: Index,
}

/// The bytes of one or more contexts' files. Those at an offset never change.
struct Contents {
    file: File,
    /// The digests of sources that have been hashed, by the digests of their listings.
    digests: Mutex<HashMap<Digest, Digest>>,
}

impl Contents {
    fn new(file: File) -> Arc<Self> {
        Arc::new(Self {
            file,
            digests: Mutex::default(),
        })
    }
}

/// Reads a file from an offset onwards. It leaves the file's own position alone, so that several can read at once.
struct OffsetReader<'a> {
    file: &'a File,
    offset: u64,
}

impl Read for OffsetReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read_at(buffer, self.offset)?;
        self.offset += count as u64;
        Ok(count)
    }
}

/// Whether `content` begins as a tar does, with or without compression.
pub fn is_archive(content: impl Read) -> bool {
    let Ok(plain) = decompress(content) else {
        return false;
    };
    let first_entry = Reader::new(BufReader::new(plain.take(MAX_PROBE_BYTES))).next_entry();
    matches!(first_entry, Ok(Some(_)))
}

impl BuildContext {
    /// Reads a context from a tar, which may be compressed. `source` is read on a thread on which it may block.
    pub async fn from_tar(store: &Store, source: impl Read + Send + 'static) -> Result<Self> {
        let directory = store.partial()?;
        on_blocking_thread(move || Self::read_tar(&directory, source)).await
    }

    /// Downloads a context, if the caller's policy allows. The URL has either a tar or a Dockerfile alone.
    pub async fn from_url(services: &Services, caller: &Caller, url: &str) -> Result<Self> {
        let policy = services.containers.policy_for(caller);
        let mut fetched = fetch(&services.store, &policy, url)
            .await
            .map_err(|error| error.prefixed("error downloading remote context"))?;
        let content = OffsetReader {
            file: &fetched.file,
            offset: 0,
        };
        if block_in_place(|| is_archive(content)) {
            return Self::from_tar(&services.store, fetched.file).await;
        }
        fetched.name = Some(dockerfile::DEFAULT_NAME.to_owned());
        Ok(Self::from_download(fetched))
    }

    /// Makes a context whose one file is a download, with the mode that Docker gives those.
    pub(super) fn from_download(fetched: Fetched) -> Self {
        let entry = Entry {
            size: fetched.size,
            modified: fetched.modified,
            ..Entry::new(EntryType::Regular, "", 0o600)
        };
        Self {
            contents: Contents::new(fetched.file),
            index: Index::with_one_file(&fetched.name.unwrap_or_default(), entry),
        }
    }

    /// Makes a context whose one file is the text of a heredoc.
    pub(super) fn from_heredoc(store: &Store, name: &str, text: &str) -> Result<Self> {
        let directory = store.partial()?;
        let write = || -> io::Result<File> {
            let mut file = tempfile::tempfile_in(directory)?;
            file.write_all(text.as_bytes())?;
            Ok(file)
        };
        let entry = Entry {
            size: text.len() as u64,
            modified: jiff::Timestamp::now().as_second(),
            ..Entry::new(EntryType::Regular, "", 0o644)
        };
        Ok(Self {
            contents: Contents::new(block_in_place(write).context("store a heredoc")?),
            index: Index::with_one_file(name, entry),
        })
    }

    /// Reads a tar, and keeps its files' bytes in a temporary file in `directory`.
    fn read_tar(directory: &Path, source: impl Read) -> Result<Self> {
        let contents =
            tempfile::tempfile_in(directory).context("create a file for the build's context")?;
        match index_tar(source, &contents) {
            Ok(index) => Ok(Self {
                contents: Contents::new(contents),
                index,
            }),
            Err(error) => Err(match error.downcast::<Failure>() {
                // For `COPY --from` the tar comes from a guest, which may send an error of its own instead.
                Ok(guest_failure) => guest_failure.into(),
                Err(error) => Error::Invalid(format!("read the build's context: {error}")),
            }),
        }
    }

    /// Returns what `hash` gives, or gave before for the same `listing`. That must be a digest of all that `hash` depends
    /// on, with the files' offsets in place of their bytes.
    pub(super) fn remembered_digest(
        &self,
        listing: Digest,
        hash: impl FnOnce() -> io::Result<Digest>,
    ) -> io::Result<Digest> {
        if let Some(known) = lock(&self.contents.digests).get(&listing) {
            return Ok(known.clone());
        }
        let digest = hash()?;
        let mut digests = lock(&self.contents.digests);
        if digests.len() == MAX_KNOWN_DIGESTS {
            digests.clear();
        }
        digests.insert(listing, digest.clone());
        Ok(digest)
    }

    /// Returns a reader of one file's bytes. Reading it blocks.
    pub(super) fn content(&self, node: &Node) -> impl Read {
        let reader = OffsetReader {
            file: &self.contents.file,
            offset: node.offset,
        };
        reader.take(node.entry.size)
    }
}

impl Drop for Contents {
    /// Closing an unnamed file frees its blocks, which takes long for a large one. They are freed here instead, where
    /// that holds up no other task.
    fn drop(&mut self) {
        if let Err(error) = block_in_place(|| self.file.set_len(0)) {
            tracing::debug!("empty the file of a build's context: {error}");
        }
    }
}

/// Appends the bytes of each file in the tar `source` to `contents`, and returns the index of them.
fn index_tar(source: impl Read, contents: &File) -> io::Result<Index> {
    let mut reader = Reader::new(BufReader::with_capacity(BUFFER_BYTES, decompress(source)?));
    let mut contents = BufWriter::with_capacity(BUFFER_BYTES, contents);
    let mut index = Index::new();
    let mut offset = 0_u64;
    while let Some(mut entry) = reader.next_entry()? {
        let end = offset.saturating_add(entry.size);
        if end > MAX_BYTES {
            return Err(io::Error::other(format!(
                "its files are over the limit of {MAX_BYTES} bytes"
            )));
        }
        reader.write_content(&entry, &mut contents)?;
        // A byte separates the files, so that each has an offset of its own even if it is empty.
        contents.write_all(&[0])?;
        entry.xattrs.retain(|(name, _)| name == XATTR_NAME_CAPS);
        let name = std::mem::take(&mut entry.path);
        index.add(&name, Node { entry, offset })?;
        offset = end + 1;
    }
    contents.flush()?;
    Ok(index)
}
