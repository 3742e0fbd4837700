//! Decides a new container's mounts, from its options, its image and the containers that it takes volumes from.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use bulkhead_vmm::files::MAX_SHARES;

use crate::containers::{Caller, Containers, Record};
use crate::error::{Error, Result};
use crate::mounts::{HostPath, Mount, Source, Wanted, WantedSource};
use crate::policy::admit_bind;

/// Where clients that know nothing of `DOCKER_HOST` expect the engine.
const USUAL_SOCKETS: [&str; 2] = ["/var/run/docker.sock", "/run/docker.sock"];

impl Containers {
    /// The record becomes a user of each volume in its mounts, also if this fails halfway.
    pub(in crate::containers) fn choose_mounts(
        &self,
        record: &mut Record,
        caller: &Caller,
    ) -> Result<()> {
        let options = &record.options;
        let binds = options
            .binds
            .iter()
            .map(|text| Wanted::from_bind(text, &options.volume_driver));
        let asked = binds
            .chain(options.mounts.iter().map(Wanted::from_spec))
            .collect::<Result<Vec<_>>>()?;
        let mut taken: BTreeSet<_> = options
            .tmpfs
            .keys()
            .map(|path| path.trim_end_matches('/').to_owned())
            .collect();
        if let Some(twin) = asked
            .iter()
            .find(|wanted| !taken.insert(wanted.target.clone()))
        {
            return Err(Error::Invalid(format!(
                "Duplicate mount point: {}",
                twin.target
            )));
        }
        // A later container's mount replaces an earlier one's.
        let mut inherited = options
            .volumes_from
            .iter()
            .rev()
            .map(|text| self.mounts_from(text, caller))
            .collect::<Result<Vec<_>>>()?
            .concat();
        inherited.retain(|mount| taken.insert(mount.target.clone()));
        let declared = record
            .config
            .volumes
            .iter()
            .flatten()
            .map(|(target, _)| Wanted::anonymous(target, &options.volume_driver));
        let mut anonymous = declared.collect::<Result<Vec<_>>>()?;
        anonymous.retain(|wanted| taken.insert(wanted.target.clone()));
        if taken.len() > MAX_SHARES {
            return Err(Error::Invalid(format!(
                "a container may have {MAX_SHARES} mounts at most"
            )));
        }
        for mount in inherited {
            mount
                .volume()
                .map_or(Ok(()), |name| self.volumes.add_user(name, &record.id))?;
            record.mounts.push(mount);
        }
        for wanted in asked.into_iter().chain(anonymous) {
            record.mounts.push(self.provide(wanted, record, caller)?);
        }
        record
            .mounts
            .iter_mut()
            .try_for_each(|mount| self.admit(mount, caller))
    }

    /// `CONTAINER[:ro|:rw]`
    fn mounts_from(&self, text: &str, caller: &Caller) -> Result<Vec<Mount>> {
        let (name, mode) = text.split_once(':').unwrap_or((text, "rw"));
        if !["ro", "rw"].contains(&mode) {
            return Err(Error::Invalid(format!("invalid mode: {mode}")));
        }
        // The CLI takes a 404 for a missing image.
        let view = self.find(name).map_err(Error::invalid)?.view();
        caller.check_reach(&view)?;
        let inherit = |mount: &Mount| {
            let mut mount = Mount {
                read_only: mount.read_only || mode == "ro",
                ..mount.clone()
            };
            mount.forgo_copy();
            mount
        };
        Ok(view.mounts.iter().map(inherit).collect())
    }

    fn provide(
        &self,
        Wanted {
            target,
            source,
            read_only,
            mode,
        }: Wanted,
        record: &Record,
        caller: &Caller,
    ) -> Result<Mount> {
        let (source, propagation) = match source {
            WantedSource::Tmpfs(options) => (Source::Tmpfs(options), String::new()),
            WantedSource::Host {
                path, propagation, ..
            } if self.is_engine_socket(&path) => (
                Source::Engine(path.given.display().to_string()),
                propagation,
            ),
            WantedSource::Host {
                path, propagation, ..
            } if path.is_socket() => (Source::Socket(path), propagation),
            WantedSource::Host {
                path,
                create,
                propagation,
            } => (Source::Bind { path, create }, propagation),
            WantedSource::Volume {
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
            propagation,
        })
    }

    fn admit(&self, mount: &mut Mount, caller: &Caller) -> Result<()> {
        caller.admit_mount(mount)?;
        self.host
            .settings
            .allowed_binds
            .iter()
            .try_for_each(|allowed| admit_bind(allowed, mount))?;
        match &mount.source {
            Source::Engine(path) => self.host.settings.check_socket_relay(path),
            Source::Bind {
                path,
                create: false,
            } if !path.resolved.exists() => Err(Error::Invalid(format!(
                "invalid mount config for type \"bind\": bind source path does not exist: {}",
                path.given.display()
            ))),
            // Filling it would write where the container may have been allowed only to read.
            _ if mount.read_only && mount.host_path().is_some_and(|path| path.is_fixed)
                || !self.needs_copy(mount) =>
            {
                mount.forgo_copy();
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn is_engine_socket(&self, path: &HostPath) -> bool {
        let identity = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
        USUAL_SOCKETS
            .iter()
            .any(|usual| path.given == Path::new(usual) || path.resolved == Path::new(usual))
            || identity(&path.resolved)
                .is_some_and(|found| identity(&self.host.socket) == Some(found))
    }
}
