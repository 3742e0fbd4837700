//! The calls to containerd's gRPC API that an import needs: listing images, and reading blobs from the content store.

use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use containerd_client::services::v1::{
    Image, ListImagesRequest, ListNamespacesRequest, ReadContentRequest, ReadContentResponse,
};
use containerd_client::tonic::metadata::AsciiMetadataValue;
use containerd_client::tonic::{Code, Request, Status, Streaming};

use crate::digest::Digest;
use crate::images::archive::layout::MAX_DOCUMENT;

/// The most bytes that the list of images may have. A node of a cluster can have more than fit gRPC's default.
const MAX_LIST_BYTES: usize = 64 << 20;

/// A connection to containerd, for one of its namespaces.
pub struct Containerd {
    client: containerd_client::Client,
    namespace: AsciiMetadataValue,
}

/// A blob that is being read from the content store.
pub struct Blob(Streaming<ReadContentResponse>);

fn grpc_error(status: Status) -> anyhow::Error {
    anyhow!("containerd: {}", status.message())
}

impl Containerd {
    pub async fn connect(socket: &Path, namespace: &str) -> anyhow::Result<Self> {
        let action = || format!("connect to containerd at {}", socket.display());
        // A plain connection is tried first, because the gRPC library's own error hides the cause.
        tokio::net::UnixStream::connect(socket)
            .await
            .with_context(action)?;
        Ok(Self {
            client: containerd_client::Client::from_path(socket)
                .await
                .with_context(action)?,
            namespace: namespace.parse().context("read the namespace")?,
        })
    }

    fn in_namespace<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        request
            .metadata_mut()
            .insert("containerd-namespace", self.namespace.clone());
        request
    }

    /// Lists the namespace's images, with one entry for each name. If there are none, the namespace is probably the
    /// wrong one, so that is an error which names the others.
    pub async fn images(&self) -> anyhow::Result<Vec<Image>> {
        let mut service = self
            .client
            .images()
            .max_decoding_message_size(MAX_LIST_BYTES);
        let request = self.in_namespace(ListImagesRequest::default());
        let response = service.list(request).await.map_err(grpc_error)?;
        let images = response.into_inner().images;
        if images.is_empty() {
            bail!(
                "containerd has no images in the namespace {:?}; its namespaces are {:?}",
                self.namespace,
                self.namespaces().await?
            );
        }
        Ok(images)
    }

    async fn namespaces(&self) -> anyhow::Result<Vec<String>> {
        let mut service = self.client.namespaces();
        let request = ListNamespacesRequest::default();
        let response = service.list(request).await.map_err(grpc_error)?;
        let namespaces = response.into_inner().namespaces.into_iter();
        Ok(namespaces.map(|namespace| namespace.name).collect())
    }

    /// Starts to read a blob. Returns `None` if containerd does not have it.
    pub async fn open_blob(&self, digest: &Digest) -> anyhow::Result<Option<Blob>> {
        let request = self.in_namespace(ReadContentRequest {
            digest: digest.to_string(),
            offset: 0,
            // Zero asks for all of it.
            size: 0,
        });
        match self.client.content().read(request).await {
            Ok(response) => Ok(Some(Blob(response.into_inner()))),
            Err(status) if status.code() == Code::NotFound => Ok(None),
            Err(status) => Err(grpc_error(status)),
        }
    }

    /// Reads the whole of an index or a manifest. Returns `None` if containerd does not have it.
    pub async fn read_document(&self, digest: &Digest) -> anyhow::Result<Option<Vec<u8>>> {
        let Some(mut blob) = self.open_blob(digest).await? else {
            return Ok(None);
        };
        let mut document = Vec::new();
        while let Some(chunk) = blob.next_chunk().await? {
            document.extend(chunk);
            ensure!(
                document.len() <= MAX_DOCUMENT,
                "{digest} is over the limit of {MAX_DOCUMENT} bytes"
            );
        }
        Ok(Some(document))
    }
}

impl Blob {
    /// Returns the next bytes, or `None` at the end.
    pub async fn next_chunk(&mut self) -> anyhow::Result<Option<Vec<u8>>> {
        let message = self.0.message().await.map_err(grpc_error)?;
        Ok(message.map(|message| message.data))
    }
}
