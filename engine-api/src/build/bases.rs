//! Finds the image or named context that `FROM`, `--from` or `--cache-from` names, and pulls an image if need be.

use std::sync::Arc;

use tokio::sync::mpsc;

use super::{Build, CacheUse, ContextSource, NamedContext, Report, Reporter};
use crate::error::Result;
use crate::images::{Image, LayerLease, Platform, PullRequest, RemoveOptions};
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

/// What a stage starts from, or a step takes files from.
pub enum Origin<'a> {
    Image(PinnedImage),
    Context(&'a ContextSource),
}

impl Build {
    /// Finds what `name` means if it is no stage's: a named context, or `scratch`, or else an image. Without a
    /// `platform`, the request's applies.
    pub(super) async fn resolve(
        &self,
        name: &str,
        platform: Option<&Platform>,
        reporter: &Reporter,
    ) -> Result<Origin<'_>> {
        let name = match self.named_context(name) {
            Some(NamedContext::Files(files)) => return Ok(Origin::Context(files)),
            Some(NamedContext::Built(image)) => return Ok(Origin::Image(image.clone())),
            Some(NamedContext::Image(other_name)) => other_name,
            None => name,
        };
        if name == SCRATCH {
            return self.scratch().map(Origin::Image);
        }
        let platform = platform.or(self.request.platform.as_ref());
        let image = self.find_or_pull(name, platform, reporter).await?;
        Ok(Origin::Image(image))
    }

    pub(super) fn scratch(&self) -> Result<PinnedImage> {
        // Policy treats what is built from nothing like an image that arrives without a name.
        let allowed = self.services.images.check_arrival(&[]);
        allowed.map_err(|error| error.prefixed(SCRATCH))?;
        Ok(PinnedImage::default())
    }

    /// Gives the cache the images of BuildKit's `--cache-from`. One that cannot be had is reported and skipped, since the
    /// first run of a pipeline has none yet.
    pub(super) async fn import_caches(&self) {
        let CacheUse::Selected { imports, .. } = &self.request.cache else {
            return;
        };
        for name in imports {
            let task = format!("importing cache manifest from {name}");
            let reporter = self.reporter.begin_task(task).await;
            match self.find_cache_image(name, &reporter).await {
                Ok(image) => {
                    self.cache.import(image);
                    reporter.send(Report::Reached(None)).await;
                }
                Err(error) => reporter.send(Report::Failed(error.to_string())).await,
            }
        }
    }

    /// An image that has to be pulled is not left among the user's. Its layers stay for as long as the result does.
    async fn find_cache_image(&self, name: &str, reporter: &Reporter) -> Result<PinnedImage> {
        let images = &self.services.images;
        let was_present = images.id_of(name).is_ok();
        let platform = self.request.platform.as_ref();
        let image = self.find_or_pull(name, platform, reporter).await?;
        if !was_present {
            let users = self.services.containers.image_users();
            if let Err(error) = images.remove_image(name, RemoveOptions::default(), &users) {
                tracing::debug!("remove the image {name} of --cache-from: {error}");
            }
        }
        Ok(image)
    }

    /// This is the only way in which an image from outside the Dockerfile gets into a build, so policy is checked here.
    async fn find_or_pull(
        &self,
        name: &str,
        platform: Option<&Platform>,
        reporter: &Reporter,
    ) -> Result<PinnedImage> {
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
        self.pull(name.parse()?, platform, reporter).await?;
        let (image, layers) = images.find_and_lease(name)?;
        Ok(PinnedImage::new(image, layers))
    }

    /// Pulls an image, and reports the pull's progress as part of the build's.
    async fn pull(
        &self,
        reference: Reference,
        platform: Option<&Platform>,
        reporter: &Reporter,
    ) -> Result<()> {
        let Reference {
            repository,
            version,
        } = reference;
        let caller = &self.request.run_options.caller;
        caller.check_registry(repository.domain())?;
        let request = PullRequest {
            credentials: match &self.inputs.buildkit {
                Some(buildkit) => buildkit.client.credentials(repository.domain()).await?,
                None => self.request.keyring.of(&repository),
            },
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
                reporter.send(Report::Pull(progress)).await;
            }
        };
        let (pulled, ()) = tokio::join!(pull, relay);
        pulled?;
        Ok(())
    }
}
