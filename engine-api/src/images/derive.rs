//! Makes a new image from an old one and one more step, for builds, commits and imports.

use std::sync::Arc;

use bulkhead_vmm::client::FrameReader;
use jiff::Timestamp;
use serde::Serialize;

use super::config::HistoryStep;
use super::layer_writer::{LayerWriter, check_layer_size};
use super::records::ImageRecord;
use super::register::LeasedLayer;
pub use super::roots::DeltaStack;
use super::{Image, Images, Platform, RunConfig, to_sorted_json};
use crate::digest::Digest;
use crate::error::Result;
use crate::lock;

/// What a new image is made of. The caller holds a lease on all its layers.
pub struct Derivation<'a> {
    /// This is `None` for `scratch`, or if a container has outlived its image.
    pub parent: Option<&'a Image>,
    /// The diff ids of the layers that the step started from.
    pub below: &'a [Digest],
    /// The diff id of the layer that the step adds, if it changed any files.
    pub layer: Option<&'a Digest>,
    pub platform: Platform,
    pub config: RunConfig,
    /// The new entry of the history. If it has no time, it gets the present one.
    pub step: HistoryStep,
}

/// An image's configuration, as this engine writes it.
#[derive(Serialize)]
struct ConfigDocument<'a> {
    #[serde(flatten)]
    platform: &'a Platform,
    created: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    author: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    comment: &'a str,
    config: &'a RunConfig,
    rootfs: RootFsDocument<'a>,
    history: Vec<HistoryStep>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "layers")]
struct RootFsDocument<'a> {
    diff_ids: Vec<&'a Digest>,
}

impl Derivation<'_> {
    /// Returns the history of the layers below, followed by `step`.
    fn history(&self, step: &HistoryStep) -> Vec<HistoryStep> {
        let inherited = self.parent.map_or(&[][..], |parent| &parent.config.history);
        // Readers pair steps with layers by counting, so a layer that has no step gets a blank one.
        let explained_layers = inherited.iter().filter(|step| !step.empty_layer).count();
        let created = match self.parent {
            Some(parent) if !parent.config.created.is_empty() => &parent.config.created,
            _ => &step.created,
        };
        let blank = HistoryStep {
            created: created.clone(),
            ..HistoryStep::default()
        };
        let mut history = vec![blank; self.below.len().saturating_sub(explained_layers)];
        history.extend_from_slice(inherited);
        history.push(step.clone());
        history
    }

    /// Encodes the new image's configuration, whose digest will be its id.
    fn encode(&self) -> Result<String> {
        let mut step = self.step.clone();
        step.empty_layer = self.layer.is_none();
        if step.created.is_empty() {
            step.created = jiff::Timestamp::now().to_string();
        }
        to_sorted_json(&ConfigDocument {
            platform: &self.platform,
            created: &step.created,
            author: &step.author,
            comment: &step.comment,
            config: &self.config,
            rootfs: RootFsDocument {
                diff_ids: self.below.iter().chain(self.layer).collect(),
            },
            history: self.history(&step),
        })
    }
}

impl Images {
    /// Records a new image, without a name.
    pub fn derive(&self, derivation: Derivation) -> Result<Arc<Image>> {
        let parent = derivation.parent.map(|parent| &parent.id);
        self.register(derivation.encode()?, parent)
    }

    /// Does as [`derive`](Self::derive), for an image that only the build cache is to keep.
    pub fn derive_cached_step(&self, derivation: Derivation) -> Result<Arc<Image>> {
        let image = Image::from_record(ImageRecord {
            config: derivation.encode()?,
            tagged: None,
            parent: None,
            is_cached_step: true,
        })?;
        self.register_image(image, derivation.parent.map(|parent| &parent.id))
    }

    /// Records the result of a BuildKit build, whose last step made `last`. It is an image of its own, which the user
    /// and the build cache can each remove without the other, and has the same id whenever `last` is the same.
    ///
    /// With an `epoch`, that is its time of creation, and no step in its history is later.
    pub fn derive_result(&self, last: &Image, epoch: Option<Timestamp>) -> Result<Arc<Image>> {
        let mut history = last.config.history.clone();
        let mut created = last.config.created.clone();
        if let Some(epoch) = epoch {
            created = epoch.to_string();
            for step in &mut history {
                if step
                    .created
                    .parse()
                    .is_ok_and(|time: Timestamp| time > epoch)
                {
                    step.created.clone_from(&created);
                }
            }
        }
        let config = to_sorted_json(&ConfigDocument {
            platform: &last.config.platform(),
            created: &created,
            author: &last.config.author,
            comment: "",
            config: &RunConfig {
                image: String::new(),
                ..last.config.config.clone()
            },
            rootfs: RootFsDocument {
                diff_ids: last.diff_ids().iter().collect(),
            },
            history,
        })?;
        // Policy goes by an image's ancestors, so the result descends from the image that the steps began with.
        let base = lock(&self.catalog)
            .lineage(&last.id)
            .find(|image| !image.is_cached_step())
            .map(|image| image.id.clone());
        let result = self.register(config, base.as_ref())?;
        self.release_from_cache(&result.id)?;
        Ok(result)
    }

    /// Stores the layer that a guest sends, or returns `None` if it sends nothing.
    ///
    /// The host only counts and hashes the bytes: they are trusted no more than a registry's.
    pub async fn receive_layer(&self, guest: &mut FrameReader) -> Result<Option<LeasedLayer>> {
        let mut writer = self.layers.writer()?;
        while let Some(chunk) = guest.data().await? {
            writer.append(&chunk)?;
        }
        if writer.length() == 0 {
            return Ok(None);
        }
        self.add_layer(writer).map(Some)
    }

    /// Stores the tar that `write` writes as a layer.
    pub fn write_layer(
        &self,
        write: impl FnOnce(&mut LayerWriter) -> Result<()>,
    ) -> Result<LeasedLayer> {
        let mut writer = self.layers.writer()?;
        write(&mut writer)?;
        check_layer_size(writer.length())?;
        self.add_layer(writer)
    }

    /// Starts an image's disk with no layers, for a caller that adds them one at a time.
    pub async fn empty_stack(&self) -> Result<DeltaStack<'_>> {
        self.roots.empty_stack(&self.layers).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_configuration_keeps_the_released_bytes() {
        let layer = Digest::of(b"");
        let derivation = Derivation {
            parent: None,
            below: std::slice::from_ref(&layer),
            layer: None,
            platform: Platform::host(),
            config: RunConfig::default(),
            step: HistoryStep {
                created: "TIME".to_owned(),
                author: "me".to_owned(),
                ..HistoryStep::default()
            },
        };
        let expected = concat!(
            r#"{"architecture":"amd64","author":"me","config":{"AttachStderr":false,"AttachStdin":false,"#,
            r#""AttachStdout":false,"Cmd":null,"Domainname":"","Entrypoint":null,"Env":[],"Hostname":"","Image":"","#,
            r#""Labels":{},"OnBuild":null,"OpenStdin":false,"StdinOnce":false,"Tty":false,"User":"","Volumes":null,"#,
            r#""WorkingDir":""},"created":"TIME","#,
            r#""history":[{"created":"TIME"},{"author":"me","created":"TIME","empty_layer":true}],"#,
            r#""os":"linux","rootfs":{"diff_ids":["LAYER"],"type":"layers"}}"#,
        );
        assert_eq!(
            derivation.encode().unwrap(),
            expected.replace("LAYER", &layer.to_string())
        );
    }
}
