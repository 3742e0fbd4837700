//! The operator's list of the images that may be used.

use super::{Image, Images, Reference};
use crate::error::{Error, Result};
use crate::lock;

fn refusal(name: &str) -> Error {
    Error::refused("allowed-images", format_args!("{name} is not on the list"))
}

impl Images {
    fn is_listed(&self, name: &Reference) -> bool {
        self.allowed
            .as_ref()
            .is_none_or(|patterns| patterns.iter().any(|pattern| pattern.matches(name)))
    }

    /// For an image that arrives under these names.
    pub fn check_arrival(&self, names: &[Reference]) -> Result<()> {
        match names.iter().find(|name| !self.is_listed(name)) {
            Some(name) => Err(refusal(&name.familiar())),
            None if names.is_empty() && self.allowed.is_some() => {
                Err(refusal("an image without a name"))
            }
            None => Ok(()),
        }
    }

    /// Its own, and those of the images that it was made from.
    pub fn ancestral_names(&self, image: &Image) -> Vec<Reference> {
        let catalog = lock(&self.catalog);
        catalog
            .lineage(&image.id)
            .flat_map(|ancestor| catalog.references_to(&ancestor.id))
            .collect()
    }

    pub fn check_allowed(&self, image: &Image, shown: &str) -> Result<()> {
        let is_allowed = self.allowed.is_none()
            || self
                .ancestral_names(image)
                .iter()
                .any(|name| self.is_listed(name));
        if is_allowed {
            Ok(())
        } else {
            Err(refusal(shown))
        }
    }

    /// A name must not be what makes an image allowed.
    pub(super) fn check_new_name(&self, image: &str, name: &Reference) -> Result<()> {
        if self.is_listed(name) {
            self.check_allowed(&self.find_and_lease(image)?.0, image)
        } else {
            Ok(())
        }
    }
}
