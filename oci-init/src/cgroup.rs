//! The workload's control group: its limits, its freezer and its counters. Init itself stays outside it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use bulkhead_protocol::{Limits, Reply, Usage};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::mount::MountFlags;
use rustix::process::Pid;
use rustix::time::{ClockId, clock_gettime};

use crate::boot;
use crate::error::Context;

/// Where init mounts the cgroup2 file system.
const HIERARCHY: &str = "/cgroup";
/// The group above the workload's, which the workload cannot see. Its limits keep a reserve for init, whatever limits
/// the user sets.
const PARENT: &str = "/cgroup/guard";
/// The group of the workload and its execs.
const WORKLOAD: &str = "/cgroup/guard/workload";
/// The bytes of the guest's memory that the workload can never take.
const RESERVED_MEMORY: u64 = 96 << 20;
/// The number of the guest's threads that the workload can never take.
const RESERVED_TASKS: u64 = 512;
/// The kernel's default period for `cpu.max`, in microseconds.
const DEFAULT_CPU_PERIOD: u64 = 100_000;

fn write(group: &str, file: &str, value: impl ToString) -> Reply<()> {
    let value = value.to_string();
    fs::write(format!("{group}/{file}"), &value).context(format_args!("set {file} to {value:?}"))
}

fn read(group: &str, file: &str) -> Reply<String> {
    fs::read_to_string(format!("{group}/{file}")).context(format_args!("read {file}"))
}

/// Reads a file that holds one number. It gives `None` for the word `max`.
fn read_number(group: &str, file: &str) -> Reply<Option<u64>> {
    Ok(read(group, file)?.trim().parse().ok())
}

/// Reads one of the workload's files that has a name and a number on each line.
fn read_counters(file: &str) -> Reply<BTreeMap<String, u64>> {
    let counter = |line: &str| {
        let (name, value) = line.split_once(' ')?;
        Some((name.to_owned(), value.parse().ok()?))
    };
    Ok(read(WORKLOAD, file)?.lines().filter_map(counter).collect())
}

/// Returns the size of the guest's memory, in bytes.
pub fn total_memory() -> u64 {
    rustix::system::sysinfo().totalram
}

/// Mounts the hierarchy and makes the two groups, once, at boot.
pub fn set_up() -> Reply<()> {
    // Without `favordynmods`, moving a process into a group waits for an RCU grace period.
    boot::mount(
        "cgroup",
        HIERARCHY,
        "cgroup2",
        MountFlags::empty(),
        "favordynmods",
    )?;
    for (parent, child) in [(HIERARCHY, PARENT), (PARENT, WORKLOAD)] {
        write(
            parent,
            "cgroup.subtree_control",
            "+cpu +cpuset +io +memory +pids",
        )?;
        fs::create_dir(child).context("create a control group")?;
    }
    write(
        PARENT,
        "memory.max",
        total_memory().saturating_sub(RESERVED_MEMORY),
    )?;
    let tasks = read_number("/proc/sys/kernel", "threads-max")?.unwrap_or_default();
    write(PARENT, "pids.max", tasks.saturating_sub(RESERVED_TASKS))
}

/// Replaces the workload's group, which must be empty, so that its counters start from zero.
pub fn recreate() -> Reply<()> {
    fs::remove_dir(WORKLOAD)
        .and_then(|()| fs::create_dir(WORKLOAD))
        .context("recreate the control group")
}

/// Whether the kernel has yet to free a group that has been removed.
pub fn has_dying_groups() -> bool {
    read(PARENT, "cgroup.stat").is_ok_and(|stat| !stat.contains("nr_dying_descendants 0\n"))
}

/// Moves the calling process into the workload's group.
pub fn join() -> Reply<()> {
    write(WORKLOAD, "cgroup.procs", 0)
}

/// Moves the calling process into the workload's group, or else into the group that `peer` is in. A privileged workload
/// may have made groups of its own, and then its first group takes no more processes.
pub fn join_beside(peer: Pid) -> Reply<()> {
    join().or_else(|_| {
        let membership = read(&format!("/proc/{peer}"), "cgroup")?;
        write(
            &format!("{HIERARCHY}{}", membership.trim().trim_start_matches("0::")),
            "cgroup.procs",
            0,
        )
    })
}

/// Replaces the limits of the workload's group.
pub fn set_limits(limits: &Limits) -> Reply<()> {
    let or_max =
        |limit: Option<u64>| limit.map_or_else(|| "max".to_owned(), |limit| limit.to_string());
    write(WORKLOAD, "memory.max", or_max(limits.memory))?;
    write(
        WORKLOAD,
        "memory.low",
        limits.memory_reservation.unwrap_or(0),
    )?;
    write(WORKLOAD, "pids.max", or_max(limits.tasks))?;
    write(
        WORKLOAD,
        "cpu.max",
        format!(
            "{} {}",
            or_max(limits.cpu_quota),
            limits.cpu_period.unwrap_or(DEFAULT_CPU_PERIOD)
        ),
    )?;
    if let Some(cpus) = &limits.cpu_set {
        write(WORKLOAD, "cpuset.cpus", cpus)?;
    }
    Ok(())
}

/// Freezes or thaws the workload's group. Returns once every process has stopped, or may run again.
pub fn set_frozen(frozen: bool) -> Reply<()> {
    let events = File::open(format!("{WORKLOAD}/cgroup.events")).context("open cgroup.events")?;
    write(WORKLOAD, "cgroup.freeze", u8::from(frozen))?;
    let mut text = [0; 64];
    loop {
        let length = events.read_at(&mut text, 0).context("read cgroup.events")?;
        if text[..length].ends_with(b"frozen 1\n") == frozen {
            return Ok(());
        }
        poll(&mut [PollFd::new(&events, PollFlags::PRI)], None).context("wait for the freezer")?;
    }
}

/// Returns the most memory that the workload has ever used, in bytes.
pub fn peak_memory() -> u64 {
    read_number(WORKLOAD, "memory.peak")
        .ok()
        .flatten()
        .unwrap_or(0)
}

/// Returns how many of the container's processes the kernel has killed for want of memory since boot.
pub fn out_of_memory_kills() -> u64 {
    read_counters("memory.events")
        .ok()
        .and_then(|events| events.get("oom_kill").copied())
        .unwrap_or(0)
}

/// Reads the counters for `docker stats`.
pub fn usage() -> Reply<Usage> {
    let cpu_count = rustix::thread::sched_getaffinity(None)
        .context("count CPUs")?
        .count();
    let uptime = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
    let disks = read(WORKLOAD, "io.stat")?;
    let disk_total = |key: &str| -> u64 {
        disks
            .split_whitespace()
            .filter_map(|field| field.strip_prefix(key)?.parse::<u64>().ok())
            .sum()
    };
    Ok(Usage {
        cpu: read_counters("cpu.stat")?,
        system_cpu: uptime * cpu_count,
        cpu_count,
        memory: read_number(WORKLOAD, "memory.current")?.unwrap_or(0),
        memory_limit: read_number(WORKLOAD, "memory.max")?
            .or(read_number(PARENT, "memory.max")?)
            .unwrap_or(0),
        memory_details: read_counters("memory.stat")?,
        tasks: read_number(WORKLOAD, "pids.current")?.unwrap_or(0),
        task_limit: read_number(WORKLOAD, "pids.max")?,
        bytes_read: disk_total("rbytes="),
        bytes_written: disk_total("wbytes="),
        interfaces: crate::network::traffic(),
    })
}
