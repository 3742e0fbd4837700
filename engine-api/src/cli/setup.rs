//! `bulkhead setup`: builds the guest kernel, for a binary that came without one.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};

use crate::kernel;
use crate::store::create_private_directory;

const SCRIPT: &str = include_str!("../../../scripts/build-kernel");

pub fn run() -> anyhow::Result<()> {
    let place = kernel::own_build().context("there is no home directory: set XDG_DATA_HOME")?;
    if kernel::find().map_or(true, |found| {
        place.canonicalize().is_ok_and(|own| own == found)
    }) {
        build(&place)?;
    }
    eprintln!(
        "The guest kernel is {}. Next: bulkhead up",
        kernel::find()?.display()
    );
    Ok(())
}

/// The script compiles nothing if its cache has a kernel from the same source.
fn build(place: &Path) -> anyhow::Result<()> {
    let directory = place.parent().unwrap_or(place);
    create_private_directory(directory)?;
    let work = tempfile::tempdir_in(directory).context("create a directory")?;
    let path = |name| work.path().join(name);
    fs::write(path("build-kernel"), SCRIPT)
        .and_then(|()| fs::write(path("guest-kernel.config"), kernel::CONFIG))
        .context("write the kernel's recipe")?;
    let built = Command::new("bash")
        .arg(path("build-kernel"))
        .stderr(Stdio::inherit())
        .output()
        .context("run bash")?;
    ensure!(built.status.success(), "the guest kernel was not built");
    fs::copy(
        OsStr::from_bytes(built.stdout.trim_ascii_end()),
        path("vmlinux"),
    )
    .and_then(|_| fs::File::open(path("vmlinux"))?.sync_all())
    .and_then(|()| fs::rename(path("vmlinux"), place))
    .with_context(|| format!("write {}", place.display()))
}
