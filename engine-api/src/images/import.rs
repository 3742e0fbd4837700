//! `docker import`: makes an image of one layer from a tar of files.

use std::io::{Read, Seek, Write};
use std::sync::Arc;

use reqwest::Url;
use serde_json::json;

use super::registry::{STALL, client_for};
use super::{HeldLayer, Image, Images, Platform, Reference, RunConfig};
use crate::error::{Context, Error, Result};
use crate::{compression, lock};

pub struct ImportRequest {
    pub name: Option<Reference>,
    pub comment: String,
    pub config: RunConfig,
    pub platform: Platform,
}

impl Images {
    pub async fn import(
        &self,
        request: &ImportRequest,
        source: impl Read + Send + 'static,
    ) -> Result<Arc<Image>> {
        let (mut chunks, mut writer) = (compression::chunks(source), self.layer_writer()?);
        while let Some(chunk) = chunks.recv().await {
            writer.append(
                &chunk.map_err(|error| Error::Invalid(format!("read the archive: {error}")))?,
            )?;
        }
        let imported = self.adopt(request, self.keep_layer(writer)?).await;
        imported.inspect_err(|_| drop(self.collect_garbage()))
    }

    /// `progress` hears the bytes received, and the whole length if the server gives it.
    pub async fn import_from(
        &self,
        request: &ImportRequest,
        url: Url,
        progress: impl Fn(u64, Option<u64>),
    ) -> Result<Arc<Image>> {
        let client = client_for(&url)
            .read_timeout(STALL)
            .build()
            .context("set up an HTTP client")?;
        let response = client
            .get(url)
            .send()
            .await
            .and_then(reqwest::Response::error_for_status);
        let mut response = response
            .map_err(reqwest::Error::without_url)
            .context("download the archive")?;
        let mut file = tempfile::tempfile_in(self.store.partial()?)
            .context("create a file for the archive")?;
        let (mut done, total) = (0, response.content_length());
        while let Some(chunk) = response.chunk().await.context("download the archive")? {
            file.write_all(&chunk).context("write the archive")?;
            done += chunk.len() as u64;
            progress(done, total);
        }
        file.rewind().context("read back the archive")?;
        self.import(request, file).await
    }

    async fn adopt(&self, request: &ImportRequest, layer: HeldLayer) -> Result<Arc<Image>> {
        let created = jiff::Timestamp::now().to_string();
        let mut config = json!(request.platform);
        config["created"] = json!(created);
        config["comment"] = json!(request.comment);
        config["config"] = json!(request.config);
        config["rootfs"] = json!({"type": "layers", "diff_ids": [layer.diff_id]});
        config["history"] = json!([{"created": created, "comment": request.comment}]);
        let image = Image::parse(config.to_string())?;
        if let Some(objection) = image.objection(1) {
            return Err(Error::Invalid(format!("the image {objection}")));
        }
        // Only a builder can tell whether it is a tar at all.
        self.root_disk(&self.pin(&image.config.rootfs.diff_ids))
            .await?;
        self.record(
            &mut lock(&self.catalog),
            &image,
            request.name.as_slice(),
            |record| {
                record.tagged = request.name.as_ref().and(image.created());
            },
        )?;
        if let Some(name) = &request.name {
            self.announce(&image, "tag", &image.id, name.familiar());
        }
        self.announce(&image, "import", &image.id, image.id.to_string());
        Ok(image)
    }
}
