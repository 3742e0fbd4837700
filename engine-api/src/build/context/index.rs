//! The tree of a build context, which exists only in memory: each file's path, its metadata, and where its bytes are.
//!
//! Paths are relative to the context's root, whose own path is empty. Symbolic links are resolved within the index, so
//! none can lead to a file of the host's.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::io;
use std::ops::Bound;
use std::path::{Path, PathBuf};

use bulkhead_tar::{Entry, EntryType, clean};

/// The most memory that an index may take, which is enough for about two million files.
const MAX_INDEX_BYTES: usize = 512 << 20;

/// One file, directory or link of a context.
#[derive(Clone)]
pub struct Node {
    /// The metadata from its tar header. The path in it is left empty, since the index has that.
    pub entry: Entry,
    /// Where its bytes start in the context's file. Two nodes have the same offset only if they are hard links.
    pub offset: u64,
}

impl Node {
    /// Returns a directory for which the tar has no entry.
    fn implied_directory() -> Self {
        let entry = Entry {
            modified: jiff::Timestamp::now().as_second(),
            ..Entry::new(EntryType::Directory, "", 0o755)
        };
        Self { entry, offset: 0 }
    }

    pub fn is_directory(&self) -> bool {
        self.entry.kind == EntryType::Directory
    }
}

/// The nodes of one context, by path.
pub struct Index {
    /// Paths sort by component, so what a directory holds comes right after it. No path here leads through a link.
    nodes: BTreeMap<PathBuf, Node>,
    /// The offsets of the files that have more than one name.
    hard_linked: HashSet<u64>,
    /// An estimate of the memory that `nodes` takes. It does not go down when a node is replaced.
    size_in_memory: usize,
}

impl Index {
    /// Returns an index that has only the root directory.
    pub fn new() -> Self {
        Self {
            nodes: [(PathBuf::new(), Node::implied_directory())].into(),
            hard_linked: HashSet::new(),
            size_in_memory: 0,
        }
    }

    /// Returns an index of one file at offset 0. Only the last component of `name` is used.
    pub fn with_one_file(name: &str, entry: Entry) -> Self {
        let name = Path::new(name).file_name().unwrap_or("file".as_ref());
        let mut index = Self::new();
        index.nodes.insert(name.into(), Node { entry, offset: 0 });
        index
    }

    /// Adds the tar entry called `name` as unpacking it would: missing parents are created, and it replaces whatever
    /// was at its path.
    pub fn add(&mut self, name: &Path, mut node: Node) -> io::Result<()> {
        let Some(path) = self.path_for(name)? else {
            return Ok(());
        };
        if node.entry.kind == EntryType::Link {
            let Some(target) = self.hard_link_target(&node.entry.link_target)? else {
                return Err(io::Error::other(format!(
                    "the hard link {name:?} leads to no file"
                )));
            };
            node = target.clone();
            self.hard_linked.insert(node.offset);
        }
        for parent in path.ancestors().skip(1) {
            if self.is_directory(parent) {
                break;
            }
            if self.insert(parent, Node::implied_directory())?.is_some() {
                return Err(io::Error::other(format!(
                    "{name:?} is within {parent:?}, which is not a directory"
                )));
            }
        }
        if !node.is_directory() && self.is_directory(&path) {
            self.remove(&path);
        }
        self.insert(&path, node)?;
        Ok(())
    }

    /// Returns where the tar entry called `name` goes, with links followed in all but its last component. Returns
    /// `None` for the root.
    fn path_for(&self, name: &Path) -> io::Result<Option<PathBuf>> {
        let path = clean(name)?;
        match (path.parent(), path.file_name()) {
            (Some(parent), _) if self.is_directory(parent) => Ok(Some(path)),
            (Some(parent), Some(last)) => Ok(Some(self.resolve(parent)?.join(last))),
            _ => Ok(None),
        }
    }

    fn hard_link_target(&self, name: &Path) -> io::Result<Option<&Node>> {
        let node = self.path_for(name)?.and_then(|path| self.nodes.get(&path));
        Ok(node.filter(|node| !node.is_directory()))
    }

    /// Inserts a node if the limits allow, and returns the one that it replaces.
    fn insert(&mut self, path: &Path, node: Node) -> io::Result<Option<Node>> {
        // Following links can make a path longer than the tar had it.
        bulkhead_tar::check_length(path)?;
        let xattrs = node.entry.xattrs.iter();
        let xattr_bytes: usize = xattrs.map(|(name, value)| name.len() + value.len()).sum();
        self.size_in_memory += size_of::<(PathBuf, Node)>()
            + path.as_os_str().len()
            + node.entry.link_target.as_os_str().len()
            + xattr_bytes;
        if self.size_in_memory > MAX_INDEX_BYTES {
            return Err(io::Error::other(format!(
                "the list of its files is over the limit of {MAX_INDEX_BYTES} bytes"
            )));
        }
        Ok(self.nodes.insert(path.to_owned(), node))
    }

    /// Removes `path` and all that is within it.
    pub fn remove(&mut self, path: &Path) {
        let paths: Vec<_> = self.walk(path).map(|(path, _)| path.clone()).collect();
        for path in paths {
            self.nodes.remove(&path);
        }
    }

    fn is_directory(&self, path: &Path) -> bool {
        self.nodes.get(path).is_some_and(Node::is_directory)
    }

    /// Follows the symbolic links in `path`, whether or not anything is where they lead.
    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        bulkhead_tar::resolve(path, |path| {
            let entry = &self.nodes.get(path)?.entry;
            (entry.kind == EntryType::Symlink).then(|| entry.link_target.clone())
        })
    }

    /// Follows the symbolic links in `path`, and returns the node that it leads to, with that node's own path.
    pub fn find(&self, path: &Path) -> Option<(&PathBuf, &Node)> {
        self.nodes.get_key_value(&self.resolve(path).ok()?)
    }

    /// Returns `root` and all that is within it, each directory before what it holds. No link is followed.
    pub fn walk<'a>(&'a self, root: &'a Path) -> impl Iterator<Item = (&'a PathBuf, &'a Node)> {
        self.nodes
            .range::<Path, _>((Bound::Included(root), Bound::Unbounded))
            .take_while(move |(path, _)| path.starts_with(root))
    }

    /// Returns the names in a directory, and none for anything else.
    pub fn names_in(&self, directory: &Path) -> Vec<OsString> {
        let Some((directory, _)) = self.find(directory) else {
            return Vec::new();
        };
        self.walk(directory)
            .filter(|(path, _)| path.parent() == Some(directory))
            .filter_map(|(path, _)| Some(path.file_name()?.to_owned()))
            .collect()
    }

    /// Whether the node's file has more than one name.
    pub fn is_hard_linked(&self, node: &Node) -> bool {
        self.hard_linked.contains(&node.offset)
    }
}
