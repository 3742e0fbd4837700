//! The tars of layers, archives and build contexts, and the paths in them.

#![no_main]

use std::io;
use std::path::{Component, Path};

use bulkhead_tar::{Reader, clean, matches, resolve, rooted};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    read(input);
    read(&with_checksums(input));
});

/// The fuzzer would seldom get past a header by itself.
fn with_checksums(input: &[u8]) -> Vec<u8> {
    let mut tar = input.to_vec();
    for block in tar
        .as_chunks_mut::<512>()
        .0
        .iter_mut()
        .filter(|block| block[148] == 0)
    {
        block[148..156].fill(b' ');
        let sum: u32 = block.iter().copied().map(u32::from).sum();
        block[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
    }
    tar
}

fn read(tar: &[u8]) {
    let mut reader = Reader::new(tar);
    while let Ok(Some(entry)) = reader.next_entry() {
        let link = |path: &Path| (path == rooted(&entry.path)).then(|| entry.link_target.clone());
        for path in [clean(&entry.path), resolve(&entry.path, link)]
            .into_iter()
            .flatten()
        {
            assert!(
                path.components()
                    .all(|part| matches!(part, Component::Normal(_))),
                "{path:?} can escape"
            );
        }
        matches(
            &entry.link_target.to_string_lossy(),
            &entry.path.to_string_lossy(),
        );
        let _ = entry.header();
        if reader.write_content(&entry, &mut io::empty()).is_err() {
            break;
        }
    }
}
