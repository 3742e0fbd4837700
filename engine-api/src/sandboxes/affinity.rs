//! Keeps a VM to some of the host's CPUs. A jailed runner cannot do that for itself.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use rustix::io::Errno;
use rustix::process::Pid;
use rustix::thread::sched_setaffinity;

use crate::cpu_set::CpuSet;
use crate::error::{Context, Result};

/// Lists the processes or threads in a directory of `/proc`. That of a process which has ended has none.
fn ids_in(directory: &str) -> impl Iterator<Item = u32> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

fn parent_of(pid: u32) -> Option<u32> {
    let status = fs::read(Path::new("/proc").join(pid.to_string()).join("stat")).ok()?;
    // The state and the parent follow the name, which may hold anything.
    let status = String::from_utf8_lossy(&status);
    status.rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok()
}

/// Has every thread of the runner `pid`, and of its QEMU, run on `cpus` only.
pub fn pin(pid: u32, cpus: &CpuSet) -> Result<()> {
    let mut mask = rustix::thread::CpuSet::new();
    cpus.0.iter().for_each(|cpu| mask.set(*cpu));
    tokio::task::block_in_place(|| {
        let children = ids_in("/proc").filter(|child| parent_of(*child) == Some(pid));
        let processes: Vec<_> = children.chain([pid]).collect();
        let mut pinned = BTreeSet::new();
        // A thread that starts meanwhile may inherit the earlier mask, so this goes on until it finds no new one.
        loop {
            let threads = processes
                .iter()
                .flat_map(|process| ids_in(&format!("/proc/{process}/task")));
            let new: Vec<_> = threads.filter(|thread| pinned.insert(*thread)).collect();
            if new.is_empty() {
                return Ok(());
            }
            for thread in new
                .into_iter()
                .filter_map(|thread| Pid::from_raw(thread.cast_signed()))
            {
                match sched_setaffinity(Some(thread), &mask) {
                    Err(Errno::SRCH) => {}
                    outcome => outcome.context(format_args!("keep the VM to the CPUs {cpus}"))?,
                }
            }
        }
    })
}
