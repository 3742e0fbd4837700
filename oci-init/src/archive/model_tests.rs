//! Random stacks of layers, applied to a directory and to a model that follows the OCI specification word for word: a
//! layer's whiteouts act on what lies below it, and then its entries are added.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bulkhead_tar::{Entry, EntryType, padding};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::tests::own_identity;
use super::{Mode, unpack};

/// A file in the model.
#[derive(Clone, Debug, PartialEq)]
enum Node {
    /// A directory with its mode, unless no entry has given it one.
    Directory(Option<u32>),
    /// A file's content and its mode. Each file has its own number for content, so two names with one number are hard
    /// links.
    File(u64, u32),
    Symlink(PathBuf),
}

type Tree = BTreeMap<PathBuf, Node>;

/// What a layer does at a path.
#[derive(Clone, Debug)]
enum Action {
    Add(Node),
    /// Adds a hard link to the layer's latest file.
    HardLink,
    Whiteout,
    Opaque,
}

/// One randomly chosen change in a layer.
#[derive(Clone, Debug)]
struct Step {
    path: PathBuf,
    action: Action,
    /// Whether the tar has entries for the path's parents even where it need not.
    names_parents: bool,
}

/// A well-formed layer, as a tar and as the model takes it.
#[derive(Default)]
struct Layer {
    tar: Vec<u8>,
    added: Tree,
    whiteouts: Vec<PathBuf>,
    opaque: Vec<PathBuf>,
    latest_file: Option<PathBuf>,
}

impl Layer {
    fn write(&mut self, entry: Entry, content: &str) {
        let entry = Entry {
            owner: own_identity(),
            size: content.len() as u64,
            ..entry
        };
        self.tar.extend(
            [
                &entry.header().unwrap(),
                content.as_bytes(),
                padding(entry.size),
            ]
            .concat(),
        );
    }

    fn add(&mut self, path: &Path, node: Node) {
        match &node {
            Node::Directory(None) => {}
            Node::Directory(Some(mode)) => {
                self.write(Entry::new(EntryType::Directory, path, *mode), "")
            }
            Node::File(number, mode) => {
                self.write(
                    Entry::new(EntryType::Regular, path, *mode),
                    &number.to_string(),
                );
                self.latest_file = Some(path.to_owned());
            }
            Node::Symlink(target) => {
                self.write(
                    Entry {
                        link_target: target.clone(),
                        ..Entry::new(EntryType::Symlink, path, 0o777)
                    },
                    "",
                );
            }
        }
        self.added.insert(path.to_owned(), node);
    }

    /// Adds a step to the layer, unless it contradicts an earlier one. A parent needs an entry only if it replaces
    /// something in `lower`.
    fn perform(
        &mut self,
        lower: &Tree,
        Step {
            path,
            action,
            names_parents,
        }: &Step,
    ) {
        if matches!(action, Action::HardLink) && self.latest_file.is_none() {
            return;
        }
        let parents: Vec<_> = path
            .ancestors()
            .skip(1)
            .filter(|parent| parent.file_name().is_some())
            .collect();
        for parent in parents.into_iter().rev() {
            let replaces = lower
                .get(parent)
                .is_some_and(|node| !matches!(node, Node::Directory(_)));
            match self.added.get(parent) {
                Some(Node::Directory(_)) => {}
                Some(_) => return,
                None => self.add(
                    parent,
                    Node::Directory((*names_parents || replaces).then_some(0o711)),
                ),
            }
        }
        let marker = |name: &str| {
            Entry::new(
                EntryType::Regular,
                path.with_file_name(format!(".wh.{name}")),
                0o600,
            )
        };
        match action {
            Action::Whiteout => {
                self.write(marker(path.file_name().unwrap().to_str().unwrap()), "");
                self.whiteouts.push(path.clone());
            }
            Action::Opaque => {
                self.write(marker(".wh..opq"), "");
                self.opaque.push(path.parent().unwrap().to_owned());
            }
            _ if self.added.contains_key(path) => {}
            Action::Add(node) => self.add(path, node.clone()),
            Action::HardLink => {
                let link_target = self.latest_file.clone().unwrap();
                let Node::File(number, mode) = self.added[&link_target] else {
                    unreachable!()
                };
                self.write(
                    Entry {
                        link_target,
                        ..Entry::new(EntryType::Link, path, mode)
                    },
                    "",
                );
                self.added.insert(path.clone(), Node::File(number, mode));
            }
        }
    }

