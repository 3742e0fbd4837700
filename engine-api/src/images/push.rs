//! `docker push`.

use std::collections::HashMap;
use std::fs::File;
use std::sync::Arc;

use futures_util::future::try_join_all;
use tokio::sync::Semaphore;

use super::registry::{Credentials, Delivery, Descriptor, Manifest, Registry, Transfer};
use super::{Image, Images, Pin, Reference, Repository, Version, media_types};
use crate::digest::Digest;
use crate::error::{Context, Error, Result};
use crate::lock;

const CONCURRENT_UPLOADS: usize = 5;

pub struct PushRequest {
    pub repository: Repository,
    /// Without one, every tag is pushed.
    pub version: Option<Version>,
    pub credentials: Credentials,
}

pub enum PushProgress {
    /// With the layer's diff id.
    Layer(Digest, PushStep),
    /// A tag, and the manifest that it now leads to.
    Finished(Version, Descriptor),
}

pub enum PushStep {
    Queued,
    Uploading { done: u64, total: u64 },
    Retrying { seconds: u64 },
    Delivered(Delivery),
}

type Report<'a> = &'a (dyn Fn(PushProgress) + Sync);

impl Images {
    pub async fn push(&self, request: &PushRequest, report: Report<'_>) -> Result<()> {
        let (tagged, repository) = (self.tagged_for(request)?, &request.repository);
        let endpoint = self.registries.origin(repository.domain());
        let registry = Registry::to_push(&endpoint, repository, &request.credentials).await?;
        for (name, image, _pin) in tagged {
            let manifest = self.push_one(&registry, &name, &image, report).await?;
            let by_digest = Reference {
                repository: repository.clone(),
                version: Version::Digest(manifest.digest.clone()),
            };
            let mut catalog = lock(&self.catalog);
            if catalog.references.get(&name) == Some(&image.id) {
                self.record(&mut catalog, &image, &[by_digest], |_| ())?;
            }
            self.announce(&image, "push", name.familiar(), repository.familiar());
            report(PushProgress::Finished(name.version, manifest));
        }
        Ok(())
    }

    fn tagged_for(&self, request: &PushRequest) -> Result<Vec<(Reference, Arc<Image>, Pin)>> {
        if matches!(request.version, Some(Version::Digest(_))) {
            return Err(Error::invalid("cannot push a digest reference"));
        }
        let is_wanted = |name: &&Reference| {
            name.repository == request.repository
                && request
                    .version
                    .as_ref()
                    .map_or(name.is_tag(), |tag| *tag == name.version)
        };
        let names: Vec<_> = lock(&self.catalog)
            .references
            .keys()
            .filter(is_wanted)
            .cloned()
            .collect();
        if names.is_empty() {
            let tag = request
                .version
                .as_ref()
                .map(|tag| format!(":{tag}"))
                .unwrap_or_default();
            let name = request.repository.familiar();
            return Err(Error::NotFound(format!(
                "An image does not exist locally with the tag: {name}{tag}"
            )));
        }
        let pinned = |name: Reference| {
            self.find_and_pin(&name.to_string())
                .map(|(image, pin)| (name, image, pin))
        };
        names.into_iter().map(pinned).collect()
    }

    /// For each layer, another repository of the same registry that it was pulled from or pushed to.
    fn mount_sources(&self, target: &Repository) -> HashMap<Digest, Repository> {
        let (catalog, mut sources) = (lock(&self.catalog), HashMap::new());
        for (name, id) in &catalog.references {
            if !name.is_tag()
                && name.repository.domain() == target.domain()
                && name.repository != *target
            {
                let diff_ids = catalog
                    .images
                    .get(id)
                    .into_iter()
                    .flat_map(|image| &image.config.rootfs.diff_ids);
                sources.extend(diff_ids.map(|diff_id| (diff_id.clone(), name.repository.clone())));
            }
        }
        sources
    }

    /// The manifest goes last, so the tag never leads to an image that is not whole.
    async fn push_one(
        &self,
        registry: &Registry<'_>,
        name: &Reference,
        image: &Image,
        report: Report<'_>,
    ) -> Result<Descriptor> {
        let (sources, slots) = (
            &self.mount_sources(&name.repository),
            &Semaphore::new(CONCURRENT_UPLOADS),
        );
        let mut uploads = Vec::new();
        for diff_id in &image.config.rootfs.diff_ids {
            let step = move |step| report(PushProgress::Layer(diff_id.clone(), step));
            step(PushStep::Queued);
            uploads.push(async move {
                let _slot = slots.acquire().await;
                self.push_layer(registry, diff_id, sources.get(diff_id), step)
                    .await
            });
        }
        let layers = try_join_all(uploads).await?;

        let mut writer = self.layers.writer()?;
        writer.append(image.raw_config().as_bytes())?;
        let (path, digest, size) = writer.finish()?;
        let config = Descriptor::new(media_types::DOCKER_CONFIG, digest, size);
        registry
            .upload(
                &config,
                File::open(&path).context("open the image's configuration")?,
                None,
                drop,
            )
            .await?;

        let manifest = Manifest { config, layers }.encode(media_types::DOCKER_MANIFEST)?;
        registry
            .put_manifest(&name.version, media_types::DOCKER_MANIFEST, &manifest)
            .await?;
        Ok(Descriptor::of(media_types::DOCKER_MANIFEST, &manifest))
    }

    async fn push_layer(
        &self,
        registry: &Registry<'_>,
        diff_id: &Digest,
        source: Option<&Repository>,
        step: impl Fn(PushStep),
    ) -> Result<Descriptor> {
        // An image may have the same layer twice, and the second then finds it there.
        let _turn = self
            .uploads
            .lock(&Digest::of(
                format!("{} {diff_id}", registry.repository).as_bytes(),
            ))
            .await;
        let (file, digest) = self.layers.gzipped(diff_id).await?;
        let total = file.metadata().context("measure the layer")?.len();
        let blob = Descriptor::new(media_types::DOCKER_GZIP_LAYER, digest, total);
        let progress = |transfer| match transfer {
            Transfer::Moved(done) => step(PushStep::Uploading { done, total }),
            Transfer::Retrying(wait) => step(PushStep::Retrying {
                seconds: wait.as_secs().max(1),
            }),
        };
        step(PushStep::Delivered(
            registry.upload(&blob, file, source, progress).await?,
        ));
        Ok(blob)
    }
}
