//! What init reports for `docker stats` and `docker top`.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// What the workload's control group has used.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    /// The counters of `cpu.stat`.
    pub cpu: BTreeMap<String, u64>,
    /// The time that all the guest's CPUs together have been up.
    pub system_cpu: Duration,
    /// How many CPUs the guest has.
    pub cpu_count: u32,
    /// The memory in use, in bytes.
    pub memory: u64,
    /// The most memory that the group may use, in bytes.
    pub memory_limit: u64,
    /// The counters of `memory.stat`.
    pub memory_details: BTreeMap<String, u64>,
    /// The number of processes and threads.
    pub tasks: u64,
    /// The most processes and threads that the group may have.
    pub task_limit: Option<u64>,
    /// Bytes read from disks.
    pub bytes_read: u64,
    /// Bytes written to disks.
    pub bytes_written: u64,
    /// Eight counters for each network interface, by its name: the bytes, packets, errors and drops received, and then
    /// the same four sent.
    pub interfaces: BTreeMap<String, [u64; 8]>,
}

/// One of the container's processes, as `ps` would see it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ProcessInfo {
    /// The process's id in the container's PID namespace.
    pub pid: u32,
    /// The parent's id in the same namespace, or 0 for a parent outside it.
    pub parent: u32,
    /// The effective user id.
    pub uid: u32,
    /// That user's name in the container, or the number if it has none.
    pub user: String,
    /// The process's state, as a letter such as `R` or `S`.
    pub state: String,
    /// The number of its terminal under `/dev/pts`.
    pub terminal: Option<u32>,
    /// The CPU time used so far, in user and kernel mode together.
    pub cpu_time: Duration,
    /// The time since it started.
    pub age: Duration,
    /// The size of the address space, in bytes.
    pub virtual_memory: u64,
    /// The resident set size, in bytes.
    pub resident_memory: u64,
    /// Its resident share of the guest's memory, from 0 to 1.
    pub memory_share: f64,
    /// The kernel's short name for the process (`comm`).
    pub name: String,
    /// Its arguments, joined by spaces.
    pub command: String,
}
