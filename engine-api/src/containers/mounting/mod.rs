//! A container's mounts: chosen when it is created, and handed to each of its VMs.

mod choose;
mod relay;

use std::fs::{self, File};

use bulkhead_protocol::Request;
use bulkhead_protocol::mounts as guest;
use bulkhead_vmm::client::Runner;
use bulkhead_vmm::descriptor_path;
use bulkhead_vmm::files::{Rules, Share};

pub use self::relay::Relayed;
use super::lifecycle::Command;
use super::{Container, Containers, Record};
use crate::error::{Error, Result};
use crate::mounts::{HostPath, Mount, Source, host_path};

impl Containers {
    fn writable_host_paths(&self) -> Vec<HostPath> {
        let of = |record: &Record| -> Vec<_> {
            record
                .mounts
                .iter()
                .filter(|mount| !mount.read_only)
                .filter_map(Mount::host_path)
                .cloned()
                .collect()
        };
        self.all()
            .iter()
            .flat_map(|container| of(&container.view()))
            .collect()
    }

    fn open_host_path(&self, path: &HostPath, create: bool) -> Result<File> {
        host_path::open(&path.current(|| self.writable_host_paths())?, create).map_err(|error| {
            Error::Invalid(format!("cannot bind {}: {error}", path.given.display()))
        })
    }

    /// `None` for a mount that the file server has no part in.
    fn open_share(&self, mount: &Mount) -> Result<Option<Share>> {
        let rules = Rules {
            read_only: mount.read_only,
            is_volume: mount.host_path().is_none(),
        };
        let root = match &mount.source {
            Source::Bind { path, create } => self.open_host_path(path, *create)?,
            Source::Volume {
                name,
                subpath,
                device,
                ..
            } => {
                let path = self.volumes.path(name);
                let root = match device {
                    Some(device) => Ok(self.open_host_path(device, false)?),
                    None => File::open(&path),
                };
                let root =
                    root.and_then(|root| host_path::open_within(root, subpath.as_ref(), rules));
                root.map_err(|error| {
                    Error::NotFound(format!(
                        "cannot access path {}: {error}",
                        path.join(subpath).display()
                    ))
                })?
            }
            _ => return Ok(None),
        };
        Ok(Some(Share { root, rules }))
    }

    /// The guest must have its root.
    pub(super) async fn attach_mounts(&self, runner: &Runner, record: &Record) -> Result<()> {
        let (mut shares, mut mounts) = (Vec::new(), Vec::new());
        for (number, mount) in (0..).zip(&record.mounts) {
            let source = match (self.open_share(mount)?, &mount.source) {
                (Some(share), _) => {
                    shares.push(share);
                    guest::Source::Share((shares.len() - 1).try_into().unwrap_or(u8::MAX))
                }
                (None, Source::Tmpfs(_)) => continue,
                (None, _) => guest::Source::Socket(number),
            };
            mounts.push(guest::Mount {
                target: mount.target.clone(),
                source,
                read_only: mount.read_only,
            });
        }
        if !shares.is_empty() {
            runner.share(shares).await?;
        }
        self.start_relays(runner, record).await?;
        if !mounts.is_empty() {
            runner
                .ask::<()>(&Request::Mount(guest::Mounts {
                    mounts,
                    user: record.config.user.clone(),
                }))
                .await?;
        }
        Ok(())
    }

    /// Whether the mount is of an empty volume that should get the image's files.
    pub(super) fn needs_copy(&self, mount: &Mount) -> bool {
        let is_empty = |share: Share| {
            fs::read_dir(descriptor_path(&share.root))
                .is_ok_and(|mut entries| entries.next().is_none())
        };
        mount.awaits_copy() && self.open_share(mount).ok().flatten().is_some_and(is_empty)
    }

    /// Gives a new container's empty volumes the image's files, which takes a VM. If that fails, so will the start,
    /// which says why.
    pub async fn fill_volumes(&self, container: &Container) {
        if container.view().mounts.iter().any(Mount::awaits_copy) {
            let _ = container.command(Command::Borrow).await;
        }
    }

    pub(super) fn release_volumes(&self, record: &Record) {
        record
            .mounts
            .iter()
            .filter_map(Mount::volume)
            .for_each(|name| self.volumes.remove_user(name, &record.id));
    }

    /// Those that another container has are left.
    pub(super) fn remove_anonymous_volumes(&self, record: &Record) {
        for mount in &record.mounts {
            if let Source::Volume {
                name,
                is_anonymous: true,
                ..
            } = &mount.source
            {
                let _ = self.volumes.remove(name.as_str());
            }
        }
    }

    pub async fn remove_with_volumes(&self, container: &Container, force: bool) -> Result<()> {
        container
            .remove(force)
            .await
            .map(|()| self.remove_anonymous_volumes(&container.view()))
    }

    pub(super) fn announce_volumes(&self, record: &Record, action: &str) {
        for (mount, name) in record
            .mounts
            .iter()
            .filter_map(|mount| Some((mount, mount.volume()?)))
        {
            let details = [
                ("container", record.id.to_string()),
                ("destination", mount.target.clone()),
                ("read/write", (!mount.read_only).to_string()),
            ];
            self.volumes.announce(name.as_str(), action, details);
        }
    }
}
