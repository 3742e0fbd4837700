//! The guest's two drives: one for images, and one for what containers write. Both are empty at boot, and the host puts
//! disks into them later, each container's into the windows of its slot.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Mutex;

use bulkhead_protocol::{Reply, Slot};
use rustix::mount::{MountFlags, UnmountFlags, unmount};

use crate::archive::{self, Mode};
use crate::chroot::in_chroot;
use crate::error::{Context, check};
use crate::layer_input::LayerInput;
use crate::{kernel, lock, loop_device};

/// The block device that holds the image.
const IMAGE_DRIVE: &str = "/dev/vda";
/// The block device that holds the container's own disk.
const SCRATCH_DRIVE: &str = "/dev/vdb";
/// The image's files. They sit in a directory so that ext4's `lost+found` is not among them.
pub const IMAGE_TREE: &str = "/disks/image/tree";
/// Where the image's disk is mounted.
pub const IMAGE: &str = "/disks/image";
/// Where the container's own disk is mounted.
pub const SCRATCH: &str = "/disks/scratch";

/// The loop devices of a container in a further slot. The first slot's container uses the drives themselves.
#[derive(Default)]
pub struct Disks(Mutex<Vec<String>>);

impl Disks {
    /// Returns the device for the window of `slot` in `drive`.
    fn attach(&self, drive: &str, slot: Slot) -> Reply<String> {
        if slot == Slot::FIRST {
            return Ok(drive.to_owned());
        }
        let device = loop_device::attach(drive, slot.disk_offset()).context("attach a disk")?;
        lock(&self.0).push(device.clone());
        Ok(device)
    }

    /// Mounts the disks of `slot`: its image read-only at `image`, and its own disk for writing at `own`.
    pub fn mount(&self, slot: Slot, image: &str, own: &str) -> Reply<()> {
        let device = self.attach(IMAGE_DRIVE, slot)?;
        mount(&device, image, MountFlags::RDONLY, "")?;
        let device = self.attach(SCRATCH_DRIVE, slot)?;
        mount(&device, own, MountFlags::empty(), ",discard")
    }

    /// Frees the loop devices. It fails if one is still mounted.
    pub fn release(&self) -> Reply<()> {
        for device in lock(&self.0).drain(..) {
            loop_device::detach(&open_unmounted(&device)?).context("detach a disk")?;
        }
        Ok(())
    }
}

/// Opens a block device, which fails while anything has it mounted.
fn open_unmounted(device: &str) -> Reply<File> {
    let mut options = File::options();
    let opened = options.read(true).custom_flags(libc::O_EXCL).open(device);
    opened.context(format_args!("release {device}"))
}

/// Fails if anything has a drive mounted, so that the host may not change its disk.
pub fn check_unmounted() -> Reply<()> {
    open_unmounted(IMAGE_DRIVE)?;
    open_unmounted(SCRATCH_DRIVE).map(drop)
}

/// Mounts the ext4 on `device`. `extra_options` is empty, or starts with a comma.
fn mount(device: &str, target: &str, flags: MountFlags, extra_options: &str) -> Reply<()> {
    const BLKFLSBUF: libc::Ioctl = 0x1261;
    let file = File::open(device).context(format_args!("open {device}"))?;
    // Whatever the kernel has cached was read from an earlier disk in this drive, or from none.
    // SAFETY: BLKFLSBUF takes no argument.
    check(unsafe { libc::ioctl(file.as_raw_fd(), BLKFLSBUF, 0) })
        .context(format_args!("flush {device}"))?;
    // Unwritten parts of a disk read as zeros, so there is nothing to initialise or to read ahead.
    kernel::mount(
        device,
        target,
        "ext4",
        flags,
        &format!("noinit_itable,no_prefetch_block_bitmaps{extra_options}"),
    )
}

/// Mounts the cache of a build step that lies at `offset` in the drive with the container's own disk.
pub fn mount_cache(offset: u64, target: &str) -> Reply<()> {
    let device = loop_device::attach(SCRATCH_DRIVE, offset).context("attach the cache's disk")?;
    mount(&device, target, MountFlags::empty(), ",discard")
}

/// Runs `work` with the image disk mounted for writing. The disk is clean and unmounted afterwards, so that the host
/// can take it.
pub fn with_image(work: impl FnOnce() -> Reply<()>) -> Reply<()> {
    mount(IMAGE_DRIVE, IMAGE, MountFlags::NOATIME, "")?;
    let done = fs::create_dir_all(IMAGE_TREE)
        .context("create the image's root")
        .and_then(|()| work());
    done.and(unmount(IMAGE, UnmountFlags::empty()).context("unmount the image"))
}

/// Unpacks the layer that a builder has in its second drive onto the image disk.
pub fn apply_layer() -> Reply<()> {
    let layer = LayerInput::open(SCRATCH_DRIVE).context("open the layer")?;
    with_image(|| {
        in_chroot(IMAGE_TREE, || {
            archive::unpack(layer, "/".as_ref(), Mode::Layer)?;
            rustix::fs::syncfs(File::open("/")?).context("write the layer to disk")
        })
    })
}
