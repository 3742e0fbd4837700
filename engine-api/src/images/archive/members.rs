//! The files of an archive that is being loaded. They are spooled to disk because the index may come last.
//!
//! No name in the archive reaches the file system.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use bulkhead_tar::{EntryType, Reader, resolve, rooted};

use super::layout::MAX_DOCUMENT;
use crate::compression::decompress;
use crate::digest::Digest;
use crate::error::{Context, Error, Result};
use crate::images::layer_writer::{HashedFile, LayerWriter};

const MAX_MEMBERS: usize = 50_000;
/// How many more bytes of a bad archive are read and discarded. A client that is cut off while it still sends does not
/// show the daemon's error.
const DRAIN_LIMIT: u64 = 64 << 20;
const READ_BUFFER_SIZE: usize = 64 << 10;

/// The spooled files, which are deleted when this is dropped.
#[derive(Default)]
pub struct Members {
    /// Files are found by the digest of what they hold, so one that is damaged is not found at all.
    files: HashMap<Digest, HashedFile>,
    /// The digest of each regular file, by its path in the archive.
    paths: HashMap<PathBuf, Digest>,
    /// The target of each hard or symbolic link, by its path in the archive.
    links: HashMap<PathBuf, PathBuf>,
}

fn unreadable(error: io::Error) -> Error {
    Error::Invalid(format!("read the archive: {error}"))
}

impl Members {
    /// Reads an archive, which may be compressed, into files in `directory`. It blocks.
    pub fn spool(mut source: impl Read, directory: &Path) -> Result<Self> {
        let spooled = decompress(&mut source)
            .map_err(unreadable)
            .and_then(|plain| {
                Self::read(
                    Reader::new(BufReader::with_capacity(READ_BUFFER_SIZE, plain)),
                    directory,
                )
            });
        // The outcome is settled by now, and a client that has gone needs no draining.
        let _ = io::copy(&mut source.take(DRAIN_LIMIT), &mut io::sink());
        spooled
    }

    fn read(mut reader: Reader<impl BufRead>, directory: &Path) -> Result<Self> {
        let mut members = Self::default();
        let mut buffer = vec![0; READ_BUFFER_SIZE];
        for _ in 0..=MAX_MEMBERS {
            let Some(entry) = reader.next_entry().map_err(unreadable)? else {
                return Ok(members);
            };
            let path = rooted(&entry.path);
            match entry.kind {
                EntryType::Regular => {
                    let mut writer = LayerWriter::new(directory)?;
                    while let length @ 1.. = reader.read(&mut buffer).map_err(unreadable)? {
                        writer.append(&buffer[..length])?;
                    }
                    let file = writer.finish()?;
                    members.paths.insert(path, file.digest.clone());
                    members.files.insert(file.digest.clone(), file);
                }
                // Docker before 25 saves a layer that recurs as a link.
                EntryType::Symlink => {
                    members.links.insert(path, entry.link_target);
                }
                EntryType::Link => {
                    let target = Path::new("/").join(entry.link_target);
                    members.links.insert(path, target);
                }
                _ => {}
            }
        }
        Err(Error::Invalid(format!(
            "the archive has over {MAX_MEMBERS} members, so it is not one of images"
        )))
    }

    /// Returns the digest of the file at `path`, following links within the archive.
    pub fn digest_at(&self, path: &str) -> Option<&Digest> {
        let resolved = resolve(path.as_ref(), |link| self.links.get(link).cloned()).ok()?;
        self.paths.get(&resolved)
    }

    /// Reads the file with this digest, which must be small enough to hold in memory. It blocks.
    pub fn document(&self, digest: &Digest) -> Result<Option<Vec<u8>>> {
        let Some(spooled) = self.files.get(digest) else {
            return Ok(None);
        };
        if spooled.size > MAX_DOCUMENT as u64 {
            return Err(Error::Invalid(format!(
                "the document {digest} is over the limit of {MAX_DOCUMENT} bytes"
            )));
        }
        let mut document = Vec::new();
        let file = spooled.file.open();
        file.and_then(|mut file| file.read_to_end(&mut document))
            .context("read back the archive")?;
        Ok(Some(document))
    }

    /// Reads the file at `path`, as `document` does.
    pub fn document_at(&self, path: &str) -> Result<Option<Vec<u8>>> {
        match self.digest_at(path) {
            Some(digest) => self.document(digest),
            None => Ok(None),
        }
    }

    /// Hands over the file with this digest, which can then be found no more.
    pub fn take(&mut self, digest: &Digest) -> Option<HashedFile> {
        self.files.remove(digest)
    }
}

#[cfg(test)]
mod tests {
    use bulkhead_tar::Entry;
    use proptest::prelude::*;

    use super::*;
    use crate::images::archive::layout::member;

    fn archive() -> Vec<u8> {
        let link = |kind, path, target: &str| {
            Entry {
                link_target: target.into(),
                ..Entry::new(kind, path, 0o777)
            }
            .header()
            .unwrap()
        };
        [
            link(EntryType::Symlink, "b/layer.tar", "../a/layer.tar"),
            member("./a/layer.tar", b"layer").unwrap(),
            link(EntryType::Link, "c/layer.tar", "a/layer.tar"),
            link(EntryType::Symlink, "host", "/etc/passwd"),
            link(EntryType::Symlink, "loop", "loop"),
            member("../outside", b"other").unwrap(),
        ]
        .concat()
    }

    #[test]
    fn links_and_names_stay_within_the_archive() {
        let parent = tempfile::tempdir().unwrap();
        let directory = tempfile::tempdir_in(&parent).unwrap();
        let members = Members::spool(&archive()[..], directory.path()).unwrap();
        for path in ["a/layer.tar", "b/layer.tar", "/c/layer.tar"] {
            assert_eq!(members.document_at(path).unwrap().unwrap(), b"layer");
        }
        for path in ["host", "loop", "../../etc/passwd"] {
            assert_eq!(members.document_at(path), Ok(None));
        }
        assert_eq!(parent.path().read_dir().unwrap().count(), 1);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_damaged_archive_leaves_no_file_behind(place in 0..4096_usize, byte in any::<u8>(), length in 0..=4096_usize) {
            let (mut damaged, directory) = (archive(), tempfile::tempdir().unwrap());
            damaged[place] = byte;
            drop(Members::spool(&damaged[..length], directory.path()));
            prop_assert_eq!(directory.path().read_dir().unwrap().count(), 0);
        }
    }
}
