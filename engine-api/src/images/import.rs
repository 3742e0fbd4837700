//! `docker import`: makes an image of one layer from a tar of files.

use std::io::Read;
use std::sync::Arc;

use super::derive::Derivation;
use super::{HeldLayer, Image, Images, Platform, Reference, RunConfig, Step};
use crate::compression;
use crate::error::{Error, Result};

pub struct ImportRequest {
    pub name: Option<Reference>,
    pub comment: String,
    pub config: RunConfig,
    pub platform: Platform,
}

impl Images {
    pub async fn import(
        &self,
        request: ImportRequest,
        source: impl Read + Send + 'static,
    ) -> Result<Arc<Image>> {
        self.check_arrival(request.name.as_slice())?;
        let (mut chunks, mut writer) = (compression::chunks(source), self.layer_writer()?);
        while let Some(chunk) = chunks.recv().await {
            writer.append(
                &chunk.map_err(|error| Error::Invalid(format!("read the archive: {error}")))?,
            )?;
        }
        let imported = self.adopt(request, self.keep_layer(writer)?).await;
        imported.inspect_err(|_| drop(self.collect_garbage()))
    }

    async fn adopt(&self, request: ImportRequest, layer: HeldLayer) -> Result<Arc<Image>> {
        // Only a builder can tell whether it is a tar at all.
        self.root_disk(&self.pin(std::slice::from_ref(&layer.diff_id)))
            .await?;
        let image = self.derive(Derivation {
            parent: None,
            below: &[],
            layer: Some(&layer.diff_id),
            platform: request.platform,
            config: request.config,
            step: Step {
                comment: request.comment,
                ..Step::default()
            },
        })?;
        if let Some(name) = &request.name {
            self.give_name(&image.id.to_string(), name)?;
        }
        self.announce(&image, "import", &image.id, image.id.to_string());
        Ok(image)
    }
}
