//! `bulkhead import-containerd`: reads images from containerd's content store, and streams each to the daemon as an
//! OCI archive, as `docker load` would.
//!
//! This is a client of both, and not part of the daemon, because containerd's socket is usually root's alone.

mod grpc;

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use anyhow::{Context, bail, ensure};
use bulkhead_tar::{END_OF_ARCHIVE, padding};
use bytes::Bytes;
use containerd_client::services::v1::Image;
use futures_util::{StreamExt, stream};
use http_body_util::StreamBody;
use hyper::Method;
use hyper::body::Frame;
use serde::Deserialize;
use tokio::runtime::Runtime;
use tokio::sync::mpsc;

use self::grpc::Containerd;
use super::ContainerdSource;
use super::client::{self, Body, Client};
use crate::digest::Digest;
use crate::error::Error;
use crate::images::Platform;
use crate::images::archive::layout::{self, Descriptor};
use crate::reference::Reference;

/// How many chunks of an archive may wait for the daemon to read them.
const QUEUED_CHUNKS: usize = 4;

/// An image to copy.
struct SelectedImage {
    /// The image's manifest, or its index if it has several platforms.
    target: Descriptor,
    /// The names that it is to have in the daemon.
    names: Vec<Reference>,
}

/// One line of the answer to `POST /images/load`.
#[derive(Deserialize)]
struct LoadMessage {
    /// Text for the user, such as "Loaded image: …".
    stream: Option<String>,
    /// Why the load failed, if it did so after the answer had begun.
    error: Option<String>,
    /// Why the load failed, if the answer has an error status.
    message: Option<String>,
}

struct Importer {
    /// Finding an image's manifest is synchronous code that reads from containerd, so the import as a whole runs
    /// outside the runtime, and enters it for each call.
    runtime: Runtime,
    containerd: Containerd,
    daemon: Client,
}

/// Copies the images that `source` names to the daemon on `socket`. One that cannot be copied does not stop the rest.
pub fn run(socket: &Path, source: &ContainerdSource) -> anyhow::Result<()> {
    let daemon = Client::new(socket);
    daemon
        .probe()
        .with_context(|| format!("connect to Bulkhead at {}", socket.display()))?;
    let runtime = Runtime::new()?;
    let containerd = runtime.block_on(Containerd::connect(&source.address, &source.namespace))?;
    let images = select(runtime.block_on(containerd.images())?, &source.images)?;
    let importer = Importer {
        runtime,
        containerd,
        daemon,
    };
    let mut failures = 0;
    for image in &images {
        if let Err(error) = importer.import(image) {
            let name = match image.names.first() {
                Some(name) => name.familiar(),
                None => image.target.digest.to_string(),
            };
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

/// Picks the images that have one of the `requested` names, or all of them if no name is requested.
fn select(images: Vec<Image>, requested: &[String]) -> anyhow::Result<Vec<SelectedImage>> {
    let requested = requested
        .iter()
        .map(|name| name.parse().with_context(|| name.clone()))
        .collect::<Result<Vec<Reference>, _>>()?;
    let mut selected = BTreeMap::new();
    for Image { name, target, .. } in images {
        let name = match name.parse::<Digest>() {
            // Kubernetes also lists each image under its id, which is not a name.
            Ok(_) => None,
            Err(_) => name.parse::<Reference>().ok(),
        };
        let is_requested = name.as_ref().is_some_and(|name| requested.contains(name));
        if !requested.is_empty() && !is_requested {
            continue;
        }
        let target = target.context("containerd lists an image with no manifest")?;
        let target = Descriptor::new(
            &target.media_type,
            target.digest.parse()?,
            target.size.try_into()?,
        );
        let image = selected
            .entry(target.digest.clone())
            .or_insert(SelectedImage {
                target,
                names: Vec::new(),
            });
        image.names.extend(name);
    }
    for name in &requested {
        ensure!(
            selected.values().any(|image| image.names.contains(name)),
            "containerd has no image {name} in this namespace"
        );
    }
    Ok(selected.into_values().collect())
}

impl Importer {
    fn import(&self, image: &SelectedImage) -> anyhow::Result<()> {
        // The archive ends with the tar members of each document on the way to the manifest, and of its own index.
        let mut documents = Vec::new();
        let manifest = layout::find_image(&image.target, &Platform::host(), |digest| {
            let read = self.runtime.block_on(self.containerd.read_document(digest));
            let document = read.map_err(Error::invalid)?;
            if let Some(document) = &document {
                documents.extend(layout::member(&layout::blob_path(digest), document)?);
            }
            Ok(document)
        })?;
        let manifest = manifest.context("containerd holds no manifest of it for Linux")?;
        let entries = layout::entries(&image.target, &image.names);
        documents.extend(layout::index(&entries)?);

        self.runtime.block_on(async {
            let mut blobs = Vec::new();
            // An image that the daemon already has needs only its names.
            if !self.daemon_has_image(&manifest.config.digest).await? {
                blobs.extend(&manifest.layers);
            }
            blobs.push(&manifest.config);
            let (sender, chunks) = mpsc::channel(QUEUED_CHUNKS);
            tokio::select! {
                Err(error) = self.write_archive(&blobs, documents, sender) => Err(error),
                loaded = self.load_archive(chunks) => loaded,
            }
        })
    }

    async fn daemon_has_image(&self, id: &Digest) -> anyhow::Result<bool> {
        let path = format!("/images/{id}/json");
        let response = self
            .daemon
            .send(Method::GET, &path, Body::default())
            .await?;
        Ok(response.status().is_success())
    }

    /// Sends a tar of `blobs`, which are read from containerd, followed by the ready-made members in `documents`.
    async fn write_archive(
        &self,
        blobs: &[&Descriptor],
        documents: Vec<u8>,
        archive: mpsc::Sender<Bytes>,
    ) -> anyhow::Result<()> {
        let send = async |bytes: Vec<u8>| {
            // Sending fails only if the daemon has stopped reading, and then its answer says why.
            let _ = archive.send(bytes.into()).await;
        };
        let mut sent = HashSet::new();
        for Descriptor { digest, size, .. } in blobs {
            // An image may have the same layer twice.
            if !sent.insert(digest) {
                continue;
            }
            send(layout::header(&layout::blob_path(digest), *size, 0)?).await;
            let Some(mut blob) = self.containerd.open_blob(digest).await? else {
                bail!(
                    "containerd no longer has the blob {digest} (see its discard_unpacked_layers); pull the image instead"
                );
            };
            while let Some(chunk) = blob.next_chunk().await? {
                send(chunk).await;
            }
            send(padding(*size).to_vec()).await;
        }
        send([&documents, END_OF_ARCHIVE].concat()).await;
        Ok(())
    }

    /// Streams the archive to the daemon, and prints the names of what that has loaded.
    async fn load_archive(&self, mut chunks: mpsc::Receiver<Bytes>) -> anyhow::Result<()> {
        let frames = stream::poll_fn(move |context| chunks.poll_recv(context))
            .map(|chunk| Ok(Frame::data(chunk)));
        let body = Body::new(StreamBody::new(frames));
        let response = self
            .daemon
            .send(Method::POST, "/images/load?quiet=1", body)
            .await?;
        for line in client::read_text(response).await?.lines() {
            let line: LoadMessage =
                serde_json::from_str(line).context("read the daemon's answer")?;
            if let Some(error) = line.error.or(line.message) {
                bail!("{error}");
            }
            print!("{}", line.stream.unwrap_or_default());
        }
        Ok(())
    }
}
