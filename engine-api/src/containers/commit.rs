//! `docker commit`: stores a container's changes as a layer, and makes an image with that layer on top. A build's `RUN`
//! step takes its layer in the same way.

use bulkhead_protocol::Request;
use bulkhead_protocol::frame::MAX_DATA;
use bulkhead_vmm::client::Connection;
use bulkhead_vmm::task::Phase;

use super::files::FileAccess;
use super::{Container, create};
use crate::digest::Digest;
use crate::error::Result;
use crate::images::derive::Derivation;
use crate::images::{HistoryStep, Images, LeasedLayer, Platform, RunConfig};
use crate::reference::Reference;

/// What `docker commit` asks for, besides its `--change` lines.
pub struct CommitRequest {
    /// The image's configuration. What it leaves unset is taken from the container, and `None` takes all of it.
    pub config: Option<RunConfig>,
    pub author: String,
    pub comment: String,
    /// The name to give the image.
    pub name: Option<Reference>,
    /// Whether a running container is paused while its changes are read.
    pub pause: bool,
}

/// A guest that is ready to send its changes. Its VM stays for that even if the workload ends first.
pub struct Changes {
    connection: Connection,
    _access: FileAccess,
}

impl Changes {
    async fn store(&mut self, images: &Images) -> Result<Option<LeasedLayer>> {
        // This tells the guest to begin. If it fails, the VM has gone, and the read below says so.
        let _ = self.connection.writer.end().await;
        images.receive_layer(&mut self.connection.reader).await
    }
}

impl Container {
    /// Readies the guest to send its changes later, with [`store_changes`](Self::store_changes).
    pub async fn reserve_changes(&self) -> Result<Changes> {
        let ((), connection, _access) = self.request_files(&Request::Commit).await?;
        Ok(Changes {
            connection,
            _access,
        })
    }

    /// Stores the container's changes as a layer, or returns `None` if nothing has changed.
    pub async fn store_changes(
        &self,
        mut changes: Changes,
        images: &Images,
    ) -> Result<Option<LeasedLayer>> {
        let before = changes.connection.reader.received();
        let stored = changes.store(images).await;
        // A runner stays only so long after its workload's exit, and a large layer may take longer to send. The guest
        // syncs its disk before it sends anything, so once a whole frame has come, a new VM finds the same files.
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

/// Makes an image of a container, and returns its id. `edit_config` applies the `--change` lines.
///
/// This must be awaited to its end, or the container may stay paused.
pub async fn commit(
    container: &Container,
    images: &Images,
    request: CommitRequest,
    edit_config: impl FnOnce(&mut RunConfig) -> Result<()>,
) -> Result<Digest> {
    let view = container.view();
    let layers = images.lease(&view.layers);
    // The variables that links and secrets add to a process are not in `config`, and so do not end up in the image.
    let mut config = match request.config {
        Some(given) => RunConfig {
            hostname: given.hostname.clone(),
            ..create::merge(given, &view.config, &view.id)
        },
        None => view.config.clone(),
    };
    edit_config(&mut config)?;

    let has_paused =
        request.pause && view.status.phase == Phase::Running && container.pause().await.is_ok();
    let layer = async {
        container
            .store_changes(container.reserve_changes().await?, images)
            .await
    }
    .await;
    if has_paused && let Err(error) = container.unpause().await {
        // The user may have killed or resumed it meanwhile.
        tracing::debug!(
            "unpause container {} after its commit: {error}",
            container.id
        );
    }
    let layer = layer?;
    let parent = images.get(&view.image);
    let created_by = view.config.cmd.as_deref().unwrap_or_default().join(" ");
    let image = images.derive(Derivation {
        parent: parent.as_deref(),
        below: &layers,
        layer: layer.as_ref().map(|layer| &layer.diff_id),
        platform: parent
            .as_ref()
            .map_or_else(Platform::host, |parent| parent.config.platform()),
        config,
        step: HistoryStep {
            created_by,
            author: request.author,
            comment: request.comment.clone(),
            ..HistoryStep::default()
        },
    })?;
    if let Some(name) = &request.name {
        images.tag(&image.id.to_string(), name)?;
    }
    let name = request
        .name
        .as_ref()
        .map(Reference::familiar)
        .unwrap_or_default();
    container.emit_event(
        "commit",
        [
            ("comment", request.comment),
            ("imageID", image.id.to_string()),
            ("imageRef", name),
        ],
    );
    Ok(image.id.clone())
}
