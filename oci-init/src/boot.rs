//! Sets up what the guest's kernel needs before any container: file systems, settings and entropy.

use std::ffi::CString;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::sync::Arc;

use bulkhead_protocol::{Reply, Slot};
use rustix::mount::{MountFlags, mount_bind, mount_move};
use rustix::process::{Resource, Rlimit, chdir, chroot, setrlimit};

use crate::container::Container;
use crate::error::{Context, check};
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

/// Mounts a file system, on a directory that is created if need be.
pub fn mount(
    source: &str,
    target: &str,
    kind: &str,
    flags: MountFlags,
    options: &str,
) -> Reply<()> {
    fs::create_dir_all(target).context(format_args!("create {target}"))?;
    let data = CString::new(options).context("read mount options")?;
    rustix::mount::mount(source, target, kind, flags, data.as_c_str())
        .context(format_args!("mount {kind} on {target} with {options:?}"))
}

/// Sets a kernel parameter by its dotted name, in the calling thread's namespaces.
pub fn set_sysctl(name: &str, value: &str) -> Reply<()> {
    fs::write(format!("/proc/sys/{}", name.replace('.', "/")), value)
        .context(format_args!("set sysctl {name}"))
}

/// Credits `seed` to the kernel's pool, and makes the generator use it at once.
pub fn add_entropy(seed: [u8; 32]) -> Reply<()> {
    const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
    const RNDRESEEDCRNG: libc::Ioctl = 0x5207;
    /// The kernel's `struct rand_pool_info`, whose `entropy_count` is in bits.
    #[repr(C)]
    struct RandPoolInfo {
        entropy_count: libc::c_int,
        buf_size: libc::c_int,
        seed: [u8; 32],
    }
    let random = File::open("/dev/urandom").context("open /dev/urandom")?;
    let info = RandPoolInfo {
        entropy_count: 256,
        buf_size: 32,
        seed,
    };
    // SAFETY: RNDADDENTROPY reads two ints and then `buf_size` bytes, which `info` holds.
    check(unsafe { libc::ioctl(random.as_raw_fd(), RNDADDENTROPY, &info) })
        .context("add entropy")?;
    // SAFETY: RNDRESEEDCRNG takes no argument.
    check(unsafe { libc::ioctl(random.as_raw_fd(), RNDRESEEDCRNG) }).context("reseed")
}
