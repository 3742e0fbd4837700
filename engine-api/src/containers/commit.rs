//! `docker commit`: a container's changes as a layer, and an image with that on top.

use std::sync::Arc;

use bulkhead_protocol::Request;
use bulkhead_protocol::frame::MAX_DATA;
use bulkhead_vmm::client::Connection;
use bulkhead_vmm::task::Phase;

use super::files::Lease;
use super::{Container, Containers, create};
use crate::build::apply_changes;
use crate::digest::Digest;
use crate::error::{Context, Result};
use crate::images::derive::Derivation;
use crate::images::{HeldLayer, Images, Platform, Reference, RunConfig, Step};

pub struct CommitRequest {
    /// What it leaves unset is the container's. With none, so are the host name and the terminal.
    pub config: Option<RunConfig>,
    /// Dockerfile lines.
    pub changes: Vec<String>,
    pub author: String,
    pub comment: String,
    pub name: Option<Reference>,
    pub pause: bool,
}

/// A guest that waits to send its changes, even if the workload ends first.
pub struct Changes {
    connection: Connection,
    _lease: Lease,
}

impl Changes {
    async fn store(&mut self, images: &Images) -> Result<Option<HeldLayer>> {
        // If the VM has gone, reading says so.
        let _ = self.connection.writer.end().await;
        images.receive_layer(&mut self.connection.reader).await
    }
}

impl Container {
    pub async fn reserve_changes(&self) -> Result<Changes> {
        let ((), connection, _lease) = self.ask_about_files(&Request::Commit).await?;
        Ok(Changes { connection, _lease })
    }

    /// `None` if nothing has changed.
    pub async fn store_changes(
        &self,
        mut changes: Changes,
        images: &Images,
    ) -> Result<Option<HeldLayer>> {
        let before = changes.connection.reader.received();
        let stored = changes.store(images).await;
        // A runner outstays its workload only for so long, and a large layer may take longer. The guest syncs before
        // its first byte, so once a whole frame has come, another VM finds the same files.
        if stored.is_err()
            && changes.connection.reader.received() - before >= MAX_DATA as u64
            && !self.is_removed()
        {
            drop(changes);
            return self.reserve_changes().await?.store(images).await;
        }
        stored
    }
}

impl Containers {
    /// It goes on if the caller leaves, so that the container is not left paused.
    pub async fn commit(
        &self,
        container: Arc<Container>,
        request: CommitRequest,
    ) -> Result<Digest> {
        let images = self.images.clone();
        tokio::spawn(async move { commit(&container, request, &images).await })
            .await
            .context("commit the container")?
    }
}

async fn commit(container: &Container, request: CommitRequest, images: &Images) -> Result<Digest> {
    let view = container.view();
    let layers = images.pin(&view.layers);
    // From the record alone: what links or the operator add when a process starts must not end up in an image.
    let mut config = match request.config {
        Some(given) => RunConfig {
            hostname: given.hostname.clone(),
            ..create::merge(given, &view.config, &view.id)
        },
        None => view.config.clone(),
    };
    apply_changes(&mut config, &request.changes)?;

    let has_paused = request.pause
        && view.status.phase == Phase::Running
        && container.set_paused(true).await.is_ok();
    let layer = async {
        container
            .store_changes(container.reserve_changes().await?, images)
            .await
    }
    .await;
    if has_paused {
        // It may have been killed or resumed meanwhile.
        let _ = container.set_paused(false).await;
    }
    let (layer, parent) = (layer?, images.get(&view.image));
    let created_by = view.config.cmd.as_deref().unwrap_or_default().join(" ");
    let image = images.derive(Derivation {
        parent: parent.as_deref(),
        below: &layers,
        layer: layer.as_ref().map(|layer| &layer.diff_id),
        platform: parent
            .as_ref()
            .map_or_else(Platform::host, |parent| parent.config.platform()),
        config,
        step: Step {
            created_by,
            author: request.author,
            comment: request.comment.clone(),
            ..Step::default()
        },
    })?;
    request
        .name
        .iter()
        .try_for_each(|name| images.tag(&image.id.to_string(), name))?;
    let name = request
        .name
        .as_ref()
        .map(Reference::familiar)
        .unwrap_or_default();
    container.announce(
        "commit",
        [
            ("comment", request.comment),
            ("imageID", image.id.to_string()),
            ("imageRef", name),
        ],
    );
    Ok(image.id.clone())
}
