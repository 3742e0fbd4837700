//! The files of an archive, set aside because its index may come last. No name in the archive reaches the file system.

use std::collections::HashMap;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use bulkhead_tar::{EntryType, Reader, resolve, rooted};
use tempfile::TempPath;

use super::layout::MAX_DOCUMENT;
use crate::compression::decompress;
use crate::digest::Digest;
use crate::error::{Context, Error, Result};
use crate::images::LayerWriter;

const MAX_MEMBERS: usize = 50_000;
/// How much of a bad archive is read all the same. A client that is cut off while it sends shows no error of ours.
const COURTESY: u64 = 64 << 20;

/// Files are found by the digest of what they hold, so one that is damaged is not found at all.
#[derive(Default)]
pub struct Members {
    files: HashMap<Digest, (TempPath, u64)>,
    paths: HashMap<PathBuf, Digest>,
    links: HashMap<PathBuf, PathBuf>,
}

fn unreadable(error: io::Error) -> Error {
    Error::Invalid(format!("read the archive: {error}"))
}

impl Members {
    /// Blocks. The files go in `directory`, and are deleted with this.
    pub fn spool(mut source: impl Read, directory: &Path) -> Result<Self> {
        let spooled = decompress(&mut source)
            .map_err(unreadable)
            .and_then(|plain| Self::read(Reader::new(plain), directory));
        let _ = io::copy(&mut source.take(COURTESY), &mut io::sink());
        spooled
    }

    fn read(mut reader: Reader<impl Read>, directory: &Path) -> Result<Self> {
        let (mut members, mut buffer) = (Self::default(), vec![0; 64 << 10]);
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
                    let (file, digest, size) = writer.finish()?;
                    members.paths.insert(path, digest.clone());
                    members.files.insert(digest, (file, size));
                }
                // Docker before 25 saves a layer that recurs as a link.
                EntryType::Symlink => drop(members.links.insert(path, entry.link_target)),
                EntryType::Link => drop(
                    members
                        .links
                        .insert(path, Path::new("/").join(entry.link_target)),
                ),
                _ => {}
            }
        }
        Err(Error::Invalid(format!(
            "the archive has over {MAX_MEMBERS} members, so it is not one of images"
        )))
    }

    pub fn digest_at(&self, path: &str) -> Option<&Digest> {
        self.paths
            .get(&resolve(path.as_ref(), |link| self.links.get(link).cloned()).ok()?)
    }

    /// A file that is small enough to hold in memory.
    pub fn document(&self, digest: &Digest) -> Result<Option<Vec<u8>>> {
        match self.files.get(digest) {
            Some((_, size)) if *size > MAX_DOCUMENT as u64 => Err(Error::Invalid(format!(
                "the document {digest} is over the limit of {MAX_DOCUMENT} bytes"
            ))),
            found => found
                .map(|(file, _)| std::fs::read(file))
                .transpose()
                .context("read back the archive"),
        }
    }

    pub fn document_at(&self, path: &str) -> Result<Option<Vec<u8>>> {
        self.digest_at(path)
            .map_or(Ok(None), |digest| self.document(digest))
    }

    pub fn take(&mut self, digest: &Digest) -> Option<TempPath> {
        self.files.remove(digest).map(|(file, _)| file)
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
