//! Reads and writes the OCI image layout in a tar: blobs under their digests, and an index that names some of them.

use std::collections::{BTreeMap, HashSet};

use bulkhead_tar::{Entry, EntryType, padding};
use oci_client::annotations::ORG_OPENCONTAINERS_IMAGE_REF_NAME;
use serde::Serialize;

use crate::digest::Digest;
use crate::error::{Context, Error, Result};
use crate::go_json;
pub use crate::images::registry::{Descriptor, MAX_DOCUMENT, Manifest};
use crate::images::registry::{ManifestOrIndex, SCHEMA_VERSION};
use crate::images::{Platform, media_types, to_sorted_json};
use crate::reference::{Reference, Version};

/// The path of the layout's top-level index.
pub(super) const INDEX: &str = "index.json";
/// containerd's annotation for an image's whole name.
const FULL_NAME: &str = "io.containerd.image.name";
/// OCI's annotation for a name. Some tools put a whole name in it, and others only a tag.
const SHORT_NAME: &str = ORG_OPENCONTAINERS_IMAGE_REF_NAME;
/// An index entry with either of these annotations is an attestation about an image, and not an image.
const ATTESTATION_ANNOTATIONS: [&str; 2] = [
    "io.containerd.manifest.subject",
    "vnd.docker.reference.type",
];
/// The rank of an entry that names no platform. It comes after every platform that the host can run.
const RANK_NO_PLATFORM: u8 = u8::MAX - 1;
/// The rank of a Linux image for another CPU, which is the last resort.
const RANK_OTHER_CPU: u8 = u8::MAX;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct IndexDocument<'a> {
    schema_version: u8,
    media_type: &'a str,
    manifests: &'a [Descriptor],
}

/// Returns where the layout keeps the blob with this digest.
pub fn blob_path(digest: &Digest) -> String {
    format!("blobs/sha256/{}", digest.id())
}

/// Encodes the tar header of a regular file.
pub fn header(path: &str, size: u64, modified: i64) -> Result<Vec<u8>> {
    Entry {
        size,
        modified,
        ..Entry::new(EntryType::Regular, path, 0o644)
    }
    .header()
    .context("write the archive")
}

/// Encodes a whole member of a tar: its header, content and padding.
pub fn member(path: &str, content: &[u8]) -> Result<Vec<u8>> {
    dated_member(path, content, 0)
}

/// Does as [`member`], for a file that was modified at this time in seconds since the epoch.
pub fn dated_member(path: &str, content: &[u8], modified: i64) -> Result<Vec<u8>> {
    let size = content.len() as u64;
    Ok([&header(path, size, modified)?, content, padding(size)].concat())
}

