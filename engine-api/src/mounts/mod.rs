//! What a container has mounted, and which of the host's paths that gives it.

pub mod host_path;
mod request;

use std::path::Path;

use serde::{Deserialize, Serialize};

pub use self::host_path::HostPath;
pub use self::request::{MountSpec, Wanted, WantedSource};
use crate::error::{Error, Result};
use crate::volumes::VolumeName;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mount {
    pub target: String,
    pub source: Source,
    pub read_only: bool,
    /// These two are kept for inspect.
    pub mode: String,
    pub propagation: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Source {
    Volume {
        name: VolumeName,
        subpath: String,
        /// The volume's own.
        device: Option<HostPath>,
        is_anonymous: bool,
        /// Whether it has yet to get the image's files, if it is empty.
        awaits_copy: bool,
    },
    Bind {
        path: HostPath,
        create: bool,
    },
    Socket(HostPath),
    /// The engine's own socket, by the name that it was asked for.
    Engine(String),
    Tmpfs(Vec<String>),
}

fn clean_target(target: &str) -> Result<String> {
    match host_path::clean(target)?.to_string_lossy().into_owned() {
        root if root == "/" => Err(Error::invalid(
            "invalid specification: destination can't be '/'",
        )),
        target => Ok(target),
    }
}

impl Mount {
    pub fn volume(&self) -> Option<&VolumeName> {
        if let Source::Volume { name, .. } = &self.source {
            Some(name)
        } else {
            None
        }
    }

    /// By its target, its volume or its path on the host.
    pub fn is_known_as(&self, name: &str) -> bool {
        self.target == name
            || self.volume().is_some_and(|volume| volume.as_str() == name)
            || self
                .host_path()
                .is_some_and(|path| path.given == Path::new(name))
    }

    pub fn awaits_copy(&self) -> bool {
        matches!(
            self.source,
            Source::Volume {
                awaits_copy: true,
                ..
            }
        )
    }

    pub fn forgo_copy(&mut self) {
        if let Source::Volume { awaits_copy, .. } = &mut self.source {
            *awaits_copy = false;
        }
    }

    pub fn host_path(&self) -> Option<&HostPath> {
        match &self.source {
            Source::Bind { path, .. } | Source::Socket(path) => Some(path),
            Source::Volume { device, .. } => device.as_ref(),
            Source::Engine(_) | Source::Tmpfs(_) => None,
        }
    }

    pub fn host_path_mut(&mut self) -> Option<&mut HostPath> {
        match &mut self.source {
            Source::Bind { path, .. } | Source::Socket(path) => Some(path),
            Source::Volume { device, .. } => device.as_mut(),
            Source::Engine(_) | Source::Tmpfs(_) => None,
        }
    }

    /// Whether this gives all of the host that `path` would. A directory does not give the sockets in it.
    pub fn gives(&self, path: &HostPath, read_only: bool, is_socket: bool) -> bool {
        match (&self.source, is_socket) {
            (Source::Socket(own), _) => is_socket && own.resolved == path.resolved,
            (_, true) => false,
            (source, false) => {
                let subpath = if let Source::Volume { subpath, .. } = source {
                    subpath
                } else {
                    ""
                };
                (read_only || !self.read_only)
                    && self
                        .host_path()
                        .is_some_and(|own| path.resolved.starts_with(own.resolved.join(subpath)))
            }
        }
    }
}

/// The first path of the host that `mounts` have and `own` do not give.
pub fn beyond<'a>(own: &[Mount], mounts: &'a [Mount]) -> Option<&'a HostPath> {
    mounts.iter().find_map(|mount| {
        let (path, is_socket) = (
            mount.host_path()?,
            matches!(mount.source, Source::Socket(_)),
        );
        (!own
            .iter()
            .any(|own| own.gives(path, mount.read_only, is_socket)))
        .then_some(path)
    })
}

/// The mount that `path` lies in, going by its name.
pub fn holding<'a>(mounts: &'a [Mount], path: &str) -> Option<&'a Mount> {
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
        let is_given = |mount| beyond(&own, &[mount]).is_none();
        assert!(is_given(mount(bind, "/work/a", false)) && is_given(mount(bind, "/tools/a", true)));
        assert!(is_given(mount(Source::Socket, "/agent", false)));
        assert!(!is_given(mount(bind, "/workshop", true)) && !is_given(mount(bind, "/", true)));
        assert!(!is_given(mount(bind, "/tools", false)) && !is_given(mount(bind, "/agent", true)));
        assert!(!is_given(mount(Source::Socket, "/work/other", false)));
    }
}
