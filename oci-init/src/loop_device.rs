//! Loop devices, by which a part of a drive becomes a block device of its own. See `loop(4)`.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Mutex;

use bulkhead_protocol::WINDOW_SIZE;
use linux_raw_sys::loop_device::{
    LO_FLAGS_DIRECT_IO, LOOP_CLR_FD, LOOP_CONFIGURE, LOOP_CTL_GET_FREE, loop_config,
};

use crate::error::check;
use crate::lock;

/// The size of the drives' blocks, which direct I/O needs the loop device to have too.
const BLOCK_SIZE: u32 = 4096;

/// Makes a device of the window at `offset` in `drive`, and returns its path. Its requests bypass the drive's page
/// cache, so that nothing is cached twice.
pub fn attach(drive: &str, offset: u64) -> io::Result<String> {
    // A device stays free until it is configured, so two threads could be given the same.
    static ATTACHING: Mutex<()> = Mutex::new(());
    let _attaching = lock(&ATTACHING);
    let open = |path: &str| File::options().read(true).write(true).open(path);
    let control = open("/dev/loop-control")?;
    // SAFETY: LOOP_CTL_GET_FREE takes no argument.
    let number = unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE as libc::Ioctl) };
    check(number)?;
    let path = format!("/dev/loop{number}");
    let (device, drive) = (open(&path)?, open(drive)?);
    // SAFETY: the struct holds only integers, for which zeros are valid.
    let mut config: loop_config = unsafe { std::mem::zeroed() };
    config.fd = drive.as_raw_fd().cast_unsigned();
    config.block_size = BLOCK_SIZE;
    config.info.lo_offset = offset;
    config.info.lo_sizelimit = WINDOW_SIZE;
    config.info.lo_flags = LO_FLAGS_DIRECT_IO as u32;
    // SAFETY: LOOP_CONFIGURE reads one `loop_config`, which lives until it returns.
    check(unsafe {
        libc::ioctl(
            device.as_raw_fd(),
            LOOP_CONFIGURE as libc::Ioctl,
            &raw const config,
        )
    })?;
    Ok(path)
}

/// Frees a device, once `device` is closed.
pub fn detach(device: &File) -> io::Result<()> {
    // SAFETY: LOOP_CLR_FD takes no argument.
    check(unsafe { libc::ioctl(device.as_raw_fd(), LOOP_CLR_FD as libc::Ioctl) })
}
