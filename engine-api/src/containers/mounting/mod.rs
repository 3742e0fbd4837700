//! A container's mounts. They are chosen when it is created (`choose`), and attached to each VM that it gets.
//!
//! Volumes and binds reach the guest through a file server, and sockets through a relay in the daemon (`relay`).

mod choose;
mod relay;
mod tmpfs;

use std::fs::{self, File};
use std::sync::Arc;

use bulkhead_protocol::Request;
use bulkhead_protocol::mounts as guest;
use bulkhead_vmm::client::Runner;
use bulkhead_vmm::descriptor_path;
use bulkhead_vmm::files::{Rules, Share};
use tokio::sync::mpsc;
use tokio::task::block_in_place;

pub use self::relay::{RelayedConnection, RelayedConnections};
use super::index::Index;
use super::{Record, Services};
use crate::error::{Error, Result};
use crate::host::Host;
use crate::host_path::{self, HostPath, IfMissing};
use crate::mounts::{Mount, Source};
use crate::sandboxes::Checkpoint;
use crate::volumes::Volumes;

/// Gives containers their mounts, and keeps count of which volumes they use.
pub struct Mounter {
    host: Arc<Host>,
    volumes: Arc<Volumes>,
    /// For `--volumes-from`, and to know which of the host's directories some container can write to.
    index: Arc<Index>,
    /// Where containers' connections to the API socket are sent.
    api_connections: mpsc::UnboundedSender<RelayedConnection>,
}

impl Mounter {
    /// Also returns the connections that containers will make to the API socket.
    pub(super) fn new(services: &Services, index: Arc<Index>) -> (Self, RelayedConnections) {
        let (api_connections, receiver) = mpsc::unbounded_channel();
        let mounter = Self {
            host: services.host.clone(),
            volumes: services.volumes.clone(),
            index,
            api_connections,
        };
        (mounter, receiver)
    }

    /// The host's paths that any container has mounted for writing.
    fn writable_host_paths(&self) -> Vec<HostPath> {
        let mut paths = Vec::new();
        for container in self.index.all() {
            let view = container.view();
            let writable = view.mounts.iter().filter(|mount| !mount.read_only);
            paths.extend(writable.filter_map(Mount::host_path).cloned());
        }
        paths
    }

    fn open_host_path(&self, path: &HostPath, if_missing: IfMissing) -> Result<File> {
        let resolved = path.current(|| self.writable_host_paths())?;
        host_path::open(&resolved, if_missing).map_err(|error| {
            Error::Invalid(format!("cannot bind {}: {error}", path.given.display()))
        })
    }

    /// Opens a volume or a bind for the file server. Any other mount gives `None`.
    fn open_share(&self, mount: &Mount) -> Result<Option<Share>> {
        let rules = Rules {
            read_only: mount.read_only,
            is_volume: mount.host_path().is_none(),
            is_consistent: mount.is_consistent(),
        };
        let root = match &mount.source {
            Source::Bind { path, create: true } => {
                self.open_host_path(path, IfMissing::CreateDirectory)?
            }
            Source::Bind {
                path,
                create: false,
            } => self.open_host_path(path, IfMissing::Fail)?,
            Source::Volume {
                name,
                subpath,
                device,
                ..
            } => block_in_place(|| {
                let path = self.volumes.path(name);
                let volume = match device {
                    Some(device) => Ok(self.open_host_path(device, IfMissing::Fail)?),
                    None => self.volumes.open(name),
                };
                volume
                    .and_then(|volume| host_path::open_within(volume, subpath.as_ref(), rules))
                    .map_err(|error| {
                        Error::NotFound(format!(
                            "cannot access path {}: {error}",
                            path.join(subpath).display()
                        ))
                    })
            })?,
            Source::Socket(_) | Source::ApiSocket(_) | Source::Tmpfs(_) => return Ok(None),
        };
        Ok(Some(Share { root, rules }))
    }

