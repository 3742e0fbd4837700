//! What the database holds about images. These types are the stored format, and are used for nothing in the API.
//!
//! Every later release must read what they write, so a field keeps its name and a new field needs a default.
//!
//! | Table | Key | Record |
//! |---|---|---|
//! | `Images` | The image's id | [`ImageRecord`] |
//! | `References` | A reference in its full form | [`ReferenceRecord`] |
//! | `Layers` | The layer's diff id | [`LayerRecord`] |

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::digest::Digest;

/// An image, apart from its names and its layers' files.
#[derive(Clone, Serialize, Deserialize)]
pub struct ImageRecord {
    /// The image's configuration, byte for byte, since the image's id is its digest.
    pub config: String,
    /// When the user last gave the image a tag.
    pub tagged: Option<SystemTime>,
    /// The image that this one was built or committed from, on this engine.
    pub parent: Option<Digest>,
    /// Whether it is a step of a BuildKit build. While such an image has no name, it belongs to the build cache and not
    /// to the user: `docker images` leaves it out, and so do `docker image prune` and the removal of its children.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_cached_step: bool,
}

/// What a tag or digest reference points to. It is stored as a bare string.
#[derive(Serialize, Deserialize)]
#[serde(transparent)]
pub struct ReferenceRecord {
    pub image_id: Digest,
}

/// Where a layer's contents are.
#[derive(Clone, Serialize, Deserialize)]
pub struct LayerRecord {
    /// The digest of the layer's file, which may be compressed. It is also the file's name in `blobs/`.
    pub blob: Digest,
    /// The length of the uncompressed tar.
    pub size: u64,
}

#[cfg(test)]
mod tests {
    use serde::de::DeserializeOwned;

    use super::*;

    fn assert_round_trip<T: Serialize + DeserializeOwned>(stored: &str) {
        let stored = stored.replace("DIGEST", &Digest::of(b"").to_string());
        let record: T = serde_json::from_str(&stored).unwrap();
        assert_eq!(serde_json::to_string(&record).unwrap(), stored);
    }

    #[test]
    fn records_keep_the_released_format() {
        assert_round_trip::<ImageRecord>(
            r#"{"config":"{}","tagged":{"secs_since_epoch":1,"nanos_since_epoch":2},"parent":"DIGEST"}"#,
        );
        assert_round_trip::<ReferenceRecord>(r#""DIGEST""#);
        assert_round_trip::<LayerRecord>(r#"{"blob":"DIGEST","size":3}"#);
    }
}
