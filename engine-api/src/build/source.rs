//! One thing that `COPY` or `ADD` takes, as the tar that the guest gets and the digest that the cache goes by.

use std::collections::hash_map::{self, HashMap};
use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bulkhead_protocol::SourceKind;
use bulkhead_tar::{Entry, EntryType, expand, has_wildcard, padding, rooted};

use super::context::{BuildContext, Item, is_archive};
use crate::compression::decompress;
use crate::digest::{Digest, Hasher};
use crate::error::{Context, Error, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Treatment {
    /// Root owns the files.
    Plain,
    UnpackArchives,
    KeepOwners,
}

pub struct Source {
    context: Arc<BuildContext>,
    /// With its links followed.
    path: PathBuf,
    /// The last component as it was named.
    name: OsString,
    item: Item,
    keeps_owners: bool,
    is_archive: bool,
}

/// The files of a step as its history names them: by names, modes and contents, but not by times.
pub fn describe(sources: &[Source]) -> Result<String> {
    let digest = |source: &Source| {
        let mut sink = io::BufWriter::with_capacity(64 << 10, Hasher::default());
        source
            .pack(false, &mut sink)
            .and_then(|()| sink.flush())
            .context("read the build's files")?;
        // An archive gives other files than the same bytes do if they are not unpacked.
        sink.get_mut().update(&[source.is_archive.into()]);
        let kind = if source.is_directory() { "dir" } else { "file" };
        Ok(format!("{kind}:{}", sink.into_parts().0.finish().id()))
    };
    Ok(
        match &sources.iter().map(digest).collect::<Result<Vec<_>>>()?[..] {
            [only] => only.clone(),
            several => format!("multi:{}", Digest::of(several.join(",").as_bytes()).id()),
        },
    )
}

impl Source {
    /// What `pattern` matches. It is an error for a plain name to match nothing, but not for a wildcard.
    pub fn select(
        context: &Arc<BuildContext>,
        pattern: &str,
        treatment: Treatment,
    ) -> Result<Vec<Self>> {
        let source = |named: PathBuf| {
            let (path, item) = context.find(&named).ok_or_else(|| {
                Error::Invalid(format!(
                    "file not found in build context or excluded by .dockerignore: stat {}: file does not exist",
                    named.display()
                ))
            })?;
            Ok(Self {
                context: context.clone(),
                path: path.clone(),
                name: named.file_name().unwrap_or_default().to_owned(),
                item: item.clone(),
                keeps_owners: treatment == Treatment::KeepOwners,
                is_archive: treatment == Treatment::UnpackArchives
                    && is_archive(context.content(item)),
            })
        };
        let path = rooted(pattern.as_ref());
        let paths = if has_wildcard(pattern) {
            expand(&path, |directory| context.names_in(directory))
        } else {
            vec![path]
        };
        paths.into_iter().map(source).collect()
    }

    /// The file of a context that has no other.
    pub fn only(context: BuildContext) -> Result<Self> {
        Self::select(&Arc::new(context), "*", Treatment::Plain)?
            .pop()
            .ok_or_else(|| Error::invalid("no source files were specified"))
    }

    fn is_directory(&self) -> bool {
        self.item.entry.kind == EntryType::Directory
    }

    pub fn kind(&self) -> SourceKind {
        if self.is_directory() || self.is_archive {
            SourceKind::Tree
        } else {
            SourceKind::File
        }
    }

    pub fn write_tar(&self, sink: &mut impl Write) -> io::Result<()> {
        if self.is_archive {
            return io::copy(&mut decompress(self.context.content(&self.item))?, sink).map(drop);
        }
        self.pack(true, sink)
    }

    fn pack(&self, with_times: bool, sink: &mut impl Write) -> io::Result<()> {
        let mut first_names = HashMap::<u64, &Path>::new();
        for (path, item) in self
            .context
            .tree(&self.path)
            .skip(self.is_directory().into())
        {
            let name = if self.is_directory() {
                path.strip_prefix(&self.path).unwrap_or(path)
            } else {
                self.name.as_ref()
            };
            let mut entry = Entry {
                path: name.to_owned(),
                owner: if self.keeps_owners {
                    item.entry.owner
                } else {
                    (0, 0)
                },
                modified: if with_times { item.entry.modified } else { 0 },
                ..item.entry.clone()
            };
            if entry.kind == EntryType::Regular && self.context.is_linked(item) {
                match first_names.entry(item.offset) {
                    hash_map::Entry::Occupied(first) => {
                        (entry.kind, entry.link_target, entry.size) =
                            (EntryType::Link, first.get().into(), 0)
                    }
                    hash_map::Entry::Vacant(first) => drop(first.insert(name)),
                }
            }
            sink.write_all(&entry.header()?)?;
            if entry.size > 0 {
                io::copy(&mut self.context.content(item), sink)?;
                sink.write_all(padding(entry.size))?;
            }
        }
        Ok(())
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
            Treatment::Plain,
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
        let digest = |members: &[&str]| describe(&select(members, "d")).unwrap();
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
