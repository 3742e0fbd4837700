//! `docker cp`, `diff` and `export`. Only a guest ever reads a container's file system, so each of these leases the
//! container's sandbox, which is booted for the purpose if the container is not running.

use std::io::Read;

use bulkhead_protocol::{Change, Extraction, FailureKind, PathStatus, Request};
use bulkhead_vmm::client::{Ability, Connection, FrameReader};
use serde::de::DeserializeOwned;

use super::lifecycle::Command;
use super::timeouts::Busy;
use super::{Container, View};
use crate::compression;
use crate::error::{Context, Error, Result};
use crate::mounts::{self, Mount, Source};
use crate::sandboxes::Lease;

/// The most memory that one list from a guest may take in the daemon.
const MAX_LIST_BYTES: u64 = 256 << 20;

/// Held while a request uses the container's files. It keeps the sandbox, and the container from counting as idle.
pub(super) struct FileAccess {
    _lease: Lease,
    _busy: Option<Busy>,
}

/// How `docker cp` writes into a container.
#[derive(Clone, Copy)]
pub struct WriteOptions {
    /// Whether a directory may replace a file, and a file a directory.
    pub allow_type_change: bool,
    /// Whether the container's user owns the files, in place of the owners in the archive.
    pub owned_by_user: bool,
}

/// A tar on its way out of a guest.
pub struct Download {
    frames: FrameReader,
    _access: FileAccess,
}

impl Download {
    /// Returns the next bytes, or `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        Ok(self.frames.data().await?)
    }
}

/// Reads a list that a guest sends one item at a time.
pub(super) async fn read_list<T: DeserializeOwned>(mut frames: FrameReader) -> Result<Vec<T>> {
    let mut items = Vec::new();
    while let Some(item) = frames.item().await? {
        items.push(item);
        if frames.received() + size_of_val(&items[..]) as u64 > MAX_LIST_BYTES {
            return Err(Error::Internal(format!(
                "the guest's list is over the limit of {MAX_LIST_BYTES} bytes"
            )));
        }
    }
    Ok(items)
}

impl View {
    /// Whether a copy could find a workspace or a tmpfs under a read-only root. Only the guest can tell where a path leads.
    async fn may_have_writable_directories(&self) -> bool {
        match &self.task_runner {
            Some(runner) => runner.require(Ability::Workspace).await.is_ok(),
            None => self.has_workspace(),
        }
    }
}

impl Container {
    /// Sends a request to a guest that has the container's files, and returns its first reply.
    pub(super) async fn request_files<T: DeserializeOwned>(
        &self,
        request: &Request,
    ) -> Result<(T, Connection, FileAccess)> {
        // `docker ps --size` asks for the changes, and that must not keep an idle container running.
        let busy = (!matches!(request, Request::Changes)).then(|| self.activity.begin_copy());
        let mut lease = self.lease_sandbox().await?;
        let mut asked = lease.runner.call_init(request).await;
        // The workload may have exited just then, and taken its VM with it. The second lease boots another.
        if asked
            .as_ref()
            .is_err_and(|failure| failure.kind == FailureKind::Other)
        {
            lease = self.lease_sandbox().await?;
            asked = lease.runner.call_init(request).await;
        }
        let access = FileAccess {
            _lease: lease,
            _busy: busy,
        };
        let (reply, connection) = asked?;
        Ok((reply, connection, access))
    }

    pub(super) async fn lease_sandbox(&self) -> Result<Lease> {
        self.send(|reply| Command::LeaseSandbox { reply }).await
    }

    /// Gives a new container's empty volumes the image's files, which the boot of its first sandbox does.
    pub async fn fill_volumes(&self) {
        if self.view().mounts.iter().any(Mount::awaits_copy)
            && let Err(error) = self.lease_sandbox().await
        {
            // The start tries again, and reports its failure to the client.
            tracing::warn!("fill the volumes of container {}: {error}", self.id);
        }
    }

    /// Describes a path in the container.
    pub async fn stat_path(&self, path: &str) -> Result<PathStatus> {
        Ok(self
            .request_files(&Request::StatPath(path.to_owned()))
            .await?
            .0)
    }

    /// Returns a path's description, and a tar of it.
    pub async fn read_archive(&self, path: &str) -> Result<(PathStatus, Download)> {
        let (status, connection, access) = self
            .request_files(&Request::ReadArchive(path.to_owned()))
            .await?;
        self.emit_event("archive-path", []);
        Ok((
            status,
            Download {
                frames: connection.reader,
                _access: access,
            },
        ))
    }

    /// Unpacks `source`, a tar that may be compressed, into the container's directory `path`.
    pub async fn write_archive(
        &self,
        path: &str,
        options: WriteOptions,
        source: impl Read + Send + 'static,
    ) -> Result<()> {
        let view = self.view();
        let mount = mounts::containing(&view.mounts, path);
        if mount.is_some_and(|mount| mount.read_only) {
            return Err(Error::invalid("mounted volume is marked read-only"));
        }
        let is_in_share = mount.is_some_and(|mount| !matches!(mount.source, Source::Tmpfs(_)));
        let is_root_read_only = view.options.readonly_rootfs && !is_in_share;
        if is_root_read_only && !view.may_have_writable_directories().await {
            return Err(Error::invalid("container rootfs is marked read-only"));
        }
        // The user of a workspace has no way to become root, and take over what was copied there.
        let is_users = options.owned_by_user || (view.has_workspace() && !is_in_share);
        let request = Request::WriteArchive(Extraction {
            destination: path.to_owned(),
            allow_type_change: options.allow_type_change,
            owner: Some(view.config.user.clone()).filter(|user| is_users && !user.is_empty()),
            is_root_read_only,
        });
        let ((), mut connection, _access) = self.request_files(&request).await?;
        let mut chunks = compression::decompress_in_background(source);
        // A write fails if the guest has given up, and then its reply says why.
        while let Some(chunk) = chunks.recv().await {
            if connection
                .writer
                .data(&chunk.context("read the archive")?)
                .await
                .is_err()
            {
                break;
            }
        }
        // A write fails only if the guest has stopped reading, and then its reply says why.
        let _ = connection.writer.end().await;
        connection.reader.reply::<()>().await?;
        self.emit_event("extract-to-dir", []);
        Ok(())
    }

    /// Returns a tar of the container's whole file system.
    pub async fn export(&self) -> Result<Download> {
        let ((), connection, access) = self.request_files(&Request::Export).await?;
        self.emit_event("export", []);
        Ok(Download {
            frames: connection.reader,
            _access: access,
        })
    }

    /// Lists the paths that differ from the image.
    pub async fn changes(&self) -> Result<Vec<Change>> {
        let ((), connection, _access) = self.request_files(&Request::Changes).await?;
        read_list(connection.reader).await
    }

    /// The bytes that the container has written. If it runs, that is the size of its changed files. Otherwise it is what
    /// its disk takes on the host, since a list of containers must not boot a VM for each.
    pub async fn written_size(&self) -> u64 {
        let view = self.view();
        // `docker ps --size` must not wake a container.
        if view.runner.is_some()
            && !view.status.is_suspended
            && let Ok(changes) = self.changes().await
        {
            return changes
                .iter()
                .fold(0, |total, change| change.size.saturating_add(total));
        }
        self.directory.disk_usage()
    }
}
