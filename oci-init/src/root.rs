//! The container's root file system: an overlay of its own disk on the image, with the files that the daemon supplies
//! mounted in `/etc`.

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

/// The overlay with nothing mounted on it, which is what `docker export` sees.
pub const OVERLAY: &str = "/container/overlay";
/// The overlay with the daemon's `/etc` files mounted on it, which is what the workload and `docker cp` see.
pub const ROOT: &str = "/container/root";
/// The overlay's upper layer, which holds what the container has written.
pub const UPPER: &str = "/disks/scratch/upper";
/// A layer between image and container with the mount points, so that they do not count as the container's changes.
pub const MOUNT_POINTS: &str = "/container/mount-points";
/// A link to the directory that has the daemon's `/etc` files, in the guest's memory.
const ETC: &str = "/container/etc";
/// That directory is named for the container and lies here. Tracing libraries and CI agents learn their container's id by
/// looking for such a path in `/proc/self/mountinfo`.
const ETC_PARENT: &str = "/var/lib/docker/containers";

/// Mounts the two disks, and assembles the root at [`ROOT`].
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
    let etc = format!("{ETC_PARENT}/{}", files.container_id);
    fs::create_dir(ROOT)
        .and_then(|()| fs::create_dir_all(&etc))
        .and_then(|()| symlink(&etc, ETC))
        .context("create the root")?;
    mount_bind(OVERLAY, ROOT).context("bind the root")?;
    write_etc_files(files)?;
    for name in ["hostname", "hosts", "resolv.conf"] {
        mount_bind(format!("{ETC}/{name}"), format!("{ROOT}/etc/{name}"))
            .context(format_args!("mount /etc/{name}"))?;
    }
    Ok(())
}

/// Writes the daemon's `/etc` files. Each is written only when the daemon's version of it has changed, so that the
/// workload's own edits last.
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

/// Fills the layer [`MOUNT_POINTS`] with the directories and files that every container has.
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

/// Creates the directory `path` with the owner and mode of `original`, if that is a directory. In an overlay the
/// topmost layer decides both, so a directory that covers the image's must repeat them.
pub fn make_directory_like(path: &str, original: &str) -> std::io::Result<()> {
    fs::create_dir(path)?;
    match fs::symlink_metadata(original) {
        Ok(original) if original.is_dir() => {
            chown(path, Some(original.uid()), Some(original.gid()))?;
            fs::set_permissions(path, Permissions::from_mode(original.mode()))
        }
        _ => Ok(()),
    }
}

/// Whether Bulkhead, and not the container, put this path in the upper layer.
pub fn is_injected_file(path: &Path) -> bool {
    path.ends_with(mini_init::PATH.trim_start_matches('/')) || path == Path::new(BUILD_SCRIPT)
}

/// Runs `work` on a new thread whose root is `directory`, so that no symbolic link leads out of it. The thread ends
/// with the work, so no other work ever finds its root changed.
pub fn in_chroot<T: Send>(directory: &str, work: impl FnOnce() -> Reply<T> + Send) -> Reply<T> {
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
