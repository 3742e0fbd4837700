//! New images on top of old ones, for builds and commits.

use std::sync::Arc;

use bulkhead_vmm::client::FrameReader;
use serde_json::json;

pub use super::roots::Stack;
use super::{HeldLayer, Image, Images, Platform, RunConfig, Step};
use crate::digest::Digest;
use crate::error::Result;

pub struct Derivation<'a> {
    /// None for `scratch`, or if a container has outlived its image.
    pub parent: Option<&'a Image>,
    pub below: &'a [Digest],
    /// What the step adds to the layers below. The caller holds them all.
    pub layer: Option<&'a Digest>,
    pub platform: Platform,
    pub config: RunConfig,
    /// Without a time, it is taken now.
    pub step: Step,
}

impl Images {
    pub fn derive(&self, derivation: Derivation) -> Result<Arc<Image>> {
        let Derivation {
            parent,
            below,
            layer,
            platform,
            config,
            mut step,
        } = derivation;
        step.empty_layer = layer.is_none();
        if step.created.is_empty() {
            step.created = jiff::Timestamp::now().to_string();
        }
        let earlier = parent.map_or(&[][..], |parent| &parent.config.history);
        // Readers pair steps with layers by counting, so each layer needs one.
        let unexplained = below
            .len()
            .saturating_sub(earlier.iter().filter(|step| !step.empty_layer).count());
        let created = parent
            .map(|parent| &parent.config.created)
            .filter(|time| !time.is_empty())
            .unwrap_or(&step.created);
        let blank = Step {
            created: created.clone(),
            ..Step::default()
        };
        let mut document = json!(platform);
        document["config"] = json!(config);
        document["rootfs"] =
            json!({"type": "layers", "diff_ids": below.iter().chain(layer).collect::<Vec<_>>()});
        document["history"] = json!(
            std::iter::repeat_n(&blank, unexplained)
                .chain(earlier)
                .chain([&step])
                .collect::<Vec<_>>()
        );
        for (field, text) in [
            ("created", &step.created),
            ("author", &step.author),
            ("comment", &step.comment),
        ] {
            if !text.is_empty() {
                document[field] = json!(text);
            }
        }
        self.register(document.to_string(), parent.map(|parent| &parent.id))
    }

    /// Stores the layer that a guest sends, or none if it sends nothing. The host only counts and hashes the bytes:
    /// they are trusted no more than a registry's.
    pub async fn receive_layer(&self, guest: &mut FrameReader) -> Result<Option<HeldLayer>> {
        let (mut writer, mut is_empty) = (self.layer_writer()?, true);
        while let Some(chunk) = guest.data().await? {
            is_empty &= chunk.is_empty();
            writer.append(&chunk)?;
        }
        (!is_empty).then(|| self.keep_layer(writer)).transpose()
    }

    pub async fn empty_stack(&self) -> Result<Stack<'_>> {
        self.roots.stack(&self.layers).await
    }
}
