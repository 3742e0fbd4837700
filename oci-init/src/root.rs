//! The container's root file system: an overlay of its own disk on the image, with the files that the daemon supplies
//! mounted in `/etc`.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::Path;
use std::sync::Arc;

use bulkhead_protocol::{BUILD_SCRIPT, EtcFiles, Reply, WorkspaceRequest};
use rustix::mount::{MountFlags, UnmountFlags, mount_bind, unmount};
use rustix::process::{chdir, pivot_root};

use crate::chroot::in_chroot;
use crate::container::{Container, etc_directory};
use crate::disks::{IMAGE, IMAGE_TREE, SCRATCH};
use crate::error::Context;
use crate::workspace::{self, Workspace};
use crate::{kernel, lock, mini_init};

/// The overlay with nothing mounted on it, which is what `docker export` sees.
pub const OVERLAY: &str = "/container/overlay";
/// The overlay with the daemon's `/etc` files mounted on it, which is what the workload and `docker cp` see.
pub const ROOT: &str = "/container/root";
/// The overlay's upper layer, which holds what the container has written.
pub const UPPER: &str = "/disks/scratch/upper";
/// A layer between image and container with the mount points, so that they do not count as the container's changes.
pub const MOUNT_POINTS: &str = "/container/mount-points";
const ETC_NAMES: [&str; 3] = ["hostname", "hosts", "resolv.conf"];

/// Mounts the container's two disks, and assembles its root at [`ROOT`].
pub fn mount(container: &Arc<Container>, files: &EtcFiles) -> Reply<()> {
    let [image, mount_points, upper, overlay, root] =
        [IMAGE_TREE, MOUNT_POINTS, UPPER, OVERLAY, ROOT].map(|path| container.path(path));
    let scratch = container.path(SCRATCH);
    (container.disks).mount(container.slot, &container.path(IMAGE), &scratch)?;
    make_mount_points(&mount_points, &image).context("make the mount points")?;
    let work = format!("{scratch}/work");
    if !Path::new(&upper).exists() {
        fs::create_dir_all(&work)
            .and_then(|()| make_directory_like(&upper, &image))
            .context("prepare the disk")?;
    }
    // With these four off the upper layer names nothing by inode, so it still fits a rebuilt image.
    let options = format!(
        "lowerdir={mount_points}:{image},upperdir={upper},workdir={work},\
         index=off,xino=off,metacopy=off,redirect_dir=off"
    );
    kernel::mount(
        "overlay",
        &overlay,
        "overlay",
        MountFlags::empty(),
        &options,
    )?;
    let own_etc = etc_directory(&files.container_id);
    fs::create_dir(&root)
        .and_then(|()| fs::create_dir_all(&own_etc))
        .context("create the root")?;
    container.register(&files.container_id);
    mount_bind(&overlay, &root).context("bind the root")?;
    write_etc_files(container, files)?;
    let shared_etc = files.shared_with.as_deref().map(etc_directory);
    let etc = shared_etc
        .filter(|etc| Path::new(etc).exists())
        .unwrap_or(own_etc);
    for name in ETC_NAMES {
        mount_bind(format!("{etc}/{name}"), format!("{root}/etc/{name}"))
            .context(format_args!("mount /etc/{name}"))?;
    }
    Ok(())
}

/// Writes the daemon's `/etc` files. Each is written only when the daemon's version of it has changed, so that the
/// workload's own edits last.
pub fn write_etc_files(container: &Container, files: &EtcFiles) -> Reply<()> {
    let etc = etc_directory(&lock(&container.id));
    let contents = [&files.hostname, &files.hosts, &files.resolv_conf];
    let mut written = lock(&container.etc_files);
    for ((name, content), earlier) in ETC_NAMES.into_iter().zip(contents).zip(written.iter_mut()) {
        if earlier.replace(content.clone()).as_ref() != Some(content) {
            fs::write(format!("{etc}/{name}"), content)
                .context(format_args!("write /etc/{name}"))?;
        }
    }
    Ok(())
}

/// Fills `layer` with the directories and files that every container has. `image` is the layer below it.
fn make_mount_points(layer: &str, image: &str) -> std::io::Result<()> {
    fs::create_dir_all(layer)?;
    for name in ["dev", "dev/pts", "dev/shm", "etc", "proc", "sys"] {
        make_directory_like(&format!("{layer}/{name}"), &format!("{image}/{name}"))?;
    }
    for name in [
        ".dockerenv",
        "dev/console",
        "etc/hostname",
        "etc/hosts",
        "etc/resolv.conf",
    ] {
        fs::write(format!("{layer}/{name}"), "")?;
    }
    symlink("/proc/mounts", format!("{layer}/etc/mtab"))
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

/// Serves a `PrepareWorkspace` request.
pub fn prepare_workspace(container: &Container, request: &WorkspaceRequest) -> Reply<()> {
    let Some(mut workspace) = in_chroot(&container.path(IMAGE_TREE), || {
        Ok(workspace::choose(request))
    })?
    else {
        return Ok(());
    };
    in_chroot(&container.path(ROOT), || workspace.create())?;
    container.workspace.get_or_init(|| workspace);
    Ok(())
}

/// Makes the container's root that of the calling thread's new mount namespace, with its workspace mounted. Init's own tree
/// is then out of reach, and the image's links resolve inside that root.
pub fn pivot_into(container: &Container) -> Reply<()> {
    chdir(container.path(ROOT))
        .and_then(|()| pivot_root(".", "."))
        .and_then(|()| unmount(".", UnmountFlags::DETACH))
        .and_then(|()| chdir("/"))
        .context("enter the root")?;
    container.workspace.get().map_or(Ok(()), Workspace::mount)
}
