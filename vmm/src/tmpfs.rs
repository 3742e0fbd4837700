//! A tmpfs of the host's that is mounted nowhere, for file servers to share.
//!
//! A short-lived process makes it, in a user namespace if it lacks the privilege, and hands over a descriptor of its
//! root. The tmpfs lasts for as long as any process holds a descriptor in it, so nothing has to unmount it.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::Context;
use bulkhead_protocol::{Failure, Reply, frame};
use rustix::fs::{XattrFlags, getxattr, setxattr};
use rustix::io::Errno;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_string, fsmount,
    fsopen,
};
use rustix::process::{getegid, geteuid};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use serde::{Deserialize, Serialize};

use crate::files::stat_override::{OVERRIDE_XATTR, Owner, StatOverride};
use crate::{descriptors, subprocess};

/// The name of the subcommand that must lead to [`main`].
pub const SUBCOMMAND: &str = "make-tmpfs";

/// The extended attribute of the root that holds the tmpfs's name. Neither a guest nor a runner can change it.
const NAME_XATTR: &str = "user.bulkhead.tmpfs";

/// The longest name of a tmpfs, in bytes.
const MAX_NAME_LENGTH: usize = 255;

/// How a tmpfs is made. The fields are the mount options of the same names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Options {
    /// The most bytes that its files may hold. Zero is unlimited, and `None` is half of the host's memory.
    pub size: Option<u64>,
    /// The most files that it may have. Zero is unlimited, and `None` is half of the host's pages.
    pub nr_inodes: Option<u64>,
    /// The permissions of its root, as guests see them.
    pub mode: u32,
    /// The owner of its root, as guests see it.
    pub uid: u32,
    /// The group of its root, as guests see it.
    pub gid: u32,
}

/// Makes an empty tmpfs that is marked with `name`, and returns its root, opened with `O_PATH`.
pub async fn make(name: &str, options: Options) -> Reply<File> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    let log = File::from(io::stderr().as_fd().try_clone_to_owned()?);
    let child = subprocess::spawn(SUBCOMMAND, &(name, options), theirs.into(), None, log)?;
    subprocess::reap(SUBCOMMAND, child);
    let receive = move || -> Reply<File> {
        frame::receive::<Reply<()>>(&ours)??;
        let (_, mut files) = descriptors::receive(&ours)?;
        files
            .pop()
            .ok_or_else(|| Failure::other("the tmpfs was not handed over"))
    };
    tokio::task::spawn_blocking(receive)
        .await
        .map_err(Failure::other)?
}

/// Returns the name that [`make`] gave the tmpfs with this root. It fails for any other file.
pub fn name(root: &File) -> io::Result<String> {
    let mut name = [0; MAX_NAME_LENGTH];
    let length = getxattr(descriptors::path(root), NAME_XATTR, &mut name)?;
    Ok(String::from_utf8_lossy(&name[..length]).into_owned())
}

/// Makes a tmpfs, and exits. `argument` is what followed the subcommand. Standard input is a socket, on which it sends a
/// reply and then the root. The process must not have started a thread.
pub fn main(argument: &str) -> ! {
    let sent = match run(argument) {
        Ok(root) => send_reply(&Ok(())).and_then(|()| descriptors::send(io::stdin(), 0, &[root])),
        Err(error) => send_reply(&Err(Failure::other(format!("{error:#}")))),
    };
    std::process::exit(sent.is_err().into())
}

fn send_reply(reply: &Reply<()>) -> io::Result<()> {
    frame::send(File::from(io::stdin().as_fd().try_clone_to_owned()?), reply)
}

fn run(argument: &str) -> anyhow::Result<File> {
    let (name, options): (String, Options) = subprocess::init(argument)?;
    let open = || fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC);
    let context = match open() {
        Err(Errno::PERM) => enter_user_namespace().and_then(|()| Ok(open()?)).context(
            "without root, a tmpfs volume needs a user namespace, which this host does not allow",
        )?,
        opened => opened.context("open a tmpfs")?,
    };
    let root = mount(&context, options).context("make a tmpfs")?;
    match mark(&root, &name, options) {
        Err(Errno::NOTSUP) => anyhow::bail!(
            "a tmpfs volume needs Linux 6.6 or later, whose tmpfs can keep files' owners in user attributes"
        ),
        marked => marked.context("set the owner of a tmpfs")?,
    }
    Ok(root.into())
}

/// Moves to a user and a mount namespace in which this process may mount. Its user and group are mapped to themselves,
/// since a file server can make files in the tmpfs only under ids that the namespace has.
fn enter_user_namespace() -> io::Result<()> {
    let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
    // SAFETY: the descriptor table is not unshared.
    unsafe { unshare_unsafe(UnshareFlags::NEWUSER | UnshareFlags::NEWNS) }?;
    fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))
}

/// Makes the tmpfs from a `context` of fsopen(2). On the host it belongs to the daemon's user alone.
fn mount(context: &OwnedFd, options: Options) -> rustix::io::Result<OwnedFd> {
    for (key, limit) in [("size", options.size), ("nr_inodes", options.nr_inodes)] {
        if let Some(limit) = limit {
            fsconfig_set_string(context, key, limit.to_string())?;
        }
    }
    fsconfig_set_string(context, "mode", "700")?;
    fsconfig_create(context)?;
    let attributes = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NODEV;
    fsmount(context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)
}

/// Gives the root its name, and the mode and owner that guests are to see.
fn mark(root: &OwnedFd, name: &str, options: Options) -> rustix::io::Result<()> {
    let Options { mode, uid, gid, .. } = options;
    let visible = StatOverride {
        mode: libc::S_IFDIR | mode,
        device: 0,
        owner: Some(Owner { uid, gid }),
    }
    .to_string();
    let path = descriptors::path(root);
    setxattr(&path, NAME_XATTR, name.as_bytes(), XattrFlags::empty())?;
    setxattr(
        &path,
        OVERRIDE_XATTR,
        visible.as_bytes(),
        XattrFlags::empty(),
    )
}
