//! One container's control group: its limits, its freezer and its counters.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;

use bulkhead_protocol::{DeviceRule, Limits, Reply, Slot, Usage, Workload};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::Pid;
use rustix::time::{ClockId, clock_gettime};

use super::{GUARD, HIERARCHY, delegate, devices, read, read_counters, read_number, write};
use crate::error::Context;

/// The kernel's default period for `cpu.max`, in microseconds.
const DEFAULT_CPU_PERIOD: u64 = 100_000;

/// The group of a workload and its execs.
pub struct Group {
    /// Where the group is unless the workload asks for a place. The first slot's exists from boot on.
    default_path: String,
    /// Where it is, from the workload's first run on.
    chosen_path: OnceLock<String>,
}

/// Removes the groups below `group`, which must have no processes.
fn remove_children(group: &Path) -> io::Result<()> {
    for entry in fs::read_dir(group)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            remove_children(&entry.path())?;
            fs::remove_dir(entry.path())?;
        }
    }
    Ok(())
}

/// Returns the group that a process is in. `proc` is that process's directory in a `/proc`.
pub(super) fn group_of(proc: &str) -> Reply<String> {
    let membership = read(proc, "cgroup")?;
    let path = membership.trim().trim_start_matches("0::");
    Ok(format!("{HIERARCHY}{path}"))
}

impl Group {
    /// Names the group of the container in `slot`, and does not make it yet.
    pub fn new(slot: Slot) -> Self {
        Self {
            default_path: format!("{GUARD}/slot-{slot}"),
            chosen_path: OnceLock::new(),
        }
    }

    fn path(&self) -> &str {
        self.chosen_path.get().unwrap_or(&self.default_path)
    }

    /// Makes the group where it is by default, ahead of a run.
    pub(super) fn create_default(&self) -> Reply<()> {
        fs::create_dir(&self.default_path).context("create a control group")
    }

    /// Makes the group and those above it, unless it exists. `relative` is its path below the guard.
    fn create(&self, relative: Option<&str>) -> Reply<()> {
        let path = self.chosen_path.get_or_init(|| match relative {
            Some(relative) => format!("{GUARD}/{relative}"),
            None => self.default_path.clone(),
        });
        if Path::new(path).exists() {
            return Ok(());
        }
        fs::create_dir_all(path).context("create the control group")?;
        let ends = path.match_indices('/').map(|(end, _)| end);
        ends.filter(|end| *end > GUARD.len())
            .try_for_each(|end| delegate(&path[..end], '+'))
    }

    /// Readies the group for a run of `workload`, apart from its limits.
    pub fn prepare_run(&self, workload: &Workload) -> Reply<()> {
        if self.chosen_path.get().is_some() {
            // A privileged run may have made groups of its own, and then this one takes no process.
            remove_children(self.path().as_ref()).context("remove the last run's groups")?;
            delegate(self.path(), '-')?;
        } else {
            self.create(workload.cgroup_path.as_deref())?;
            if workload.privileged {
                devices::allow(self.path(), &[DeviceRule::ALL])?;
            } else if !workload.device_rules.is_empty() {
                devices::allow(self.path(), &workload.device_rules)?;
            }
        }
        Ok(())
    }

    /// Replaces the group, which must be empty, so that its counters start from zero.
    pub fn recreate(&self) -> Reply<()> {
        self.remove()?;
        self.create_default()
    }

    /// Removes the group, which must be empty, if there is one.
    pub fn remove(&self) -> Reply<()> {
        let path = Path::new(self.path());
        if !path.exists() {
            return Ok(());
        }
        remove_children(path)
            .and_then(|()| fs::remove_dir(path))
            .context("remove the control group")
    }

    /// Moves the calling process into the group.
    pub fn join(&self) -> Reply<()> {
        write(self.path(), "cgroup.procs", 0)
    }

    /// Moves the calling process into the group, or else into the one that `peer` is in. A privileged workload may have
    /// made groups of its own, and then its first group takes no more processes.
    pub fn join_beside(&self, peer: Pid) -> Reply<()> {
        self.join()
            .or_else(|_| write(&group_of(&format!("/proc/{peer}"))?, "cgroup.procs", 0))
    }

