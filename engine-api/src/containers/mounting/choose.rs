//! Decides a new container's mounts, from its options, its image and the containers that it takes volumes from.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use bulkhead_vmm::files::MAX_SHARES;
use tokio::task::block_in_place;

use super::Mounter;
use crate::containers::{Caller, Record};
use crate::error::{Error, Result};
use crate::host;
use crate::host_path::HostPath;
use crate::mounts::{Mount, MountRequest, RequestedSource, Source};
use crate::policy::admit_bind;

/// The default paths of Docker's socket. A bind of one gives the container this daemon's API, whatever the host has there.
const DOCKER_SOCKET_PATHS: [&str; 2] = ["/var/run/docker.sock", "/run/docker.sock"];

/// Where distributions keep programs, their libraries and the certificates of authorities. None holds a private key.
const HOST_PROGRAM_PATHS: [&str; 8] = [
    "/usr",
    "/bin",
    "/lib",
    "/lib64",
    "/etc/ssl/certs",
    "/etc/ca-certificates",
    "/etc/pki/ca-trust",
    "/etc/pki/tls/certs",
];

impl Mounter {
    /// Binds those of [`HOST_PROGRAM_PATHS`] that the host has, read-only and at the same paths.
    pub(in crate::containers) fn add_host_programs(
        &self,
        record: &mut Record,
        caller: &Caller,
    ) -> Result<()> {
        for path in HOST_PROGRAM_PATHS {
            if block_in_place(|| Path::new(path).is_dir()) {
                let request = MountRequest::from_bind(&format!("{path}:{path}:ro"), "")?;
                let mount = self.make_mount(request, record, caller)?;
                record.mounts.push(mount);
            }
        }
        Ok(())
    }

    /// Fills in a new record's mounts, and creates the volumes that do not exist. Where two claim one target, the
    /// request's own mounts come first, then those of `--volumes-from`, then the image's `VOLUME`s.
    ///
    /// The container is registered as a user of each of its volumes, which keeps them from being removed. After
    /// a failure the caller has to [`undo`](Self::undo) that.
    pub(in crate::containers) fn choose(&self, record: &mut Record, caller: &Caller) -> Result<()> {
        let options = &record.options;
        let binds = options
            .binds
            .iter()
            .map(|text| MountRequest::from_bind(text, &options.volume_driver));
        let requested = binds
            .chain(options.mounts.iter().map(MountRequest::from_spec))
            .collect::<Result<Vec<_>>>()?;
        // The targets that have a mount so far.
        let mut used_targets: BTreeSet<_> = options
            .tmpfs
            .keys()
            .map(|path| path.trim_end_matches('/').to_owned())
            .collect();
        if let Some(duplicate) = requested
            .iter()
            .find(|request| !used_targets.insert(request.target.clone()))
        {
            return Err(Error::Invalid(format!(
                "Duplicate mount point: {}",
                duplicate.target
            )));
        }
        // Of two `--volumes-from` containers with the same target, the later one wins, so they are read in reverse.
        let mut inherited = options
            .volumes_from
            .iter()
            .rev()
            .map(|text| self.mounts_from(text, caller))
            .collect::<Result<Vec<_>>>()?
            .concat();
        inherited.retain(|mount| used_targets.insert(mount.target.clone()));
        let declared = record
            .config
            .volumes
            .iter()
            .flatten()
            .map(|(target, _)| MountRequest::anonymous(target, &options.volume_driver));
        let mut anonymous = declared.collect::<Result<Vec<_>>>()?;
        anonymous.retain(|request| used_targets.insert(request.target.clone()));
        if used_targets.len() > MAX_SHARES {
            return Err(Error::Invalid(format!(
                "a container may have {MAX_SHARES} mounts at most"
            )));
        }
        for mount in inherited {
            if let Some(name) = mount.volume() {
                self.volumes.add_user(name, &record.id)?;
            }
            record.mounts.push(mount);
        }
        for request in requested.into_iter().chain(anonymous) {
            record
                .mounts
                .push(self.make_mount(request, record, caller)?);
        }
        self.admit_tmpfs(record)?;
        record
            .mounts
            .iter_mut()
            .try_for_each(|mount| self.admit(mount, caller))
    }

