//! A build's files. The host never unpacks them: their bytes go end to end into one nameless file, and an index in
//! memory stands for the tree.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::ops::Bound;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use bulkhead_dockerfile::MAX_SIZE;
use bulkhead_protocol::Failure;
use bulkhead_tar::{Entry, EntryType, Reader, clean};

use super::fetch::{Fetched, fetch};
use super::{ignore, in_background};
use crate::compression::decompress;
use crate::containers::Caller;
use crate::engine::Engine;
use crate::error::{Context, Error, Result};

/// No image could hold more.
pub const MAX_BYTES: u64 = bulkhead_vmm::disk::SIZE;
/// About two million files.
const MAX_INDEX_BYTES: usize = 512 << 20;
const DOCKERFILE: &str = "Dockerfile";
const IGNORE_FILE: &str = ".dockerignore";

#[derive(Clone)]
pub struct Item {
    /// Its path is left empty, as the index has that.
    pub entry: Entry,
    /// Of its content. Hard links have the same.
    pub offset: u64,
}

pub struct BuildContext {
    contents: File,
    /// Paths sort by component, so what a directory holds comes right after it. No path leads through a link.
    items: BTreeMap<PathBuf, Item>,
    /// The offsets of contents that have more than one name.
    linked: HashSet<u64>,
    index_bytes: usize,
}

/// One file's bytes.
pub struct Content<'a> {
    file: &'a File,
    offset: u64,
}

impl Read for Content<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read_at(buffer, self.offset)?;
        self.offset += count as u64;
        Ok(count)
    }
}

pub fn is_archive(content: impl Read) -> bool {
    // A header is at most a few blocks, and a file of zeros need not be read to its end.
    decompress(content)
        .is_ok_and(|plain| matches!(Reader::new(plain.take(2 << 20)).next_entry(), Ok(Some(_))))
}

fn directory() -> Item {
    Item {
        entry: Entry {
            modified: now(),
            ..Entry::new(EntryType::Directory, "", 0o755)
        },
        offset: 0,
    }
}

fn now() -> i64 {
    jiff::Timestamp::try_from(SystemTime::now())
        .unwrap_or_default()
        .as_second()
}

impl BuildContext {
    fn new(contents: File) -> Self {
        Self {
            contents,
            items: [(PathBuf::new(), directory())].into(),
            linked: HashSet::new(),
            index_bytes: 0,
        }
    }

    fn of_file(contents: File, name: &str, entry: Entry) -> Self {
        let mut context = Self::new(contents);
        context.items.insert(
            Path::new(name)
                .file_name()
                .unwrap_or("file".as_ref())
                .into(),
            Item { entry, offset: 0 },
        );
        context
    }

    pub(super) fn of_text(partial: &Path, name: &str, text: &str) -> Result<Self> {
        let file = tempfile::tempfile_in(partial)
            .and_then(|mut file| file.write_all(text.as_bytes()).map(|()| file));
        let entry = Entry {
            size: text.len() as u64,
            modified: now(),
            ..Entry::new(EntryType::Regular, "", 0o644)
        };
        Ok(Self::of_file(file.context("store a heredoc")?, name, entry))
    }

    pub(super) fn of_download(
        Fetched {
            file,
            name,
            size,
            modified,
            ..
        }: Fetched,
    ) -> Self {
        Self::of_file(
            file,
            &name.unwrap_or_default(),
            Entry {
                size,
                modified,
                ..Entry::new(EntryType::Regular, "", 0o600)
            },
        )
    }

    /// From a tar, which may be compressed.
    pub async fn receive(engine: &Engine, source: impl Read + Send + 'static) -> Result<Self> {
        let partial = engine.store.partial()?;
        in_background(move || Self::read(&partial, source)).await
    }

    /// From a URL, which has either a tar or a Dockerfile alone.
    pub async fn download(engine: &Engine, caller: &Caller, url: &str) -> Result<Self> {
        let fetched = fetch(engine, &engine.containers.policy_for(caller)?, url)
            .await
            .map_err(|error| error.prefixed("error downloading remote context"))?;
        if tokio::task::block_in_place(|| {
            is_archive(Content {
                file: &fetched.file,
                offset: 0,
            })
        }) {
            return Self::receive(engine, fetched.file).await;
        }
        Ok(Self::of_download(Fetched {
            name: Some(DOCKERFILE.to_owned()),
            ..fetched
        }))
    }

    fn read(partial: &Path, source: impl Read) -> Result<Self> {
        let mut context = Self::new(
            tempfile::tempfile_in(partial).context("create a file for the build's context")?,
        );
        context
            .add_all(source)
            .map_err(|error| match error.downcast::<Failure>() {
                Ok(of_guest) => of_guest.into(),
                Err(error) => Error::Invalid(format!("read the build's context: {error}")),
            })?;
        Ok(context)
    }

