//! Keeps free-page reporting off in a clone of a template until there is something to give back.
//!
//! A new guest reports all of its memory, which costs it nothing. In a clone that copies a page of metadata for every
//! 4 MiB, and so would cost a small container more than it could ever return.

use std::fs;
use std::sync::{Mutex, PoisonError};

use bulkhead_protocol::Reply;
use rustix::mount::MountFlags;

use crate::error::Context;
use crate::{boot, cgroup};

const DRIVER: &str = "/sys/bus/virtio/drivers/virtio_balloon";
const WORTH_REPORTING: u64 = 32 << 20;

/// The device's name, while it is without its driver.
static DETACHED: Mutex<Option<String>> = Mutex::new(None);

pub fn detach() -> Reply<()> {
    boot::mount("sysfs", "/sys", "sysfs", MountFlags::empty(), "")?;
    let mut names = fs::read_dir(DRIVER)
        .context("find the balloon")?
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok());
    let device = names
        .find(|name| name.starts_with("virtio"))
        .unwrap_or_default();
    fs::write(format!("{DRIVER}/unbind"), &device).context("detach the balloon")?;
    *DETACHED.lock().unwrap_or_else(PoisonError::into_inner) = Some(device);
    Ok(())
}

pub fn attach_if_worthwhile() {
    DETACHED
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .take_if(|device| {
            cgroup::peak_memory() >= WORTH_REPORTING
                && fs::write(format!("{DRIVER}/bind"), device).is_ok()
        });
}
