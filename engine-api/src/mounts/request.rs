//! Parses and checks the two ways of asking for a mount: the strings of `Binds` (`-v`), and the objects of `Mounts`
//! (`--mount`).

use std::collections::BTreeMap;
use std::path::{Component, Path};

use super::clean_target;
use super::spec::{MountSpec, TmpfsOptions, VolumeOptions};
use crate::error::{Error, Result};
use crate::host_path::HostPath;
use crate::volumes::VolumeRequest;

/// A mount that has been asked for and is well formed. Its volume may not exist yet.
#[derive(Debug)]
pub struct MountRequest {
    pub target: String,
    pub source: RequestedSource,
    pub read_only: bool,
    /// The options as the user wrote them, which inspect shows.
    pub mode: String,
    /// The `Consistency` of `--mount`.
    pub consistency: String,
}

/// What a request asks to have mounted.
#[derive(Debug)]
pub enum RequestedSource {
    Volume {
        request: VolumeRequest,
        subpath: String,
        /// Whether an empty volume gets the files that the image has at the target.
        copy: bool,
    },
    Host {
        path: HostPath,
        /// Whether a path that does not exist is created as a directory.
        create: bool,
        propagation: String,
    },
    Tmpfs(Vec<String>),
}

/// Checks a propagation mode, and returns its name for inspect. Whichever is asked for, what the host mounts below a
/// bind shows in it at once. No mount can propagate from a guest to the host.
fn propagation(name: &str) -> Result<String> {
    match name {
        "" => Ok("rprivate".to_owned()),
        "private" | "rprivate" | "slave" | "rslave" => Ok(name.to_owned()),
        "shared" | "rshared" => Err(Error::Invalid(format!(
            "Bulkhead does not support {name} propagation: each container has a kernel of its own"
        ))),
        _ => Err(Error::Invalid(format!("invalid propagation mode: {name}"))),
    }
}

impl MountRequest {
    /// Parses `[SOURCE:]TARGET[:MODE]`. A volume that does not exist yet will be created with `driver`.
    pub fn from_bind(text: &str, driver: &str) -> Result<Self> {
        let invalid = format!("invalid volume specification: '{text}'");
        let (source, target, mode) = match text.split(':').collect::<Vec<_>>()[..] {
            [target] => ("", target, ""),
            [source, target] if !source.is_empty() => (source, target, ""),
            [source, target, mode] if !source.is_empty() => (source, target, mode),
            _ => return Err(Error::Invalid(invalid)),
        };
        let is_bind = source.starts_with('/');
        // The mode may have one option of each group.
        let mut chosen = BTreeMap::new();
        for option in mode.split_terminator(',') {
            let group = match option {
                "ro" | "rw" => "access",
                // These mean nothing to Docker either, on Linux without SELinux.
                "z" | "Z" => "label",
                "cached" | "delegated" | "consistent" => "consistency",
                "nocopy" if !is_bind => "copy",
                "private" | "rprivate" | "slave" | "rslave" | "shared" | "rshared" if is_bind => {
                    "propagation"
                }
                _ => "",
            };
            if group.is_empty() || chosen.insert(group, option).is_some() {
                return Err(Error::Invalid(format!("invalid mode: {mode}")));
            }
        }
        let source = if is_bind {
            RequestedSource::Host {
                path: HostPath::new(source)?,
                create: true,
                propagation: propagation(chosen.get("propagation").unwrap_or(&""))?,
            }
        } else {
            let request = VolumeRequest {
                name: source.to_owned(),
                driver: driver.to_owned(),
                ..VolumeRequest::default()
            };
            RequestedSource::Volume {
                request,
                subpath: String::new(),
                copy: !chosen.contains_key("copy"),
            }
        };
        let target = clean_target(target).map_err(|error| error.prefixed(invalid))?;
        Ok(Self {
            target,
            source,
            read_only: chosen.get("access") == Some(&"ro"),
            consistency: String::new(),
            mode: mode.to_owned(),
        })
    }

    /// The request for an anonymous volume, as an image's `VOLUME` makes it.
    pub fn anonymous(target: &str, driver: &str) -> Result<Self> {
        let request = VolumeRequest {
            driver: driver.to_owned(),
            ..VolumeRequest::default()
        };
        Ok(Self {
            target: clean_target(&format!("/{target}"))?,
            source: RequestedSource::Volume {
                request,
                subpath: String::new(),
                copy: true,
            },
            read_only: false,
            mode: String::new(),
            consistency: String::new(),
        })
    }

