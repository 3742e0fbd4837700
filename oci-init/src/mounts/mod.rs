//! The container's volumes, binds and relayed sockets. They are attached once to a view of the root for `docker cp`,
//! and anew in the mount namespace of each run of the workload.

mod copy_view;
mod lock_waiters;
mod relay;
pub mod step;

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::Path;
use std::sync::Mutex;
use std::thread;

use bulkhead_protocol::frame::MAX_DATA;
use bulkhead_protocol::mounts::{Mount, Mounts, Source, TAG, USER_ATTRIBUTE};
use bulkhead_protocol::{Failure, FailureKind, Reply};
use rustix::fs::{CWD, FileType, XattrFlags, fstat, setxattr};
use rustix::mount::{
    MountFlags, MoveMountFlags, OpenTreeFlags, mount_bind_recursive, mount_remount, move_mount,
    open_tree,
};

pub use self::copy_view::{RootAccess, in_copy_view};
use crate::archive::{self, Mode};
use crate::chroot::{in_chroot, resolve};
use crate::container::Container;
use crate::disks::IMAGE_TREE;
use crate::error::Context;
use crate::users::Database;
use crate::{cgroup, kernel, lock, root};

/// Where the virtio-fs device is mounted, for all containers.
const SHARES: &str = "/shares";
/// The directory of the relayed sockets, each named by its number.
const SOCKETS: &str = "/container/sockets";
/// A bind mount of the container's root with all of its mounts attached, for `docker cp`.
const COPY_ROOT: &str = "/container/view";

/// Mounts the virtio-fs device unless an earlier container has, and returns the directory of a new file server in it.
fn attach_server(number: u16) -> Reply<String> {
    static IS_MOUNTED: Mutex<bool> = Mutex::new(false);
    let mut is_mounted = lock(&IS_MOUNTED);
    if !*is_mounted {
        kernel::mount(TAG, SHARES, "virtiofs", MountFlags::empty(), "")?;
        *is_mounted = true;
    }
    let directory = format!("{SHARES}/{number}");
    // This lookup turns the cache on, which has to be complete before any other.
    fs::metadata(&directory).context("find the file server")?;
    let watched = directory.clone();
    thread::Builder::new()
        .spawn(move || lock_waiters::watch(&watched))
        .context("start a thread")?;
    Ok(directory)
}

/// Makes the sources of the mounts available in the guest, and attaches them for `docker cp`.
pub fn set_up(container: &Container, wanted: Mounts) -> Reply<()> {
    let Mounts {
        mut mounts,
        user,
        own_server,
    } = wanted;
    mounts.sort_by_key(|mount| depth(&mount.target));
    let own_server = own_server.map(attach_server).transpose()?;
    for mount in &mounts {
        if let Source::Socket(number) = mount.source {
            fs::create_dir_all(container.path(SOCKETS))
                .and_then(|()| relay::start(container, &source_path(container, mount), number))
                .context("relay a socket")?;
        }
    }
    let view = container.path(COPY_ROOT);
    fs::create_dir(&view).context("create the view")?;
    mount_bind_recursive(container.path(root::ROOT), &view).context("bind the view")?;
    (container.mounts.set(mounts)).map_err(|_| Failure::other("the mounts are already set"))?;
    let trees = detached_mounts(container)?;
    let identity = in_chroot(&view, || {
        trees.into_iter().try_for_each(DetachedMount::attach)?;
        // An unknown user is no error here: the start of the workload reports it.
        Ok(Database::load().resolve(&user, &[]).ok())
    })?;
    if let Some((server, identity)) = own_server.zip(identity) {
        let owner = format!("{} {}", identity.uid, identity.gid);
        setxattr(
            server,
            USER_ATTRIBUTE,
            owner.as_bytes(),
            XattrFlags::empty(),
        )
        .context("name the user to the host")?;
    }
    Ok(())
}

/// Serves a `SyncMappings` request. To sync a mount waits for all of the host's disk, so that is done only if pages are
/// still dirty once the container's own disk is clean.
pub fn sync_mappings(container: &Container) -> Reply<()> {
    container.sync_disk()?;
    kernel::set_sysctl("vm.stat_refresh", "1")?;
    if cgroup::read_counters("/proc", "vmstat")?.get("nr_dirty") == Some(&0) || !fs::exists(SHARES)?
    {
        return Ok(());
    }
    rustix::fs::syncfs(File::open(SHARES)?).context("write the mapped files back")
}

/// Returns the number of components of a mount's target. Mounts are made in this order, so that one can lie inside
/// another.
pub fn depth(target: &str) -> usize {
    Path::new(target).components().count()
}

/// Returns where the source of a mount is in init's own tree.
fn source_path(container: &Container, mount: &Mount) -> String {
    match mount.source {
        Source::Share(number) => format!("{SHARES}/{}/{number}", mount.server),
        Source::Socket(number) => format!("{}/{number}", container.path(SOCKETS)),
    }
}

