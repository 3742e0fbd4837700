//! One image in memory: its stored record, and the configuration parsed from it.

use std::sync::Arc;
use std::time::SystemTime;

use super::config::{ImageConfig, parse_time};
use super::records::ImageRecord;
use super::registry::MAX_DOCUMENT;
use crate::digest::Digest;
use crate::error::{Context, Result};
use crate::go_json;

/// The most layers that an image may have. Docker's overlay driver stops just short of this.
const MAX_LAYERS: usize = 128;

/// An image. It never changes: a new tag time or parent replaces it in the catalog with another of the same id.
pub struct Image {
    /// The digest of the configuration's bytes.
    pub id: Digest,
    pub config: ImageConfig,
    pub(super) record: ImageRecord,
}

impl Image {
    /// Fails unless the image, which was asked for as `name`, is for the platform `wanted`.
    pub fn check_platform(&self, name: &str, wanted: &super::Platform) -> Result<()> {
        let actual = self.config.platform();
        if wanted.distance(&actual).is_some() {
            return Ok(());
        }
        // "Not found" makes the client pull the right one.
        Err(crate::error::Error::NotFound(format!(
            "image with reference {name} was found but does not match the specified platform: \
             wanted {wanted}, actual: {actual}"
        )))
    }

    pub(super) fn from_record(record: ImageRecord) -> Result<Arc<Self>> {
        let config = go_json::from_slice(record.config.as_bytes())
            .context("read the image's configuration")?;
        Ok(Arc::new(Self {
            id: Digest::of(record.config.as_bytes()),
            config,
            record,
        }))
    }

    /// Makes an image that has no parent and has never been tagged.
    pub(super) fn from_config(config: String) -> Result<Arc<Self>> {
        Self::from_record(ImageRecord {
            config,
            tagged: None,
            parent: None,
            is_cached_step: false,
        })
    }

    /// Returns the configuration exactly as it arrived.
    pub fn raw_config(&self) -> &str {
        &self.record.config
    }

    /// Returns the digests of the layers' uncompressed tars, bottom first.
    pub fn diff_ids(&self) -> &[Digest] {
        &self.config.rootfs.diff_ids
    }

    /// Returns the id of the image that this one was built or committed from, on this engine.
    pub fn parent(&self) -> Option<&Digest> {
        self.record.parent.as_ref()
    }

    /// Whether it is a step of a BuildKit build, which only the build cache keeps.
    pub fn is_cached_step(&self) -> bool {
        self.record.is_cached_step
    }

    /// Returns the time of creation, unless the configuration has none that can be parsed.
    pub fn created(&self) -> Option<SystemTime> {
        parse_time(&self.config.created)
    }

    /// Returns when the user last gave the image a tag.
    pub fn tagged(&self) -> Option<SystemTime> {
        self.record.tagged
    }

    /// Checks that the image can be used here, given how many layers came with it.
    ///
    /// The error is the rest of a sentence, which the caller begins with the image's name.
    pub(super) fn validate(&self, layers: usize) -> std::result::Result<(), String> {
        let platform = self.config.platform();
        if !["", "linux"].contains(&platform.os.as_str()) {
            return Err(format!(
                "is for {platform}, which cannot be used on this platform"
            ));
        }
        if self.raw_config().len() > MAX_DOCUMENT {
            return Err(format!(
                "has a configuration over the limit of {MAX_DOCUMENT} bytes"
            ));
        }
        let configured = self.diff_ids().len();
        if layers != configured {
            return Err(format!(
                "has {layers} layers in its manifest, and {configured} in its configuration"
            ));
        }
        if layers > MAX_LAYERS {
            return Err(format!(
                "has {layers} layers, over the limit of {MAX_LAYERS}"
            ));
        }
        Ok(())
    }
}
