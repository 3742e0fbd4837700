//! Lists the container's processes for `docker top`, from the `/proc` that is mounted in the container.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use bulkhead_protocol::{ProcessInfo, Reply};
use rustix::param::{clock_ticks_per_second, page_size};
use rustix::time::{ClockId, clock_gettime};

use crate::chroot::in_chroot;
use crate::container::Container;
use crate::error::Context;
use crate::memory;
use crate::users::Database;

/// The major number of the terminals under `/dev/pts`.
const UNIX98_PTY_SLAVE_MAJOR: u64 = 136;
/// Longer command lines are cut to this many bytes.
const MAX_COMMAND_LENGTH: usize = 64 << 10;

/// The positions of the fields of `/proc/PID/stat`, with the names and numbers of proc_pid_stat(5).
mod field {
    pub const STATE: usize = 3;
    pub const PPID: usize = 4;
    pub const TTY_NR: usize = 7;
    pub const UTIME: usize = 14;
    pub const STIME: usize = 15;
    pub const STARTTIME: usize = 22;
    pub const VSIZE: usize = 23;
    pub const RSS: usize = 24;
}

/// Describes the processes in the container's control group. Its PID namespace may have others too.
pub fn list(container: &Container) -> Reply<Vec<ProcessInfo>> {
    let workload = container.processes.workload_pid()?;
    in_chroot(&format!("/proc/{workload}/root"), || {
        let users = Database::load();
        let entries = fs::read_dir("/proc").context("list processes")?;
        let pids = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        let own = pids.filter(|pid| container.group.contains(*pid));
        Ok(own.filter_map(|pid| describe(pid, &users)).collect())
    })
}

/// Describes one process, or returns `None` if it has ended meanwhile.
fn describe(pid: u32, users: &Database) -> Option<ProcessInfo> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
    let fields: Vec<&str> = rest.split(' ').collect();
    // The state is the first field after the name.
    let number = |position: usize| fields.get(position - field::STATE)?.parse::<u64>().ok();
    let ticks = |count: u64| Duration::from_millis(count * 1000 / clock_ticks_per_second());

    let mut arguments = fs::read(format!("/proc/{pid}/cmdline")).ok()?;
    arguments.truncate(MAX_COMMAND_LENGTH);
    let command = String::from_utf8_lossy(&arguments)
        .trim_end_matches('\0')
        .replace('\0', " ");
    let uid = fs::metadata(format!("/proc/{pid}")).ok()?.uid();
    let device = number(field::TTY_NR)?;
    let resident_memory = number(field::RSS)? * page_size() as u64;
    Some(ProcessInfo {
        pid,
        parent: number(field::PPID)?.try_into().ok()?,
        uid,
        user: users
            .user_name(uid)
            .map_or_else(|| uid.to_string(), str::to_owned),
        state: (*fields.first()?).to_owned(),
        terminal: (u64::from(rustix::fs::major(device)) == UNIX98_PTY_SLAVE_MAJOR)
            .then(|| rustix::fs::minor(device)),
        cpu_time: ticks(number(field::UTIME)? + number(field::STIME)?),
        age: Duration::try_from(clock_gettime(ClockId::Boottime))
            .ok()?
            .saturating_sub(ticks(number(field::STARTTIME)?)),
        virtual_memory: number(field::VSIZE)?,
        resident_memory,
        memory_share: resident_memory as f64 / memory::total() as f64,
        command: if command.is_empty() {
            format!("[{name}]")
        } else {
            command
        },
        name: name.to_owned(),
    })
}