    /// Checks one element of `HostConfig.Mounts`.
    pub fn from_spec(spec: &MountSpec) -> Result<Self> {
        let read = || {
            let options = [
                ("bind", "Bind", spec.bind_options.is_some()),
                ("volume", "Volume", spec.volume_options.is_some()),
                ("tmpfs", "Tmpfs", spec.tmpfs_options.is_some()),
            ];
            if let Some((_, name, _)) = options
                .iter()
                .find(|(kind, _, is_given)| *is_given && *kind != spec.kind)
            {
                return Err(Error::Invalid(format!(
                    "field {name}Options must not be specified"
                )));
            }
            if spec.target.is_empty() {
                return Err(Error::invalid("field Target must not be empty"));
            }
            let (source, mode) = match spec.kind.as_str() {
                "bind" => (spec.bind()?, ""),
                "volume" => (spec.volume()?, "z"),
                "tmpfs" => (spec.tmpfs()?, ""),
                "image" => {
                    return Err(Error::invalid(
                        "Bulkhead does not support mounts of type image: copy the files with COPY --from, or into a volume",
                    ));
                }
                _ => {
                    return Err(Error::invalid(
                        "mount type unknown: Bulkhead has bind, volume and tmpfs",
                    ));
                }
            };
            Ok(Self {
                target: clean_target(&spec.target)?,
                source,
                read_only: spec.read_only,
                consistency: spec.consistency.clone(),
                mode: mode.to_owned(),
            })
        };
        read().map_err(|error| {
            error.prefixed(format_args!(
                "invalid mount config for type {:?}",
                spec.kind
            ))
        })
    }
}

impl MountSpec {
    fn bind(&self) -> Result<RequestedSource> {
        let options = self.bind_options.clone().unwrap_or_default();
        if self.source.is_empty() {
            return Err(Error::invalid("field Source must not be empty"));
        }
        if options.non_recursive || options.read_only_non_recursive {
            return Err(Error::invalid(
                "Bulkhead does not support NonRecursive or ReadOnlyNonRecursive: a bind has all that lies below it",
            ));
        }
        Ok(RequestedSource::Host {
            path: HostPath::new(&self.source)?,
            create: options.create_mountpoint,
            propagation: propagation(&options.propagation)?,
        })
    }

    fn volume(&self) -> Result<RequestedSource> {
        let VolumeOptions {
            no_copy,
            labels,
            subpath,
            driver_config,
        } = self.volume_options.clone().unwrap_or_default();
        if !subpath.is_empty() && self.source.is_empty() {
            return Err(Error::invalid(
                "must not set Subpath when using anonymous volumes",
            ));
        }
        if !Path::new(&subpath)
            .components()
            .all(|step| matches!(step, Component::Normal(_) | Component::CurDir))
        {
            return Err(Error::invalid(
                "subpath must be a relative path within the volume",
            ));
        }
        let request = VolumeRequest {
            name: self.source.clone(),
            driver: driver_config.name,
            driver_opts: driver_config.options,
            labels,
        };
        Ok(RequestedSource::Volume {
            request,
            subpath,
            copy: !no_copy,
        })
    }

    fn tmpfs(&self) -> Result<RequestedSource> {
        if !self.source.is_empty() {
            return Err(Error::invalid("field Source must not be specified"));
        }
        let TmpfsOptions {
            size_bytes,
            mode,
            options,
        } = self.tmpfs_options.clone().unwrap_or_default();
        let given = [
            (size_bytes > 0, format!("size={size_bytes}")),
            (mode > 0, format!("mode={:o}", mode & 0o7777)),
            (self.read_only, "ro".to_owned()),
        ];
        let given = given
            .into_iter()
            .filter_map(|(is_given, option)| is_given.then_some(option));
        Ok(RequestedSource::Tmpfs(
            given
                .chain(options.iter().map(|option| option.join("=")))
                .collect(),
        ))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_bind_is_read_as_docker_reads_it() {
        let request = MountRequest::from_bind("data:/a/../b/:nocopy,ro", "").unwrap();
        assert_eq!((request.target.as_str(), request.read_only), ("/b", true));
        assert!(matches!(
            request.source,
            RequestedSource::Volume { copy: false, .. }
        ));
        for bad in [
            "",
            "/a:b",
            "/a:/",
            "/a:/b:ro,rw",
            "/a:/b:nocopy",
            "/a:/b:rshared",
            ":/b",
            "/a:/b:ro:z",
            "/a:ro",
        ] {
            assert!(MountRequest::from_bind(bad, "").is_err(), "{bad}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_target_that_is_accepted_is_clean(text in "([a/.:,é\0]|ro|rw|nocopy){0,12}") {
            if let Ok(request) = MountRequest::from_bind(&text, "") {
                prop_assert!(request.target.strip_prefix('/').unwrap().split('/').all(|step| !["", ".", ".."].contains(&step)));
            }
        }
    }
}
