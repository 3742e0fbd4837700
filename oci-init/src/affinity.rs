//! Until the workload runs, init keeps to one CPU. A start is one long chain of threads that wake each other, and
//! waking another virtual CPU costs far more than taking turns on this one.

use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_setaffinity};

fn set(thread: Option<Pid>, cpus: std::ops::Range<usize>) {
    let mut set = CpuSet::new();
    cpus.for_each(|cpu| set.set(cpu));
    let _ = sched_setaffinity(thread, &set);
}

/// For the caller, and the threads and processes that it starts.
pub fn narrow() {
    set(None, 0..1);
}

/// For the caller, and for the first thread of its process.
pub fn widen() {
    for thread in [None, Some(rustix::process::getpid())] {
        set(thread, 0..CpuSet::MAX_CPU);
    }
}
