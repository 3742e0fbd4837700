//! `docker save`, in the form that Docker has written since 25, which every older Docker loads too.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bulkhead_tar::{END, Entry, EntryType, padding};
use serde_json::json;

use super::layout::{self, Descriptor, Manifest, blob_path, member};
use super::{DOCKER_INDEX, Listing};
use crate::digest::Digest;
use crate::error::{Context, Error, Result};
use crate::images::layers::Tar;
use crate::images::{Image, Images, Pin, Reference, media_types, split_reference};
use crate::lock;

struct Chosen {
    image: Arc<Image>,
    tags: Vec<Reference>,
    _pin: Pin,
}

/// An archive on its way out. Its images may be removed meanwhile.
pub struct Saving {
    images: Arc<Images>,
    chosen: BTreeMap<Digest, Chosen>,
    /// What comes before the layers.
    documents: Option<Vec<u8>>,
    layers: BTreeSet<Digest>,
    /// The layer that is being sent, and its size.
    current: Option<(Tar, u64)>,
    ended: bool,
}

impl Images {
    /// A repository's name stands for all its tags. An image that is asked for by id or digest is saved unnamed.
    pub fn save(self: &Arc<Self>, names: &[String]) -> Result<Saving> {
        if names.is_empty() {
            return Err(Error::invalid("no image was named"));
        }
        let (mut catalog, mut chosen) = (lock(&self.catalog), BTreeMap::new());
        for name in names {
            let mut expanded = Vec::new();
            if let Ok((repository, None)) = split_reference(name) {
                let tags = catalog
                    .references
                    .keys()
                    .filter(|tag| tag.is_tag() && tag.repository == repository);
                expanded.extend(tags.map(Reference::to_string));
            }
            for name in expanded.iter().chain(expanded.is_empty().then_some(name)) {
                let (image, tag) = catalog.find(name)?;
                let _pin = catalog.pin(&image.config.rootfs.diff_ids);
                let Chosen { tags, .. } = chosen.entry(image.id.clone()).or_insert(Chosen {
                    image,
                    tags: Vec::new(),
                    _pin,
                });
                tags.extend(tag.filter(|tag| tag.is_tag() && !tags.contains(tag)));
            }
        }
        drop(catalog);
        Ok(Saving {
            documents: Some(self.documents(&chosen)?),
            layers: chosen
                .values()
                .flat_map(|chosen| chosen.image.config.rootfs.diff_ids.clone())
                .collect(),
            images: self.clone(),
            chosen,
            current: None,
            ended: false,
        })
    }

    fn documents(&self, chosen: &BTreeMap<Digest, Chosen>) -> Result<Vec<u8>> {
        let mut archive = Vec::new();
        for directory in ["blobs", "blobs/sha256"] {
            archive.extend(
                Entry::new(EntryType::Directory, directory, 0o755)
                    .header()
                    .context("write the archive")?,
            );
        }
        let (mut entries, mut listings, mut repositories) = (Vec::new(), Vec::new(), json!({}));
        for Chosen { image, tags, .. } in chosen.values() {
            let (config, diff_ids) = (image.raw_config().as_bytes(), &image.config.rootfs.diff_ids);
            let layer = |diff_id: &Digest| {
                Descriptor::new(
                    media_types::OCI_PLAIN_LAYER,
                    diff_id.clone(),
                    self.size_of([diff_id]),
                )
            };
            let manifest = Manifest {
                config: Descriptor::of(media_types::OCI_CONFIG, config),
                layers: diff_ids.iter().map(layer).collect(),
            };
            let manifest = manifest.encode(media_types::OCI_MANIFEST)?;
            let target = Descriptor::of(media_types::OCI_MANIFEST, &manifest);
            archive.extend(member(&blob_path(&image.id), config)?);
            archive.extend(member(&blob_path(&target.digest), &manifest)?);
            entries.extend(layout::entries(&target, tags));
            listings.push(Listing {
                config: blob_path(&image.id),
                repo_tags: tags.iter().map(Reference::familiar).collect(),
                layers: diff_ids.iter().map(blob_path).collect(),
                parent: image
                    .parent()
                    .filter(|parent| chosen.contains_key(parent))
                    .cloned(),
            });
            for (tag, top) in tags.iter().filter_map(|tag| Some((tag, diff_ids.last()?))) {
                repositories[tag.repository.familiar()][tag.version.to_string()] = json!(top.id());
            }
        }
        archive.extend(layout::index(&entries)?);
        archive.extend(member(
            DOCKER_INDEX,
            json!(listings).to_string().as_bytes(),
        )?);
        archive.extend(member("repositories", repositories.to_string().as_bytes())?);
        Ok(archive)
    }
}

impl Saving {
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        if let Some(documents) = self.documents.take() {
            return Ok(Some(documents));
        }
        if let Some((tar, size)) = &mut self.current {
            let (chunk, size) = (tar.next().await?, *size);
            self.current.take_if(|_| chunk.is_none());
            return Ok(Some(chunk.unwrap_or_else(|| padding(size).to_vec())));
        }
        if let Some(diff_id) = self.layers.pop_first() {
            let size = self.images.size_of([&diff_id]);
            self.current = Some((self.images.layers.open(&diff_id)?, size));
            return layout::header(&blob_path(&diff_id), size).map(Some);
        }
        if std::mem::replace(&mut self.ended, true) {
            return Ok(None);
        }
        for Chosen { image, .. } in self.chosen.values() {
            self.images
                .announce(image, "save", &image.id, image.id.to_string());
        }
        Ok(Some(END.to_vec()))
    }
}
