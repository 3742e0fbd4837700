//! The archives of `docker save` and `docker load`: an OCI image layout, Docker's `manifest.json`, or both.

pub mod layout;
mod load;
mod members;
mod save;

use serde::{Deserialize, Serialize};

pub use self::load::LoadProgress;
use crate::digest::Digest;

/// Docker's own list of an archive's images, which is older than the OCI layout's `index.json`.
const DOCKER_INDEX: &str = "manifest.json";

/// One image in `manifest.json`. The configuration and the layers are paths in the archive.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct DockerIndexEntry {
    config: String,
    repo_tags: Vec<String>,
    layers: Vec<String>,
    /// The id of the image that this one was built on, if that is in the archive too.
    #[serde(skip_serializing_if = "Option::is_none")]
    parent: Option<Digest>,
}
