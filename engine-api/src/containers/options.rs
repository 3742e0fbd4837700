//! The part of Docker's `HostConfig` that Bulkhead honours, without the limits, which are in `resources`. It has
//! Docker's names, since inspect gives it back as it came.

use std::collections::BTreeMap;

use bulkhead_vmm::task::RestartPolicy;
use serde::{Deserialize, Serialize};

use super::devices::DeviceMapping;
use super::log_config::LogConfig;
use crate::error::{Error, Result};
use crate::mounts::spec::MountSpec;
use crate::networks::{BRIDGE, PortBindings};

const DEFAULT_SHARED_MEMORY: u64 = 64 << 20;
/// Docker's defaults for `MaskedPaths` and `ReadonlyPaths`.
const MASKED_PATHS: &str = "/proc/asound /proc/acpi /proc/kcore /proc/keys /proc/latency_stats /proc/timer_list \
    /proc/timer_stats /proc/sched_debug /proc/scsi /sys/firmware /sys/devices/virtual/powercap";
const READ_ONLY_PATHS: &str = "/proc/bus /proc/fs /proc/irq /proc/sys /proc/sysrq-trigger";

/// A container's options. Docker's API reference describes each field.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Options {
    pub annotations: BTreeMap<String, String>,
    pub auto_remove: bool,
    pub binds: Vec<String>,
    pub cap_add: Vec<String>,
    pub cap_drop: Vec<String>,
    pub cgroup_parent: String,
    pub cgroupns_mode: String,
    pub console_size: [u16; 2],
    #[serde(rename = "ContainerIDFile")]
    pub container_id_file: String,
    pub device_cgroup_rules: Vec<String>,
    pub devices: Vec<DeviceMapping>,
    pub dns: Vec<String>,
    pub dns_options: Vec<String>,
    pub dns_search: Vec<String>,
    pub extra_hosts: Vec<String>,
    pub group_add: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub init: Option<bool>,
    pub ipc_mode: String,
    pub isolation: String,
    pub links: Vec<String>,
    pub log_config: LogConfig,
    pub masked_paths: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mounts: Vec<MountSpec>,
    pub network_mode: String,
    pub oom_score_adj: i32,
    pub pid_mode: String,
    pub port_bindings: PortBindings,
    pub privileged: bool,
    pub publish_all_ports: bool,
    pub readonly_paths: Option<Vec<String>>,
    pub readonly_rootfs: bool,
    pub restart_policy: Restart,
    pub runtime: String,
    pub security_opt: Vec<String>,
    pub shm_size: u64,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub storage_opt: BTreeMap<String, String>,
    pub sysctls: BTreeMap<String, String>,
    pub tmpfs: BTreeMap<String, String>,
    pub ulimits: Vec<Ulimit>,
    pub userns_mode: String,
    #[serde(rename = "UTSMode")]
    pub uts_mode: String,
    pub volume_driver: String,
    pub volumes_from: Vec<String>,
}

/// One `--ulimit`. A value of -1 is unlimited.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Ulimit {
    pub name: String,
    pub soft: i64,
    pub hard: i64,
}

/// A restart policy as the API has it. [`policy`](Self::policy) checks it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Restart {
    pub name: String,
    pub maximum_retry_count: i64,
}

fn default_to(text: &mut String, default: &str) {
    if text.is_empty() {
        default.clone_into(text);
    }
}

impl Options {
    /// Fills in what the request has left empty with the values that Docker's inspect would show.
    pub fn with_defaults(mut self) -> Self {
        default_to(&mut self.cgroupns_mode, "private");
        default_to(&mut self.ipc_mode, "private");
        default_to(&mut self.log_config.driver, "json-file");
        self.network_mode = match self.network_mode.as_str() {
            "" | "default" => BRIDGE.to_owned(),
            _ => self.network_mode,
        };
        default_to(&mut self.restart_policy.name, "no");
        default_to(&mut self.runtime, "bulkhead");
        if self.shm_size == 0 {
            self.shm_size = DEFAULT_SHARED_MEMORY;
        }
        if !self.privileged {
            let paths = |list: &str| list.split_whitespace().map(str::to_owned).collect();
            self.masked_paths.get_or_insert_with(|| paths(MASKED_PATHS));
            self.readonly_paths
                .get_or_insert_with(|| paths(READ_ONLY_PATHS));
        }
        self
    }

