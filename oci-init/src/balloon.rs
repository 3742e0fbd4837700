//! Keeps the balloon's free-page reporting off in a clone of a template, until there is memory to give back.
//!
//! A new guest reports all of its memory as free, which costs it nothing. In a clone, the same report copies a page of
//! metadata for every 4 MiB, and so would cost a small container more than it could ever return.

use std::fs;
use std::sync::Mutex;

use bulkhead_protocol::Reply;

use crate::error::{self, Context};
use crate::{lock, memory};

const DRIVER: &str = "/sys/bus/virtio/drivers/virtio_balloon";
/// Reporting is turned back on once the workload's memory has peaked at this many bytes.
const REPORTING_THRESHOLD: u64 = 32 << 20;

/// The name of the balloon device, while it is unbound from its driver.
static DETACHED: Mutex<Option<String>> = Mutex::new(None);

/// Unbinds the balloon from its driver, before the guest is saved as a template.
pub fn detach() -> Reply<()> {
    let mut names = fs::read_dir(DRIVER)
        .context("find the balloon")?
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok());
    let device = names
        .find(|name| name.starts_with("virtio"))
        .unwrap_or_default();
    fs::write(format!("{DRIVER}/unbind"), &device).context("detach the balloon")?;
    *lock(&DETACHED) = Some(device);
    Ok(())
}

/// Binds a detached balloon to its driver again, if the workload has used enough memory. After a failure, the next
/// call tries again.
pub fn attach_if_worthwhile() {
    let mut detached = lock(&DETACHED);
    let Some(device) = &*detached else {
        return;
    };
    if memory::peak() < REPORTING_THRESHOLD {
        return;
    }
    match fs::write(format!("{DRIVER}/bind"), device).context("attach the balloon") {
        Ok(()) => *detached = None,
        Err(failure) => error::log(failure),
    }
}