    /// Returns the mounts that one entry of `--volumes-from`, `CONTAINER[:ro|:rw]`, passes on.
    fn mounts_from(&self, text: &str, caller: &Caller) -> Result<Vec<Mount>> {
        let (name, mode) = text.split_once(':').unwrap_or((text, "rw"));
        if !["ro", "rw"].contains(&mode) {
            return Err(Error::Invalid(format!("invalid mode: {mode}")));
        }
        // A missing container must not give a 404, which the CLI would take for a missing image.
        let view = self.index.find(name).map_err(Error::invalid)?.view();
        // A request from a container must not gain access to anything through the other container's mounts.
        caller.check_reach(&view)?;
        let inherit = |mount: &Mount| {
            let mut mount = Mount {
                read_only: mount.read_only || mode == "ro",
                ..mount.clone()
            };
            // Only the container that first mounted a volume fills it with its image's files.
            mount.clear_copy();
            mount
        };
        Ok(view.mounts.iter().map(inherit).collect())
    }

    /// Turns a request into a mount. A host path may turn out to be a socket, and a volume is created if need be.
    fn make_mount(
        &self,
        MountRequest {
            target,
            source,
            read_only,
            mode,
            consistency,
        }: MountRequest,
        record: &Record,
        caller: &Caller,
    ) -> Result<Mount> {
        let (source, propagation) = match source {
            RequestedSource::Tmpfs(options) => (Source::Tmpfs(options), String::new()),
            RequestedSource::Host {
                path, propagation, ..
            } if self.is_api_socket(&path) => (
                Source::ApiSocket(path.given.display().to_string()),
                propagation,
            ),
            RequestedSource::Host {
                path, propagation, ..
            } if path.is_socket() => (Source::Socket(path), propagation),
            RequestedSource::Host {
                path,
                create,
                propagation,
            } => (Source::Bind { path, create }, propagation),
            RequestedSource::Volume {
                request,
                subpath,
                copy,
            } => {
                let volume = self.volumes.create(
                    &request,
                    caller.admit_device(request.device()?)?,
                    Some(&record.id),
                )?;
                let (name, device) = (volume.name.clone(), volume.device.clone());
                (
                    Source::Volume {
                        name,
                        subpath,
                        device,
                        is_anonymous: request.name.is_empty(),
                        awaits_copy: copy,
                    },
                    String::new(),
                )
            }
        };
        Ok(Mount {
            target,
            source,
            read_only,
            mode,
            consistency,
            propagation,
        })
    }

    /// Refuses a mount that the calling container may not pass on, that the operator's settings forbid, or whose source
    /// is missing. It also decides whether a volume is to be filled with the image's files at its target.
    fn admit(&self, mount: &mut Mount, caller: &Caller) -> Result<()> {
        caller.admit_mount(mount)?;
        if let Some(allowed) = &self.host.settings.allowed_binds {
            admit_bind(allowed, mount)?;
        }
        match &mount.source {
            Source::ApiSocket(path) => self.host.settings.check_socket_relay(path)?,
            Source::Bind {
                path,
                create: false,
            } if !block_in_place(|| path.resolved.exists()) => {
                return Err(Error::Invalid(format!(
                    "invalid mount config for type \"bind\": bind source path does not exist: {}",
                    path.given.display()
                )));
            }
            _ => {}
        }
        // A path is fixed if policy had to allow it, perhaps for reading only. Filling the volume would write to it.
        let may_not_write = mount.read_only && mount.host_path().is_some_and(|path| path.is_fixed);
        if may_not_write || !self.needs_copy(mount) {
            mount.clear_copy();
        }
        Ok(())
    }

    /// Whether a path is one of [`DOCKER_SOCKET_PATHS`], or the socket that this daemon or its proxy listens on.
    fn is_api_socket(&self, path: &HostPath) -> bool {
        let identity = |path: &Path| {
            block_in_place(|| path.metadata())
                .ok()
                .map(|found| (found.dev(), found.ino()))
        };
        DOCKER_SOCKET_PATHS
            .iter()
            .any(|usual| path.given == Path::new(usual) || path.resolved == Path::new(usual))
            || identity(&path.resolved).is_some_and(|found| {
                let own = [&self.host.socket, &host::proxy_socket(&self.host.socket)];
                own.iter().any(|socket| identity(socket) == Some(found))
            })
    }
}
