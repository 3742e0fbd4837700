//! Finds the guest kernel, which is a file apart from the binary.

use std::fs::File;
use std::path::PathBuf;

use crate::digest::Digest;
use crate::error::{Context, Error, Result};
use crate::xdg;

/// The guest kernel's configuration, from which `bulkhead setup` builds it.
pub const CONFIG: &str = include_str!("../../scripts/guest-kernel.config");
/// Where a kernel that came with the binary is, from the binary's directory: as `make build` leaves it, and as the
/// packages install it.
const BUNDLED_PATHS: [&str; 2] = ["bulkhead-vmlinux", "../lib/bulkhead/bulkhead-vmlinux"];

/// Returns where `bulkhead setup` puts the kernel, or `None` if there is no home directory. The name holds a hash of
/// the options, so that a release that needs other options does not take an earlier release's kernel.
pub fn setup_path() -> Option<PathBuf> {
    let options: String = CONFIG
        .lines()
        .filter(|line| line.starts_with("CONFIG_"))
        .collect();
    let digest = Digest::of(options.as_bytes());
    Some(xdg::data()?.join(format!("kernel/vmlinux-{}", digest.id().short())))
}

/// Returns the canonical path of the kernel to boot, having checked that it can be read. `BULKHEAD_KERNEL` comes
/// first, then a kernel that came with the binary, and then the one that `bulkhead setup` built.
pub fn find() -> Result<PathBuf> {
    tokio::task::block_in_place(|| {
        let kernel = match std::env::var_os("BULKHEAD_KERNEL") {
            Some(given) => PathBuf::from(given),
            None => find_installed()?,
        };
        let readable = File::open(&kernel).and_then(|_| kernel.canonicalize());
        readable.map_err(|error| {
            Error::NotFound(format!(
                "the guest kernel {} cannot be read: {error}",
                kernel.display()
            ))
        })
    })
}

fn find_installed() -> Result<PathBuf> {
    let binary = std::env::current_exe().context("find the guest kernel")?;
    let bundled = BUNDLED_PATHS.map(|path| binary.with_file_name(path));
    let mut candidates = bundled.into_iter().chain(setup_path());
    candidates.find(|path| path.exists()).ok_or_else(|| {
        Error::NotFound(format!(
            "no guest kernel came with {}; `bulkhead setup` builds one",
            binary.display()
        ))
    })
}
