//! `docker import`: makes an image of one layer from a tar of files.

use std::io::Read;
use std::sync::Arc;

use super::config::HistoryStep;
use super::derive::Derivation;
use super::register::LeasedLayer;
use super::{Image, Images, Platform, RunConfig};
use crate::compression;
use crate::error::{Error, Result};
use crate::reference::Reference;

/// All that an imported image has besides its files.
pub struct ImportRequest {
    /// The tag to give it, if any.
    pub name: Option<Reference>,
    /// The comment of its one history entry.
    pub comment: String,
    pub config: RunConfig,
    pub platform: Platform,
}

impl Images {
    /// Imports the tar in `source`, which may be compressed. `source` is read on a thread where it may block.
    pub async fn import(
        &self,
        request: ImportRequest,
        source: impl Read + Send + 'static,
    ) -> Result<Arc<Image>> {
        self.check_arrival(request.name.as_slice())?;
        let mut chunks = compression::decompress_in_background(source);
        let mut writer = self.layers.writer()?;
        while let Some(chunk) = chunks.recv().await {
            let chunk =
                chunk.map_err(|error| Error::Invalid(format!("read the archive: {error}")))?;
            writer.append(&chunk)?;
        }
        let layer = self.add_layer(writer)?;
        let imported = self.image_from_layer(request, layer).await;
        if imported.is_err() {
            self.collect_garbage();
        }
        imported
    }

    async fn image_from_layer(
        &self,
        request: ImportRequest,
        layer: LeasedLayer,
    ) -> Result<Arc<Image>> {
        // The disk is built first, since only a builder VM can tell whether the layer is a tar at all.
        let lease = self.lease(std::slice::from_ref(&layer.diff_id));
        self.root_disk(&lease).await?;
        let image = self.derive(Derivation {
            parent: None,
            below: &[],
            layer: Some(&layer.diff_id),
            platform: request.platform,
            config: request.config,
            step: HistoryStep {
                comment: request.comment,
                ..HistoryStep::default()
            },
        })?;
        if let Some(tag) = &request.name {
            self.tag_unchecked(&image.id.to_string(), tag)?;
        }
        self.publish_event(&image, "import");
        Ok(image)
    }
}
