//! The sources of a `COPY` or `ADD`: which files of a context each one is, the tar in which a guest gets them, and
//! the digest by which the cache knows them.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bulkhead_protocol::SourceKind;
use bulkhead_tar::{Entry, EntryType, expand, has_wildcard, padding, rooted};

use super::context::{BUFFER_BYTES, BuildContext, Node, is_archive};
use super::selection::Selection;
use crate::compression::decompress;
use crate::digest::{Digest, Hasher};
use crate::error::{Context, Error, Result};

/// How a step treats the files that it copies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CopyMode {
    /// The files are copied as root's. `COPY` does this.
    Plain,
    /// The same, but a source that is a tar is unpacked. `ADD` does this.
    UnpackArchives,
    /// The files keep their owners. `COPY --from` does this.
    KeepOwners,
}

/// One file or directory that a step copies.
pub struct Source {
    context: Arc<BuildContext>,
    /// Its path in the context, with links followed.
    path: PathBuf,
    /// The last component of its path as the step named it. A file gets this name in the image.
    name: OsString,
    node: Node,
    keeps_owners: bool,
    /// Whether it is a tar that is to be unpacked.
    is_archive: bool,
    /// Which of a directory's entries are copied.
    selection: Selection,
    /// The time of modification that every entry gets in place of its own.
    modified: Option<i64>,
}

/// Returns the text that stands for a step's sources in the image's history, such as `file:` and a hash. It depends on
/// the files' names, modes and contents, but not on their times. It is part of a stored cache key, so the way in which
/// it is computed must not change. This reads every file, and blocks.
pub fn content_summary(sources: &[Source]) -> Result<String> {
    let mut summaries = Vec::new();
    for source in sources {
        let kind = if source.node.is_directory() {
            "dir"
        } else {
            "file"
        };
        let digest = source.digest().context("read the build's files")?;
        summaries.push(format!("{kind}:{}", digest.id()));
    }
    Ok(match &summaries[..] {
        [only] => only.clone(),
        several => format!("multi:{}", Digest::of(several.join(",").as_bytes()).id()),
    })
}

impl Source {
    /// Returns what `pattern` matches. It is an error for a plain name to match nothing, but not for a wildcard.
    pub fn select(context: &Arc<BuildContext>, pattern: &str, mode: CopyMode) -> Result<Vec<Self>> {
        // Matching may walk a large index, and `ADD` reads the start of each file.
        tokio::task::block_in_place(|| {
            let path = rooted(pattern.as_ref());
            let paths = if has_wildcard(pattern) {
                expand(&path, |directory| context.index.names_in(directory))
            } else {
                vec![path]
            };
            let sources = paths.iter().map(|path| Self::at(context, path, mode));
            sources.collect()
        })
    }

    /// Returns the file of a context that has no other, which is that of a heredoc or a download.
    pub fn single_file(context: BuildContext, mode: CopyMode) -> Result<Self> {
        Self::select(&Arc::new(context), "*", mode)?
            .pop()
            .ok_or_else(|| Error::invalid("no source files were specified"))
    }

    /// Returns what is at `path`, in which nothing is a wildcard.
    pub fn at(context: &Arc<BuildContext>, path: &Path, mode: CopyMode) -> Result<Self> {
        let Some((resolved, node)) = context.index.find(path) else {
            return Err(Error::NotFound(format!(
                "{:?}: not found",
                Path::new("/").join(path)
            )));
        };
        Ok(Self {
            context: context.clone(),
            path: resolved.clone(),
            name: path.file_name().unwrap_or_default().to_owned(),
            node: node.clone(),
            keeps_owners: mode == CopyMode::KeepOwners,
            is_archive: mode == CopyMode::UnpackArchives && is_archive(context.content(node)),
            selection: Selection::default(),
            modified: None,
        })
    }

    /// Leaves out what `selection` does not have. A file is matched by its name, and gives `None` if it is left out.
    pub fn narrowed(self, selection: Selection) -> Option<Self> {
        let is_selected = self.node.is_directory() || selection.has(self.name.as_ref());
        is_selected.then_some(Self { selection, ..self })
    }

    /// Gives every entry this time of modification, in seconds since the epoch, if there is one.
    pub fn dated(self, modified: Option<i64>) -> Self {
        Self { modified, ..self }
    }

    pub fn is_directory(&self) -> bool {
        self.node.is_directory()
    }

    /// Says what the tar of [`Source::write_tar`] holds.
    pub fn kind(&self) -> SourceKind {
        if self.node.is_directory() || self.is_archive {
            SourceKind::Tree
        } else {
            SourceKind::File
        }
    }

    /// Writes the tar that the guest is to unpack. This blocks.
    pub fn write_tar(&self, sink: &mut impl Write) -> io::Result<()> {
        if self.is_archive {
            io::copy(&mut decompress(self.context.content(&self.node))?, sink)?;
            return Ok(());
        }
        self.pack(self.entries(), sink)
    }

