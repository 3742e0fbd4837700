//! The messages that start a container's processes, limit them, and report how they ended.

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
    /// The absolute path to start in. It is created for a workload, but not for an exec.
    pub working_directory: String,
    /// The `user[:group]` to run as, by name or number. It is empty for root.
    pub user: String,
    /// Supplementary groups beyond the user's own, by name or number.
    pub extra_groups: Vec<String>,
    /// The capabilities to keep, as a mask in which bit N stands for capability number N.
    pub capabilities: u64,
    /// Whether setuid bits and file capabilities are ignored.
    pub no_new_privileges: bool,
    /// Limits that differ from the defaults.
    pub resource_limits: Vec<ResourceLimit>,
    /// The value for `oom_score_adj`.
    pub oom_score_adjustment: i32,
    /// The initial size of the process's terminal, or `None` if it has pipes instead.
    pub terminal: Option<TerminalSize>,
    /// Whether the host will send data frames for standard input. If not, a pipe is closed at once.
    pub stdin: bool,
}

/// The container's main process, and the namespaces, mounts and limits that it runs in.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Workload {
    /// What to run.
    pub process: Process,
    /// The UTS host name.
    pub hostname: String,
    /// The UTS domain name.
    pub domain_name: String,
    /// Whether a small init runs as PID 1 with the process as its child, as for `docker run --init`.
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
    /// Paths to hide, under an empty directory or `/dev/null`.
    pub masked_paths: Vec<String>,
    /// Paths to make read-only.
    pub read_only_paths: Vec<String>,
    /// The limits of the container's control group.
    pub limits: Limits,
}

/// A process to run beside the workload.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExecRequest {
    /// The exec's id, by which a later `Resize` names it.
    pub id: String,
    /// What to run.
    pub process: Process,
    /// How long the process may run before init kills it.
    pub timeout: Option<Duration>,
}

/// One of the container's processes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ProcessName {
    /// The container's main process.
    Workload,
    /// The exec with this id.
    Exec(String),
}

/// How a process ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Exit {
    /// The process's exit status, or 128 plus the number of the signal that ended it.
    pub code: u8,
    /// Whether the kernel killed anything in the container for want of memory.
    pub out_of_memory: bool,
    /// Whether init killed the process for passing its timeout.
    pub timed_out: bool,
}

/// The size of a terminal in characters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TerminalSize {
    /// The terminal's height.
    pub rows: u16,
    /// The terminal's width.
    pub columns: u16,
}

/// The arguments of one `setrlimit` call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResourceLimit {
    /// The number of an `RLIMIT_` constant.
    pub resource: u32,
    /// The soft limit, where `u64::MAX` is unlimited.
    pub soft: u64,
    /// The hard limit, where `u64::MAX` is unlimited.
    pub hard: u64,
}

/// A tmpfs to mount in the container.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tmpfs {
    /// The absolute path of the mount point.
    pub path: String,
    /// Options as for `mount -o`, which are applied on top of `noexec,nosuid,nodev`.
    pub options: Vec<String>,
}

/// What the workload and its execs may use together. `None` is no limit, or the kernel's default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Limits {
    /// The most memory, in bytes (`memory.max`).
    pub memory: Option<u64>,
    /// The bytes of memory that the kernel reclaims last (`memory.low`).
    pub memory_reservation: Option<u64>,
    /// The microseconds of CPU time allowed in each period (`cpu.max`).
    pub cpu_quota: Option<u64>,
    /// The length of that period, in microseconds.
    pub cpu_period: Option<u64>,
    /// The guest's CPUs that may be used, as a list such as `0-2,4` (`cpuset.cpus`).
    pub cpu_set: Option<String>,
    /// The most processes and threads (`pids.max`).
    pub tasks: Option<u64>,
}