    /// Applies the layer to the model.
    fn apply_to(self, tree: &mut Tree) {
        tree.retain(|path, _| !self.whiteouts.iter().any(|gone| path.starts_with(gone)));
        tree.retain(|path, _| {
            !self
                .opaque
                .iter()
                .any(|directory| path != directory && path.starts_with(directory))
        });
        for (path, node) in self.added {
            match (tree.get(&path), &node) {
                (Some(Node::Directory(_)), Node::Directory(None)) => continue,
                (Some(Node::Directory(_)), Node::Directory(_)) => {}
                _ => tree.retain(|other, _| !other.starts_with(&path)),
            }
            tree.insert(path, node);
        }
    }
}

/// Reads a real directory as the model would hold it. `inodes` collects the inode of each file's number, to check that
/// hard links are not copies.
fn read_tree(root: &Path, directory: &Path, model: &Tree, inodes: &mut HashMap<u64, u64>) -> Tree {
    let mut tree = Tree::new();
    for child in fs::read_dir(root.join(directory))
        .unwrap()
        .map(Result::unwrap)
    {
        let path = directory.join(child.file_name());
        let metadata = child.metadata().unwrap();
        let mode = metadata.mode() & 0o7777;
        let node = if metadata.is_dir() {
            tree.extend(read_tree(root, &path, model, inodes));
            Node::Directory(Some(mode).filter(|_| model.get(&path) != Some(&Node::Directory(None))))
        } else if metadata.is_symlink() {
            Node::Symlink(fs::read_link(child.path()).unwrap())
        } else {
            let number = fs::read_to_string(child.path()).unwrap().parse().unwrap();
            assert_eq!(
                *inodes.entry(number).or_insert(metadata.ino()),
                metadata.ino(),
                "{path:?} is a copy"
            );
            Node::File(number, mode)
        };
        tree.insert(path, node);
    }
    tree
}

/// Generates a step. There are few names, so that layers collide. Nothing confines this thread, so symbolic links lead
/// only to their neighbours.
fn step() -> impl Strategy<Value = Step> {
    let mode = || (0..0o100_u32).prop_map(|others| 0o700 | others);
    let action = prop_oneof![
        4 => (any::<u64>(), mode()).prop_map(|(number, mode)| Action::Add(Node::File(number, mode))),
        2 => mode().prop_map(|mode| Action::Add(Node::Directory(Some(mode)))),
        2 => "[abc]".prop_map(|target| Action::Add(Node::Symlink(target.into()))),
        1 => Just(Action::HardLink),
        2 => Just(Action::Whiteout),
        1 => Just(Action::Opaque),
    ];
    (
        "([abc]/){0,3}[abc]".prop_map(PathBuf::from),
        action,
        any::<bool>(),
    )
        .prop_map(|(path, action, names_parents)| Step {
            path,
            action,
            names_parents,
        })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn layers_give_the_tree_that_the_model_gives(layers in vec(vec(step(), 0..10), 1..5)) {
        let root = tempfile::tempdir()?;
        let mut model = Tree::new();
        for steps in &layers {
            let mut layer = Layer::default();
            for step in steps {
                layer.perform(&model, step);
            }
            unpack(&layer.tar[..], root.path(), Mode::Layer)?;
            layer.apply_to(&mut model);
            prop_assert_eq!(&read_tree(root.path(), "".as_ref(), &model, &mut HashMap::new()), &model);
        }
    }
}
