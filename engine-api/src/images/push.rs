//! `docker push`: uploads an image's layers and configuration, and then a manifest that names them.

use std::collections::HashMap;
use std::slice;
use std::sync::Arc;

use futures_util::future::try_join_all;
use tokio::sync::Semaphore;

use super::catalog_writer::Edit;
use super::registry::{
    Credentials, Descriptor, Manifest, RepositoryClient, TransferProgress, UploadOutcome,
};
use super::{Image, Images, LayerLease, media_types};
use crate::digest::Digest;
use crate::error::{Context, Error, Result};
use crate::lock;
use crate::reference::{Reference, Repository, Version};

/// How many layers one push uploads at a time. It is Docker's default.
const CONCURRENT_UPLOADS: usize = 5;

/// What to push, and as whom.
pub struct PushRequest {
    pub repository: Repository,
    /// With `None`, every tag is pushed.
    pub version: Option<Version>,
    /// The platform that each image must be for.
    pub platform: Option<super::Platform>,
    pub credentials: Credentials,
}

/// What a push reports.
pub enum PushProgress {
    /// The layer with this diff id has reached a step.
    Layer(Digest, PushStep),
    /// This tag now leads to this manifest in the registry.
    Finished(Version, Descriptor),
}

/// How far one layer of a push has got. `done` and `total` are bytes.
pub enum PushStep {
    Queued,
    Uploading {
        done: u64,
        total: u64,
    },
    Retrying {
        seconds: u64,
    },
    /// The repository now has the layer.
    Delivered(UploadOutcome),
}

type Report<'a> = &'a (dyn Fn(PushProgress) + Sync);

/// A tag to push. Its image may be removed meanwhile, so the layers are leased.
struct TaggedImage {
    tag: Reference,
    image: Arc<Image>,
    _lease: LayerLease,
}

impl Images {
    /// Pushes to the registry itself, never to a mirror, and gives each image the digest reference that results.
    pub async fn push(&self, request: &PushRequest, report: Report<'_>) -> Result<()> {
        let repository = &request.repository;
        let images = self.images_to_push(request)?;
        let endpoint = self.registries.origin(repository.domain());
        let client =
            RepositoryClient::for_push(&endpoint, repository, &request.credentials).await?;
        for TaggedImage { tag, image, _lease } in images {
            let manifest = self.push_image(&client, &tag, &image, report).await?;
            let by_digest = Reference {
                repository: repository.clone(),
                version: Version::Digest(manifest.digest.clone()),
            };
            let _change = self.catalog_writer.apply(|catalog| {
                // The tag may have been moved or removed during the push.
                if catalog.references.get(&tag) != Some(&image.id) {
                    return Ok(Vec::new());
                }
                Ok(Edit::put(
                    catalog.current(&image),
                    slice::from_ref(&by_digest),
                ))
            })?;
            self.publish_named_event(&image, "push", tag.familiar(), repository.familiar());
            report(PushProgress::Finished(tag.version, manifest));
        }
        Ok(())
    }

    fn images_to_push(&self, request: &PushRequest) -> Result<Vec<TaggedImage>> {
        if matches!(request.version, Some(Version::Digest(_))) {
            return Err(Error::invalid("cannot push a digest reference"));
        }
        let is_requested = |name: &&Reference| {
            name.repository == request.repository
                && match &request.version {
                    Some(tag) => *tag == name.version,
                    None => name.is_tag(),
                }
        };
        let tags: Vec<_> = lock(&self.catalog)
            .references
            .keys()
            .filter(is_requested)
            .cloned()
            .collect();
        if tags.is_empty() {
            let mut name = request.repository.familiar();
            if let Some(tag) = &request.version {
                name += &format!(":{tag}");
            }
            return Err(Error::NotFound(format!(
                "An image does not exist locally with the tag: {name}"
            )));
        }
        let mut images = Vec::new();
        for tag in tags {
            let (image, _lease) = self.find_and_lease(&tag.to_string())?;
            if let Some(wanted) = &request.platform {
                image.check_platform(&tag.familiar(), wanted)?;
            }
            images.push(TaggedImage { tag, image, _lease });
        }
        Ok(images)
    }

