//! Manifests and indexes, in Docker's schema 2 and in OCI's, which differ only in their media types.

use serde::{Deserialize, Serialize};
use serde_json::ser::{PrettyFormatter, Serializer};

use crate::digest::Digest;
use crate::error::{Context, Error, Result};
use crate::filters::Labels;
use crate::images::{Platform, media_types};

/// The `schemaVersion` of every manifest and index, Docker's and OCI's alike.
pub const SCHEMA_VERSION: u8 = 2;
/// The kinds of manifest and index that a registry is told it may send.
pub const ACCEPTED_MEDIA_TYPES: [&str; 4] = [
    media_types::OCI_INDEX,
    media_types::OCI_MANIFEST,
    media_types::DOCKER_MANIFEST_LIST,
    media_types::DOCKER_MANIFEST,
];
/// The media types that a container image's configuration may have. Any other marks an artifact, such as a chart.
const CONFIG_MEDIA_TYPES: [&str; 4] = [
    media_types::OCI_CONFIG,
    media_types::DOCKER_CONFIG,
    "application/octet-stream",
    "",
];
/// The rank of an index entry that names no platform. It is taken only if no other entry fits.
const RANK_NO_PLATFORM: u8 = u8::MAX;

/// A pointer to a blob or a manifest. The fields are in Docker's order, on which a pushed manifest's digest depends.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default)]
    pub media_type: String,
    pub size: u64,
    pub digest: Digest,
    /// Only the entries of an index have a platform.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub platform: Option<Platform>,
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub annotations: Labels,
}

impl Descriptor {
    /// Makes a descriptor with no platform and no annotations.
    pub fn new(media_type: &str, digest: Digest, size: u64) -> Self {
        Self {
            media_type: media_type.to_owned(),
            size,
            digest,
            platform: None,
            annotations: Labels::new(),
        }
    }

    /// Describes these bytes.
    pub fn of(media_type: &str, bytes: &[u8]) -> Self {
        Self::new(media_type, Digest::of(bytes), bytes.len() as u64)
    }
}

/// The blobs that make up one image.
#[derive(Serialize)]
pub struct Manifest {
    pub config: Descriptor,
    /// The layers, bottom first.
    pub layers: Vec<Descriptor>,
}

impl Manifest {
    /// Encodes the manifest byte for byte as Docker does, so that an image which Docker pushed keeps its digest.
    pub fn encode(&self, media_type: &str) -> Result<Vec<u8>> {
        #[derive(Serialize)]
        #[serde(rename_all = "camelCase")]
        struct ManifestDocument<'a> {
            schema_version: u8,
            media_type: &'a str,
            #[serde(flatten)]
            manifest: &'a Manifest,
        }
        let document = ManifestDocument {
            schema_version: SCHEMA_VERSION,
            media_type,
            manifest: self,
        };
        let mut serializer =
            Serializer::with_formatter(Vec::new(), PrettyFormatter::with_indent(b"   "));
        document
            .serialize(&mut serializer)
            .context("encode the manifest")?;
        Ok(serializer.into_inner())
    }
}

/// What a tag or a manifest's digest leads to. Only its fields tell which of the two it is.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ManifestOrIndex {
    media_type: String,
    /// The entries of an index. A manifest has `config` and `layers` instead.
    pub manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Vec<Descriptor>,
}

/// The outcome of looking for a platform in a [`ManifestOrIndex`].
pub enum Selection {
    /// It was a manifest, so there was nothing to choose from.
    Manifest(Manifest),
    /// It was an index, and the entry with this digest is the one to fetch next.
    IndexEntry(Digest),
}

impl ManifestOrIndex {
    /// Returns the document's media type, which only OCI's documents may leave out.
    pub fn media_type(&self) -> &str {
        match (self.media_type.as_str(), &self.manifests) {
            ("", Some(_)) => media_types::OCI_INDEX,
            ("", None) => media_types::OCI_MANIFEST,
            (given, _) => given,
        }
    }

    /// Selects what suits `wanted` best. Attestations are for the platform `unknown/unknown`, so they never match.
    pub fn select(self, wanted: &Platform) -> Result<Selection> {
        let (Some(entries), None) = (&self.manifests, &self.config) else {
            return self.into_manifest().map(Selection::Manifest);
        };
        let rank = |entry: &Descriptor| match &entry.platform {
            Some(offered) => wanted.distance(offered),
            None => Some(RANK_NO_PLATFORM),
        };
        let usable = entries.iter().filter(|entry| rank(entry).is_some());
        match usable.min_by_key(|entry| rank(entry)) {
            Some(best) => Ok(Selection::IndexEntry(best.digest.clone())),
            None => Err(Error::NotFound(format!(
                "no matching manifest for {wanted} in the manifest list entries"
            ))),
        }
    }

    /// Returns the manifest, or an error if this is anything but the manifest of a container image.
    pub fn into_manifest(self) -> Result<Manifest> {
        let (None, Some(config)) = (self.manifests, self.config) else {
            return Err(Error::invalid(
                "unsupported manifest format: only Docker's schema 2 and OCI's are read",
            ));
        };
        if !CONFIG_MEDIA_TYPES.contains(&config.media_type.as_str()) {
            return Err(Error::Invalid(format!(
                "unsupported media type {}: this is not a container image",
                config.media_type
            )));
        }
        Ok(Manifest {
            config,
            layers: self.layers,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn choose(offered: &[&str], wanted: &str) -> Option<String> {
        let entry = |name: &&str| {
            let Platform {
                os,
                architecture,
                variant,
            } = name.parse().unwrap();
            let platform = json!({"os": os, "architecture": architecture, "variant": variant});
            json!({"digest": Digest::of(name.as_bytes()), "size": 1, "platform": platform})
        };
        let entries: Vec<_> = offered.iter().map(entry).collect();
        let index: ManifestOrIndex =
            crate::go_json::from_value(&json!({"manifests": entries})).unwrap();
        let Selection::IndexEntry(digest) = index.select(&wanted.parse().unwrap()).ok()? else {
            return None;
        };
        offered
            .iter()
            .find(|name| Digest::of(name.as_bytes()) == digest)
            .map(ToString::to_string)
    }

    #[test]
    fn the_closest_platform_is_chosen() {
        let offered = [
            "unknown/unknown",
            "linux/386",
            "linux/amd64/v3",
            "windows/amd64",
            "linux/amd64",
            "linux/arm64/v8",
        ];
        assert_eq!(choose(&offered, "linux/amd64").unwrap(), "linux/amd64");
        assert_eq!(
            choose(&offered, "linux/amd64/v3").unwrap(),
            "linux/amd64/v3"
        );
        assert_eq!(choose(&offered, "aarch64").unwrap(), "linux/arm64/v8");
        assert_eq!(choose(&offered[..4], "linux/amd64").unwrap(), "linux/386");
        assert_eq!(choose(&offered, "linux/s390x"), None);
        let levels = ["linux/amd64", "linux/amd64/v2", "linux/amd64/v4"];
        assert_eq!(choose(&levels, "linux/amd64/v3").unwrap(), levels[1]);
        assert_eq!(choose(&levels[2..], "linux/amd64/v3"), None);
    }
}