    fn digest(&self) -> io::Result<Digest> {
        let timeless = || {
            self.entries().map(|(entry, node)| {
                (
                    Entry {
                        modified: 0,
                        ..entry
                    },
                    node,
                )
            })
        };
        let mut listing = Hasher::default();
        listing.update(&[self.is_archive.into()]);
        for (entry, node) in timeless() {
            // This is several times quicker than encoding the header. No path holds a NUL.
            let Entry {
                kind,
                path,
                link_target,
                mode,
                owner,
                device,
                xattrs,
                size,
                modified: _,
            } = entry;
            for path in [path, link_target] {
                listing.update(path.as_os_str().as_encoded_bytes());
                listing.update(&[0]);
            }
            let offset = node.offset;
            listing.update(
                format!("{:?}", (kind, mode, owner, device, xattrs, size, offset)).as_bytes(),
            );
        }
        self.context.remembered_digest(listing.finish(), || {
            let mut sink = BufWriter::with_capacity(BUFFER_BYTES, Hasher::default());
            self.pack(timeless(), &mut sink)?;
            let mut hasher = sink.into_inner().map_err(io::IntoInnerError::into_error)?;
            // The same bytes give other files if they are unpacked than if they are not.
            hasher.update(&[self.is_archive.into()]);
            Ok(hasher.finish())
        })
    }

    /// Writes `entries`, each with the bytes of one of its nodes. This blocks.
    pub fn pack<'a>(
        &self,
        entries: impl Iterator<Item = (Entry, &'a Node)>,
        sink: &mut impl Write,
    ) -> io::Result<()> {
        for (entry, node) in entries {
            sink.write_all(&entry.header()?)?;
            if entry.size > 0 {
                io::copy(&mut self.content(node), sink)?;
                sink.write_all(padding(entry.size))?;
            }
        }
        Ok(())
    }

    /// Returns a reader of the bytes of one of its [`entries`](Self::entries). Reading it blocks.
    pub fn content(&self, node: &Node) -> impl io::Read {
        self.context.content(node)
    }

    /// Returns the name and node of the file, or of each selected entry of the directory and the directories above it.
    fn selected(&self) -> Vec<(&Path, &Node)> {
        if !self.node.is_directory() {
            return vec![(self.name.as_ref(), &self.node)];
        }
        let mut selected = Vec::new();
        // The directories above the current entry that are not selected, unless something within them is.
        let mut parents: Vec<(&Path, &Node)> = Vec::new();
        for (path, node) in self.context.index.walk(&self.path).skip(1) {
            let name = path.strip_prefix(&self.path).unwrap_or(path);
            parents.retain(|(parent, _)| name.starts_with(parent));
            if self.selection.has(name) {
                selected.append(&mut parents);
                selected.push((name, node));
            } else if node.is_directory() {
                parents.push((name, node));
            }
        }
        selected
    }

    /// Returns the entries of its tar, depth first and with names in byte order.
    pub fn entries(&self) -> impl Iterator<Item = (Entry, &Node)> {
        let index = &self.context.index;
        // The first name in this tar of each file that has several, by the file's offset.
        let mut first_names = HashMap::<u64, &Path>::new();
        self.selected().into_iter().map(move |(name, node)| {
            let mut entry = Entry {
                path: name.to_owned(),
                modified: self.modified.unwrap_or(node.entry.modified),
                ..node.entry.clone()
            };
            if !self.keeps_owners {
                entry.owner = (0, 0);
            }
            if entry.kind == EntryType::Regular && index.is_hard_linked(node) {
                let first_name = *first_names.entry(node.offset).or_insert(name);
                if first_name != name {
                    entry.kind = EntryType::Link;
                    entry.link_target = first_name.to_owned();
                    entry.size = 0;
                }
            }
            (entry, node)
        })
    }
}

#[cfg(test)]
mod tests {
    use bulkhead_tar::Reader;

    use super::super::context::tests::context;
    use super::*;

    fn select(members: &[&str], pattern: &str) -> Vec<Source> {
        Source::select(
            &Arc::new(context(members).unwrap()),
            pattern,
            CopyMode::Plain,
        )
        .unwrap()
    }

    fn listing(source: &Source) -> Vec<String> {
        let mut tar = Vec::new();
        source.write_tar(&mut tar).unwrap();
        let mut reader = Reader::new(&tar[..]);
        let show = |entry: Entry| {
            format!("{} {}", entry.path.display(), entry.link_target.display())
                .trim()
                .to_owned()
        };
        std::iter::from_fn(|| reader.next_entry().unwrap())
            .map(show)
            .collect()
    }

    #[test]
    fn a_named_link_is_followed_and_one_in_a_directory_is_kept() {
        let members = [
            "d/file=x",
            "d/link->file",
            "d/sub/twin=>d/file",
            "d.txt=y",
            "alias->d",
        ];
        assert_eq!(
            listing(&select(&members, "alias")[0]),
            ["file", "link file", "sub/", "sub/twin file"]
        );
        let files: Vec<_> = select(&members, "./d/*i*")
            .iter()
            .flat_map(listing)
            .collect();
        assert_eq!(files, ["file", "link"]);
    }

    #[test]
    fn the_digest_follows_only_what_is_copied() {
        let digest = |members: &[&str]| content_summary(&select(members, "d")).unwrap();
        assert_eq!(
            digest(&["d/a=1", "d/b=2"]),
            digest(&["other=3", "d/b=2", "d/a=1"])
        );
        for changed in [
            &["d/a=1", "d/b=3"][..],
            &["d/a=1", "d/c=2"],
            &["d/a=1"],
            &["d/a=1", "d/b->2"],
        ] {
            assert_ne!(digest(&["d/a=1", "d/b=2"]), digest(changed));
        }
    }
}
