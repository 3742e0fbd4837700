use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A program and the credentials to run it with.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Process {
    /// The program, looked up on the environment's `PATH`, and its arguments.
    pub arguments: Vec<String>,
    /// `NAME=value` entries. Init adds `HOME` where it is missing.
    pub environment: Vec<String>,
    /// Absolute. It is created for a workload, but not for an exec.
    pub working_directory: String,
    /// `user[:group]`, by name or number; empty for root.
    pub user: String,
    /// More groups, by name or number.
    pub extra_groups: Vec<String>,
    /// One bit for each capability, by its number.
    pub capabilities: u64,
    /// Whether setuid bits and file capabilities are ignored.
    pub no_new_privileges: bool,
    /// Limits that differ from the defaults.
    pub resource_limits: Vec<ResourceLimit>,
    /// The value for `oom_score_adj`.
    pub oom_score_adjustment: i32,
    /// The first size of its terminal, if it has one.
    pub terminal: Option<TerminalSize>,
    /// Whether input frames will come.
    pub stdin: bool,
}

/// The container's first process and the world that it sees.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Workload {
    /// What to run.
    pub process: Process,
    /// The UTS host name.
    pub hostname: String,
    /// The UTS domain name.
    pub domain_name: String,
    /// Whether a small init runs as PID 1, with the process as its child.
    pub init: bool,
    /// Whether all of the guest's devices and kernel settings are within reach.
    pub privileged: bool,
    /// Whether the root is mounted read-only.
    pub read_only_root: bool,
    /// Memory file systems to mount.
    pub tmpfs: Vec<Tmpfs>,
    /// The size of `/dev/shm` in bytes.
    pub shared_memory_size: u64,
    /// Kernel settings by their dotted names.
    pub sysctls: BTreeMap<String, String>,
    /// Paths to hide.
    pub masked_paths: Vec<String>,
    /// Paths to make read-only.
    pub read_only_paths: Vec<String>,
    /// The limits of its control group.
    pub limits: Limits,
}

/// A process to run beside the workload.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExecRequest {
    /// Names it in a later resize.
    pub id: String,
    /// What to run.
    pub process: Process,
    /// How long it may run before it is killed.
    pub timeout: Option<Duration>,
}

/// One of the container's processes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ProcessName {
    /// The first one.
    Workload,
    /// The exec with this id.
    Exec(String),
}

/// How a process ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Exit {
    /// Its status, or 128 plus the signal that ended it.
    pub code: u8,
    /// Whether the kernel killed anything in the container for want of memory.
    pub out_of_memory: bool,
    /// Whether it was killed for passing its timeout.
    pub timed_out: bool,
}

/// The size of a terminal in characters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TerminalSize {
    /// Its height.
    pub rows: u16,
    /// Its width.
    pub columns: u16,
}

/// One `setrlimit` call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResourceLimit {
    /// The number of an `RLIMIT_` constant.
    pub resource: u32,
    /// `u64::MAX` is unlimited.
    pub soft: u64,
    /// `u64::MAX` is unlimited.
    pub hard: u64,
}

/// A memory file system.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tmpfs {
    /// Absolute.
    pub path: String,
    /// As for `mount -o`, applied over `noexec,nosuid,nodev`.
    pub options: Vec<String>,
}

/// What the workload and its execs may use together. `None` is no limit, or the kernel's default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Limits {
    /// In bytes.
    pub memory: Option<u64>,
    /// Bytes that are reclaimed last.
    pub memory_reservation: Option<u64>,
    /// Microseconds of CPU time in each period.
    pub cpu_quota: Option<u64>,
    /// In microseconds.
    pub cpu_period: Option<u64>,
    /// The guest's CPUs that it may run on, as a list such as `0-2,4`.
    pub cpu_set: Option<String>,
    /// Processes and threads.
    pub tasks: Option<u64>,
}
