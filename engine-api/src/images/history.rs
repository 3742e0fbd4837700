//! `docker history`: pairs the steps in an image's configuration with its layers and its ancestors.

use std::time::SystemTime;

use super::Images;
use super::config::{HistoryStep, parse_time};
use crate::digest::Digest;
use crate::error::Result;
use crate::lock;
use crate::reference::Reference;

/// One row of `docker history`.
pub struct HistoryEntry {
    pub step: HistoryStep,
    pub created: Option<SystemTime>,
    /// The length of the tar of the layer that the step added, or zero if it added none.
    pub size: u64,
    /// The image that the step made, if this engine has it.
    pub image: Option<Digest>,
    /// The tags of that image.
    pub tags: Vec<Reference>,
}

impl Images {
    /// Lists the steps that made an image, newest first.
    pub fn history(&self, name: &str) -> Result<Vec<HistoryEntry>> {
        let catalog = lock(&self.catalog);
        let image = catalog.find(name)?.image;
        let mut diff_ids = image.diff_ids().iter();
        let mut entries = Vec::new();
        for step in &image.config.history {
            let layer = if step.empty_layer {
                None
            } else {
                diff_ids.next()
            };
            entries.push(HistoryEntry {
                step: step.clone(),
                created: parse_time(&step.created),
                size: self.size_of(layer),
                image: None,
                tags: Vec::new(),
            });
        }
        entries.reverse();
        let count = entries.len();
        let mut next = 0;
        for ancestor in catalog.lineage(&image.id) {
            // A parent is one step back, except that of a BuildKit build's result, which is its base image.
            let own_steps = ancestor.config.history.len().max(ancestor.diff_ids().len());
            let position = next.max(count.saturating_sub(own_steps));
            let Some(entry) = entries.get_mut(position) else {
                break;
            };
            next = position + 1;
            entry.image = Some(ancestor.id.clone());
            entry.tags = catalog.references_to(&ancestor.id);
            entry.tags.retain(Reference::is_tag);
        }
        Ok(entries)
    }
}
