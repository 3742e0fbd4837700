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
    /// What to tell the user if the kernel does not know the program's format.
    pub format_advice: Option<String>,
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
    /// The namespaces that are not the workload's alone.
    pub namespaces: Namespaces,
    /// The control group's relative path among those of the guest's containers. Without one, init chooses.
    pub cgroup_path: Option<String>,
    /// Devices to create, beside those that every container has.
    pub devices: Vec<Device>,
    /// The devices that may be used, beside those that every container may.
    pub device_rules: Vec<DeviceRule>,
    /// The files to write for the container's own certificate authority, if it has one.
    pub trust: Option<TrustRequest>,
}

/// The files by which a container's clients trust its own certificate authority. All certificates are in PEM.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TrustRequest {
    /// The authority's certificate, which every file has.
    pub authority: String,
    /// The files.
    pub bundles: Vec<TrustBundle>,
    /// What stands in for the system's authorities if the image has none.
    pub fallback: String,
}

/// One file of certificate authorities.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TrustBundle {
    /// Where it is written.
    pub path: String,
    /// The container's file that its clients would have read in place of it, and whose content it gets too.
    pub base: Option<String>,
    /// Whether it gets the system's authorities if there is no such file.
    pub needs_system: bool,
}

/// Which namespaces a workload shares. Another container is named by its id, and must be running in the same VM.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Namespaces {
    /// The container whose network namespace it joins.
    pub network: Option<String>,
    /// Its PID namespace.
    pub pid: PidMode,
    /// Its IPC namespace, and with that its `/dev/shm`.
    pub ipc: IpcMode,
    /// Whether it has the guest's UTS namespace.
    pub has_guest_uts: bool,
    /// Whether it sees the control groups of all the guest's containers.
    pub has_guest_cgroups: bool,
}

/// Which PID namespace a workload runs in.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum PidMode {
    /// A new one, as its PID 1.
    #[default]
    Private,
    /// Init's.
    Guest,
    /// That of the container with this id.
    Container(String),
}

/// Which IPC namespace and which `/dev/shm` a workload has.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum IpcMode {
    /// New ones.
    #[default]
    Private,
    /// A new namespace, and no `/dev/shm`.
    NoSharedMemory,
    /// New ones, which other containers may join.
    Shareable,
    /// Init's namespace, and a `/dev/shm` that is common to all who ask for this.
    Guest,
    /// Those of the container with this id.
    Container(String),
}

/// A device node in the container.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Device {
    /// The node's absolute path.
    pub path: String,
    /// The node's `st_mode`, which includes its type.
    pub mode: u32,
    /// The device's major number.
    pub major: u32,
    /// The device's minor number.
    pub minor: u32,
}

/// Allows the use of some devices, as a line of a device cgroup's `devices.allow` does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceRule {
    /// Whether it is about block or character devices. `None` is both.
    pub is_block: Option<bool>,
    /// The major number, or `None` for any.
    pub major: Option<u32>,
    /// The minor number, or `None` for any.
    pub minor: Option<u32>,
    /// A mask of [`Self::MKNOD`], [`Self::READ`] and [`Self::WRITE`].
    pub access: u8,
}

impl DeviceRule {
    /// Linux's `BPF_DEVCG_ACC_MKNOD`.
    pub const MKNOD: u8 = 1;
    /// Linux's `BPF_DEVCG_ACC_READ`.
    pub const READ: u8 = 2;
    /// Linux's `BPF_DEVCG_ACC_WRITE`.
    pub const WRITE: u8 = 4;
    /// Allows everything.
    pub const ALL: Self = Self {
        is_block: None,
        major: None,
        minor: None,
        access: Self::MKNOD | Self::READ | Self::WRITE,
    };
}

/// The programs that one emulator runs, as binfmt_misc recognizes them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Emulator {
    /// The name of its entry, such as `qemu-aarch64`.
    pub name: String,
    /// The bytes that such a program starts with.
    pub magic: Vec<u8>,
    /// The bits of `magic` that count.
    pub mask: Vec<u8>,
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
