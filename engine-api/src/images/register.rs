//! Adds what was made on this engine to the store: layers, images and tags.

use std::slice;
use std::sync::Arc;
use std::time::SystemTime;

use super::catalog::Catalog;
use super::catalog_writer::Edit;
use super::layer_writer::LayerWriter;
use super::records::ImageRecord;
use super::{Image, Images, LayerLease};
use crate::digest::Digest;
use crate::error::{Error, Result};
use crate::reference::Reference;

/// A stored layer that perhaps no image has yet. It is not collected while this lives.
pub struct LeasedLayer {
    pub diff_id: Digest,
    _lease: LayerLease,
}

/// Returns whether `parent` exists and is not `child` or a descendant of it, which would make a loop.
fn can_be_parent(catalog: &Catalog, parent: &Digest, child: &Digest) -> bool {
    catalog.images.contains_key(parent)
        && catalog
            .lineage(parent)
            .all(|ancestor| ancestor.id != *child)
}

impl Images {
    /// Stores the uncompressed tar that was written to `writer` as a layer.
    pub(super) fn add_layer(&self, writer: LayerWriter) -> Result<LeasedLayer> {
        let tar = writer.finish()?;
        let diff_id = tar.digest.clone();
        let _lease = self.lease(slice::from_ref(&diff_id));
        self.layers.add_uncompressed(tar)?;
        Ok(LeasedLayer { diff_id, _lease })
    }

    /// Records an image without a name, or gives a known image a parent. Its layers must be stored.
    pub(super) fn register(&self, config: String, parent: Option<&Digest>) -> Result<Arc<Image>> {
        self.register_image(Image::from_config(config)?, parent)
    }

    /// Does as [`register`](Self::register), for an image that is already in memory.
    pub(super) fn register_image(
        &self,
        mut image: Arc<Image>,
        parent: Option<&Digest>,
    ) -> Result<Arc<Image>> {
        image
            .validate(image.diff_ids().len())
            .map_err(|reason| Error::Invalid(format!("the image {reason}")))?;
        let lease = self.lease(image.diff_ids());
        if let Some(missing) = lease.iter().find(|layer| !self.layers.is_recorded(layer)) {
            return Err(Error::Internal(format!("layer {missing} is missing")));
        }
        let new_image = image.clone();
        self.catalog_writer.apply(|catalog| {
            let mut record = catalog.current(&new_image).record.clone();
            if let Some(parent) = parent
                && can_be_parent(catalog, parent, &new_image.id)
            {
                record.parent = Some(parent.clone());
            }
            image = Image::from_record(record)?;
            Ok(Edit::put(&image, &[]))
        })?;
        Ok(image)
    }

    /// Makes a step of the build cache an ordinary image. Any other image stays as it is.
    pub fn release_from_cache(&self, id: &Digest) -> Result<()> {
        if !self.get(id).is_some_and(|image| image.is_cached_step()) {
            return Ok(());
        }
        self.catalog_writer.apply(|catalog| {
            let image = Image::from_record(ImageRecord {
                is_cached_step: false,
                ..catalog.find(&id.to_string())?.image.record.clone()
            })?;
            Ok(Edit::put(&image, &[]))
        })?;
        Ok(())
    }

    /// Points `tag` at the image called `name`, if the operator's `allowed-images` permits that.
    pub fn tag(&self, name: &str, tag: &Reference) -> Result<()> {
        self.check_new_name(name, tag)?;
        self.tag_unchecked(name, tag)
    }

    /// Points `tag` at the image called `name`. The caller has checked `allowed-images`.
    pub(super) fn tag_unchecked(&self, name: &str, tag: &Reference) -> Result<()> {
        tag.require_tag()?;
        let change = self.catalog_writer.apply(|catalog| {
            let image = Image::from_record(ImageRecord {
                tagged: Some(SystemTime::now()),
                ..catalog.find(name)?.image.record.clone()
            })?;
            Ok(Edit::put(&image, slice::from_ref(tag)))
        })?;
        for edit in &change.edits {
            if let Edit::PutName(tag, image) = edit {
                self.publish_named_event(image, "tag", image.id.to_string(), tag.familiar());
            }
        }
        Ok(())
    }
}