/// A clone of a mount's source that is not yet attached anywhere. It can be attached after a change of root has put
/// init's own tree out of reach.
pub struct DetachedMount {
    pub target: String,
    read_only: bool,
    tree: OwnedFd,
}

/// Clones the source of each of the container's mounts, parents first.
pub fn detached_mounts(container: &Container) -> Reply<Vec<DetachedMount>> {
    let mut detached = Vec::new();
    for mount in container.mounts.get().into_iter().flatten() {
        let source = source_path(container, mount);
        detached.push(DetachedMount::new(&source, &mount.target, mount.read_only)?);
    }
    detached.extend(step::detached_mounts()?);
    detached.sort_by_key(|mount| depth(&mount.target));
    Ok(detached)
}

impl DetachedMount {
    /// Clones what is at `source` in init's tree.
    pub fn new(source: &str, target: &str, read_only: bool) -> Reply<Self> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC
            | OpenTreeFlags::AT_SYMLINK_NOFOLLOW;
        let tree =
            open_tree(CWD, source, flags).context(format_args!("open the source of {target}"))?;
        Ok(Self {
            target: target.to_owned(),
            read_only,
            tree,
        })
    }

    /// Attaches the mount at its target. The calling thread's root must be the container's.
    pub fn attach(self) -> Reply<()> {
        self.move_to_target()
            .context(format_args!("error mounting {:?}", self.target))
            .map_err(|failure| Failure::new(FailureKind::Invalid, failure.message))
    }

    fn move_to_target(&self) -> io::Result<()> {
        let target = resolve(self.target.as_ref())?;
        self.make_mount_point(&target)?;
        move_mount(
            &self.tree,
            "",
            CWD,
            &target,
            MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH,
        )?;
        if self.read_only {
            mount_remount(&target, MountFlags::BIND | MountFlags::RDONLY, "")?;
        }
        Ok(())
    }

    /// Makes sure that `target` is a directory if the source is one, and a file if not.
    fn make_mount_point(&self, target: &Path) -> io::Result<()> {
        let is_directory = FileType::from_raw_mode(fstat(&self.tree)?.st_mode).is_dir();
        match fs::metadata(target) {
            Ok(found) if found.is_dir() == is_directory => Ok(()),
            Ok(_) => Err(io::Error::other(
                "not a directory: Are you trying to mount a directory onto a file (or vice-versa)?",
            )),
            Err(_) if is_directory => fs::create_dir_all(target),
            Err(_) => {
                if let Some(parent) = target.parent() {
                    fs::create_dir_all(parent)?;
                }
                File::create(target).map(drop)
            }
        }
    }
}

/// Gives an empty volume the image's directory at `target`: its content, its owner and its mode.
pub fn fill(container: &Container, target: &str) -> Reply<()> {
    let image = container.path(IMAGE_TREE);
    let mount = container
        .mounts
        .get()
        .into_iter()
        .flatten()
        .find(|mount| mount.target == target);
    let mount = mount.ok_or_else(|| Failure::other("there is no such mount"))?;
    let volume = source_path(container, mount);
    let found = in_chroot(&image, || {
        let found = fs::canonicalize(target).and_then(|path| Ok((fs::metadata(&path)?, path)));
        Ok(found.ok())
    })?;
    let Some((original, directory)) = found else {
        // The image has nothing at the target, so the volume stays empty.
        return Ok(());
    };
    copy_from_image(&image, &directory, &volume)?;
    chown(&volume, Some(original.uid()), Some(original.gid()))
        .and_then(|()| fs::set_permissions(&volume, original.permissions()))
        .context(format_args!("copy the owner and mode of {target}"))
}

/// Copies what the image's `directory` holds into `volume`. It goes as a tar through a pipe, so that the reading
/// thread can be confined to the image and the writing thread to the volume.
fn copy_from_image(image: &str, directory: &Path, volume: &str) -> Reply<()> {
    let (reader, writer) = io::pipe()?;
    let pack = || {
        let mut sink = BufWriter::new(writer);
        archive::pack(directory, "".as_ref(), &mut sink)?;
        Ok(sink.flush()?)
    };
    let unpack = move || {
        let mode = Mode::Copy {
            allow_type_change: false,
            owner: None,
        };
        archive::unpack(
            BufReader::with_capacity(MAX_DATA, &reader),
            "/".as_ref(),
            mode,
        )?;
        Ok(io::copy(&mut &reader, &mut io::sink())?)
    };
    thread::scope(|scope| {
        let packer = scope.spawn(|| in_chroot(image, pack));
        let unpacked = in_chroot(volume, unpack);
        let packed = packer
            .join()
            .map_err(|_| Failure::other("a thread panicked"))?;
        unpacked.and(packed)
    })
}
