//! The images that a Dockerfile names.

use std::sync::Arc;

use tokio::sync::mpsc;

use super::stage::Finished;
use super::{Build, Report};
use crate::error::Result;
use crate::images::{Image, Pin, Platform, PullRequest, Reference};

const SCRATCH: &str = "scratch";

/// An image whose layers are held, or the nothing that `scratch` is.
#[derive(Clone)]
pub struct Origin {
    pub image: Option<Arc<Image>>,
    pub layers: Pin,
}

impl Build {
    /// What `FROM` or `COPY --from` means by `name`: an earlier stage, or else an image.
    pub(super) async fn origin(
        &self,
        name: &str,
        platform: Option<&Platform>,
        stages: &[Finished],
    ) -> Result<Origin> {
        if let Some(stage) = stages.iter().find(|stage| {
            stage
                .name
                .as_ref()
                .is_some_and(|own| own.eq_ignore_ascii_case(name))
        }) {
            return Ok(stage.origin.clone());
        }
        if name == SCRATCH {
            self.engine
                .images
                .check_arrival(&[])
                .map_err(|error| error.prefixed(SCRATCH))?;
            return Ok(Origin {
                image: None,
                layers: Pin::default(),
            });
        }
        let (image, layers) = self
            .base_image(name, platform.or(self.request.platform.as_ref()))
            .await?;
        Ok(Origin {
            image: Some(image),
            layers,
        })
    }

    /// The only way in which an image from outside the Dockerfile gets into a build.
    async fn base_image(
        &self,
        name: &str,
        platform: Option<&Platform>,
    ) -> Result<(Arc<Image>, Pin)> {
        let images = &self.engine.images;
        let suits = |image: &Image| {
            platform.is_none_or(|wanted| wanted.distance(&image.config.platform()).is_some())
        };
        let is_id = |image: &Image| {
            image
                .id
                .id()
                .as_str()
                .starts_with(name.trim_start_matches("sha256:"))
        };
        if let Ok((image, layers)) = images.find_and_pin(name)
            && suits(&image)
            && (!self.request.pull || is_id(&image))
        {
            return images.check_allowed(&image, name).map(|()| (image, layers));
        }
        let Reference {
            repository,
            version,
        } = name.parse()?;
        self.request
            .sandbox
            .caller
            .check_registry(repository.domain())?;
        let credentials = self.request.keyring.of(&repository);
        let request = PullRequest {
            repository,
            version: Some(version),
            platform: platform.cloned(),
            credentials,
        };
        let (sender, mut progress) = mpsc::unbounded_channel();
        let pull = async move {
            images
                .pull(&request, &move |step| drop(sender.send(step)))
                .await
        };
        let relay = async {
            while let Some(step) = progress.recv().await {
                self.report(Report::Pull(step)).await;
            }
        };
        tokio::join!(pull, relay).0?;
        images.find_and_pin(name)
    }
}