    /// Attaches a container's volumes, binds and sockets to a guest that has mounted its root. A tmpfs is not among
    /// them: it is part of the workload. The caller holds leases on the volumes with `type=tmpfs`.
    ///
    /// A guest that is restored from a `checkpoint` has them mounted, and does not run yet. It gets only the host's side.
    pub(super) async fn attach(
        &self,
        runner: &Runner,
        record: &Record,
        checkpoint: Option<&Checkpoint>,
    ) -> Result<()> {
        let mut shares = Vec::new();
        let mut mounts = Vec::new();
        // The guest knows a socket by its position among all mounts. The runner says where it finds each share.
        for (position, mount) in (0..).zip(&record.mounts) {
            let source = match (self.open_share(mount)?, &mount.source) {
                (Some(share), _) => {
                    shares.push(share);
                    guest::Source::Share(0)
                }
                (None, Source::Tmpfs(_)) => continue,
                (None, _) => guest::Source::Socket(position),
            };
            mounts.push(guest::Mount {
                target: mount.target.clone(),
                source,
                server: 0,
                read_only: mount.read_only,
            });
        }
        let user = record.config.user.clone();
        if let Some(checkpoint) = checkpoint {
            if !shares.is_empty() {
                runner
                    .share(shares, &user, Some(checkpoint.file_server()?))
                    .await?;
            }
            return self.start_relays(runner, record).await;
        }
        let mut own_server = None;
        if !shares.is_empty() {
            let claim = runner.share(shares, &user, None).await?;
            own_server = claim.new_server.map(|server| server.0);
            let shared = mounts
                .iter_mut()
                .filter(|mount| matches!(mount.source, guest::Source::Share(_)));
            for (mount, (server, position)) in shared.zip(claim.places) {
                (mount.server, mount.source) = (server.0, guest::Source::Share(position));
            }
            // Shared files get the host's time, which must not be in the guest's future.
            runner.sync_clock().await?;
        }
        self.start_relays(runner, record).await?;
        if !mounts.is_empty() {
            runner
                .call_init::<()>(&Request::Mount(guest::Mounts {
                    mounts,
                    user,
                    own_server,
                }))
                .await?;
        }
        Ok(())
    }

    /// Whether the mount is of an empty volume that should get the image's files.
    pub(super) fn needs_copy(&self, mount: &Mount) -> bool {
        let is_empty = |share: Share| {
            block_in_place(|| {
                fs::read_dir(descriptor_path(&share.root))
                    .is_ok_and(|mut entries| entries.next().is_none())
            })
        };
        // A volume that cannot be opened fails the start later, with the reason. A tmpfs volume that nothing has mounted
        // gets no copy: Docker makes one, and loses it at once by unmounting the volume.
        mount.awaits_copy() && self.open_share(mount).ok().flatten().is_some_and(is_empty)
    }

    /// Makes a container that has been loaded from the database a user of its volumes again.
    pub(super) fn reclaim_volumes(&self, record: &Record) {
        for name in record.mounts.iter().filter_map(Mount::volume) {
            if let Err(error) = self.volumes.add_user(name, &record.id) {
                tracing::warn!("container {}: {error}", record.id);
            }
        }
    }

    /// Notes that a container no longer uses its volumes, which can then be removed.
    pub(super) fn release_volumes(&self, record: &Record) {
        for name in record.mounts.iter().filter_map(Mount::volume) {
            self.volumes.remove_user(name, &record.id);
        }
    }

    /// Removes the anonymous volumes of a container that has released them.
    pub(super) fn remove_anonymous_volumes(&self, record: &Record) {
        record
            .anonymous_volumes()
            .for_each(|name| self.volumes.remove_orphan(name));
    }

    /// Undoes [`choose`](Self::choose) for a container whose creation has failed.
    pub(super) fn undo(&self, record: &Record) {
        self.release_volumes(record);
        self.remove_anonymous_volumes(record);
    }

    /// Publishes the event `action` for each of a container's volumes.
    pub(super) fn emit_volume_events(&self, record: &Record, action: &str) {
        for mount in &record.mounts {
            if let Some(name) = mount.volume() {
                let details = [
                    ("container", record.id.to_string()),
                    ("destination", mount.target.clone()),
                    ("read/write", (!mount.read_only).to_string()),
                ];
                self.volumes.emit_event(name.as_str(), action, details);
            }
        }
    }
}
