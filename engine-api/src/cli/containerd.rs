//! `bulkhead import-containerd`: reads images from containerd's content store, and has the daemon load them.
//!
//! This is a client of both, and not part of the daemon, because containerd's socket is usually root's alone.

use std::collections::{BTreeMap, HashSet};
use std::convert::Infallible;
use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use bulkhead_tar::{END, padding};
use bytes::Bytes;
use containerd_client::services::v1::{
    Image, ListImagesRequest, ListNamespacesRequest, ReadContentRequest, ReadContentResponse,
};
use containerd_client::tonic::metadata::AsciiMetadataValue;
use containerd_client::tonic::{Code, Request, Status, Streaming};
use futures_util::stream;
use http_body_util::StreamBody;
use hyper::body::Frame;
use serde_json::Value;
use tokio::runtime::Runtime;
use tokio::sync::mpsc;

use super::ContainerdSource;
use crate::digest::Digest;
use crate::error::Error;
use crate::images::Reference;
use crate::images::archive::layout::{self, Descriptor, MAX_DOCUMENT};

/// A node of a cluster may list more images than fit gRPC's default.
const MAX_LIST: usize = 64 << 20;

struct Containerd {
    client: containerd_client::Client,
    namespace: AsciiMetadataValue,
}

fn refusal(status: &Status) -> anyhow::Error {
    anyhow!("containerd: {}", status.message())
}

impl Containerd {
    async fn connect(source: &ContainerdSource) -> anyhow::Result<Self> {
        let connecting = || format!("connect to containerd at {}", source.address.display());
        // The gRPC library's own error buries the cause.
        tokio::net::UnixStream::connect(&source.address)
            .await
            .with_context(connecting)?;
        Ok(Self {
            client: containerd_client::Client::from_path(&source.address)
                .await
                .with_context(connecting)?,
            namespace: source.namespace.parse().context("read the namespace")?,
        })
    }

    fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        request
            .metadata_mut()
            .insert("containerd-namespace", self.namespace.clone());
        request
    }

    async fn images(&self) -> anyhow::Result<Vec<Image>> {
        let mut service = self.client.images().max_decoding_message_size(MAX_LIST);
        let listed = service
            .list(self.request(ListImagesRequest::default()))
            .await;
        let images = listed
            .map_err(|status| refusal(&status))?
            .into_inner()
            .images;
        if images.is_empty() {
            let listed = self
                .client
                .namespaces()
                .list(ListNamespacesRequest::default())
                .await;
            let namespaces = listed
                .map_err(|status| refusal(&status))?
                .into_inner()
                .namespaces;
            let names: Vec<_> = namespaces
                .into_iter()
                .map(|namespace| namespace.name)
                .collect();
            bail!(
                "containerd has no images in the namespace {:?}; its namespaces are {names:?}",
                self.namespace
            );
        }
        Ok(images)
    }

    /// Gives the blob to `take` piece by piece, and says whether containerd has it.
    async fn read(
        &self,
        digest: &Digest,
        mut take: impl AsyncFnMut(Vec<u8>) -> anyhow::Result<()>,
    ) -> anyhow::Result<bool> {
        let request = self.request(ReadContentRequest {
            digest: digest.to_string(),
            offset: 0,
            size: 0,
        });
        let mut pieces: Streaming<ReadContentResponse> =
            match self.client.content().read(request).await {
                Err(status) if status.code() == Code::NotFound => return Ok(false),
                answer => answer.map_err(|status| refusal(&status))?.into_inner(),
            };
        while let Some(piece) = pieces.message().await.map_err(|status| refusal(&status))? {
            take(piece.data).await?;
        }
        Ok(true)
    }

    async fn document(&self, digest: &Digest) -> anyhow::Result<Option<Vec<u8>>> {
        let mut body = Vec::new();
        let take = async |piece| {
            body.extend(piece);
            ensure!(
                body.len() <= MAX_DOCUMENT,
                "{digest} is over the limit of {MAX_DOCUMENT} bytes"
            );
            Ok(())
        };
        Ok(self.read(digest, take).await?.then_some(body))
    }
}

/// An image, and all that containerd calls it.
struct Wanted {
    target: Descriptor,
    names: Vec<Reference>,
}

/// The images that have one of the `asked` names, or all.
fn select(images: Vec<Image>, asked: &[String]) -> anyhow::Result<Vec<Wanted>> {
    let asked = asked
        .iter()
        .map(|name| name.parse().with_context(|| name.clone()))
        .collect::<Result<Vec<Reference>, _>>()?;
    let mut selected = BTreeMap::new();
    for Image { name, target, .. } in images {
        // Kubernetes also lists each image under its id.
        let name = name
            .parse::<Reference>()
            .ok()
            .filter(|_| name.parse::<Digest>().is_err());
        if asked.is_empty() || name.as_ref().is_some_and(|name| asked.contains(name)) {
            let target = target.context("containerd lists an image with no manifest")?;
            let target = Descriptor::new(
                &target.media_type,
                target.digest.parse()?,
                target.size.try_into()?,
            );
            selected
                .entry(target.digest.clone())
                .or_insert(Wanted {
                    target,
                    names: Vec::new(),
                })
                .names
                .extend(name);
        }
    }
    match asked
        .iter()
        .find(|name| !selected.values().any(|image| image.names.contains(name)))
    {
        Some(name) => bail!("containerd has no image {name} in this namespace"),
        None => Ok(selected.into_values().collect()),
    }
}

