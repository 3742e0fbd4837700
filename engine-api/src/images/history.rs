//! `docker history`.

use std::time::SystemTime;

use super::config::parse_time;
use super::{Images, Reference, Step};
use crate::digest::Digest;
use crate::error::Result;
use crate::lock;

pub struct HistoryEntry {
    pub step: Step,
    pub created: Option<SystemTime>,
    pub size: u64,
    /// The image that the step made, if this engine has it.
    pub image: Option<Digest>,
    pub tags: Vec<Reference>,
}

impl Images {
    /// Newest first.
    pub fn history(&self, name: &str) -> Result<Vec<HistoryEntry>> {
        let catalog = lock(&self.catalog);
        let (image, _) = catalog.find(name)?;
        let mut diff_ids = image.config.rootfs.diff_ids.iter();
        let entry = |step: &Step| HistoryEntry {
            step: step.clone(),
            created: parse_time(&step.created),
            size: self.size_of(diff_ids.by_ref().take(usize::from(!step.empty_layer))),
            image: None,
            tags: Vec::new(),
        };
        let mut entries: Vec<_> = image.config.history.iter().map(entry).collect();
        entries.reverse();
        for (entry, ancestor) in entries.iter_mut().zip(catalog.lineage(&image.id)) {
            entry.image = Some(ancestor.id.clone());
            entry.tags = catalog.references_to(&ancestor.id);
            entry.tags.retain(Reference::is_tag);
        }
        Ok(entries)
    }
}
