//! A container's mounts: volumes, binds, sockets and tmpfs, and which of the host's paths each gives it access to.

mod request;
pub mod spec;

use std::path::Path;

use serde::{Deserialize, Serialize};

pub use self::request::{MountRequest, RequestedSource};
use crate::error::{Error, Result};
use crate::host_path::{self, HostPath};
use crate::volumes::VolumeName;

/// One mount of a container. It is stored in the container's record, so its serialized names must never change.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mount {
    /// The absolute path in the container.
    pub target: String,
    pub source: Source,
    pub read_only: bool,
    /// The options of `-v` as the user wrote them.
    pub mode: String,
    /// The `Consistency` of `--mount`, which inspect does not show as part of the mode.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub consistency: String,
    /// Only inspect uses this.
    pub propagation: String,
}

/// What is mounted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Source {
    Volume {
        name: VolumeName,
        /// The directory within the volume, or empty for all of it.
        subpath: String,
        /// The host's directory that the volume stands for, if it was created with a `device` option.
        device: Option<HostPath>,
        is_anonymous: bool,
        /// Whether the volume has yet to get the image's files, which it will if it is empty.
        awaits_copy: bool,
    },
    /// A file or directory of the host.
    Bind {
        path: HostPath,
        /// Whether the path is created as a directory if it does not exist.
        create: bool,
    },
    /// A unix socket of the host, to which the daemon relays the container's connections.
    Socket(HostPath),
    /// The daemon's own API socket, with the path by which it was asked for.
    #[serde(rename = "Engine")]
    ApiSocket(String),
    /// A tmpfs in the guest, with its mount options.
    Tmpfs(Vec<String>),
}

/// What a container can do with a path of the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    /// Connect to it, as a unix socket.
    Connect,
}

/// Cleans the path at which something is to be mounted, which must not be the root.
fn clean_target(target: &str) -> Result<String> {
    match host_path::clean(target)?.to_string_lossy().into_owned() {
        root if root == "/" => Err(Error::invalid(
            "invalid specification: destination can't be '/'",
        )),
        target => Ok(target),
    }
}

impl Mount {
    /// Whether the user has asked that the guest cache nothing of the mount.
    pub fn is_consistent(&self) -> bool {
        self.mode
            .split(',')
            .chain([self.consistency.as_str()])
            .any(|option| option == "consistent")
    }
    /// The volume's name, if this is a mount of one.
    pub fn volume(&self) -> Option<&VolumeName> {
        if let Source::Volume { name, .. } = &self.source {
            Some(name)
        } else {
            None
        }
    }

    /// Whether `name` is its target, its volume or its path on the host, as `docker ps --filter volume=` asks.
    pub fn is_known_as(&self, name: &str) -> bool {
        self.target == name
            || self.volume().is_some_and(|volume| volume.as_str() == name)
            || self
                .host_path()
                .is_some_and(|path| path.given == Path::new(name))
    }

    /// Whether this is a volume that has yet to get the image's files.
    pub fn awaits_copy(&self) -> bool {
        matches!(
            self.source,
            Source::Volume {
                awaits_copy: true,
                ..
            }
        )
    }

    /// Marks a volume as not to get the image's files, or as having got them.
    pub fn clear_copy(&mut self) {
        if let Source::Volume { awaits_copy, .. } = &mut self.source {
            *awaits_copy = false;
        }
    }

    /// The path of the host that this mount exposes. A volume in the data root has none.
    pub fn host_path(&self) -> Option<&HostPath> {
        match &self.source {
            Source::Bind { path, .. } | Source::Socket(path) => Some(path),
            Source::Volume { device, .. } => device.as_ref(),
            Source::ApiSocket(_) | Source::Tmpfs(_) => None,
        }
    }

    pub fn host_path_mut(&mut self) -> Option<&mut HostPath> {
        match &mut self.source {
            Source::Bind { path, .. } | Source::Socket(path) => Some(path),
            Source::Volume { device, .. } => device.as_mut(),
            Source::ApiSocket(_) | Source::Tmpfs(_) => None,
        }
    }

    /// What the container can do with this mount's host path.
    pub fn access(&self) -> Access {
        match self.source {
            Source::Socket(_) => Access::Connect,
            _ if self.read_only => Access::Read,
            _ => Access::Write,
        }
    }

    /// Whether this mount already gives its container that access to `path`. A directory does not give access to the
    /// sockets in it, since a guest cannot connect to those.
    pub fn grants(&self, path: &HostPath, access: Access) -> bool {
        let Some(own) = self.host_path() else {
            return false;
        };
        let subpath = match &self.source {
            Source::Volume { subpath, .. } => subpath,
            _ => "",
        };
        match (self.access(), access) {
            (Access::Connect, Access::Connect) => own.resolved == path.resolved,
            (Access::Read | Access::Write, Access::Read) | (Access::Write, Access::Write) => {
                path.resolved.starts_with(own.resolved.join(subpath))
            }
            _ => false,
        }
    }
}

/// The first host path among `mounts` to which they give more access than any of `own` does.
pub fn first_not_granted<'a>(own: &[Mount], mounts: &'a [Mount]) -> Option<&'a HostPath> {
    mounts.iter().find_map(|mount| {
        mount
            .host_path()
            .filter(|path| !own.iter().any(|own| own.grants(path, mount.access())))
    })
}

/// The innermost mount that a path of the container lies in. Links in the path are not looked at.
pub fn containing<'a>(mounts: &'a [Mount], path: &str) -> Option<&'a Mount> {
    let path = host_path::clean(&format!("/{path}")).ok()?;
    mounts
        .iter()
        .filter(|mount| path.starts_with(Path::new(&mount.target)))
        .max_by_key(|mount| mount.target.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mount(source: fn(HostPath) -> Source, path: &str, read_only: bool) -> Mount {
        let path = HostPath {
            given: path.into(),
            resolved: path.into(),
            is_fixed: false,
        };
        Mount {
            target: "/t".to_owned(),
            source: source(path),
            read_only,
            mode: String::new(),
            consistency: String::new(),
            propagation: String::new(),
        }
    }

    #[test]
    fn a_container_can_pass_on_only_what_it_has() {
        let bind = |path| Source::Bind {
            path,
            create: false,
        };
        let own = [
            mount(bind, "/work", false),
            mount(bind, "/tools", true),
            mount(Source::Socket, "/agent", false),
        ];
        let is_given = |mount| first_not_granted(&own, &[mount]).is_none();
        assert!(is_given(mount(bind, "/work/a", false)) && is_given(mount(bind, "/tools/a", true)));
        assert!(is_given(mount(Source::Socket, "/agent", false)));
        assert!(!is_given(mount(bind, "/workshop", true)) && !is_given(mount(bind, "/", true)));
        assert!(!is_given(mount(bind, "/tools", false)) && !is_given(mount(bind, "/agent", true)));
        assert!(!is_given(mount(Source::Socket, "/work/other", false)));
    }
}
