//! Which images there are, what they are called, and which layers are in use besides theirs.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Weak};

use super::{Image, Pin, Reference};
use crate::digest::{Digest, is_hexadecimal};
use crate::error::{Error, Result};

#[derive(Default)]
pub struct Catalog {
    pub images: BTreeMap<Digest, Arc<Image>>,
    pub references: BTreeMap<Reference, Digest>,
    pins: Vec<Weak<[Digest]>>,
}

impl Catalog {
    /// The image, and the reference if `name` is one and not an id.
    pub fn find(&self, name: &str) -> Result<(Arc<Image>, Option<Reference>)> {
        let reference = name.parse::<Reference>();
        if let Some(image) = reference
            .as_ref()
            .ok()
            .and_then(|reference| self.images.get(self.references.get(reference)?))
        {
            return Ok((image.clone(), reference.ok()));
        }
        let prefix = name.strip_prefix("sha256:").unwrap_or(name);
        let mut found = self
            .images
            .values()
            .filter(|image| is_hexadecimal(prefix) && image.id.id().as_str().starts_with(prefix));
        match (found.next(), found.next()) {
            (Some(image), None) => Ok((image.clone(), None)),
            _ if prefix.len() == 64 && is_hexadecimal(prefix) => {
                Err(Error::NotFound(format!("No such image: sha256:{prefix}")))
            }
            _ => Err(Error::NotFound(format!(
                "No such image: {}",
                reference?.familiar()
            ))),
        }
    }

    pub fn references_to(&self, id: &Digest) -> Vec<Reference> {
        self.references
            .iter()
            .filter(|(_, target)| *target == id)
            .map(|(reference, _)| reference.clone())
            .collect()
    }

    pub fn pin(&mut self, diff_ids: &[Digest]) -> Pin {
        let pin = Pin::from(diff_ids);
        if self.pins.len() == self.pins.capacity() {
            self.pins.retain(|pin| pin.strong_count() > 0);
        }
        self.pins.push(Arc::downgrade(&pin));
        pin
    }

    pub fn pins(&self) -> Vec<Pin> {
        self.pins.iter().filter_map(Weak::upgrade).collect()
    }

    /// The images that others were built on.
    pub fn parents(&self) -> HashSet<&Digest> {
        self.images
            .values()
            .filter_map(|image| image.parent())
            .collect()
    }

    /// The image, its parent, and so on.
    pub fn lineage(&self, id: &Digest) -> impl Iterator<Item = &Arc<Image>> {
        std::iter::successors(self.images.get(id), |image| {
            self.images.get(image.parent()?)
        })
    }
}
