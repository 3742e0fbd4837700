//! The pages of a template that a start touches. A clone maps them all at once, in place of leaving the guest for each.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsRawFd;

use bulkhead_protocol::frame;
use kvm_ioctls::VcpuFd;
use rustix::mm::{Advice, madvise};
use serde::{Deserialize, Serialize};
use vm_memory::{GuestAddress, GuestMemory};

use super::memory::{PAGE, Page, Ram};

/// Its place in a snapshot: after the state, and before the memory.
const OFFSET: u64 = 6 << 20;
/// Keeps the message clear of the memory.
const MAX_RUNS: usize = 1 << 14;

#[derive(Serialize, Deserialize)]
struct Run {
    address: u64,
    length: usize,
    written: bool,
}

/// Notes in the template `file` what a clone of it has touched so far.
pub fn record(ram: &Ram, page_map: &File, mut file: &File) -> io::Result<()> {
    let mut runs: Vec<Run> = Vec::new();
    for (address, page) in ram.pages_from_snapshot(page_map)? {
        let written = page == Page::Private;
        match runs.last_mut() {
            _ if page == Page::Untouched => {}
            Some(run) if run.address + run.length as u64 == address && run.written == written => {
                run.length += PAGE
            }
            _ => runs.push(Run {
                address,
                length: PAGE,
                written,
            }),
        }
    }
    runs.truncate(MAX_RUNS);
    file.seek(SeekFrom::Start(OFFSET))?;
    frame::send(file, &runs)
}

/// Only ever saves time, so a snapshot without a record and a kernel without these calls are no failure.
pub fn map_ahead(ram: &Ram, vcpu: &VcpuFd, mut file: &File) {
    /// Linux 6.11 has it. It takes an address, a size, and six words of zeros.
    const KVM_PRE_FAULT_MEMORY: libc::Ioctl = 0xc040_aed5;
    let runs: Vec<Run> = file
        .seek(SeekFrom::Start(OFFSET))
        .and_then(|_| frame::receive(file))
        .unwrap_or_default();
    for Run {
        address,
        length,
        written,
    } in runs
    {
        let Ok(pages) = ram.memory.get_slice(GuestAddress(address), length) else {
            return;
        };
        let advice = if written {
            Advice::LinuxPopulateWrite
        } else {
            Advice::LinuxPopulateRead
        };
        let mut range = [address, length as u64, 0, 0, 0, 0, 0, 0];
        // SAFETY: neither call changes any content, and `range` has the size that the request's number states.
        unsafe {
            let _ = madvise(pages.ptr_guard_mut().as_ptr().cast(), length, advice);
            libc::ioctl(vcpu.as_raw_fd(), KVM_PRE_FAULT_MEMORY, &raw mut range);
        }
    }
}
