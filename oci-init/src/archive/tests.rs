//! Tests of packing and unpacking, on temporary directories.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use bulkhead_tar::{Entry, EntryType};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::tempdir;

use super::{Mode, pack, unpack};

/// Returns the test's own user and group id, the only owner that it may give to files.
pub fn own_identity() -> (u32, u32) {
    (
        rustix::process::getuid().as_raw(),
        rustix::process::getgid().as_raw(),
    )
}

/// A tar with no end blocks, of files that hold their own names. A trailing slash makes a directory.
fn tar(names: &[&str]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for name in names {
        let (kind, content) = if name.ends_with('/') {
            (EntryType::Directory, "")
        } else {
            (EntryType::Regular, *name)
        };
        let entry = Entry {
            owner: own_identity(),
            size: content.len() as u64,
            ..Entry::new(kind, name, 0o755)
        };
        bytes.extend(entry.header().unwrap());
        bytes.extend(content.as_bytes());
        bytes.resize(bytes.len().next_multiple_of(512), 0);
    }
    bytes
}

/// Returns the content of each file under `root`, by its relative path.
fn files(root: &Path) -> BTreeMap<String, String> {
    let mut found = BTreeMap::new();
    for entry in fs::read_dir(root).unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        if entry.path().is_dir() {
            found.extend(
                files(&entry.path())
                    .into_iter()
                    .map(|(path, text)| (format!("{name}/{path}"), text)),
            );
        } else {
            found.insert(name, fs::read_to_string(entry.path()).unwrap());
        }
    }
    found
}

/// Unpacks these layers in turn, and returns the paths of the files that are left.
fn apply(layers: &[&[&str]]) -> Vec<String> {
    let root = tempdir().unwrap();
    for layer in layers {
        unpack(&tar(layer)[..], root.path(), Mode::Layer).unwrap();
    }
    files(root.path()).into_keys().collect()
}

#[test]
fn a_whiteout_deletes_a_lower_tree() {
    assert_eq!(apply(&[&["a/b/c", "d"], &[".wh.a", ".wh.absent"]]), ["d"]);
}

#[test]
fn an_opaque_marker_spares_its_own_layer_wherever_it_comes() {
    let lower: &[&str] = &["a/old", "a/sub/old"];
    assert_eq!(
        apply(&[lower, &["a/sub/new", "a/.wh..wh..opq", "a/late"]]),
        ["a/late", "a/sub/new"]
    );
}

#[test]
fn files_and_directories_replace_each_other() {
    assert_eq!(apply(&[&["a/x", "b"], &["a", "b/", "b/y"]]), ["a", "b/y"]);
}

#[test]
fn a_path_that_leaves_the_root_is_refused() {
    for name in ["../x", "a/../../x", "a/.wh..."] {
        let root = tempdir().unwrap();
        let failure = unpack(&tar(&[name])[..], root.path(), Mode::Layer).unwrap_err();
        assert!(failure.message.contains(name), "{failure}");
    }
}

#[test]
fn a_truncated_file_is_an_error() {
    let failure = unpack(
        &tar(&["file"])[..514],
        tempdir().unwrap().path(),
        Mode::Layer,
    )
    .unwrap_err();
    assert!(failure.message.contains("unexpected EOF"), "{failure}");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_packed_tree_unpacks_the_same(names in vec("(d[ab]{1,90}/){0,3}f[ab ]{1,120}", 0..8)) {
        let (first, second) = (tempdir().unwrap(), tempdir().unwrap());
        let names: Vec<&str> = names.iter().map(String::as_str).collect();
        unpack(&tar(&names)[..], first.path(), Mode::Layer).unwrap();
        let mut packed = Vec::new();
        pack(first.path(), "".as_ref(), &mut packed).unwrap();
        unpack(&packed[..], second.path(), Mode::Layer).unwrap();
        let expected: BTreeMap<_, _> = names.iter().map(|name| (name.to_string(), name.to_string())).collect();
        prop_assert_eq!(files(second.path()), expected);
    }

    #[test]
    fn a_damaged_header_is_an_error(position in 0..148_usize, flip in 1..=255_u8) {
        let mut bytes = tar(&["file"]);
        bytes[position] ^= flip;
        prop_assert!(unpack(&bytes[..], tempdir().unwrap().path(), Mode::Layer).is_err());
    }
}
