//! `bulkhead setup`: builds the guest kernel, for a binary that came without one.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};

use crate::kernel;
use crate::store::create_private_directory;

/// The script that builds the kernel from the inputs beside it, and prints the path of the result.
const BUILD_SCRIPT: &str = include_str!("../../../scripts/build-kernel");

/// Builds a kernel, unless the binary has one that `setup` did not build.
pub fn run() -> anyhow::Result<()> {
    let destination =
        kernel::setup_path().context("there is no home directory: set XDG_DATA_HOME")?;
    let needs_build = match kernel::find() {
        // The kernel of an earlier `setup` is replaced, since there may be newer source by now.
        Ok(found) => {
            let mut own = kernel::earlier_setup_path()
                .into_iter()
                .chain([destination.clone()]);
            own.any(|own| own.canonicalize().is_ok_and(|own| own == found))
        }
        Err(_) => true,
    };
    if needs_build {
        build(&destination)?;
    }
    eprintln!(
        "The guest kernel is {}. Next: bulkhead up",
        kernel::find()?.display()
    );
    Ok(())
}

/// Runs the script, which compiles nothing if its cache has a kernel from the same source.
fn build(destination: &Path) -> anyhow::Result<()> {
    let directory = destination.parent().unwrap_or(destination);
    create_private_directory(directory)?;
    let work = tempfile::tempdir_in(directory).context("create a directory")?;
    let script = work.path().join("build-kernel");
    fs::write(&script, BUILD_SCRIPT).context("write the kernel's recipe")?;
    for (path, text) in kernel::INPUTS {
        let path = work.path().join(path);
        fs::create_dir_all(path.parent().unwrap_or(work.path()))
            .and_then(|()| fs::write(&path, text))
            .context("write the kernel's recipe")?;
    }

    let output = Command::new("bash")
        .arg(script)
        .stderr(Stdio::inherit())
        .output()
        .context("run bash")?;
    ensure!(output.status.success(), "the guest kernel was not built");
    let built = Path::new(OsStr::from_bytes(output.stdout.trim_ascii_end()));
    copy_atomically(built, &work.path().join("vmlinux"), destination)
        .with_context(|| format!("write {}", destination.display()))
}

/// Copies by way of `temporary`, so that `destination` never holds part of a file, even after a crash.
fn copy_atomically(source: &Path, temporary: &Path, destination: &Path) -> io::Result<()> {
    fs::copy(source, temporary)?;
    File::open(temporary)?.sync_all()?;
    fs::rename(temporary, destination)
}
