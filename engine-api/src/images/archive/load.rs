//! `docker load`: reads an archive's list of images, stores their layers, builds their disks and records them.

use std::io::Read;
use std::sync::Arc;

use tokio::task::spawn_blocking;

use super::members::Members;
use super::{DOCKER_INDEX, DockerIndexEntry, layout};
use crate::digest::Digest;
use crate::error::{Context, Error, Result};
use crate::go_json;
use crate::images::catalog_writer::Edit;
use crate::images::{Image, Images, Platform};
use crate::reference::Reference;

/// What a load reports.
pub enum LoadProgress {
    /// A layer is being added to an image's disk. `done` and `total` are bytes.
    Unpacking {
        diff_id: Digest,
        done: u64,
        total: u64,
    },
    /// This name has been taken from the image with this id.
    Renamed(Reference, Digest),
    /// An image has been loaded under this name.
    Named(Reference),
    /// The image with this id has been loaded without a name.
    Unnamed(Digest),
}

type Report<'a> = &'a (dyn Fn(LoadProgress) + Sync);

/// An image that the archive lists.
struct ArchivedImage {
    image: Arc<Image>,
    /// For each layer, the digest of its file. It is `None` if the archive has nothing at the layer's path.
    blobs: Vec<Option<Digest>>,
    names: Vec<Reference>,
    parent: Option<Digest>,
}

/// Parses a configuration from the archive, and checks that an image with this many layers can be used.
fn parse_image(config: Option<Vec<u8>>, layers: usize) -> Result<Arc<Image>> {
    let config = config.ok_or_else(|| {
        Error::invalid("an image's configuration is missing from the archive, or damaged")
    })?;
    let config = String::from_utf8(config).context("read the image's configuration")?;
    let image = Image::from_config(config)?;
    image
        .validate(layers)
        .map_err(|reason| Error::Invalid(format!("image {} {reason}", image.id)))?;
    Ok(image)
}

fn parse_tag(text: &str) -> Result<Reference> {
    let name_it = |error: Error| error.prefixed(format_args!("the name {text:?}"));
    let tag: Reference = text.parse().map_err(name_it)?;
    tag.require_tag().map_err(name_it)?;
    Ok(tag)
}

fn read_docker_index(members: &Members, index: &[u8]) -> Result<Vec<ArchivedImage>> {
    let entries: Option<Vec<DockerIndexEntry>> = go_json::from_slice(index)
        .map_err(|error| Error::Invalid(format!("invalid {DOCKER_INDEX}: {error}")))?;
    let mut images = Vec::new();
    for entry in entries.unwrap_or_default() {
        let tags = entry.repo_tags.iter();
        let paths = entry.layers.iter();
        images.push(ArchivedImage {
            names: tags.map(|tag| parse_tag(tag)).collect::<Result<_>>()?,
            image: parse_image(members.document_at(&entry.config)?, entry.layers.len())?,
            blobs: paths.map(|path| members.digest_at(path).cloned()).collect(),
            parent: entry.parent,
        });
    }
    Ok(images)
}

fn read_oci_index(
    members: &Members,
    index: &[u8],
    wanted: &Platform,
) -> Result<Vec<ArchivedImage>> {
    let mut images = Vec::new();
    for (name, manifest) in layout::images(index, wanted, |digest| members.document(digest))? {
        let config = members.document(&manifest.config.digest)?;
        let layers = manifest.layers.into_iter();
        images.push(ArchivedImage {
            image: parse_image(config, layers.len())?,
            blobs: layers.map(|layer| Some(layer.digest)).collect(),
            names: Vec::from_iter(name),
            parent: None,
        });
    }
    Ok(images)
}

