//! Fuzzes the tar reader that layers, archives and build contexts go through, and checks that no entry's path can lead
//! out of the directory that it is unpacked in.

#![no_main]

use std::io;
use std::ops::Range;
use std::path::{Component, Path};

use bulkhead_tar::{Reader, clean, matches, resolve, rooted};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    read(input);
    read(&with_checksums(input));
});

/// The `chksum` field of a tar header.
const CHECKSUM: Range<usize> = 148..156;
const BLOCK_SIZE: usize = 512;

/// Fills in the checksum of each block where that field starts with a NUL. The fuzzer would seldom get past a header
/// without this help.
fn with_checksums(input: &[u8]) -> Vec<u8> {
    let mut tar = input.to_vec();
    for block in tar.as_chunks_mut::<BLOCK_SIZE>().0 {
        if block[CHECKSUM.start] == 0 {
            // The sum counts its own field as spaces.
            block[CHECKSUM].fill(b' ');
            let sum: u32 = block.iter().copied().map(u32::from).sum();
            block[CHECKSUM].copy_from_slice(format!("{sum:06o}\0 ").as_bytes());
        }
    }
    tar
}

/// Reads every entry, up to the first error.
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
        // These two calls only have to return without a panic.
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
