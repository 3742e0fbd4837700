//! Manifests and indexes, in Docker's schema 2 and in OCI's, which differ only in their media types.

use serde::{Deserialize, Serialize};
use serde_json::ser::{PrettyFormatter, Serializer};

use crate::digest::Digest;
use crate::error::{Context, Error, Result};
use crate::filters::Labels;
use crate::images::{Platform, media_types};

pub const ACCEPTED: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";
const CONFIG_TYPES: [&str; 4] = [
    media_types::OCI_CONFIG,
    media_types::DOCKER_CONFIG,
    "application/octet-stream",
    "",
];

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default)]
    pub media_type: String,
    pub size: u64,
    pub digest: Digest,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub platform: Option<Platform>,
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub annotations: Labels,
}

impl Descriptor {
    pub fn new(media_type: &str, digest: Digest, size: u64) -> Self {
        Self {
            media_type: media_type.to_owned(),
            size,
            digest,
            platform: None,
            annotations: Labels::new(),
        }
    }

    pub fn of(media_type: &str, bytes: &[u8]) -> Self {
        Self::new(media_type, Digest::of(bytes), bytes.len() as u64)
    }
}

#[derive(Serialize)]
pub struct Manifest {
    pub config: Descriptor,
    pub layers: Vec<Descriptor>,
}

impl Manifest {
    /// Laid out as Docker does it, so that an image which Docker pushed keeps its digest when we push it.
    pub fn encode(&self, media_type: &str) -> Result<Vec<u8>> {
        #[derive(Serialize)]
        #[serde(rename_all = "camelCase")]
        struct Whole<'a> {
            schema_version: u8,
            media_type: &'a str,
            #[serde(flatten)]
            manifest: &'a Manifest,
        }
        let mut writer =
            Serializer::with_formatter(Vec::new(), PrettyFormatter::with_indent(b"   "));
        Whole {
            schema_version: 2,
            media_type,
            manifest: self,
        }
        .serialize(&mut writer)
        .context("encode the manifest")?;
        Ok(writer.into_inner())
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Document {
    media_type: String,
    /// An index has these, and a manifest the rest.
    pub manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Vec<Descriptor>,
}

pub enum Choice {
    Image(Manifest),
    /// The entry of an index to fetch next.
    Follow(Digest),
}

impl Document {
    /// Only OCI's may leave it out.
    pub fn media_type(&self) -> &str {
        match (self.media_type.as_str(), &self.manifests) {
            ("", Some(_)) => media_types::OCI_INDEX,
            ("", None) => media_types::OCI_MANIFEST,
            (given, _) => given,
        }
    }

    /// Attestations are for the platform `unknown/unknown`, so they never match.
    pub fn choose(mut self, wanted: &Platform) -> Result<Choice> {
        let Some(entries) = self.manifests.take_if(|_| self.config.is_none()) else {
            return self.into_manifest().map(Choice::Image);
        };
        let rank = |entry: Descriptor| {
            let distance = entry
                .platform
                .as_ref()
                .map_or(Some(u8::MAX), |offered| wanted.distance(offered));
            Some((distance?, entry.digest))
        };
        let best = entries
            .into_iter()
            .filter_map(rank)
            .min_by_key(|(distance, _)| *distance);
        best.map(|(_, digest)| Choice::Follow(digest))
            .ok_or_else(|| {
                Error::NotFound(format!(
                    "no matching manifest for {wanted} in the manifest list entries"
                ))
            })
    }

    pub fn into_manifest(self) -> Result<Manifest> {
        match (self.manifests, self.config) {
            (None, Some(config)) if CONFIG_TYPES.contains(&config.media_type.as_str()) => {
                Ok(Manifest {
                    config,
                    layers: self.layers,
                })
            }
            (None, Some(config)) => Err(Error::Invalid(format!(
                "unsupported media type {}: this is not a container image",
                config.media_type
            ))),
            _ => Err(Error::invalid(
                "unsupported manifest format: only Docker's schema 2 and OCI's are read",
            )),
        }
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
        let index: Document = crate::go_json::from_value(&json!({"manifests": entries})).unwrap();
        let Choice::Follow(digest) = index.choose(&wanted.parse().unwrap()).ok()? else {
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
    }
}
