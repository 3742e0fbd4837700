//! `docker save`, in the form that Docker has written since 25, which every older Docker loads too.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bulkhead_tar::{END_OF_ARCHIVE, Entry, EntryType, padding};

use super::layout::{self, Descriptor, Manifest, blob_path, member};
use super::{DOCKER_INDEX, DockerIndexEntry};
use crate::digest::{Digest, Id};
use crate::error::{Context, Error, Result};
use crate::images::catalog::{Catalog, Found};
use crate::images::layer_reader::LayerReader;
use crate::images::{Image, Images, LayerLease, Platform, media_types, to_sorted_json};
use crate::lock;
use crate::reference::{self, Reference};

/// An image to save. It may be removed meanwhile, so its layers are leased.
struct SelectedImage {
    image: Arc<Image>,
    /// The tags that it was asked for by.
    tags: Vec<Reference>,
    _lease: LayerLease,
}

/// The images to save, by id.
type Selection = BTreeMap<Digest, SelectedImage>;

/// The legacy `repositories` file: the top layer of each image, by repository and then by tag.
type Repositories<'a> = BTreeMap<String, BTreeMap<String, &'a Id>>;

/// Produces an archive piece by piece: the documents, then each layer, then the tar's end.
pub struct ArchiveStream {
    images: Arc<Images>,
    selection: Selection,
    /// The members that come before the layers, until they have been sent.
    documents: Option<Vec<u8>>,
    /// The diff ids of the layers that have not been started.
    remaining_layers: BTreeSet<Digest>,
    current_layer: Option<CurrentLayer>,
    has_ended: bool,
}

/// The layer whose header has been sent, but not yet all of its content.
struct CurrentLayer {
    tar: LayerReader,
    size: u64,
}

/// Expands a repository's bare name to all its tags. Any other name stands for itself.
fn expand(catalog: &Catalog, name: &str) -> Vec<String> {
    if let Ok((repository, None)) = reference::split_reference(name) {
        let tags: Vec<_> = catalog
            .references
            .keys()
            .filter(|tag| tag.is_tag() && tag.repository == repository)
            .map(Reference::to_string)
            .collect();
        if !tags.is_empty() {
            return tags;
        }
    }
    vec![name.to_owned()]
}

fn select(catalog: &mut Catalog, names: &[String]) -> Result<Selection> {
    let mut selection = Selection::new();
    for name in names {
        for name in expand(catalog, name) {
            let Found { image, reference } = catalog.find(&name)?;
            let selected = selection
                .entry(image.id.clone())
                .or_insert_with(|| SelectedImage {
                    _lease: catalog.lease(image.diff_ids()),
                    image,
                    tags: Vec::new(),
                });
            if let Some(tag) = reference
                && tag.is_tag()
                && !selected.tags.contains(&tag)
            {
                selected.tags.push(tag);
            }
        }
    }
    Ok(selection)
}

/// The time of an image's configuration and layers in the archive. As on Docker, the other members have zero.
fn created(image: &Image) -> i64 {
    let since_epoch = image
        .created()
        .and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok());
    since_epoch.unwrap_or_default().as_secs().cast_signed()
}

fn docker_index(selection: &Selection) -> Vec<DockerIndexEntry> {
    let entry_for = |SelectedImage { image, tags, .. }: &SelectedImage| DockerIndexEntry {
        config: blob_path(&image.id),
        repo_tags: tags.iter().map(Reference::familiar).collect(),
        layers: image.diff_ids().iter().map(blob_path).collect(),
        parent: image
            .parent()
            .filter(|parent| selection.contains_key(parent))
            .cloned(),
    };
    selection.values().map(entry_for).collect()
}

fn repositories(selection: &Selection) -> Repositories<'_> {
    let mut repositories = Repositories::new();
    for SelectedImage { image, tags, .. } in selection.values() {
        let Some(top_layer) = image.diff_ids().last() else {
            continue;
        };
        for tag in tags {
            let repository = repositories.entry(tag.repository.familiar()).or_default();
            repository.insert(tag.version.to_string(), top_layer.id());
        }
    }
    repositories
}

