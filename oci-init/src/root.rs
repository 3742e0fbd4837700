//! The container's root: an overlay of its own disk on the image, with the files that the engine supplies.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::thread;

use bulkhead_protocol::{BUILD_SCRIPT, EtcFiles, Failure, Reply};
use rustix::mount::{MountFlags, mount_bind};
use rustix::process::{chdir, chroot};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::disks::{self, IMAGE_TREE, SCRATCH};
use crate::error::Context;
use crate::{boot, mini_init};

/// The overlay alone.
pub const OVERLAY: &str = "/container/overlay";
/// The overlay with the engine's files mounted on it: what the workload and `docker cp` see.
pub const ROOT: &str = "/container/root";
/// What the container has written.
pub const UPPER: &str = "/disks/scratch/upper";
/// A layer between image and container with the mount points, so that they do not count as the container's changes.
pub const MOUNT_POINTS: &str = "/container/mount-points";
const ETC: &str = "/container/etc";

pub fn mount(files: &EtcFiles) -> Reply<()> {
    disks::mount_for_container()?;
    make_mount_points().context("make the mount points")?;
    let work = format!("{SCRATCH}/work");
    if !Path::new(UPPER).exists() {
        fs::create_dir_all(&work)
            .and_then(|()| make_directory_like(UPPER, IMAGE_TREE))
            .context("prepare the disk")?;
    }
    // With these four off the upper layer names nothing by inode, so it still fits a rebuilt image.
    let options = format!(
        "lowerdir={MOUNT_POINTS}:{IMAGE_TREE},upperdir={UPPER},workdir={work},\
         index=off,xino=off,metacopy=off,redirect_dir=off"
    );
    boot::mount("overlay", OVERLAY, "overlay", MountFlags::empty(), &options)?;
    fs::create_dir(ROOT)
        .and_then(|()| fs::create_dir(ETC))
        .context("create the root")?;
    mount_bind(OVERLAY, ROOT).context("bind the root")?;
    write_etc_files(files)?;
    ["hostname", "hosts", "resolv.conf"]
        .iter()
        .try_for_each(|name| {
            mount_bind(format!("{ETC}/{name}"), format!("{ROOT}/etc/{name}"))
                .context(format_args!("mount /etc/{name}"))
        })
}

/// A file is written only when the engine's version of it changes, so that the workload's own edits last.
pub fn write_etc_files(files: &EtcFiles) -> Reply<()> {
    static WRITTEN: Mutex<[Option<String>; 3]> = Mutex::new([None, None, None]);
    let named = [
        ("hostname", &files.hostname),
        ("hosts", &files.hosts),
        ("resolv.conf", &files.resolv_conf),
    ];
    let mut written = WRITTEN.lock().unwrap_or_else(PoisonError::into_inner);
    for ((name, content), earlier) in named.into_iter().zip(written.iter_mut()) {
        if earlier.replace(content.clone()).as_ref() != Some(content) {
            fs::write(format!("{ETC}/{name}"), content)
                .context(format_args!("write /etc/{name}"))?;
        }
    }
    Ok(())
}

fn make_mount_points() -> std::io::Result<()> {
    fs::create_dir_all(MOUNT_POINTS)?;
    for name in ["dev", "dev/pts", "dev/shm", "etc", "proc", "sys"] {
        make_directory_like(
            &format!("{MOUNT_POINTS}/{name}"),
            &format!("{IMAGE_TREE}/{name}"),
        )?;
    }
    for name in [
        ".dockerenv",
        "dev/console",
        "etc/hostname",
        "etc/hosts",
        "etc/resolv.conf",
    ] {
        fs::write(format!("{MOUNT_POINTS}/{name}"), "")?;
    }
    symlink("/proc/mounts", format!("{MOUNT_POINTS}/etc/mtab"))
}

/// The topmost layer decides a directory's owner and mode, so one that covers the image's must repeat them.
pub fn make_directory_like(path: &str, model: &str) -> std::io::Result<()> {
    fs::create_dir(path)?;
    match fs::symlink_metadata(model) {
        Ok(model) if model.is_dir() => {
            chown(path, Some(model.uid()), Some(model.gid()))?;
            fs::set_permissions(path, Permissions::from_mode(model.mode()))
        }
        _ => Ok(()),
    }
}

/// Whether the engine, and not the container, put this path in the upper layer.
pub fn is_engine_file(path: &Path) -> bool {
    path.ends_with(mini_init::PATH.trim_start_matches('/')) || path == Path::new(BUILD_SCRIPT)
}

/// Runs `work` on a thread whose root is `directory`, so that no symbolic link leads out of it.
pub fn within<T: Send>(directory: &str, work: impl FnOnce() -> Reply<T> + Send) -> Reply<T> {
    let confined = || {
        // SAFETY: only the root and working directory are unshared; descriptors stay common to all threads.
        unsafe { unshare_unsafe(UnshareFlags::FS) }
            .and_then(|()| chroot(directory))
            .and_then(|()| chdir("/"))
            .context(format_args!("enter {directory}"))?;
        work()
    };
    thread::scope(|scope| {
        let worker = thread::Builder::new()
            .spawn_scoped(scope, confined)
            .context("start a thread")?;
        worker
            .join()
            .map_err(|_| Failure::other("a thread panicked"))?
    })
}