    fn add_all(&mut self, source: impl Read) -> io::Result<()> {
        let mut reader = Reader::new(io::BufReader::with_capacity(64 << 10, decompress(source)?));
        let (mut contents, mut offset) = (
            BufWriter::with_capacity(64 << 10, self.contents.try_clone()?),
            0_u64,
        );
        while let Some(mut entry) = reader.next_entry()? {
            let end = offset
                .checked_add(entry.size)
                .filter(|end| *end <= MAX_BYTES);
            let end = end.ok_or_else(|| {
                io::Error::other(format!("its files are over the limit of {MAX_BYTES} bytes"))
            })?;
            reader.write_content(&entry, &mut contents)?;
            // A byte apart, so that an offset names one content even if that is empty.
            contents.write_all(&[0])?;
            entry
                .xattrs
                .retain(|(name, _)| name == b"security.capability");
            self.add(&std::mem::take(&mut entry.path), Item { entry, offset })?;
            offset = end + 1;
        }
        contents.flush()
    }

    fn add(&mut self, named: &Path, mut item: Item) -> io::Result<()> {
        let Some(path) = self.place_of(named)? else {
            return Ok(());
        };
        if item.entry.kind == EntryType::Link {
            let target = self
                .place_of(&item.entry.link_target)?
                .and_then(|target| self.items.get(&target));
            let target = target.filter(|target| target.entry.kind != EntryType::Directory);
            item = target
                .ok_or_else(|| {
                    io::Error::other(format!("the hard link {named:?} leads to no file"))
                })?
                .clone();
            self.linked.insert(item.offset);
        }
        let missing: Vec<_> = path
            .ancestors()
            .skip(1)
            .take_while(|parent| !self.is_directory(parent))
            .collect();
        for parent in missing {
            if self.insert(parent, directory())?.is_some() {
                return Err(io::Error::other(format!(
                    "{named:?} is within {parent:?}, which is not a directory"
                )));
            }
        }
        if item.entry.kind != EntryType::Directory && self.is_directory(&path) {
            self.remove(&path);
        }
        self.insert(&path, item).map(drop)
    }

    /// Where an entry of this name goes: links are followed in all but its last component. `None` is the root.
    fn place_of(&self, named: &Path) -> io::Result<Option<PathBuf>> {
        let path = clean(named)?;
        match (path.parent(), path.file_name()) {
            (Some(parent), _) if self.is_directory(parent) => Ok(Some(path)),
            (Some(parent), Some(name)) => Ok(Some(self.resolve(parent)?.join(name))),
            _ => Ok(None),
        }
    }

    fn insert(&mut self, path: &Path, item: Item) -> io::Result<Option<Item>> {
        let (
            Entry {
                link_target,
                xattrs,
                ..
            },
            fixed,
        ) = (&item.entry, size_of::<(PathBuf, Item)>());
        let lengths = [path, link_target].map(|path| path.as_os_str().len());
        self.index_bytes += fixed
            + lengths[0]
            + lengths[1]
            + xattrs
                .iter()
                .map(|(name, value)| name.len() + value.len())
                .sum::<usize>();
        // Links can make a path longer than it was written.
        bulkhead_tar::check_length(path)?;
        if self.index_bytes > MAX_INDEX_BYTES {
            return Err(io::Error::other(format!(
                "the list of its files is over the limit of {MAX_INDEX_BYTES} bytes"
            )));
        }
        Ok(self.items.insert(path.to_owned(), item))
    }

    fn remove(&mut self, path: &Path) {
        let doomed: Vec<_> = self.tree(path).map(|(path, _)| path.clone()).collect();
        doomed.iter().for_each(|path| drop(self.items.remove(path)));
    }

