//! The container's processes, read from the `/proc` that the workload has.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use bulkhead_protocol::{ProcessInfo, Reply};
use rustix::param::{clock_ticks_per_second, page_size};
use rustix::time::{ClockId, clock_gettime};

use crate::error::Context;
use crate::users::Database;
use crate::{cgroup, process, root};

const FIRST_PTS_MAJOR: u64 = 136;
const MAX_COMMAND_LENGTH: usize = 64 << 10;

pub fn list() -> Reply<Vec<ProcessInfo>> {
    root::within(&format!("/proc/{}/root", process::workload_pid()?), || {
        let users = Database::load();
        let entries = fs::read_dir("/proc").context("list processes")?;
        // A process that ends meanwhile is left out.
        Ok(entries
            .filter_map(|entry| describe(entry.ok()?.file_name().to_str()?.parse().ok()?, &users))
            .collect())
    })
}

fn describe(pid: u32, users: &Database) -> Option<ProcessInfo> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
    let fields: Vec<&str> = rest.split(' ').collect();
    // Numbered as in proc_pid_stat(5), where the state is field 3.
    let number = |field: usize| fields.get(field - 3)?.parse::<u64>().ok();
    let ticks = |count: u64| Duration::from_millis(count * 1000 / clock_ticks_per_second());

    let mut arguments = fs::read(format!("/proc/{pid}/cmdline")).ok()?;
    arguments.truncate(MAX_COMMAND_LENGTH);
    let command = String::from_utf8_lossy(&arguments)
        .trim_end_matches('\0')
        .replace('\0', " ");
    let uid = fs::metadata(format!("/proc/{pid}")).ok()?.uid();
    let device = number(7)?;
    let resident_memory = number(24)? * page_size() as u64;
    Some(ProcessInfo {
        pid,
        parent: number(4)?.try_into().ok()?,
        uid,
        user: users
            .user_name(uid)
            .map_or_else(|| uid.to_string(), str::to_owned),
        state: (*fields.first()?).to_owned(),
        terminal: (u64::from(rustix::fs::major(device)) == FIRST_PTS_MAJOR)
            .then(|| rustix::fs::minor(device)),
        cpu_time: ticks(number(14)? + number(15)?),
        age: Duration::try_from(clock_gettime(ClockId::Boottime))
            .ok()?
            .saturating_sub(ticks(number(22)?)),
        virtual_memory: number(23)?,
        resident_memory,
        memory_share: resident_memory as f64 / cgroup::total_memory() as f64,
        command: if command.is_empty() {
            format!("[{name}]")
        } else {
            command
        },
        name: name.to_owned(),
    })
}
