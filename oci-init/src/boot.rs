//! Sets up what the guest's kernel needs before any container: file systems, settings and control groups.

use std::fs;
use std::sync::Arc;

use bulkhead_protocol::{Reply, Slot};
use rustix::mount::{MountFlags, mount_bind, mount_move};
use rustix::process::{Resource, Rlimit, chdir, chroot, setrlimit};

use crate::container::Container;
use crate::error::Context;
use crate::kernel::{mount, set_sysctl};
use crate::{affinity, cgroup, network};

/// The settings of a usual distribution on which programs in containers rely.
const SYSCTLS: [(&str, &str); 3] = [
    ("kernel.pid_max", "4194304"),
    ("fs.file-max", "9223372036854775807"),
    ("vm.max_map_count", "1048576"),
];

/// The `RLIMIT_NOFILE` of init, which a container's processes inherit unless they are given another.
const OPEN_FILE_LIMIT: u64 = 1 << 20;

/// Prepares the guest, once, at boot, and returns the empty first slot. Init must have no other thread yet.
pub fn set_up() -> Reply<Arc<Container>> {
    affinity::pin_to_first_cpu();
    leave_initramfs()?;
    mount("devtmpfs", "/dev", "devtmpfs", MountFlags::NOSUID, "")?;
    mount("proc", "/proc", "proc", MountFlags::empty(), "")?;
    mount("sysfs", "/sys", "sysfs", MountFlags::empty(), "")?;
    let network = network::set_up()?;
    for (name, value) in SYSCTLS {
        set_sysctl(name, value)?;
    }
    let files = Some(OPEN_FILE_LIMIT);
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: files,
            maximum: files,
        },
    )
    .context("raise the file limit")?;
    cgroup::set_up()?;
    Container::new(Slot::FIRST, Some(network))
}

/// Makes a bind mount of the initramfs the root. The workload needs `pivot_root`, which refuses to leave the initial
/// root itself.
fn leave_initramfs() -> Reply<()> {
    fs::create_dir("/bound").context("create /bound")?;
    mount_bind("/", "/bound")
        .and_then(|()| chdir("/bound"))
        .and_then(|()| mount_move(".", "/"))
        .and_then(|()| chroot("."))
        .context("leave the initramfs")
}
