//! Finds the image that `FROM` or `COPY --from` names, and pulls it if need be.

use std::sync::Arc;

use tokio::sync::mpsc;

use super::stage::FinishedStage;
use super::{Build, Report};
use crate::error::Result;
use crate::images::{Image, LayerLease, Platform, PullRequest};
use crate::reference::Reference;

/// The name by which a Dockerfile asks to start from nothing.
const SCRATCH: &str = "scratch";

/// An image whose layers stay on disk while this lives, even if the image is removed. The default is `scratch`.
#[derive(Clone, Default)]
pub struct PinnedImage {
    /// `None` for `scratch`.
    pub image: Option<Arc<Image>>,
    /// The diff ids of the image's layers, bottom first.
    pub layers: LayerLease,
}

impl PinnedImage {
    pub fn new(image: Arc<Image>, layers: LayerLease) -> Self {
        Self {
            image: Some(image),
            layers,
        }
    }
}

impl Build {
    /// Finds what `name` means: one of the earlier `stages`, or `scratch`, or else an image. Without a `platform`, the
    /// request's applies.
    pub(super) async fn resolve_base(
        &self,
        name: &str,
        platform: Option<&Platform>,
        stages: &[FinishedStage],
    ) -> Result<PinnedImage> {
        if let Some(stage) = stages.iter().find(|stage| stage.is_named(name)) {
            return Ok(stage.result.clone());
        }
        if name == SCRATCH {
            // Policy treats what is built from nothing like an image that arrives without a name.
            self.services
                .images
                .check_arrival(&[])
                .map_err(|error| error.prefixed(SCRATCH))?;
            return Ok(PinnedImage::default());
        }
        self.find_or_pull(name, platform.or(self.request.platform.as_ref()))
            .await
    }

    /// This is the only way in which an image from outside the Dockerfile gets into a build, so policy is checked here.
    async fn find_or_pull(&self, name: &str, platform: Option<&Platform>) -> Result<PinnedImage> {
        let images = &self.services.images;
        if let Ok((image, layers)) = images.find_and_lease(name) {
            let fits_platform =
                platform.is_none_or(|wanted| wanted.distance(&image.config.platform()).is_some());
            // An id cannot be pulled, so `--pull` does not apply to one.
            let hex = name.trim_start_matches("sha256:");
            let is_named_by_id = image.id.id().as_str().starts_with(hex);
            if fits_platform && (!self.request.pull || is_named_by_id) {
                images.check_allowed(&image, name)?;
                return Ok(PinnedImage::new(image, layers));
            }
        }
        self.pull(name.parse()?, platform).await?;
        let (image, layers) = images.find_and_lease(name)?;
        Ok(PinnedImage::new(image, layers))
    }

    /// Pulls an image, and reports the pull's progress as part of the build's.
    async fn pull(&self, reference: Reference, platform: Option<&Platform>) -> Result<()> {
        let Reference {
            repository,
            version,
        } = reference;
        let caller = &self.request.run_options.caller;
        caller.check_registry(repository.domain())?;
        let request = PullRequest {
            credentials: self.request.keyring.of(&repository),
            repository,
            version: Some(version),
            platform: platform.cloned(),
        };
        // The pull's callback cannot wait for room in the build's bounded channel, so this one lies between them.
        let (sender, mut receiver) = mpsc::unbounded_channel();
        let pull = async move {
            let send = move |progress| {
                // This cannot fail: the receiver is read until the sender is dropped.
                let _ = sender.send(progress);
            };
            self.services.images.pull(&request, &send).await
        };
        let relay = async {
            while let Some(progress) = receiver.recv().await {
                self.report(Report::Pull(progress)).await;
            }
        };
        let (pulled, ()) = tokio::join!(pull, relay);
        pulled?;
        Ok(())
    }
}
