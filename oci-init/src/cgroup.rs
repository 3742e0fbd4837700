//! The workload's control group. Init stays outside it.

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

const HIERARCHY: &str = "/cgroup";
/// Keeps a reserve for init, out of the workload's sight, whatever limits the user sets.
const GUARD: &str = "/cgroup/guard";
const WORKLOAD: &str = "/cgroup/guard/workload";
const RESERVED_MEMORY: u64 = 96 << 20;
const RESERVED_TASKS: u64 = 512;

fn write(group: &str, file: &str, value: impl ToString) -> Reply<()> {
    let value = value.to_string();
    fs::write(format!("{group}/{file}"), &value).context(format_args!("set {file} to {value:?}"))
}

fn read(group: &str, file: &str) -> Reply<String> {
    fs::read_to_string(format!("{group}/{file}")).context(format_args!("read {file}"))
}

fn number(group: &str, file: &str) -> Reply<Option<u64>> {
    Ok(read(group, file)?.trim().parse().ok())
}

fn counters(file: &str) -> Reply<BTreeMap<String, u64>> {
    let counter = |line: &str| {
        let (name, value) = line.split_once(' ')?;
        Some((name.to_owned(), value.parse().ok()?))
    };
    Ok(read(WORKLOAD, file)?.lines().filter_map(counter).collect())
}

pub fn total_memory() -> u64 {
    rustix::system::sysinfo().totalram
}

pub fn set_up() -> Reply<()> {
    // Without `favordynmods`, moving a process into a group waits for an RCU grace period.
    boot::mount(
        "cgroup",
        HIERARCHY,
        "cgroup2",
        MountFlags::empty(),
        "favordynmods",
    )?;
    for (parent, child) in [(HIERARCHY, GUARD), (GUARD, WORKLOAD)] {
        write(
            parent,
            "cgroup.subtree_control",
            "+cpu +cpuset +io +memory +pids",
        )?;
        fs::create_dir(child).context("create a control group")?;
    }
    write(
        GUARD,
        "memory.max",
        total_memory().saturating_sub(RESERVED_MEMORY),
    )?;
    let tasks = number("/proc/sys/kernel", "threads-max")?.unwrap_or_default();
    write(GUARD, "pids.max", tasks.saturating_sub(RESERVED_TASKS))
}

/// Replaces the workload's group, which must be empty, so that its counters start from zero.
pub fn renew() -> Reply<()> {
    fs::remove_dir(WORKLOAD)
        .and_then(|()| fs::create_dir(WORKLOAD))
        .context("renew the control group")
}

/// Moves the calling process into the workload's group.
pub fn join() -> Reply<()> {
    write(WORKLOAD, "cgroup.procs", 0)
}

/// Moves the calling process to where `peer` is: a privileged workload may have made groups of its own.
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
            limits.cpu_period.unwrap_or(100_000)
        ),
    )?;
    limits
        .cpu_set
        .as_ref()
        .map_or(Ok(()), |cpus| write(WORKLOAD, "cpuset.cpus", cpus))
}

/// Returns once every process has stopped, or may run again.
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

/// The most that the workload has ever used, in bytes.
pub fn peak_memory() -> u64 {
    number(WORKLOAD, "memory.peak").ok().flatten().unwrap_or(0)
}

/// How many processes the kernel has killed for want of memory since boot.
pub fn out_of_memory_kills() -> u64 {
    counters("memory.events")
        .ok()
        .and_then(|events| events.get("oom_kill").copied())
        .unwrap_or(0)
}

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
        cpu: counters("cpu.stat")?,
        system_cpu: uptime * cpu_count,
        cpu_count,
        memory: number(WORKLOAD, "memory.current")?.unwrap_or(0),
        memory_limit: number(WORKLOAD, "memory.max")?
            .or(number(GUARD, "memory.max")?)
            .unwrap_or(0),
        memory_details: counters("memory.stat")?,
        tasks: number(WORKLOAD, "pids.current")?.unwrap_or(0),
        task_limit: number(WORKLOAD, "pids.max")?,
        bytes_read: disk_total("rbytes="),
        bytes_written: disk_total("wbytes="),
        interfaces: crate::network::traffic(),
    })
}
