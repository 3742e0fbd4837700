//! `docker pull`: resolves a name, downloads the missing layers, and builds the image's disk as they arrive.

use std::sync::Arc;

use futures_util::future::try_join_all;
use tokio::sync::{Semaphore, oneshot};

use super::catalog_writer::Edit;
use super::growing_file::GrowingFile;
use super::layer_reader::LayerReader;
use super::layer_writer::check_layer_size;
use super::registry::{Credentials, Descriptor, RepositoryClient, TransferProgress};
use super::{Image, Images, LayerLease, Platform};
use crate::digest::Digest;
use crate::error::{Error, Result};
use crate::lock;
use crate::reference::{Reference, Repository, Version};

/// How many layers one pull downloads at a time. It is Docker's default.
const CONCURRENT_DOWNLOADS: usize = 3;

/// What to pull, and as whom.
pub struct PullRequest {
    pub repository: Repository,
    /// With `None`, every tag is pulled.
    pub version: Option<Version>,
    /// With `None`, an index yields the host's platform, and an image for any other CPU is accepted too.
    pub platform: Option<Platform>,
    pub credentials: Credentials,
}

/// What a pull reports, in the order of the variants.
pub enum PullProgress {
    /// The name has been resolved to a manifest.
    Started(Reference),
    /// The layer whose blob has this digest has reached a step.
    Layer(Digest, LayerStep),
    /// The image is recorded. This is the digest of the manifest or index that the name led to.
    Resolved(Digest),
    /// Every requested tag is done. `changed` says whether any now names another image than before.
    Finished { name: String, changed: bool },
}

/// How far one layer of a pull has got. `done` and `total` are bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LayerStep {
    /// The layer was already stored.
    Present,
    Queued,
    Downloading {
        done: u64,
        total: u64,
    },
    Retrying {
        seconds: u64,
    },
    Verifying,
    Downloaded,
    Extracting {
        done: u64,
        total: u64,
    },
    Complete,
}

type Report<'a> = &'a (dyn Fn(PullProgress) + Sync);

/// A layer that has yet to be added to the image's disk.
struct PendingLayer<'a, F> {
    diff_id: &'a Digest,
    is_new: bool,
    /// Gives the layer's file once this pull has begun to download it. It is closed if the layer is stored without that.
    begun: oneshot::Receiver<GrowingFile>,
    stored: oneshot::Receiver<()>,
    report_step: F,
}

impl PullRequest {
    fn reference(&self, version: Version) -> Reference {
        Reference {
            repository: self.repository.clone(),
            version,
        }
    }

    /// Refuses an image that is not for the requested platform, or that cannot be used here.
    fn check(&self, reference: &Reference, image: &Image, layers: &[Descriptor]) -> Result<()> {
        let refusal = |reason: String| {
            let name = reference.familiar();
            Error::Invalid(format!("image with reference {name} {reason}"))
        };
        let actual = image.config.platform();
        if let Some(wanted) = &self.platform
            && wanted.distance(&actual).is_none()
        {
            return Err(refusal(format!(
                "was found but does not match the specified platform: wanted {wanted}, actual: {actual}"
            )));
        }
        image.validate(layers.len()).map_err(refusal)?;
        layers
            .iter()
            .try_for_each(|layer| check_layer_size(layer.size))
    }
}

impl Images {
    /// Pulls from the first mirror that works, or else from the registry itself, whose error is the one returned.
    pub async fn pull(&self, request: &PullRequest, report: Report<'_>) -> Result<()> {
        request.repository.check_not_scratch()?;
        let every_tag = || Version::Tag("*".to_owned());
        let version = request.version.clone().unwrap_or_else(every_tag);
        self.check_arrival(&[request.reference(version)])?;

        let mut mirror_errors = String::new();
        for endpoint in self.registries.endpoints(request.repository.domain()) {
            let attempt = async {
                let client = RepositoryClient::for_pull(
                    &endpoint,
                    &request.repository,
                    &request.credentials,
                )
                .await?;
                self.pull_from(&client, request, report).await
            };
            let Err(error) = attempt.await else { break };
            // The layers that did arrive belong to no image.
            self.collect_garbage();
            if !endpoint.is_mirror {
                return Err(match error {
                    Error::Internal(message) => Error::Internal(mirror_errors + &message),
                    error => error,
                });
            }
            mirror_errors += &format!("the mirror {}: {error}; ", endpoint.url);
        }
        Ok(())
    }

