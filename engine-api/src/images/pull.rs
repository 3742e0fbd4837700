//! `docker pull`: resolves a name, fetches the layers that we lack, and has the image's disk built meanwhile.

use futures_util::future::try_join_all;
use tempfile::NamedTempFile;
use tokio::sync::{Semaphore, oneshot};

use super::layers::check_size;
use super::registry::{Credentials, Descriptor, Manifest, Registry, Transfer};
use super::{Image, Images, Platform, Reference, Version};
use crate::digest::Digest;
use crate::error::{Context, Error, Result};
use crate::lock;
use crate::reference::Repository;

const CONCURRENT_DOWNLOADS: usize = 3;

pub struct PullRequest {
    pub repository: Repository,
    /// Without one, every tag is pulled.
    pub version: Option<Version>,
    pub platform: Option<Platform>,
    pub credentials: Credentials,
}

pub enum Progress {
    /// The name has been resolved.
    Started(Reference),
    /// With the digest of the layer's blob.
    Layer(Digest, LayerStep),
    /// The digest of the manifest that the name led to.
    Resolved(Digest),
    Finished {
        name: String,
        changed: bool,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LayerStep {
    Present,
    Queued,
    Downloading { done: u64, total: u64 },
    Retrying { seconds: u64 },
    Verifying,
    Downloaded,
    Extracting { done: u64, total: u64 },
    Complete,
}

type Report<'a> = &'a (dyn Fn(Progress) + Sync);

impl Images {
    /// Tries the mirrors and then the registry itself, whose error is the one that counts.
    pub async fn pull(&self, request: &PullRequest, report: Report<'_>) -> Result<()> {
        // With no version, all of them are pulled.
        let version = request
            .version
            .clone()
            .unwrap_or_else(|| Version::Tag("*".to_owned()));
        self.check_arrival(&[Reference {
            repository: request.repository.clone(),
            version,
        }])?;
        let mut mirror_errors = String::new();
        for endpoint in self.registries.endpoints(request.repository.domain()) {
            let attempt = async {
                let registry =
                    Registry::to_pull(&endpoint, &request.repository, &request.credentials).await?;
                self.pull_from(&registry, request, report).await
            };
            let Err(error) = attempt.await else { break };
            // The layers that did arrive belong to no image.
            self.collect_garbage();
            match error {
                error if endpoint.is_mirror => {
                    mirror_errors += &format!("the mirror {}: {error}; ", endpoint.url)
                }
                Error::Internal(message) => return Err(Error::Internal(mirror_errors + &message)),
                error => return Err(error),
            }
        }
        Ok(())
    }

    async fn pull_from(
        &self,
        registry: &Registry<'_>,
        request: &PullRequest,
        report: Report<'_>,
    ) -> Result<()> {
        let reference = |version| Reference {
            repository: request.repository.clone(),
            version,
        };
        let (versions, name) = match &request.version {
            Some(version) => (vec![version.clone()], reference(version.clone()).familiar()),
            None => (registry.tags().await?, request.repository.familiar()),
        };
        let mut changed = false;
        for version in versions {
            changed |= self
                .pull_one(
                    registry,
                    reference(version),
                    request.platform.as_ref(),
                    report,
                )
                .await?;
        }
        report(Progress::Finished { name, changed });
        Ok(())
    }

    /// Says whether the name now means another image than before.
    async fn pull_one(
        &self,
        registry: &Registry<'_>,
        reference: Reference,
        platform: Option<&Platform>,
        report: Report<'_>,
    ) -> Result<bool> {
        let (digest, Manifest { config, layers }) = registry
            .resolve(&reference, platform.unwrap_or(&Platform::host()))
            .await?;
        report(Progress::Started(reference.clone()));
        let known = self.get(&config.digest);
        let image = match &known {
            Some(image) => image.clone(),
            None => Image::parse(registry.config(&config).await?)?,
        };
        let actual = image.config.platform();
        let mismatch = platform.filter(|wanted| wanted.distance(&actual).is_none()).map(|wanted| {
            format!("was found but does not match the specified platform: wanted {wanted}, actual: {actual}")
        });
        if let Some(objection) = mismatch.or_else(|| image.objection(layers.len())) {
            return Err(Error::Invalid(format!(
                "image with reference {} {objection}",
                reference.familiar()
            )));
        }

        layers.iter().try_for_each(|blob| check_size(blob.size))?;
        let pin = self.pin(&image.config.rootfs.diff_ids);
        let quiet_if_known = |progress| {
            if known.is_none() || !matches!(progress, Progress::Layer(_, LayerStep::Present)) {
                report(progress);
            }
        };
        self.fetch_and_build(registry, &layers, &pin, &quiet_if_known)
            .await?;

        let by_digest = Reference {
            repository: reference.repository.clone(),
            version: Version::Digest(digest.clone()),
        };
        let mut catalog = lock(&self.catalog);
        let changed = catalog.references.get(&reference) != Some(&image.id);
        self.record(
            &mut catalog,
            &image,
            &[reference.clone(), by_digest],
            |_| (),
        )?;
        self.announce(
            &image,
            "pull",
            reference.familiar(),
            reference.repository.familiar(),
        );
        report(Progress::Resolved(digest));
        Ok(changed)
    }

    async fn fetch_and_build(
        &self,
        registry: &Registry<'_>,
        blobs: &[Descriptor],
        diff_ids: &[Digest],
        report: Report<'_>,
    ) -> Result<()> {
        let slots = Semaphore::new(CONCURRENT_DOWNLOADS);
        let (mut downloads, mut arrivals) = (Vec::new(), Vec::new());
        for (blob, diff_id) in blobs.iter().zip(diff_ids) {
            let step = move |step| report(Progress::Layer(blob.digest.clone(), step));
            let (arrived, arrival) = oneshot::channel();
            let (is_new, slots) = (!self.layers.has(diff_id), &slots);
            step(if is_new {
                LayerStep::Queued
            } else {
                LayerStep::Present
            });
            downloads.push(async move {
                let _slot = slots.acquire().await;
                self.fetch(registry, blob, diff_id, step)
                    .await
                    .map(|()| arrived.send(()))
            });
            arrivals.push((arrival, diff_id, is_new, step));
        }
        let build = async {
            let mut stack = self.roots.stack(&self.layers).await?;
            for (arrival, diff_id, is_new, step) in arrivals {
                if arrival.await.is_err() {
                    // The download has failed, and its error is about to end this.
                    std::future::pending::<()>().await;
                }
                let total = self.size_of([diff_id]);
                stack
                    .push(diff_id, |done| step(LayerStep::Extracting { done, total }))
                    .await?;
                if is_new {
                    step(LayerStep::Complete);
                }
            }
            stack.finish().await
        };
        tokio::try_join!(try_join_all(downloads), build).map(drop)
    }

    async fn fetch(
        &self,
        registry: &Registry<'_>,
        blob: &Descriptor,
        diff_id: &Digest,
        step: impl Fn(LayerStep),
    ) -> Result<()> {
        let _turn = self.downloads.lock(diff_id).await;
        if self.layers.has(diff_id) {
            return Ok(());
        }
        let mut file =
            NamedTempFile::new_in(self.store.partial()?).context("create a file for the layer")?;
        let progress = |transfer| match transfer {
            Transfer::Moved(done) => step(LayerStep::Downloading {
                done,
                total: blob.size,
            }),
            Transfer::Retrying(wait) => step(LayerStep::Retrying {
                seconds: wait.as_secs().max(1),
            }),
        };
        registry
            .download(blob, file.as_file_mut(), progress)
            .await?;
        step(LayerStep::Verifying);
        self.layers
            .add(file.into_temp_path(), blob.digest.clone(), diff_id)
            .await?;
        step(LayerStep::Downloaded);
        Ok(())
    }
}
