//! `docker cp`, `diff` and `export`. Only a guest ever reads a container's file system, so each needs a VM.

use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use bulkhead_protocol::{Change, Extraction, FailureKind, PathStatus, Request};
use bulkhead_vmm::client::{Connection, FrameReader, Runner};
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;

use super::Container;
use super::lifecycle::Command;
use super::lifetime::Busy;
use super::vm::DISK;
use crate::compression;
use crate::error::{Context, Error, Result};
use crate::mounts;

/// Bounds what a guest can make us hold for one list.
const MAX_LIST_BYTES: u64 = 256 << 20;

/// Keeps a VM that has the container's files.
pub struct Lease {
    pub(super) runner: Arc<Runner>,
    pub(super) commands: mpsc::UnboundedSender<Command>,
    pub(super) busy: Option<Busy>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        let _ = self.commands.send(Command::GiveBack);
    }
}

/// A tar on its way out of a guest.
pub struct Download {
    frames: FrameReader,
    _lease: Lease,
}

impl Download {
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        Ok(self.frames.data().await?)
    }
}

pub(super) async fn collect<T: DeserializeOwned>(mut frames: FrameReader) -> Result<Vec<T>> {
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

impl Container {
    pub(super) async fn ask_about_files<T: DeserializeOwned>(
        &self,
        request: &Request,
    ) -> Result<(T, Connection, Lease)> {
        let mut lease = self.command(Command::Borrow).await?;
        let mut asked = lease.runner.ask(request).await;
        // The workload may have exited just then, and taken its VM with it.
        if asked
            .as_ref()
            .is_err_and(|failure| failure.kind == FailureKind::Other)
        {
            lease = self.command(Command::Borrow).await?;
            asked = lease.runner.ask(request).await;
        }
        // Lists ask for changes, to show a size.
        lease.busy = (!matches!(request, Request::Changes)).then(|| self.activity.begin());
        let (reply, connection) = asked?;
        Ok((reply, connection, lease))
    }

    fn name_missing(&self, path: &str, error: Error) -> Error {
        match error {
            Error::NotFound(_) if !self.is_removed() => Error::NotFound(format!(
                "Could not find the file {path} in container {}",
                self.view().name.as_str()
            )),
            other => other,
        }
    }

    pub async fn stat_path(&self, path: &str) -> Result<PathStatus> {
        let asked = self
            .ask_about_files(&Request::StatPath(path.to_owned()))
            .await;
        Ok(asked.map_err(|error| self.name_missing(path, error))?.0)
    }

    pub async fn read_archive(&self, path: &str) -> Result<(PathStatus, Download)> {
        let asked = self
            .ask_about_files(&Request::ReadArchive(path.to_owned()))
            .await;
        let (status, connection, lease) = asked.map_err(|error| self.name_missing(path, error))?;
        self.announce("archive-path", []);
        Ok((
            status,
            Download {
                frames: connection.reader,
                _lease: lease,
            },
        ))
    }

    /// `source` is a tar, which may be compressed. With `as_user`, the container's user owns the files.
    pub async fn write_archive(
        &self,
        path: &str,
        allow_type_change: bool,
        as_user: bool,
        source: impl Read + Send + 'static,
    ) -> Result<()> {
        let view = self.view();
        match mounts::holding(&view.mounts, path) {
            Some(mount) if mount.read_only => {
                return Err(Error::invalid("mounted volume is marked read-only"));
            }
            None if view.options.readonly_rootfs => {
                return Err(Error::invalid("container rootfs is marked read-only"));
            }
            _ => {}
        }
        let owner = Some(view.config.user.clone()).filter(|user| as_user && !user.is_empty());
        let request = Request::WriteArchive(Extraction {
            destination: path.to_owned(),
            allow_type_change,
            owner,
        });
        let ((), mut connection, _lease) = self
            .ask_about_files(&request)
            .await
            .map_err(|error| self.name_missing(path, error))?;
        let mut chunks = compression::chunks(source);
        let send = async {
            // If the guest gives up, its reply says why.
            while let Some(chunk) = chunks.recv().await
                && connection.writer.data(&chunk?).await.is_ok()
            {}
            io::Result::Ok(connection.writer.end().await)
        };
        let _ = send.await.context("read the archive")?;
        connection.reader.reply::<()>().await?;
        self.announce("extract-to-dir", []);
        Ok(())
    }

    pub async fn export(&self) -> Result<Download> {
        let ((), connection, lease) = self.ask_about_files(&Request::Export).await?;
        self.announce("export", []);
        Ok(Download {
            frames: connection.reader,
            _lease: lease,
        })
    }

    pub async fn changes(&self) -> Result<Vec<Change>> {
        let ((), connection, _lease) = self.ask_about_files(&Request::Changes).await?;
        collect(connection.reader).await
    }

    /// The bytes that it has written: those of its files if it runs, and otherwise what its disk takes on the host,
    /// since a list of containers must not boot a VM for each.
    pub async fn written_size(&self) -> u64 {
        if self.view().runner.is_some()
            && let Ok(changes) = self.changes().await
        {
            return changes
                .iter()
                .fold(0, |total, change| change.size.saturating_add(total));
        }
        self.directory
            .join(DISK)
            .metadata()
            .map_or(0, |disk| disk.blocks() * 512)
    }
}