    async fn pull_from(
        &self,
        client: &RepositoryClient<'_>,
        request: &PullRequest,
        report: Report<'_>,
    ) -> Result<()> {
        let versions = match &request.version {
            Some(version) => vec![version.clone()],
            None => client.tags().await?,
        };
        let mut changed = false;
        for version in versions {
            changed |= self.pull_version(client, request, version, report).await?;
        }
        let name = match &request.version {
            Some(version) => request.reference(version.clone()).familiar(),
            None => request.repository.familiar(),
        };
        report(PullProgress::Finished { name, changed });
        Ok(())
    }

    /// Pulls one tag or digest, and returns whether it now names another image than before.
    async fn pull_version(
        &self,
        client: &RepositoryClient<'_>,
        request: &PullRequest,
        version: Version,
        report: Report<'_>,
    ) -> Result<bool> {
        let reference = request.reference(version);
        if let Some((digest, image, lease)) =
            self.find_present(client, request, &reference.version).await
        {
            report(PullProgress::Started(reference.clone()));
            self.root_disk(&lease).await?;
            return self.record_pulled(request, &reference, digest, &image, report);
        }
        let platform = request.platform.as_ref().unwrap_or(&self.best_platform);
        let (digest, manifest) = client.resolve(&reference, platform).await?;
        report(PullProgress::Started(reference.clone()));
        let known = self.get(&manifest.config.digest);
        let image = match &known {
            Some(image) => image.clone(),
            None => Image::from_config(client.config(&manifest.config).await?)?,
        };
        request.check(&reference, &image, &manifest.layers)?;

        let lease = self.lease(image.diff_ids());
        // The stored layers of an image that is already here are not listed.
        let report_layer = |progress| {
            if known.is_none() || !matches!(progress, PullProgress::Layer(_, LayerStep::Present)) {
                report(progress);
            }
        };
        self.download_and_build(client, &manifest.layers, &lease, &report_layer)
            .await?;
        self.record_pulled(request, &reference, digest, &image, report)
    }

    /// Returns the digest that `version` has in the registry, and its image, if that is here whole.
    async fn find_present(
        &self,
        client: &RepositoryClient<'_>,
        request: &PullRequest,
        version: &Version,
    ) -> Option<(Digest, Arc<Image>, LayerLease)> {
        let is_of_repository =
            |name: &Reference| !name.is_tag() && name.repository == request.repository;
        if !lock(&self.catalog).references.keys().any(is_of_repository) {
            return None;
        }
        let digest = client.digest_of(version).await?;
        let name = request.reference(Version::Digest(digest.clone()));
        let (image, lease) = self.find_and_lease(&name.to_string()).ok()?;
        // The digest may be that of an index, from which an earlier pull took another platform.
        let actual = image.config.platform();
        let fits = match &request.platform {
            Some(wanted) => wanted.distance(&actual) == Some(0),
            None => {
                self.best_platform.has_cpu_of(&actual)
                    && self.best_platform.distance(&actual).is_some()
            }
        };
        (fits && lease.iter().all(|diff_id| self.layers.has(diff_id)))
            .then_some((digest, image, lease))
    }

    /// Gives a pulled image its names, and returns whether `reference` named another before.
    fn record_pulled(
        &self,
        request: &PullRequest,
        reference: &Reference,
        digest: Digest,
        image: &Arc<Image>,
        report: Report<'_>,
    ) -> Result<bool> {
        let names = [
            reference.clone(),
            request.reference(Version::Digest(digest.clone())),
        ];
        let mut changed = false;
        let _change = self.catalog_writer.apply(|catalog| {
            changed = catalog.references.get(reference) != Some(&image.id);
            Ok(Edit::put(catalog.current(image), &names))
        })?;
        let repository = request.repository.familiar();
        self.publish_named_event(image, "pull", reference.familiar(), repository);
        report(PullProgress::Resolved(digest));
        Ok(changed)
    }

