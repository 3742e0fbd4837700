//! The catalog, in memory: which images there are, what they are called, and which layers are leased.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Weak};

use super::Image;
use super::records::{ImageRecord, ReferenceRecord};
use crate::digest::{Digest, is_full_id, is_hexadecimal};
use crate::error::{Error, Result};
use crate::reference::Reference;
use crate::store::{Store, Table};

/// A list of diff ids. While any clone of it lives, those layers and the disk built from them are not collected.
pub type LayerLease = Arc<[Digest]>;

/// The images and references mirror the database. The leases exist only here.
#[derive(Default)]
pub struct Catalog {
    pub images: BTreeMap<Digest, Arc<Image>>,
    /// The id of the image that each tag or digest reference points to.
    pub references: BTreeMap<Reference, Digest>,
    leases: Vec<Weak<[Digest]>>,
}

/// The result of looking up what a user typed.
pub struct Found {
    pub image: Arc<Image>,
    /// The reference that matched, or `None` if the user gave an id.
    pub reference: Option<Reference>,
}

impl Catalog {
    /// Reads the images and references that the database holds.
    pub fn load(store: &Store) -> Result<Self> {
        let images = store.load_with(Table::Images, |id, record: ImageRecord| {
            let image = Image::from_record(record)?;
            if image.id.to_string() != id {
                return Err(Error::invalid(
                    "its configuration does not have that digest",
                ));
            }
            Ok((image.id.clone(), image))
        })?;
        let references = store.load_with(Table::References, |name, record: ReferenceRecord| {
            Ok((name.parse()?, record.image_id))
        })?;
        Ok(Self {
            images: BTreeMap::from_iter(images),
            references: BTreeMap::from_iter(references),
            leases: Vec::new(),
        })
    }

    /// Looks `name` up as a reference, and then as an id or the unambiguous start of one.
    pub fn find(&self, name: &str) -> Result<Found> {
        let reference = name.parse::<Reference>();
        if let Ok(reference) = &reference
            && let Some(id) = self.references.get(reference)
            && let Some(image) = self.images.get(id)
        {
            return Ok(Found {
                image: image.clone(),
                reference: Some(reference.clone()),
            });
        }
        let prefix = name.strip_prefix("sha256:").unwrap_or(name);
        let mut matches = self
            .images
            .values()
            .filter(|image| is_hexadecimal(prefix) && image.id.id().as_str().starts_with(prefix));
        if let Some(image) = matches.next()
            && matches.next().is_none()
        {
            return Ok(Found {
                image: image.clone(),
                reference: None,
            });
        }
        let shown = if is_full_id(prefix) {
            format!("sha256:{prefix}")
        } else {
            reference?.familiar()
        };
        Err(Error::NotFound(format!("No such image: {shown}")))
    }

    /// Lists an image's tags and digest references.
    pub fn references_to(&self, id: &Digest) -> Vec<Reference> {
        self.references
            .iter()
            .filter(|(_, target)| *target == id)
            .map(|(reference, _)| reference.clone())
            .collect()
    }

    /// Returns the catalog's own copy of `image`, which knows its parent and tag time, or `image` if it is new.
    pub fn current<'a>(&'a self, image: &'a Arc<Image>) -> &'a Arc<Image> {
        self.images.get(&image.id).unwrap_or(image)
    }

    /// Leases these layers, whether or not they are stored yet.
    pub fn lease(&mut self, diff_ids: &[Digest]) -> LayerLease {
        let lease = LayerLease::from(diff_ids);
        // Ended leases are cleared out only when the list would otherwise have to grow.
        if self.leases.len() == self.leases.capacity() {
            self.leases.retain(|lease| lease.strong_count() > 0);
        }
        self.leases.push(Arc::downgrade(&lease));
        lease
    }

    /// Lists the leases that somebody still holds.
    pub fn leases(&self) -> Vec<LayerLease> {
        self.leases.iter().filter_map(Weak::upgrade).collect()
    }

    /// Returns the ids of the images that others were built on.
    pub fn parents(&self) -> HashSet<&Digest> {
        self.images
            .values()
            .filter_map(|image| image.parent())
            .collect()
    }

    /// Iterates over the images that were built directly on this one.
    pub fn children(&self, id: &Digest) -> impl Iterator<Item = &Arc<Image>> {
        self.images
            .values()
            .filter(move |image| image.parent() == Some(id))
    }

    /// Iterates over the image, its parent, and so on.
    pub fn lineage(&self, id: &Digest) -> impl Iterator<Item = &Arc<Image>> {
        std::iter::successors(self.images.get(id), |image| {
            self.images.get(image.parent()?)
        })
    }
}