/// Lists an archive's images, from Docker's index if it has both kinds. With a `platform`, those for others are
/// left out. It blocks.
fn read_index(members: &Members, platform: Option<&Platform>) -> Result<Vec<ArchivedImage>> {
    let mut images = if let Some(index) = members.document_at(DOCKER_INDEX)? {
        read_docker_index(members, &index)?
    } else if let Some(index) = members.document_at(layout::INDEX)? {
        read_oci_index(members, &index, platform.unwrap_or(&Platform::host()))?
    } else {
        return Err(Error::Invalid(format!(
            "the archive has neither {DOCKER_INDEX} nor {}; for a tar of files, use docker import",
            layout::INDEX
        )));
    };
    images.retain(|archived| {
        platform.is_none_or(|wanted| wanted.distance(&archived.image.config.platform()).is_some())
    });
    if images.is_empty() {
        let wanted = platform.map_or("Linux".to_owned(), Platform::to_string);
        return Err(Error::Invalid(format!(
            "the archive lists no image for {wanted}"
        )));
    }
    Ok(images)
}

impl Images {
    /// Loads the archive in `source`, which is read on a thread where it may block.
    ///
    /// Each image is recorded once its layers are verified and its disk is built, so those before a bad one stay.
    pub async fn load_archive(
        &self,
        source: impl Read + Send + 'static,
        platform: Option<Platform>,
        report: Report<'_>,
    ) -> Result<()> {
        let store = self.store.clone();
        let spool = move || {
            let members = Members::spool(source, &store.partial()?)?;
            let images = read_index(&members, platform.as_ref())?;
            Ok::<_, Error>((members, images))
        };
        let (mut members, images) = spawn_blocking(spool).await.context("read the archive")??;
        for archived in &images {
            self.check_arrival(&archived.names)?;
        }
        // All are leased from the start, because a layer that two images share can be taken out of `members` once.
        let leases: Vec<_> = images
            .iter()
            .map(|archived| self.lease(archived.image.diff_ids()))
            .collect();
        for archived in &images {
            if let Err(error) = self.load_image(&mut members, archived, report).await {
                drop(leases);
                self.collect_garbage();
                return Err(error);
            }
        }
        // Parents are set last, because one may be listed after its child.
        for archived in &images {
            if let Some(parent) = &archived.parent {
                self.register(archived.image.raw_config().to_owned(), Some(parent))?;
            }
        }
        Ok(())
    }

    async fn load_image(
        &self,
        members: &mut Members,
        archived: &ArchivedImage,
        report: Report<'_>,
    ) -> Result<()> {
        let diff_ids = archived.image.diff_ids();
        for (diff_id, blob) in diff_ids.iter().zip(&archived.blobs) {
            if self.layers.has(diff_id) {
                continue;
            }
            let Some(file) = blob.as_ref().and_then(|blob| members.take(blob)) else {
                return Err(Error::Invalid(format!(
                    "layer {diff_id} is missing from the archive, or damaged"
                )));
            };
            self.layers.add(file, diff_id).await?;
        }
        let mut stack = self.empty_stack().await?;
        for diff_id in diff_ids {
            let total = self.size_of([diff_id]);
            let progress = |done| {
                report(LoadProgress::Unpacking {
                    diff_id: diff_id.clone(),
                    done,
                    total,
                });
            };
            stack.push(diff_id, progress).await?;
        }
        stack.finish().await?;
        self.record_loaded(archived, report)
    }

    fn record_loaded(&self, archived: &ArchivedImage, report: Report<'_>) -> Result<()> {
        let ArchivedImage { image, names, .. } = archived;
        let mut former_ids = Vec::new();
        let _change = self.catalog_writer.apply(|catalog| {
            let id_of = |name| catalog.references.get(name).cloned();
            former_ids = names.iter().map(id_of).collect();
            Ok(Edit::put(catalog.current(image), names))
        })?;
        for (name, former_id) in names.iter().zip(former_ids) {
            if let Some(former_id) = former_id
                && former_id != image.id
            {
                report(LoadProgress::Renamed(name.clone(), former_id));
            }
            report(LoadProgress::Named(name.clone()));
        }
        if names.is_empty() {
            report(LoadProgress::Unnamed(image.id.clone()));
        }
        self.publish_event(image, "load");
        Ok(())
    }
}