    /// Whether the process with this id in the calling thread's `/proc` is in the group, or in one below it.
    pub fn contains(&self, pid: u32) -> bool {
        group_of(&format!("/proc/{pid}"))
            .is_ok_and(|group| Path::new(&group).starts_with(self.path()))
    }

    /// Replaces the limits.
    pub fn set_limits(&self, limits: &Limits) -> Reply<()> {
        let group = self.path();
        let or_max =
            |limit: Option<u64>| limit.map_or_else(|| "max".to_owned(), |limit| limit.to_string());
        write(group, "memory.max", or_max(limits.memory))?;
        write(group, "memory.low", limits.memory_reservation.unwrap_or(0))?;
        write(group, "pids.max", or_max(limits.tasks))?;
        let period = limits.cpu_period.unwrap_or(DEFAULT_CPU_PERIOD);
        let quota = or_max(limits.cpu_quota);
        write(group, "cpu.max", format!("{quota} {period}"))?;
        if let Some(cpus) = &limits.cpu_set {
            write(group, "cpuset.cpus", cpus)?;
        }
        Ok(())
    }

    /// Writes `value` to `file`, and returns once `cgroup.events` has the line `awaited`.
    fn change_and_wait(&self, file: &str, value: u8, awaited: &str) -> Reply<()> {
        let events =
            File::open(format!("{}/cgroup.events", self.path())).context("open cgroup.events")?;
        write(self.path(), file, value)?;
        let mut text = [0; 64];
        loop {
            let length = events.read_at(&mut text, 0).context("read cgroup.events")?;
            let mut lines = text[..length].split(|byte| *byte == b'\n');
            if lines.any(|line| line == awaited.as_bytes()) {
                return Ok(());
            }
            poll(&mut [PollFd::new(&events, PollFlags::PRI)], None)
                .context(format_args!("wait for {file}"))?;
        }
    }

    /// Freezes or thaws the group. Returns once every process has stopped, or may run again.
    pub fn set_frozen(&self, frozen: bool) -> Reply<()> {
        let value = u8::from(frozen);
        self.change_and_wait("cgroup.freeze", value, &format!("frozen {value}"))
    }

    /// Kills every process in the group, and returns once they have gone.
    pub fn kill(&self) -> Reply<()> {
        if !Path::new(self.path()).exists() {
            return Ok(());
        }
        self.change_and_wait("cgroup.kill", 1, "populated 0")
    }

    /// Returns how many of the container's processes the kernel has killed for want of memory.
    pub fn out_of_memory_kills(&self) -> u64 {
        read_counters(self.path(), "memory.events")
            .ok()
            .and_then(|events| events.get("oom_kill").copied())
            .unwrap_or(0)
    }

    /// Reads the counters for `docker stats`, but for those of the network.
    pub fn usage(&self) -> Reply<Usage> {
        let group = self.path();
        let cpu_count = rustix::thread::sched_getaffinity(None)
            .context("count CPUs")?
            .count();
        let uptime = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
        let disks = read(group, "io.stat")?;
        let disk_total = |key: &str| -> u64 {
            disks
                .split_whitespace()
                .filter_map(|field| field.strip_prefix(key)?.parse::<u64>().ok())
                .sum()
        };
        Ok(Usage {
            cpu: read_counters(group, "cpu.stat")?,
            system_cpu: uptime * cpu_count,
            cpu_count,
            memory: read_number(group, "memory.current")?.unwrap_or(0),
            memory_limit: read_number(group, "memory.max")?
                .or(read_number(GUARD, "memory.max")?)
                .unwrap_or(0),
            memory_details: read_counters(group, "memory.stat")?,
            tasks: read_number(group, "pids.current")?.unwrap_or(0),
            task_limit: read_number(group, "pids.max")?,
            bytes_read: disk_total("rbytes="),
            bytes_written: disk_total("wbytes="),
            ..Usage::default()
        })
    }
}
