//! Manifests and indexes, in Docker's schema 2 and in OCI's, which differ only in their media types.

use serde::Deserialize;

use crate::digest::Digest;
use crate::error::{Error, Result};
use crate::images::Platform;

pub const ACCEPTED: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";
const CONFIG_TYPES: [&str; 4] = [
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.docker.container.image.v1+json",
    "application/octet-stream",
    "",
];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default)]
    media_type: String,
    pub digest: Digest,
    pub size: u64,
    platform: Option<Platform>,
}

pub struct Manifest {
    pub config: Descriptor,
    pub layers: Vec<Descriptor>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Document {
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Vec<Descriptor>,
}

pub enum Choice {
    Image(Manifest),
    /// The entry of an index to fetch next.
    Follow(Digest),
}

impl Document {
    /// Attestations are for the platform `unknown/unknown`, so they never match.
    pub fn choose(self, wanted: &Platform) -> Result<Choice> {
        match (self.manifests, self.config) {
            (Some(entries), None) => {
                let rank = |entry: Descriptor| {
                    Some((
                        entry
                            .platform
                            .as_ref()
                            .map_or(Some(u8::MAX), |offered| wanted.distance(offered))?,
                        entry.digest,
                    ))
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
            (None, Some(config)) if CONFIG_TYPES.contains(&config.media_type.as_str()) => {
                Ok(Choice::Image(Manifest {
                    config,
                    layers: self.layers,
                }))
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