impl Images {
    /// Starts an archive of the named images.
    ///
    /// A repository's name stands for all its tags. An image that is asked for by id or digest is saved unnamed.
    pub fn save(
        self: &Arc<Self>,
        names: &[String],
        platform: Option<&Platform>,
    ) -> Result<ArchiveStream> {
        if names.is_empty() {
            return Err(Error::invalid("no image was named"));
        }
        let selection = select(&mut lock(&self.catalog), names)?;
        if let Some(wanted) = platform
            && selection
                .values()
                .any(|selected| wanted.distance(&selected.image.config.platform()).is_none())
        {
            return Err(Error::NotFound(format!(
                "no suitable export target found for platform {wanted}"
            )));
        }
        Ok(ArchiveStream {
            images: self.clone(),
            documents: Some(self.encode_documents(&selection)?),
            remaining_layers: selection
                .values()
                .flat_map(|selected| selected.image.diff_ids())
                .cloned()
                .collect(),
            selection,
            current_layer: None,
            has_ended: false,
        })
    }

    /// Encodes every member of the archive but the layers.
    fn encode_documents(&self, selection: &Selection) -> Result<Vec<u8>> {
        let mut archive = Vec::new();
        for path in ["blobs", "blobs/sha256"] {
            let directory = Entry::new(EntryType::Directory, path, 0o755);
            archive.extend(directory.header().context("write the archive")?);
        }
        let mut oci_entries = Vec::new();
        for SelectedImage { image, tags, .. } in selection.values() {
            let manifest = self.oci_manifest(image).encode(media_types::OCI_MANIFEST)?;
            let target = Descriptor::of(media_types::OCI_MANIFEST, &manifest);
            archive.extend(layout::dated_member(
                &blob_path(&image.id),
                image.raw_config().as_bytes(),
                created(image),
            )?);
            archive.extend(member(&blob_path(&target.digest), &manifest)?);
            oci_entries.extend(layout::entries(&target, tags));
        }
        archive.extend(layout::index(&oci_entries)?);
        let docker_index = to_sorted_json(&docker_index(selection))?;
        archive.extend(member(DOCKER_INDEX, docker_index.as_bytes())?);
        let repositories = to_sorted_json(&repositories(selection))?;
        archive.extend(member("repositories", repositories.as_bytes())?);
        Ok(archive)
    }

    /// Describes an image with its layers uncompressed, as they are saved.
    fn oci_manifest(&self, image: &Image) -> Manifest {
        let describe_layer = |diff_id: &Digest| {
            let size = self.size_of([diff_id]);
            Descriptor::new(media_types::OCI_PLAIN_LAYER, diff_id.clone(), size)
        };
        Manifest {
            config: Descriptor::of(media_types::OCI_CONFIG, image.raw_config().as_bytes()),
            layers: image.diff_ids().iter().map(describe_layer).collect(),
        }
    }
}

impl ArchiveStream {
    /// Returns the next piece of the archive, which may be empty, or `None` after the last.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        if let Some(documents) = self.documents.take() {
            return Ok(Some(documents));
        }
        if let Some(layer) = &mut self.current_layer {
            if let Some(chunk) = layer.tar.next().await? {
                return Ok(Some(chunk));
            }
            let padding = padding(layer.size).to_vec();
            self.current_layer = None;
            return Ok(Some(padding));
        }
        if let Some(diff_id) = self.remaining_layers.pop_first() {
            let size = self.images.size_of([&diff_id]);
            let tar = self.images.layers.open(&diff_id)?;
            self.current_layer = Some(CurrentLayer { tar, size });
            let mut images = self.selection.values().map(|selected| &selected.image);
            let owner = images.find(|image| image.diff_ids().contains(&diff_id));
            return layout::header(
                &blob_path(&diff_id),
                size,
                owner.map_or(0, |image| created(image)),
            )
            .map(Some);
        }
        if self.has_ended {
            return Ok(None);
        }
        self.has_ended = true;
        for selected in self.selection.values() {
            self.images.publish_event(&selected.image, "save");
        }
        Ok(Some(END_OF_ARCHIVE.to_vec()))
    }
}