struct Importer {
    runtime: Runtime,
    containerd: Containerd,
    daemon: reqwest::Client,
}

impl Importer {
    fn import(&self, image: &Wanted) -> anyhow::Result<()> {
        let mut documents = Vec::new();
        let manifest = layout::find_image(&image.target, |digest| {
            let body = self
                .runtime
                .block_on(self.containerd.document(digest))
                .map_err(Error::invalid)?;
            documents.extend(
                body.as_ref()
                    .map(|body| layout::member(&layout::blob_path(digest), body))
                    .transpose()?,
            );
            Ok(body)
        })?;
        let manifest = manifest.context("containerd holds no manifest of it for Linux")?;
        documents.push(layout::index(&layout::entries(
            &image.target,
            &image.names,
        ))?);
        self.runtime.block_on(async {
            // An image that the daemon has needs only its names.
            let known = self
                .daemon
                .get(format!(
                    "http://bulkhead/images/{}/json",
                    manifest.config.digest
                ))
                .send()
                .await?;
            let layers = if known.status().is_success() {
                &[]
            } else {
                &manifest.layers[..]
            };
            let (archive, chunks) = mpsc::channel(4);
            let blobs = layers.iter().chain([&manifest.config]);
            tokio::select! {
                Err(error) = self.write(blobs, documents.concat(), archive) => Err(error),
                loaded = self.load(chunks) => loaded,
            }
        })
    }

    /// If the daemon stops reading, its answer says why.
    async fn write(
        &self,
        blobs: impl Iterator<Item = &Descriptor>,
        documents: Vec<u8>,
        archive: mpsc::Sender<Bytes>,
    ) -> anyhow::Result<()> {
        let send = async |bytes: Vec<u8>| {
            let _ = archive.send(bytes.into()).await;
            Ok(())
        };
        let mut sent = HashSet::new();
        for Descriptor { digest, size, .. } in blobs.filter(|blob| sent.insert(blob.digest.clone()))
        {
            send(layout::header(&layout::blob_path(digest), *size)?).await?;
            ensure!(
                self.containerd.read(digest, &send).await?,
                "containerd no longer has the blob {digest} (see its discard_unpacked_layers); pull the image instead"
            );
            send(padding(*size).to_vec()).await?;
        }
        send([&documents, END].concat()).await
    }

    async fn load(&self, mut chunks: mpsc::Receiver<Bytes>) -> anyhow::Result<()> {
        let frames = stream::poll_fn(move |context| {
            chunks
                .poll_recv(context)
                .map(|chunk| chunk.map(|chunk| Ok::<_, Infallible>(Frame::data(chunk))))
        });
        let request = self
            .daemon
            .post("http://bulkhead/images/load?quiet=1")
            .body(reqwest::Body::wrap(StreamBody::new(frames)));
        for line in request.send().await?.text().await?.lines() {
            let line: Value = serde_json::from_str(line).context("read the daemon's answer")?;
            match line["error"].as_str().or(line["message"].as_str()) {
                Some(error) => bail!("{error}"),
                None => print!("{}", line["stream"].as_str().unwrap_or_default()),
            }
        }
        Ok(())
    }
}

/// One image that cannot be copied does not stop the rest.
pub fn run(socket: &Path, source: &ContainerdSource) -> anyhow::Result<()> {
    std::os::unix::net::UnixStream::connect(socket)
        .with_context(|| format!("connect to Bulkhead at {}", socket.display()))?;
    let runtime = Runtime::new()?;
    let containerd = runtime.block_on(Containerd::connect(source))?;
    let images = select(runtime.block_on(containerd.images())?, &source.images)?;
    let daemon = reqwest::Client::builder()
        .unix_socket(socket)
        .tls_built_in_root_certs(false)
        .build()?;
    let (importer, mut failures) = (
        Importer {
            runtime,
            containerd,
            daemon,
        },
        0,
    );
    for image in &images {
        if let Err(error) = importer.import(image) {
            let name = image
                .names
                .first()
                .map_or_else(|| image.target.digest.to_string(), Reference::familiar);
            eprintln!("bulkhead: {name}: {error:#}");
            failures += 1;
        }
    }
    ensure!(
        failures == 0,
        "{failures} of {} images could not be copied",
        images.len()
    );
    Ok(())
}
