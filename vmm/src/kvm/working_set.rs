//! A template's working set: the pages that a container's start touches.
//!
//! It is recorded in the template once. Each VM that is restored from the template then maps those pages in one go, and
//! saves the exit from the guest that each page's first use would cost.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsRawFd;

use bulkhead_protocol::frame;
use kvm_bindings::kvm_pre_fault_memory;
use kvm_ioctls::VcpuFd;
use rustix::mm::{Advice, madvise};
use serde::{Deserialize, Serialize};
use vm_memory::{GuestAddress, GuestMemory};

use super::memory::{PAGE_SIZE, PageState, Ram};

/// Where a snapshot file has its working set, as one JSON frame: after the machine's state, and before the memory.
const OFFSET: u64 = 6 << 20;
/// The most ranges that are recorded, so that the frame ends before the memory starts.
const MAX_RANGES: usize = 1 << 14;
/// The vCPU ioctl that maps guest memory ahead of its use: `_IOWR(KVMIO, 0xd5, struct kvm_pre_fault_memory)`, since
/// Linux 6.11.
const KVM_PRE_FAULT_MEMORY: libc::Ioctl = 0xc040_aed5;

/// Consecutive pages of the guest that were all written, or all only read.
#[derive(Serialize, Deserialize)]
struct PageRange {
    address: u64,
    length: usize,
    written: bool,
}

/// Records in `template` the pages that `ram`, which was restored from it, has touched so far.
pub fn record(ram: &Ram, pagemap: &File, mut template: &File) -> io::Result<()> {
    let mut ranges: Vec<PageRange> = Vec::new();
    for (address, state) in ram.pages_from_snapshot(pagemap)? {
        if state == PageState::Untouched {
            continue;
        }
        let written = state == PageState::Private;
        match ranges.last_mut() {
            Some(last)
                if last.address + last.length as u64 == address && last.written == written =>
            {
                last.length += PAGE_SIZE
            }
            _ => ranges.push(PageRange {
                address,
                length: PAGE_SIZE,
                written,
            }),
        }
    }
    ranges.truncate(MAX_RANGES);
    template.seek(SeekFrom::Start(OFFSET))?;
    frame::send(template, &ranges)
}

/// Faults in the working set of `snapshot`, in our page tables and in KVM's.
///
/// This only saves time, so every failure is ignored: a checkpoint has no working set, and older kernels lack the
/// calls.
pub fn prefault(ram: &Ram, vcpu: &VcpuFd, mut snapshot: &File) {
    let ranges: Vec<PageRange> = snapshot
        .seek(SeekFrom::Start(OFFSET))
        .and_then(|_| frame::receive(snapshot))
        .unwrap_or_default();
    for range in ranges {
        let Ok(pages) = ram
            .memory
            .get_slice(GuestAddress(range.address), range.length)
        else {
            tracing::warn!("the template's working set lies outside the guest's memory");
            return;
        };
        let advice = if range.written {
            Advice::LinuxPopulateWrite
        } else {
            Advice::LinuxPopulateRead
        };
        let mut request = kvm_pre_fault_memory {
            gpa: range.address,
            size: range.length as u64,
            ..Default::default()
        };
        // SAFETY: neither call changes any content, and `request` is the structure that the ioctl takes.
        unsafe {
            let _ = madvise(pages.ptr_guard_mut().as_ptr().cast(), range.length, advice);
            libc::ioctl(vcpu.as_raw_fd(), KVM_PRE_FAULT_MEMORY, &raw mut request);
        }
    }
}