    /// Finds, for each diff id, another repository of the same registry that the layer was pulled from or pushed to.
    fn mount_sources(&self, target: &Repository) -> HashMap<Digest, Repository> {
        let catalog = lock(&self.catalog);
        let mut sources = HashMap::new();
        for (name, id) in &catalog.references {
            // Only a digest reference shows that the registry has had the image.
            if !name.is_tag()
                && name.repository.domain() == target.domain()
                && name.repository != *target
                && let Some(image) = catalog.images.get(id)
            {
                for diff_id in image.diff_ids() {
                    sources.insert(diff_id.clone(), name.repository.clone());
                }
            }
        }
        sources
    }

    /// Pushes one image and returns its manifest's descriptor.
    ///
    /// The manifest goes last, so the tag never leads to an image that is not whole.
    async fn push_image(
        &self,
        client: &RepositoryClient<'_>,
        tag: &Reference,
        image: &Image,
        report: Report<'_>,
    ) -> Result<Descriptor> {
        let sources = &self.mount_sources(&tag.repository);
        let slots = &Semaphore::new(CONCURRENT_UPLOADS);
        let mut uploads = Vec::new();
        for diff_id in image.diff_ids() {
            let report_step = move |step| report(PushProgress::Layer(diff_id.clone(), step));
            report_step(PushStep::Queued);
            uploads.push(async move {
                let _slot = slots.acquire().await;
                self.push_layer(client, diff_id, sources.get(diff_id), report_step)
                    .await
            });
        }
        let layers = try_join_all(uploads).await?;
        let config = self.push_config(client, image).await?;

        let manifest = Manifest { config, layers }.encode(media_types::DOCKER_MANIFEST)?;
        client
            .put_manifest(&tag.version, media_types::DOCKER_MANIFEST, &manifest)
            .await?;
        Ok(Descriptor::of(media_types::DOCKER_MANIFEST, &manifest))
    }

    async fn push_config(
        &self,
        client: &RepositoryClient<'_>,
        image: &Image,
    ) -> Result<Descriptor> {
        // An upload reads from a file, so the configuration is put in one.
        let mut writer = self.layers.writer()?;
        writer.append(image.raw_config().as_bytes())?;
        let config = writer.finish()?;
        let file = config
            .file
            .open()
            .context("open the image's configuration")?;
        let blob = Descriptor::new(media_types::DOCKER_CONFIG, config.digest, config.size);
        client.upload(&blob, file, None, |_| ()).await?;
        Ok(blob)
    }

    async fn push_layer(
        &self,
        client: &RepositoryClient<'_>,
        diff_id: &Digest,
        mount_source: Option<&Repository>,
        report_step: impl Fn(PushStep),
    ) -> Result<Descriptor> {
        // An image may have the same layer twice. The second upload waits, and then finds it in the repository.
        let key = format!("{} {diff_id}", client.repository);
        let _uploading = self.uploads.lock(&key).await;
        let gzip = self.layers.open_gzip(diff_id).await?;
        let blob = Descriptor::new(media_types::DOCKER_GZIP_LAYER, gzip.digest, gzip.size);
        let progress = |progress| {
            report_step(match progress {
                TransferProgress::Bytes(done) => PushStep::Uploading {
                    done,
                    total: blob.size,
                },
                TransferProgress::Retrying(delay) => PushStep::Retrying {
                    seconds: delay.as_secs().max(1),
                },
            });
        };
        let outcome = client
            .upload(&blob, gzip.file, mount_source, progress)
            .await?;
        report_step(PushStep::Delivered(outcome));
        Ok(blob)
    }
}