    /// Refuses the values that Bulkhead cannot honour, and those that Docker refuses. The rest are checked as the
    /// container's task is built.
    pub fn check(&self) -> Result<()> {
        let choices: [(&str, &str, &[&str]); 3] = [
            ("Isolation", &self.isolation, &["", "default"]),
            ("Runtime", &self.runtime, &["bulkhead"]),
            ("UsernsMode", &self.userns_mode, &["", "host"]),
        ];
        if let Some((field, value, allowed)) = choices
            .iter()
            .find(|(_, value, allowed)| !allowed.contains(value))
        {
            return Err(Error::Invalid(format!(
                "Bulkhead does not support {field} {value:?}, only {allowed:?}"
            )));
        }
        if self.auto_remove && self.restart_policy.policy()? != RestartPolicy::No {
            return Err(Error::invalid(
                "can't create 'AutoRemove' container with restart policy",
            ));
        }
        if self.annotations.contains_key("") {
            return Err(Error::invalid(
                "invalid Annotations: the empty string is not permitted as an annotation key",
            ));
        }
        if !(-1000..=1000).contains(&self.oom_score_adj) {
            return Err(Error::Invalid(format!(
                "Invalid value {}, range for oom score adj is [-1000, 1000]",
                self.oom_score_adj
            )));
        }
        if let Some(path) = self
            .tmpfs
            .keys()
            .find(|path| !path.starts_with('/') || path.trim_matches('/').is_empty())
        {
            return Err(Error::Invalid(format!(
                "invalid mount path: '{path}' mount path must be absolute, and not '/'"
            )));
        }
        Ok(())
    }

    /// Checks `SecurityOpt`, and returns whether it sets `no-new-privileges`. The guest has no seccomp filter, AppArmor or
    /// SELinux, so the only other options that can be honoured are those that turn them off.
    pub fn no_new_privileges(&self) -> Result<bool> {
        self.security_opt.iter().try_fold(false, |set, option| {
            match option.split_once(['=', ':']).unwrap_or((option, "true")) {
                ("no-new-privileges", value @ ("true" | "1" | "false" | "0")) => {
                    Ok(matches!(value, "true" | "1"))
                }
                ("seccomp" | "apparmor", "unconfined") | ("label", "disable") => Ok(set),
                (name, _) => Err(Error::Invalid(format!(
                    "Bulkhead does not support this value of SecurityOpt {name:?}"
                ))),
            }
        })
    }
}

impl Restart {
    pub fn policy(&self) -> Result<RestartPolicy> {
        let invalid = |cause: &str| Error::Invalid(format!("invalid restart policy: {cause}"));
        match (self.name.as_str(), self.maximum_retry_count) {
            ("" | "no", 0) => Ok(RestartPolicy::No),
            ("always", 0) => Ok(RestartPolicy::Always),
            ("unless-stopped", 0) => Ok(RestartPolicy::UnlessStopped),
            ("on-failure", count) => count
                .try_into()
                .map(RestartPolicy::OnFailure)
                .map_err(|_| invalid("maximum retry count is out of range")),
            ("" | "no" | "always" | "unless-stopped", _) => Err(invalid(
                "maximum retry count can only be used with 'on-failure'",
            )),
            (name, _) => Err(invalid(&format!(
                "unknown policy '{name}'; use one of 'no', 'always', 'on-failure', or 'unless-stopped'"
            ))),
        }
    }
}
