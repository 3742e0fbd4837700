//! A template's working set: the pages that a container's start touches.
//!
//! It is recorded in the template once. Each VM that is restored from the template then maps those pages in one go, and
//! saves the exit from the guest that each page's first use would cost.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::sync::Mutex;

use bulkhead_protocol::frame;
use kvm_bindings::kvm_pre_fault_memory;
use kvm_ioctls::VcpuFd;
use rustix::mm::{Advice, madvise};
use serde::{Deserialize, Serialize};
use vm_memory::{GuestAddress, GuestMemory};

use super::memory::{PageState, Ram};
use crate::sparse::PAGE_SIZE;

/// Where a snapshot file has its working set, as one JSON frame: after the machine's state, and before the memory.
const OFFSET: u64 = 6 << 20;
/// The most ranges that are recorded, so that the frame ends before the memory starts.
const MAX_RANGES: usize = 1 << 14;
/// The most threads that fault pages in. They contend for the same locks, so more would gain little.
const MAX_THREADS: usize = 4;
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

/// Faults in the working set of `snapshot`, in our page tables and in KVM's, with a thread for each of the vCPUs. They
/// must have their CPUID, which decides the form of KVM's tables.
///
/// This only saves time, so every failure is ignored: a checkpoint has no working set, and older kernels lack the
/// calls.
pub fn prefault(ram: &Ram, vcpus: &mut [VcpuFd], mut snapshot: &File) {
    let ranges: Vec<PageRange> = snapshot
        .seek(SeekFrom::Start(OFFSET))
        .and_then(|_| frame::receive(snapshot))
        .unwrap_or_default();
    let runs = ranges
        .chunk_by(|one, next| one.address.checked_add(one.length as u64) == Some(next.address));
    let runs = Mutex::new(runs);
    let work = |vcpu: &VcpuFd| {
        let next = || crate::lock(&runs).next();
        while let Some(run) = next() {
            prefault_run(ram, vcpu, run);
        }
    };
    if let Some((first, others)) = vcpus.split_first_mut() {
        std::thread::scope(|scope| {
            for vcpu in others.iter_mut().take(MAX_THREADS - 1) {
                let _ = std::thread::Builder::new().spawn_scoped(scope, || work(vcpu));
            }
            work(first);
        });
    }
}

/// Faults in ranges that follow one another without a gap.
fn prefault_run(ram: &Ram, vcpu: &VcpuFd, run: &[PageRange]) {
    let populate = |range: &PageRange, advice| {
        if let Ok(pages) = ram
            .memory
            .get_slice(GuestAddress(range.address), range.length)
        {
            // SAFETY: this advice changes no content.
            let _ = unsafe { madvise(pages.ptr_guard_mut().as_ptr().cast(), range.length, advice) };
        }
    };
    for range in run {
        let advice = if range.written {
            Advice::LinuxPopulateWrite
        } else {
            Advice::LinuxPopulateRead
        };
        populate(range, advice);
    }
    let mut request = kvm_pre_fault_memory {
        gpa: run[0].address,
        size: run.iter().fold(0, |size: u64, range| {
            size.saturating_add(range.length as u64)
        }),
        ..Default::default()
    };
    // SAFETY: the call changes no content, and `request` is the structure that it takes.
    unsafe { libc::ioctl(vcpu.as_raw_fd(), KVM_PRE_FAULT_MEMORY, &raw mut request) };
}
