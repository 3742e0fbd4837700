//! The mounts of a Dockerfile's `RUN --mount`: copies of files, secrets, caches, tmpfs and the sockets of SSH agents.
//!
//! Init makes each source in its own tree. The workload attaches them in its namespace, as it does any other mount.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use bulkhead_protocol::frame::DataReader;
use bulkhead_protocol::step::{StepMount, StepMounts, StepSource};
use bulkhead_protocol::{Failure, FailureKind, Reply, SourceKind};
use bulkhead_tar::Entry;
use rustix::mount::MountFlags;

use super::{DetachedMount, relay};
use crate::archive::{self, Mode};
use crate::chroot::{in_chroot, resolve};
use crate::container::Container;
use crate::error::Context;
use crate::{disks, kernel, root};

/// Has a numbered directory for each source that is in memory, or is a file system of its own.
const IN_MEMORY: &str = "/container/step";
/// Has a numbered directory for each source whose files may be many.
const ON_DISK: &str = "/disks/scratch/step";
/// The name of a source within its numbered directory. For a cache, this keeps ext4's `lost+found` out of sight.
const SOURCE: &str = "source";

/// It stays unset for any container but that of a step with mounts.
static STEP: OnceLock<StepMounts> = OnceLock::new();

/// What has to be undone when the step has ended.
pub struct Mounted {
    /// The paths that the image lacks, and that the workload creates to mount something on. Each comes before its parent.
    mount_points: Vec<PathBuf>,
    /// The root of each cache.
    caches: Vec<String>,
}

fn directory_of(number: usize, mount: &StepMount) -> String {
    match mount.source {
        StepSource::Files(_) => format!("{ON_DISK}/{number}"),
        // A step may have one cache at several targets, and its file system must be mounted only once.
        StepSource::Cache(offset) => format!("{IN_MEMORY}/cache-{offset}"),
        _ => format!("{IN_MEMORY}/{number}"),
    }
}

/// Makes the source of each mount. The tars of those that have files come from `host`. A step has its VM to itself, so
/// `container` is in the first slot. A failure of the kind `Invalid` is no fault of a cache's.
pub fn set_up(
    container: &Container,
    wanted: StepMounts,
    mut host: impl Read + Send,
) -> Reply<Mounted> {
    let mut caches = Vec::new();
    for (number, mount) in wanted.mounts.iter().enumerate() {
        let directory = directory_of(number, mount);
        if caches.contains(&directory) {
            continue;
        }
        make_source(container, mount, &directory, &mut host).map_err(|failure| {
            let kind = match mount.source {
                StepSource::Cache(_) => FailureKind::Other,
                _ => FailureKind::Invalid,
            };
            Failure::new(kind, format!("mount {}: {}", mount.target, failure.message))
        })?;
        if let StepSource::Cache(_) = mount.source {
            caches.push(directory);
        }
    }
    let mount_points = in_chroot(root::OVERLAY, || missing_paths(&wanted.mounts))?;
    STEP.set(wanted)
        .map_err(|_| Failure::other("the step's mounts are already set"))?;
    Ok(Mounted {
        mount_points,
        caches,
    })
}

fn make_source(
    container: &Container,
    mount: &StepMount,
    directory: &str,
    host: impl Read + Send,
) -> Reply<()> {
    let source = format!("{directory}/{SOURCE}");
    fs::create_dir_all(directory)?;
    match mount.source {
        StepSource::Files(SourceKind::Tree) => {
            fs::create_dir(&source)?;
            unpack(host, &source, |_| Ok(()))?;
        }
        StepSource::Files(SourceKind::File) | StepSource::Secret => {
            unpack(host, directory, |entry| {
                entry.path = SOURCE.into();
                Ok(())
            })?;
        }
        StepSource::Tmpfs(size) => {
            let options = size.map(|size| format!("size={size}")).unwrap_or_default();
            kernel::mount("tmpfs", &source, "tmpfs", MountFlags::empty(), &options)?;
        }
        StepSource::Cache(offset) => {
            disks::mount_cache(offset, directory)?;
            // A cache that an earlier step has used keeps the owner and mode that it left.
            if Path::new(&source).exists() {
                return Ok(());
            }
            fs::create_dir(&source)?;
        }
        StepSource::Socket(number) => relay::start(container, &source, number)?,
    }
    if let Some((uid, gid, mode)) = mount.access {
        chown(&source, Some(uid), Some(gid))?;
        fs::set_permissions(&source, Permissions::from_mode(mode))?;
    }
    Ok(())
}

/// Unpacks the next tar from `host`, so that no link in it leads out of `directory`.
fn unpack(
    host: impl Read + Send,
    directory: &str,
    adjust: fn(&mut Entry) -> io::Result<()>,
) -> Reply<()> {
    let mode = Mode::Copy {
        allow_type_change: true,
        owner: None,
    };
    in_chroot(directory, || {
        archive::unpack_adjusted(DataReader::new(host), "/".as_ref(), mode, adjust)
    })
}

/// Lists the mounts' targets and their parents, as far as nothing is there. The thread's root must be the container's.
fn missing_paths(mounts: &[StepMount]) -> Reply<Vec<PathBuf>> {
    let mut missing = Vec::new();
    for mount in mounts {
        let target = resolve(mount.target.as_ref()).map_err(|error| {
            let message = format!("mount {}: {error}", mount.target);
            Failure::new(FailureKind::Invalid, message)
        })?;
        let ancestors = target.ancestors().take_while(|path| !path.exists());
        missing.extend(ancestors.map(Path::to_owned));
    }
    missing.sort_by(|first, second| second.cmp(first));
    Ok(missing)
}

impl Mounted {
    /// Writes the caches to their disks, and removes the mount points that are still empty.
    pub fn release(self) -> Reply<()> {
        for cache in &self.caches {
            rustix::fs::syncfs(File::open(cache)?).context("write a cache mount to disk")?;
        }
        // Files that are deleted before the next sync are never written to the disk.
        if Path::new(ON_DISK).exists() {
            fs::remove_dir_all(ON_DISK).context("remove the step's bind mounts")?;
        }
        in_chroot(root::OVERLAY, || {
            for path in &self.mount_points {
                // Either fails for a path in which the step has left something, and which therefore stays.
                let _ = match fs::symlink_metadata(path) {
                    Ok(found) if found.is_file() && found.len() == 0 => fs::remove_file(path),
                    _ => fs::remove_dir(path),
                };
            }
            Ok(())
        })
    }
}

/// Clones the source of each of the step's mounts.
pub(super) fn detached_mounts() -> Reply<Vec<DetachedMount>> {
    let mounts = STEP.get().into_iter().flat_map(|step| &step.mounts);
    let detach = |(number, mount): (usize, &StepMount)| {
        let source = format!("{}/{SOURCE}", directory_of(number, mount));
        DetachedMount::new(&source, &mount.target, mount.read_only)
    };
    mounts.enumerate().map(detach).collect()
}

/// Sets the variables that hold the step's secrets, in a list of `NAME=value` entries.
pub fn add_secrets(environment: &mut Vec<String>) {
    for (name, value) in STEP.get().into_iter().flat_map(|step| &step.secrets) {
        environment.retain(|entry| entry.split('=').next() != Some(name));
        environment.push(format!("{name}={value}"));
    }
}
