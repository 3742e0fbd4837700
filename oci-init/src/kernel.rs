//! Calls to the guest's kernel that several modules need: mounts, settings and entropy.

use std::ffi::CString;
use std::fs::{self, File};
use std::os::fd::AsRawFd;

use bulkhead_protocol::Reply;
use rustix::mount::MountFlags;

use crate::error::{Context, check};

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
