//! Works on a tree whose symbolic links cannot be trusted, such as an image or a container's root.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::{fs, io};

use bulkhead_protocol::Reply;
use rustix::io::Errno;
use rustix::process::{chdir, chroot};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::error::Context;
use crate::runtime;

/// The most symbolic links that Linux follows in one path.
const MAXSYMLINKS: usize = 40;

/// Runs `work` on a new thread whose root is `directory`, so that no symbolic link leads out of it. The thread ends
/// with the work, so no other work ever finds its root changed.
pub fn in_chroot<T: Send>(directory: &str, work: impl FnOnce() -> Reply<T> + Send) -> Reply<T> {
    runtime::on_own_thread(|| {
        // SAFETY: only the root and working directory are unshared; descriptors stay common to all threads.
        unsafe { unshare_unsafe(UnshareFlags::FS) }
            .and_then(|()| chroot(directory))
            .and_then(|()| chdir("/"))
            .context(format_args!("enter {directory}"))?;
        work()
    })
}

/// Follows the symbolic links in `path`, also those that lead to nothing yet, as `/var/run` often does.
pub fn resolve(path: &Path) -> io::Result<PathBuf> {
    let parts = |path: &Path| path.iter().map(PathBuf::from).collect::<VecDeque<_>>();
    let mut resolved = PathBuf::new();
    let mut pending = parts(path);
    let mut links = 0;
    while let Some(part) = pending.pop_front() {
        if part == Path::new("..") {
            resolved.pop();
        } else if let Ok(target) = fs::read_link(resolved.join(&part)) {
            links += 1;
            if links > MAXSYMLINKS {
                return Err(Errno::LOOP.into());
            }
            pending = parts(&target).into_iter().chain(pending).collect();
        } else {
            resolved.push(part);
        }
    }
    Ok(resolved)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_target_is_resolved_through_links_to_nothing() {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path().canonicalize().unwrap();
        fs::create_dir(root.join("var")).unwrap();
        symlink("../run", root.join("var/run")).unwrap();
        symlink(root.join("loop"), root.join("loop")).unwrap();
        assert_eq!(
            resolve(&root.join("var/run/a.sock")).unwrap(),
            root.join("run/a.sock")
        );
        assert!(resolve(&root.join("loop/a")).is_err());
    }
}
