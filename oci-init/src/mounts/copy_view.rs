//! The view of a container's files that `docker cp` has: its root with its volumes and binds, and the tmpfs mounts of its
//! running workload.

use bulkhead_protocol::Reply;
use rustix::mount::{MountFlags, MountPropagationFlags, mount_change, mount_remount};
use rustix::thread::{ThreadNameSpaceType, UnshareFlags, unshare_unsafe};

use super::{COPY_ROOT, DetachedMount, depth, detached_mounts};
use crate::chroot::{in_chroot, resolve};
use crate::container::Container;
use crate::error::Context;
use crate::process::STARTS;
use crate::{lock, namespaces, root, runtime};

/// Whether a copy may change the container's root outside its workspace.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RootAccess {
    Writable,
    ReadOnly,
}

/// Runs `work` on a new thread whose root is that view.
pub fn in_copy_view<T: Send>(
    container: &Container,
    access: RootAccess,
    work: impl FnOnce() -> Reply<T> + Send,
) -> Reply<T> {
    let mut mounts = clone_tmpfs(container)?;
    if mounts.is_empty() && access == RootAccess::Writable {
        // This view stands ready, and so needs no namespace.
        let view = container.mounts.get().map_or(root::ROOT, |_| COPY_ROOT);
        return in_chroot(&container.path(view), work);
    }
    mounts.extend(detached_mounts(container)?);
    mounts.sort_by_key(|mount| depth(&mount.target));
    runtime::on_own_thread(|| {
        let starting = STARTS.read();
        // SAFETY: the descriptor table is not unshared.
        unsafe { unshare_unsafe(UnshareFlags::FS | UnshareFlags::NEWNS) }
            .context("make a mount namespace")?;
        root::pivot_into(container)?;
        drop(starting);
        for mount in mounts {
            let target = mount.target.clone();
            mount.attach()?;
            // If the workload has made its tmpfs shared, it would get what is mounted below the clone.
            mount_change(&target, MountPropagationFlags::PRIVATE)
                .context(format_args!("mount {target}"))?;
        }
        if access == RootAccess::ReadOnly {
            mount_remount("/", MountFlags::BIND | MountFlags::RDONLY, "")
                .context("make the root read-only")?;
        }
        work()
    })
}

/// Clones the tmpfs mounts of the workload, if it is running. One that it has taken away is left out.
fn clone_tmpfs(container: &Container) -> Reply<Vec<DetachedMount>> {
    let paths = lock(&container.tmpfs_paths).clone();
    let workload = (!paths.is_empty()).then(|| namespaces::open_workload(container));
    let Some(Ok(workload)) = workload else {
        return Ok(Vec::new());
    };
    runtime::on_own_thread(|| {
        // SAFETY: the descriptor table is not unshared.
        unsafe { unshare_unsafe(UnshareFlags::FS) }.context("leave init's root")?;
        if namespaces::enter(&workload, ThreadNameSpaceType::MOUNT).is_err() {
            return Ok(Vec::new());
        }
        let clone = |path: &String| {
            DetachedMount::new(resolve(path.as_ref()).ok()?.to_str()?, path, false).ok()
        };
        Ok(paths.iter().filter_map(clone).collect())
    })
}
