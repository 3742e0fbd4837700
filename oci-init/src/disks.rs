//! The two block devices, which get their backing after boot.

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::AsRawFd;

use bulkhead_protocol::Reply;
use rustix::mount::{MountFlags, UnmountFlags, unmount};

use crate::archive::{self, Mode};
use crate::error::{Context, check};
use crate::{boot, root};

/// The image's files. They sit in a directory so that ext4's `lost+found` is not among them.
pub const IMAGE_TREE: &str = "/disks/image/tree";
const IMAGE: &str = "/disks/image";
pub const SCRATCH: &str = "/disks/scratch";

fn mount(device: &str, target: &str, flags: MountFlags, options: &str) -> Reply<()> {
    const BLKFLSBUF: libc::Ioctl = 0x1261;
    let file = File::open(device).context(format_args!("open {device}"))?;
    // Whatever the kernel has cached was read from an earlier backing, or from none.
    // SAFETY: BLKFLSBUF takes no argument.
    check(unsafe { libc::ioctl(file.as_raw_fd(), BLKFLSBUF, 0) })
        .context(format_args!("flush {device}"))?;
    // Unwritten parts of a disk read as zeros, so there is nothing to initialise or to read ahead.
    boot::mount(
        device,
        target,
        "ext4",
        flags,
        &format!("noinit_itable,no_prefetch_block_bitmaps{options}"),
    )
}

pub fn mount_for_container() -> Reply<()> {
    mount("/dev/vda", IMAGE, MountFlags::RDONLY, "")?;
    mount("/dev/vdb", SCRATCH, MountFlags::empty(), ",discard")
}

/// Not `sync`, which through a mount would wait for all of the host's disk.
pub fn sync_scratch() -> Reply<()> {
    rustix::fs::syncfs(File::open(SCRATCH)?).context("write the container's files to disk")
}

/// Runs `work` with the image disk mounted. It is clean and unmounted afterwards, so that the host can take it.
pub fn with_image(work: impl FnOnce() -> Reply<()>) -> Reply<()> {
    mount("/dev/vda", IMAGE, MountFlags::NOATIME, "")?;
    let done = fs::create_dir_all(IMAGE_TREE)
        .context("create the image's root")
        .and_then(|()| work());
    done.and(unmount(IMAGE, UnmountFlags::empty()).context("unmount the image"))
}

pub fn apply_layer(layer: impl Read + Send) -> Reply<()> {
    with_image(|| {
        root::within(IMAGE_TREE, || {
            archive::unpack(layer, "/".as_ref(), Mode::Layer)?;
            rustix::fs::syncfs(File::open("/")?).context("write the layer to disk")
        })
    })
}