    /// Downloads layers side by side, while the disk is built from them one by one, bottom first. Each is verified and
    /// unpacked as its bytes arrive.
    async fn download_and_build(
        &self,
        client: &RepositoryClient<'_>,
        blobs: &[Descriptor],
        diff_ids: &[Digest],
        report: Report<'_>,
    ) -> Result<()> {
        let slots = &Semaphore::new(CONCURRENT_DOWNLOADS);
        let mut downloads = Vec::new();
        let mut pending = Vec::new();
        for (blob, diff_id) in blobs.iter().zip(diff_ids) {
            let report_step = move |step| report(PullProgress::Layer(blob.digest.clone(), step));
            let is_new = !self.layers.has(diff_id);
            report_step(if is_new {
                LayerStep::Queued
            } else {
                LayerStep::Present
            });
            let (follower, begun) = oneshot::channel();
            let (signal, stored) = oneshot::channel();
            downloads.push(async move {
                let _slot = slots.acquire().await;
                self.download(client, blob, diff_id, follower, report_step)
                    .await?;
                // Nobody listens if the build has failed, and that error ends the pull.
                let _ = signal.send(());
                Ok::<_, Error>(())
            });
            pending.push(PendingLayer {
                diff_id,
                is_new,
                begun,
                stored,
                report_step,
            });
        }
        tokio::try_join!(try_join_all(downloads), self.build_disk(pending))?;
        Ok(())
    }

    async fn build_disk(&self, layers: Vec<PendingLayer<'_, impl Fn(LayerStep)>>) -> Result<()> {
        let mut stack = self.empty_stack().await?;
        for layer in layers {
            let PendingLayer { diff_id, .. } = layer;
            let stored = async {
                if layer.stored.await.is_err() {
                    // The download has failed. Its error is the one to report, and cancels this future.
                    std::future::pending::<()>().await;
                }
            };
            // The size is known once the download is stored, and clients expect to hear of that first.
            let progress = |done| {
                if let Some(total) = self.layers.size(diff_id) {
                    (layer.report_step)(LayerStep::Extracting { done, total });
                }
            };
            if let Ok(blob) = layer.begun.await {
                stack.push_arriving(diff_id, blob, stored, progress).await?;
                progress(self.size_of([diff_id]));
            } else {
                stored.await;
                stack.push(diff_id, progress).await?;
            }
            if layer.is_new {
                (layer.report_step)(LayerStep::Complete);
            }
        }
        stack.finish().await?;
        Ok(())
    }

    /// Downloads and stores a layer, unless it is stored already or by a concurrent pull. `follower` gets a reader of
    /// the download when that begins.
    async fn download(
        &self,
        client: &RepositoryClient<'_>,
        blob: &Descriptor,
        diff_id: &Digest,
        follower: oneshot::Sender<GrowingFile>,
        report_step: impl Fn(LayerStep),
    ) -> Result<()> {
        let _downloading = self.downloads.lock(diff_id).await;
        if self.layers.has(diff_id) {
            return Ok(());
        }
        let progress = |progress| {
            report_step(match progress {
                TransferProgress::Bytes(done) => LayerStep::Downloading {
                    done,
                    total: blob.size,
                },
                TransferProgress::Retrying(delay) => LayerStep::Retrying {
                    seconds: delay.as_secs().max(1),
                },
            });
        };
        let writer = self.layers.writer()?;
        // Nobody listens if the build has failed, and that error ends the pull.
        let _ = follower.send(writer.follow()?);
        let tar = LayerReader::new(writer.follow()?, diff_id);
        let download = async {
            let file = client.download(blob, writer, progress).await?;
            report_step(LayerStep::Verifying);
            Ok::<_, Error>(file)
        };
        // A download that is not the blob explains a bad tar, so its error comes first.
        let (file, size) = tokio::try_join!(download, async { Ok(tar.verify().await) })?;
        self.layers.add_verified(file, diff_id, size?).await?;
        report_step(LayerStep::Downloaded);
        Ok(())
    }
}