/// Encodes the two members that make a directory of blobs into a layout: `oci-layout` and `index.json`.
pub fn index(entries: &[Descriptor]) -> Result<Vec<u8>> {
    let index = to_sorted_json(&IndexDocument {
        schema_version: SCHEMA_VERSION,
        media_type: media_types::OCI_INDEX,
        manifests: entries,
    })?;
    let version = member("oci-layout", br#"{"imageLayoutVersion":"1.0.0"}"#)?;
    Ok([version, member(INDEX, index.as_bytes())?].concat())
}

/// Returns the index's entries for the image at `target`: one for each name, or a single one if it has none.
pub fn entries(target: &Descriptor, names: &[Reference]) -> Vec<Descriptor> {
    if names.is_empty() {
        return vec![target.clone()];
    }
    let entry_for = |name: &Reference| {
        let mut entry = target.clone();
        let annotations = &mut entry.annotations;
        annotations.insert(FULL_NAME.to_owned(), name.to_string());
        if let Version::Tag(tag) = &name.version {
            annotations.insert(SHORT_NAME.to_owned(), tag.clone());
        }
        entry
    };
    names.iter().map(entry_for).collect()
}

/// Reads the name that an entry gives its image. A bare tag is no name.
fn name_of(entry: &Descriptor) -> Result<Option<Reference>> {
    let short = entry
        .annotations
        .get(SHORT_NAME)
        .filter(|name| name.contains(['/', ':']));
    let Some(text) = entry.annotations.get(FULL_NAME).or(short) else {
        return Ok(None);
    };
    let name: Reference = text
        .parse()
        .map_err(|error: Error| error.prefixed(format_args!("the name {text:?}")))?;
    match &name.version {
        Version::Digest(digest) if *digest != entry.digest => Err(Error::Invalid(format!(
            "the name {text:?} is given to {}",
            entry.digest
        ))),
        _ => Ok(Some(name)),
    }
}

/// Ranks an entry for the platform `wanted`, lower being better. Attestations and other systems' images get `None`.
fn rank(entry: &Descriptor, wanted: &Platform) -> Option<u8> {
    let has_annotation = |key: &&str| entry.annotations.contains_key(*key);
    if ATTESTATION_ANNOTATIONS.iter().any(has_annotation) {
        return None;
    }
    let Some(platform) = &entry.platform else {
        return Some(RANK_NO_PLATFORM);
    };
    if platform.os != wanted.os {
        return None;
    }
    Some(wanted.distance(platform).unwrap_or(RANK_OTHER_CPU))
}

fn parse(body: &[u8]) -> Result<ManifestOrIndex> {
    go_json::from_slice(body)
        .map_err(|error| Error::Invalid(format!("invalid manifest or index: {error}")))
}

/// Finds the manifest under `root` that suits `wanted` best, of those for which `read` returns a body.
///
/// Some may be absent, because a store keeps the whole index of an image but only the platforms that it pulled.
pub fn find_image(
    root: &Descriptor,
    wanted: &Platform,
    mut read: impl FnMut(&Digest) -> Result<Option<Vec<u8>>>,
) -> Result<Option<Manifest>> {
    let mut pending = vec![root.clone()];
    let mut seen = HashSet::new();
    while let Some(entry) = pending.pop() {
        if rank(&entry, wanted).is_some()
            && seen.insert(entry.digest.clone())
            && let Some(body) = read(&entry.digest)?
        {
            let mut document = parse(&body)?;
            let Some(mut entries) = document.manifests.take() else {
                return document.into_manifest().map(Some);
            };
            entries.sort_by_key(|entry| rank(entry, wanted));
            pending.extend(entries.into_iter().rev());
        }
    }
    Ok(None)
}

/// Lists the images of `index.json`, each with its name. Entries that differ only in their platform are one image.
pub(super) fn images(
    index: &[u8],
    wanted: &Platform,
    read: impl Fn(&Digest) -> Result<Option<Vec<u8>>>,
) -> Result<Vec<(Option<Reference>, Manifest)>> {
    let mut entries = parse(index)?.manifests.unwrap_or_default();
    let rank = |entry: &Descriptor| rank(entry, wanted);
    entries.retain(|entry| rank(entry).is_some());
    entries.sort_by_key(rank);
    let mut found = Vec::new();
    // For each name, the rank of the best entry whose manifest is in the archive, if any is.
    let mut best_ranks = BTreeMap::new();
    for entry in &entries {
        let name = name_of(entry)?;
        let best = best_ranks.entry(name.clone()).or_insert(None);
        let is_outranked = entry.platform.is_some() && best.is_some() && *best < rank(entry);
        if !is_outranked && let Some(manifest) = find_image(entry, wanted, &read)? {
            *best = best.or(rank(entry));
            found.push((name, manifest));
        }
    }
    if let Some((name, _)) = best_ranks.into_iter().find(|(_, best)| best.is_none()) {
        let name = name.map_or_else(|| "an image".to_owned(), |name| name.familiar());
        return Err(Error::Invalid(format!(
            "the archive lists {name}, but holds no manifest of it for Linux"
        )));
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    #[derive(Default)]
    struct Blobs(HashMap<Digest, Vec<u8>>);

    impl Blobs {
        fn add(&mut self, document: &Value) -> Descriptor {
            let descriptor = Descriptor::of("", document.to_string().as_bytes());
            self.0
                .insert(descriptor.digest.clone(), document.to_string().into_bytes());
            descriptor
        }

        /// Adds a manifest. Its configuration's size is `number`, by which a test tells it from the others.
        fn image(&mut self, platform: &str, number: u64) -> Descriptor {
            let config = Descriptor::new("", Digest::of(b""), number);
            Descriptor {
                platform: platform.parse().ok(),
                ..self.add(&json!({"config": config}))
            }
        }

        fn load(&self, entries: &[Descriptor]) -> Result<Vec<(Option<String>, u64)>> {
            let index = json!({"manifests": entries}).to_string();
            let found = images(index.as_bytes(), &Platform::host(), |digest| {
                Ok(self.0.get(digest).cloned())
            })?;
            Ok(found
                .into_iter()
                .map(|(name, image)| (name.map(|name| name.familiar()), image.config.size))
                .collect())
        }
    }

    fn annotated(entry: &Descriptor, key: &str, value: &str) -> Descriptor {
        Descriptor {
            annotations: [(key.to_owned(), value.to_owned())].into(),
            ..entry.clone()
        }
    }

    #[test]
    fn a_name_is_a_whole_reference_and_a_digest_in_it_must_be_true() {
        let mut blobs = Blobs::default();
        let image = blobs.image("amd64", 1);
        let name = |key, value: &str| {
            blobs
                .load(&[annotated(&image, key, value)])
                .map(|found| found[0].0.clone())
        };
        let (honest, forged) = (
            format!("app@{}", image.digest),
            format!("app@{}", Digest::of(b"")),
        );
        assert_eq!(name(SHORT_NAME, "v1"), Ok(None));
        assert_eq!(name(SHORT_NAME, "app:v1"), Ok(Some("app:v1".to_owned())));
        assert_eq!(name(FULL_NAME, &honest), Ok(Some(honest)));
        assert!(name(FULL_NAME, &forged).is_err() && name(FULL_NAME, "UPPER").is_err());
    }

    #[test]
    fn indexes_that_repeat_themselves_are_read_once() {
        let mut blobs = Blobs::default();
        let absent = Descriptor::of("", b"absent");
        let top = (0..64).fold(absent, |below, _| {
            blobs.add(&json!({"manifests": [below, below]}))
        });
        assert!(
            blobs
                .load(&[top])
                .unwrap_err()
                .to_string()
                .contains("no manifest")
        );
    }

    const BEST_FIRST: [&str; 4] = ["linux/amd64", "linux/386", "linux/arm64", "unknown/unknown"];

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_best_platform_that_is_present_is_taken(
            order in Just(vec![0, 1, 2, 3]).prop_shuffle(), present in any::<[bool; 4]>(), nested in any::<bool>(),
        ) {
            let mut blobs = Blobs::default();
            let mut entries = Vec::new();
            for place in order {
                let store = if present[place] { &mut blobs } else { &mut Blobs::default() };
                entries.push(store.image(BEST_FIRST[place], place as u64));
            }
            if nested {
                entries = vec![blobs.add(&json!({"manifests": entries}))];
            }
            let best = present[..3].iter().position(|present| *present);
            prop_assert_eq!(blobs.load(&entries).ok(), best.map(|place| vec![(None, place as u64)]));
        }
    }
}
