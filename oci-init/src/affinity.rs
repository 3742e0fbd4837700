//! Keeps init on one CPU until the workload runs. A start is one long chain of threads that wake each other, and waking
//! another virtual CPU costs far more than taking turns on this one.

use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_setaffinity};

fn set(thread: Option<Pid>, cpus: std::ops::Range<usize>) {
    let mut set = CpuSet::new();
    for cpu in cpus {
        set.set(cpu);
    }
    // A process may always move its own threads, and both ranges in use hold a CPU that the thread is allowed.
    let _ = sched_setaffinity(thread, &set);
}

/// Confines the calling thread to the first CPU. The threads and processes that it starts inherit this.
pub fn pin_to_first_cpu() {
    set(None, 0..1);
}

/// Lets the calling thread, and the main thread of its process, run on every CPU.
pub fn unpin() {
    for thread in [None, Some(rustix::process::getpid())] {
        set(thread, 0..CpuSet::MAX_CPU);
    }
}