    fn is_directory(&self, path: &Path) -> bool {
        self.items
            .get(path)
            .is_some_and(|item| item.entry.kind == EntryType::Directory)
    }

    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        let link = |path: &Path| {
            self.items
                .get(path)
                .filter(|item| item.entry.kind == EntryType::Symlink)
        };
        bulkhead_tar::resolve(path, |path| {
            link(path).map(|item| item.entry.link_target.clone())
        })
    }

    /// Follows links, which cannot lead out of the context.
    pub(super) fn find(&self, path: &Path) -> Option<(&PathBuf, &Item)> {
        self.items.get_key_value(&self.resolve(path).ok()?)
    }

    /// `root` and all that is within it, each directory before what it holds.
    pub(super) fn tree<'a>(
        &'a self,
        root: &'a Path,
    ) -> impl Iterator<Item = (&'a PathBuf, &'a Item)> {
        let from_root = self
            .items
            .range::<Path, _>((Bound::Included(root), Bound::Unbounded));
        from_root.take_while(move |(path, _)| path.starts_with(root))
    }

    pub(super) fn names_in(&self, directory: &Path) -> Vec<OsString> {
        let Some((directory, _)) = self.find(directory) else {
            return Vec::new();
        };
        let children = self
            .tree(directory)
            .filter(|(path, _)| path.parent() == Some(directory));
        children
            .filter_map(|(path, _)| Some(path.file_name()?.to_owned()))
            .collect()
    }

    pub(super) fn is_linked(&self, item: &Item) -> bool {
        self.linked.contains(&item.offset)
    }

    pub(super) fn content(&self, item: &Item) -> impl Read {
        Content {
            file: &self.contents,
            offset: item.offset,
        }
        .take(item.entry.size)
    }

    fn text(&self, name: &str) -> Result<Option<String>> {
        let Some((_, item)) = self
            .find(name.as_ref())
            .filter(|(_, item)| item.entry.kind == EntryType::Regular)
        else {
            return Ok(None);
        };
        if item.entry.size > MAX_SIZE {
            return Err(Error::Invalid(format!(
                "{name} is over the limit of {MAX_SIZE} bytes"
            )));
        }
        let mut bytes = Vec::new();
        self.content(item)
            .read_to_end(&mut bytes)
            .context(format_args!("read {name}"))?;
        Ok(Some(String::from_utf8_lossy(&bytes).into_owned()))
    }

    /// Clients send the Dockerfile and `.dockerignore` even if those are ignored, and leave it to us to drop them.
    pub fn take_dockerfile(&mut self, name: Option<&str>) -> Result<String> {
        let mut name = name.unwrap_or(DOCKERFILE);
        if name == DOCKERFILE
            && self.find(name.as_ref()).is_none()
            && self.find("dockerfile".as_ref()).is_some()
        {
            name = "dockerfile";
        }
        let text = self
            .text(name)?
            .ok_or_else(|| Error::Invalid(format!("Cannot locate specified Dockerfile: {name}")))?;
        let rules = self.text(IGNORE_FILE)?.unwrap_or_default();
        for path in [name, IGNORE_FILE].map(|name| bulkhead_tar::rooted(name.as_ref())) {
            if ignore::excludes(&rules, &path) {
                self.remove(&path);
            }
        }
        Ok(text)
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// Each of `members` is `name=content`, `name->target`, `name=>target` for a hard link, or `name/`.
    pub fn context(members: &[&str]) -> Result<BuildContext> {
        let mut tar = Vec::new();
        for member in members {
            let (kind, (name, rest)) = [
                ("->", EntryType::Symlink),
                ("=>", EntryType::Link),
                ("=", EntryType::Regular),
            ]
            .into_iter()
            .find_map(|(sign, kind)| Some((kind, member.split_once(sign)?)))
            .unwrap_or((EntryType::Directory, (member, "")));
            let (content, target) = if kind == EntryType::Regular {
                (rest, "")
            } else {
                ("", rest)
            };
            let entry = Entry {
                size: content.len() as u64,
                link_target: target.into(),
                ..Entry::new(kind, name, 0o644)
            };
            tar.extend(
                [
                    &entry.header().unwrap(),
                    content.as_bytes(),
                    bulkhead_tar::padding(entry.size),
                ]
                .concat(),
            );
        }
        BuildContext::read(&std::env::temp_dir(), &tar[..])
    }

    #[test]
    fn links_stay_within_the_context() {
        let files = context(&[
            "etc/passwd=ours",
            "up->../../etc",
            "absolute->/etc/passwd",
            "twin=>up/passwd",
            "up/new=through",
        ])
        .unwrap();
        for name in ["up/passwd", "absolute", "twin"] {
            assert_eq!(files.text(name).unwrap().as_deref(), Some("ours"));
        }
        assert_eq!(files.text("etc/new").unwrap().as_deref(), Some("through"));
    }

    #[test]
    fn a_later_entry_replaces_an_earlier_one() {
        let files = context(&["a/b=old", "a=new"]).unwrap();
        assert_eq!(
            (
                files.text("a").unwrap().as_deref(),
                files.text("a/b").unwrap()
            ),
            (Some("new"), None)
        );
    }

    #[test]
    fn a_tree_that_cannot_be_is_refused() {
        for (members, cause) in [
            (&["../a=x"][..], "escapes"),
            (&["a=>b"], "no file"),
            (&["a=x", "a/b=y"], "not a directory"),
        ] {
            assert!(
                context(members)
                    .map(drop)
                    .unwrap_err()
                    .to_string()
                    .contains(cause),
                "{cause}"
            );
        }
    }

    #[test]
    fn an_ignored_dockerfile_is_read_and_then_dropped() {
        let mut files = context(&["dockerfile=FROM a", ".dockerignore=dockerfile"]).unwrap();
        assert_eq!(files.take_dockerfile(None).unwrap(), "FROM a");
        assert_eq!(files.names_in("".as_ref()), [".dockerignore"]);
    }
}
