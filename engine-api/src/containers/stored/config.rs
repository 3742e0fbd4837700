//! The stored form of what a create request said: Docker's `Config` and `HostConfig`. The structs that these mirror
//! describe the fields.

use std::collections::BTreeMap;

use super::mirror::{Convert, mirror};
use crate::containers::devices::DeviceMapping;
use crate::containers::log_config::LogConfig;
use crate::containers::options::{Options, Restart, Ulimit};
use crate::containers::resources::Resources;
use crate::images::{EmptyObject, Healthcheck, RunConfig};
use crate::mounts::spec::{BindOptions, DriverConfig, MountSpec, TmpfsOptions, VolumeOptions};
use crate::networks::PortBinding;

mirror! {
    struct StoredRunConfig for RunConfig {
        hostname: String,
        domainname: String,
        user: String,
        attach_stdin: bool,
        attach_stdout: bool,
        attach_stderr: bool,
        exposed_ports: BTreeMap<String, StoredEmptyObject>,
        tty: bool,
        open_stdin: bool,
        stdin_once: bool,
        env: Vec<String>,
        cmd: Option<Vec<String>>,
        healthcheck: Option<StoredHealthcheck>,
        image: String,
        volumes: Option<BTreeMap<String, StoredEmptyObject>>,
        working_dir: String,
        entrypoint: Option<Vec<String>>,
        network_disabled: bool,
        on_build: Option<Vec<String>>,
        labels: BTreeMap<String, String>,
        stop_signal: String,
        stop_timeout: Option<i64>,
        shell: Vec<String>,
    }

    struct StoredHealthcheck for Healthcheck {
        test: Vec<String>,
        interval: i64,
        timeout: i64,
        start_period: i64,
        start_interval: i64,
        retries: i64,
    }

    struct StoredEmptyObject for EmptyObject {}

    struct StoredOptions for Options {
        annotations: BTreeMap<String, String>,
        auto_remove: bool,
        binds: Vec<String>,
        cap_add: Vec<String>,
        cap_drop: Vec<String>,
        cgroup_parent: String,
        cgroupns_mode: String,
        console_size: [u16; 2],
        #[serde(rename = "ContainerIDFile")]
        container_id_file: String,
        device_cgroup_rules: Vec<String>,
        devices: Vec<StoredDeviceMapping>,
        dns: Vec<String>,
        dns_options: Vec<String>,
        dns_search: Vec<String>,
        extra_hosts: Vec<String>,
        group_add: Vec<String>,
        init: Option<bool>,
        ipc_mode: String,
        isolation: String,
        links: Vec<String>,
        log_config: StoredLogConfig,
        masked_paths: Option<Vec<String>>,
        mounts: Vec<StoredMountSpec>,
        network_mode: String,
        oom_score_adj: i32,
        pid_mode: String,
        port_bindings: BTreeMap<String, Option<Vec<StoredPortBinding>>>,
        privileged: bool,
        publish_all_ports: bool,
        readonly_paths: Option<Vec<String>>,
        readonly_rootfs: bool,
        restart_policy: StoredRestart,
        runtime: String,
        security_opt: Vec<String>,
        shm_size: u64,
        storage_opt: BTreeMap<String, String>,
        sysctls: BTreeMap<String, String>,
        tmpfs: BTreeMap<String, String>,
        ulimits: Vec<StoredUlimit>,
        userns_mode: String,
        uts_mode: String,
        volume_driver: String,
        volumes_from: Vec<String>,
    }

    struct StoredDeviceMapping for DeviceMapping {
        path_on_host: String,
        path_in_container: String,
        cgroup_permissions: String,
    }

    struct StoredUlimit for Ulimit {
        name: String,
        soft: i64,
        hard: i64,
    }

    struct StoredRestart for Restart {
        name: String,
        maximum_retry_count: i64,
    }

    struct StoredLogConfig for LogConfig {
        #[serde(rename = "Type")]
        driver: String,
        #[serde(rename = "Config")]
        settings: BTreeMap<String, String>,
    }

    struct StoredPortBinding for PortBinding {
        host_ip: String,
        host_port: String,
    }

    struct StoredResources for Resources {
        memory: i64,
        memory_reservation: i64,
        memory_swap: i64,
        nano_cpus: i64,
        cpu_period: i64,
        cpu_quota: i64,
        cpu_shares: i64,
        cpuset_cpus: String,
        pids_limit: Option<i64>,
    }

    struct StoredMountSpec for MountSpec {
        #[serde(rename = "Type")]
        kind: String,
        source: String,
        target: String,
        read_only: bool,
        consistency: String,
        bind_options: Option<StoredBindOptions>,
        volume_options: Option<StoredVolumeOptions>,
        tmpfs_options: Option<StoredTmpfsOptions>,
    }

    struct StoredBindOptions for BindOptions {
        propagation: String,
        non_recursive: bool,
        create_mountpoint: bool,
        read_only_non_recursive: bool,
    }

    struct StoredVolumeOptions for VolumeOptions {
        no_copy: bool,
        labels: BTreeMap<String, String>,
        subpath: String,
        driver_config: StoredDriverConfig,
    }

    struct StoredDriverConfig for DriverConfig {
        name: String,
        options: BTreeMap<String, String>,
    }

    struct StoredTmpfsOptions for TmpfsOptions {
        size_bytes: u64,
        mode: u32,
        options: Vec<Vec<String>>,
    }
}
