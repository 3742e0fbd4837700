//! Finds the guest kernel, which is a file apart from the binary.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use crate::digest::Digest;
use crate::error::{Context, Error, Result};
use crate::xdg;

/// Pairs each path below `scripts/` with the text of its file.
macro_rules! scripts {
    ($($path:literal),* $(,)?) => {
        &[$(($path, include_str!(concat!("../../scripts/", $path)))),*]
    };
}

/// The guest kernel's configuration and our changes to its source, from which `bulkhead setup` builds it.
pub const INPUTS: &[(&str, &str)] = scripts![
    "guest-kernel.config",
    "guest-kernel/clones/device_id.c",
    "guest-kernel/clones/page_array.c",
    "guest-kernel/hooks.patch",
    "guest-kernel/hostcache/Makefile",
    "guest-kernel/hostcache/changes.c",
    "guest-kernel/hostcache/file.c",
    "guest-kernel/hostcache/hooks.h",
    "guest-kernel/hostcache/inode.c",
    "guest-kernel/hostcache/internal.h",
    "guest-kernel/hostcache/local_open.c",
    "guest-kernel/hostcache/owner.c",
    "guest-kernel/hostcache/poll.c",
    "guest-kernel/hostcache/protocol.h",
    "guest-kernel/hostcache/write.c",
    "guest-kernel/hostnet/Makefile",
    "guest-kernel/hostnet/attach.c",
    "guest-kernel/hostnet/hooks.h",
    "guest-kernel/hostnet/internal.h",
    "guest-kernel/hostnet/loopback.c",
    "guest-kernel/hostnet/ports.c",
    "guest-kernel/hostnet/protocol.h",
];
/// The kernel that `bulkhead setup` of the first release built. It lacks our changes, so mounts are slower with it.
const FIRST_RELEASE_SETUP_PATH: &str = "kernel/vmlinux-9e3640981dc6";
/// Where a kernel that came with the binary is, from the binary's directory: as `make build` leaves it, and as the
/// packages install it.
const BUNDLED_PATHS: [&str; 2] = ["bulkhead-vmlinux", "../lib/bulkhead/bulkhead-vmlinux"];

/// Returns where `bulkhead setup` puts the kernel, or `None` if there is no home directory. The name holds a hash of
/// the inputs, so that a kernel that was built from other ones is not taken for this release's.
pub fn setup_path() -> Option<PathBuf> {
    let inputs: String = INPUTS.iter().map(|(_, text)| *text).collect();
    let digest = Digest::of(inputs.as_bytes());
    Some(xdg::data()?.join(format!("kernel/vmlinux-{}", digest.id().short())))
}

/// Returns the kernel of an earlier release's `bulkhead setup`, which serves until that command is run again.
pub fn earlier_setup_path() -> Option<PathBuf> {
    Some(xdg::data()?.join(FIRST_RELEASE_SETUP_PATH))
}

/// Returns the canonical path of the kernel to boot, having checked that it can be read. `BULKHEAD_KERNEL` comes
/// first, then a kernel that came with the binary, and then the one that `bulkhead setup` built.
pub fn find() -> Result<PathBuf> {
    tokio::task::block_in_place(|| {
        let kernel = match std::env::var_os("BULKHEAD_KERNEL") {
            Some(given) => PathBuf::from(given),
            None => find_installed()?,
        };
        let readable = check_format(&kernel).and_then(|()| kernel.canonicalize());
        readable.map_err(|error| {
            Error::NotFound(format!(
                "the guest kernel {} cannot be read: {error}",
                kernel.display()
            ))
        })
    })
}

/// Fails unless the file is in ELF, which a compressed `bzImage` is not.
fn check_format(kernel: &Path) -> io::Result<()> {
    let mut magic = Vec::new();
    File::open(kernel)?.take(4).read_to_end(&mut magic)?;
    if magic != b"\x7fELF" {
        return Err(io::Error::other("it is not an uncompressed vmlinux"));
    }
    Ok(())
}

fn find_installed() -> Result<PathBuf> {
    let binary = std::env::current_exe().context("find the guest kernel")?;
    let bundled = BUNDLED_PATHS.map(|path| binary.with_file_name(path));
    let mut candidates = bundled
        .into_iter()
        .chain(setup_path())
        .chain(earlier_setup_path());
    candidates.find(|path| path.exists()).ok_or_else(|| {
        Error::NotFound(format!(
            "no guest kernel came with {}; `bulkhead setup` builds one",
            binary.display()
        ))
    })
}
