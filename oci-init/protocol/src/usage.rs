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
    /// In bytes.
    pub memory: u64,
    /// The most that it may use, in bytes.
    pub memory_limit: u64,
    /// The counters of `memory.stat`.
    pub memory_details: BTreeMap<String, u64>,
    /// Processes and threads.
    pub tasks: u64,
    /// The most that it may have.
    pub task_limit: Option<u64>,
    /// Bytes read from disks.
    pub bytes_read: u64,
    /// Bytes written to disks.
    pub bytes_written: u64,
    /// For each interface: bytes, packets, errors and drops, received and then sent.
    pub interfaces: BTreeMap<String, [u64; 8]>,
}

/// One of the container's processes, as `ps` would see it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ProcessInfo {
    /// As the container sees it.
    pub pid: u32,
    /// As the container sees it; 0 for a parent outside.
    pub parent: u32,
    /// The effective user.
    pub uid: u32,
    /// That user's name in the container, or the number.
    pub user: String,
    /// A letter such as `R` or `S`.
    pub state: String,
    /// The number of its terminal under `/dev/pts`.
    pub terminal: Option<u32>,
    /// User and system time.
    pub cpu_time: Duration,
    /// The time since it started.
    pub age: Duration,
    /// In bytes.
    pub virtual_memory: u64,
    /// In bytes.
    pub resident_memory: u64,
    /// Its resident share of the guest's memory, from 0 to 1.
    pub memory_share: f64,
    /// The kernel's short name for it.
    pub name: String,
    /// Its arguments, joined by spaces.
    pub command: String,
}
