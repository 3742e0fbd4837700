//! Volumes, binds and relayed sockets. They are attached once for `docker cp`, and anew for each run of the workload.

mod relay;
mod waiters;

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::thread;

use bulkhead_protocol::mounts::{Mount, Mounts, Source, TAG, USER_ATTRIBUTE};
use bulkhead_protocol::{Failure, FailureKind, Reply};
use rustix::fs::{CWD, FileType, XattrFlags, fstat, setxattr};
use rustix::io::Errno;
use rustix::mount::{
    MountFlags, MoveMountFlags, OpenTreeFlags, mount_bind_recursive, mount_remount, move_mount,
    open_tree,
};

use crate::archive::{self, Mode};
use crate::disks::IMAGE_TREE;
use crate::error::Context;
use crate::users::Database;
use crate::{boot, root};

const SHARES: &str = "/container/shares";
const SOCKETS: &str = "/container/sockets";
const VIEW: &str = "/container/view";
const MAX_LINKS: usize = 40;

static MOUNTS: OnceLock<Vec<Mount>> = OnceLock::new();

/// The root as `docker cp` sees it.
pub fn view() -> &'static str {
    MOUNTS.get().map_or(root::ROOT, |_| VIEW)
}

pub fn set_up(Mounts { mut mounts, user }: Mounts) -> Reply<()> {
    mounts.sort_by_key(|mount| depth(&mount.target));
    let has_shares = mounts
        .iter()
        .any(|mount| matches!(mount.source, Source::Share(_)));
    if has_shares {
        boot::mount(TAG, SHARES, "virtiofs", MountFlags::empty(), "")?;
        thread::Builder::new()
            .spawn(waiters::watch)
            .context("start a thread")?;
    }
    for mount in &mounts {
        if let Source::Socket(number) = mount.source {
            fs::create_dir_all(SOCKETS)
                .and_then(|()| relay::start(&source_path(mount), number))
                .context("relay a socket")?;
        }
    }
    fs::create_dir(VIEW).context("create the view")?;
    mount_bind_recursive(root::ROOT, VIEW).context("bind the view")?;
    MOUNTS
        .set(mounts)
        .map_err(|_| Failure::other("the mounts are already set"))?;
    let trees = detached()?;
    let identity = root::within(VIEW, || {
        trees.into_iter().try_for_each(Detached::attach)?;
        // An unknown user is the start's to report.
        Ok(Database::load().resolve(&user, &[]).ok())
    })?;
    if let Some(identity) = identity.filter(|_| has_shares) {
        let owner = format!("{} {}", identity.uid, identity.gid);
        setxattr(
            SHARES,
            USER_ATTRIBUTE,
            owner.as_bytes(),
            XattrFlags::empty(),
        )
        .context("name the user to the host")?;
    }
    Ok(())
}

/// Mounts are made in this order, so that one can lie inside another.
pub fn depth(target: &str) -> usize {
    Path::new(target).components().count()
}

fn source_path(mount: &Mount) -> String {
    match mount.source {
        Source::Share(number) => format!("{SHARES}/{number}"),
        Source::Socket(number) => format!("{SOCKETS}/{number}"),
    }
}

/// A mount that can be attached where init's own tree is out of reach.
pub struct Detached {
    pub mount: &'static Mount,
    tree: OwnedFd,
}

/// Parents first.
pub fn detached() -> Reply<Vec<Detached>> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_SYMLINK_NOFOLLOW;
    let detach = |mount: &'static Mount| {
        let tree = open_tree(CWD, source_path(mount), flags)
            .context(format_args!("open the source of {}", mount.target))?;
        Ok(Detached { mount, tree })
    };
    MOUNTS.get().into_iter().flatten().map(detach).collect()
}

impl Detached {
    /// The calling thread's root must be the container's.
    pub fn attach(self) -> Reply<()> {
        let attach = || -> io::Result<()> {
            let is_directory = FileType::from_raw_mode(fstat(&self.tree)?.st_mode).is_dir();
            let target = resolve(self.mount.target.as_ref())?;
            match fs::metadata(&target) {
                Ok(found) if found.is_dir() == is_directory => {}
                Ok(_) => {
                    return Err(io::Error::other(
                        "not a directory: Are you trying to mount a directory onto a file (or vice-versa)?",
                    ));
                }
                Err(_) if is_directory => fs::create_dir_all(&target)?,
                Err(_) => {
                    target.parent().map_or(Ok(()), fs::create_dir_all)?;
                    File::create(&target)?;
                }
            }
            move_mount(
                &self.tree,
                "",
                CWD,
                &target,
                MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH,
            )?;
            if self.mount.read_only {
                mount_remount(&target, MountFlags::BIND | MountFlags::RDONLY, "")?;
            }
            Ok(())
        };
        attach()
            .context(format_args!("error mounting {:?}", self.mount.target))
            .map_err(|failure| Failure {
                kind: FailureKind::Invalid,
                ..failure
            })
    }
}

/// Follows links, also those that lead to nothing yet: `/var/run` often does.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    let parts = |path: &Path| path.iter().map(PathBuf::from).collect::<VecDeque<_>>();
    let (mut resolved, mut pending, mut links) = (PathBuf::new(), parts(path), 0);
    while let Some(part) = pending.pop_front() {
        if part == Path::new("..") {
            resolved.pop();
        } else if let Ok(target) = fs::read_link(resolved.join(&part)) {
            links += 1;
            if links > MAX_LINKS {
                return Err(Errno::LOOP.into());
            }
            pending = parts(&target).into_iter().chain(pending).collect();
        } else {
            resolved.push(part);
        }
    }
    Ok(resolved)
}

/// Gives an empty volume the image's directory at `target`: its content, its owner and its mode.
pub fn fill(target: &str) -> Reply<()> {
    let mount = MOUNTS
        .get()
        .into_iter()
        .flatten()
        .find(|mount| mount.target == target);
    let volume = source_path(mount.ok_or_else(|| Failure::other("there is no such mount"))?);
    let find = || {
        Ok(fs::canonicalize(target)
            .and_then(|path| Ok((fs::metadata(&path)?, path)))
            .ok())
    };
    let Some((model, directory)) = root::within(IMAGE_TREE, find)? else {
        return Ok(());
    };
    let (reader, writer) = io::pipe()?;
    thread::scope(|scope| {
        let packer = scope.spawn(|| {
            root::within(IMAGE_TREE, || {
                let mut sink = BufWriter::new(writer);
                archive::pack(&directory, "".as_ref(), &mut sink)?;
                Ok(sink.flush()?)
            })
        });
        let unpacked = root::within(&volume, move || {
            archive::unpack(
                &reader,
                "/".as_ref(),
                Mode::Copy {
                    allow_type_change: false,
                    owner: None,
                },
            )?;
            Ok(io::copy(&mut &reader, &mut io::sink())?)
        });
        unpacked.and(
            packer
                .join()
                .map_err(|_| Failure::other("a thread panicked"))?,
        )
    })?;
    chown(&volume, Some(model.uid()), Some(model.gid()))
        .and_then(|()| fs::set_permissions(&volume, model.permissions()))
        .context(format_args!("copy the owner and mode of {target}"))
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
