//! Where the guest kernel is.

use std::fs::File;
use std::path::PathBuf;

use crate::digest::Digest;
use crate::error::{Context, Error, Result};
use crate::xdg;

pub const CONFIG: &str = include_str!("../../scripts/guest-kernel.config");
/// From the binary's directory: as `make build` leaves it, and as the packages have it.
const RELATIVE: [&str; 2] = ["bulkhead-vmlinux", "../lib/bulkhead/bulkhead-vmlinux"];

/// Where `bulkhead setup` puts it. A release that needs other options does not take an earlier one's kernel.
pub fn own_build() -> Option<PathBuf> {
    let options: String = CONFIG
        .lines()
        .filter(|line| line.starts_with("CONFIG_"))
        .collect();
    Some(xdg::data()?.join(format!(
        "kernel/vmlinux-{}",
        Digest::of(options.as_bytes()).id().short()
    )))
}

pub fn find() -> Result<PathBuf> {
    let kernel = match std::env::var_os("BULKHEAD_KERNEL") {
        Some(given) => PathBuf::from(given),
        None => {
            let binary = std::env::current_exe().context("find the guest kernel")?;
            let mut places = RELATIVE
                .map(|path| binary.with_file_name(path))
                .into_iter()
                .chain(own_build());
            places.find(|path| path.exists()).ok_or_else(|| {
                Error::NotFound(format!(
                    "no guest kernel came with {}; `bulkhead setup` builds one",
                    binary.display()
                ))
            })?
        }
    };
    File::open(&kernel)
        .and_then(|_| kernel.canonicalize())
        .map_err(|error| {
            Error::NotFound(format!(
                "the guest kernel {} cannot be read: {error}",
                kernel.display()
            ))
        })
}
