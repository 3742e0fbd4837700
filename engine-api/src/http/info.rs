//! `GET /info` and `GET /version`, which describe the daemon and its host.

use std::collections::HashMap;
use std::time::SystemTime;

use bollard_stubs::models::{
    IndexInfo, LocalNodeState, PluginsInfo, RegistryServiceConfig, Runtime, SwarmInfo, SystemInfo,
    SystemInfoCgroupDriverEnum, SystemInfoCgroupVersionEnum, SystemVersion,
    SystemVersionComponents, SystemVersionPlatform,
};
use bulkhead_vmm::jail::has_landlock;
use bulkhead_vmm::task::Phase;

use tracing::level_filters::LevelFilter;

use super::format;
use super::models::{STORAGE_DRIVER, int64, strings};
use super::request::Request;
use super::response::{self, Answer};
use super::version::{API_VERSION, MIN_API_VERSION};
use crate::engine::Engine;
use crate::error::Result;
use crate::images::Registries;

/// The daemon's version. Clients compare it with Docker's releases, so it is the release whose API we speak, followed by
/// our own version.
const SERVER_VERSION: &str = concat!("28.3.0+bulkhead.", env!("CARGO_PKG_VERSION"));
const OS: &str = "linux";
const ARCHITECTURE: &str = "amd64";
/// The name that is shown where Docker shows `runc`.
const RUNTIME: &str = "bulkhead";

fn component(name: &str, version: &str, details: &[(&str, &str)]) -> SystemVersionComponents {
    let details = details
        .iter()
        .map(|&(key, value)| (key.to_owned(), value.to_owned()));
    SystemVersionComponents {
        name: name.to_owned(),
        version: version.to_owned(),
        details: Some(details.collect()),
    }
}

/// Handles `GET /version`. The details of the `Engine` component are repeated at the top level, as on Docker.
pub async fn version(request: Request) -> Result<Answer> {
    let kernel_version = rustix::system::uname()
        .release()
        .to_string_lossy()
        .into_owned();
    let engine = component(
        "Engine",
        SERVER_VERSION,
        &[
            ("ApiVersion", API_VERSION),
            ("MinAPIVersion", MIN_API_VERSION),
            ("Os", OS),
            ("Arch", ARCHITECTURE),
            ("KernelVersion", &kernel_version),
            ("GitCommit", ""),
            ("GoVersion", ""),
        ],
    );
    let bulkhead = component(
        "Bulkhead",
        env!("CARGO_PKG_VERSION"),
        &[("CPU engine", request.engine.host.engine_name())],
    );
    Ok(response::json(&SystemVersion {
        platform: Some(SystemVersionPlatform {
            name: "Bulkhead".to_owned(),
        }),
        components: Some(vec![engine, bulkhead]),
        version: Some(SERVER_VERSION.to_owned()),
        api_version: Some(API_VERSION.to_owned()),
        min_api_version: Some(MIN_API_VERSION.to_owned()),
        os: Some(OS.to_owned()),
        arch: Some(ARCHITECTURE.to_owned()),
        kernel_version: Some(kernel_version),
        git_commit: Some(String::new()),
        go_version: Some(String::new()),
        experimental: Some(true),
        build_time: None,
    }))
}

/// Returns the rows that `docker info` prints under the storage driver, which is where a daemon can show facts of its
/// own.
fn driver_status(engine: &Engine) -> Vec<Vec<String>> {
    let host = &engine.host;
    let landlock = if has_landlock() {
        "available"
    } else {
        "missing"
    };
    let mut rows = vec![
        strings(&["CPU engine", host.engine_name()]),
        strings(&["Chosen because", &host.engine_reason]),
        strings(&["Landlock", landlock]),
        strings(&["Warm pool", &engine.sandboxes.describe_pool()]),
        strings(&["Log level", &LevelFilter::current().to_string()]),
        strings(&["Settings digest", &host.settings.digest]),
    ];
    rows.extend(
        (host.settings.listen.iter()).map(|address| strings(&["listen", &address.to_string()])),
    );
    for (key, value) in host.settings.limits() {
        rows.push(vec![key, value]);
    }
    rows
}

fn registry_config(registries: &Registries) -> RegistryServiceConfig {
    let mirrors = strings(&registries.mirrors);
    let mut indexes = HashMap::new();
    for name in &registries.insecure {
        let index = IndexInfo {
            name: Some(name.clone()),
            mirrors: Some(Vec::new()),
            secure: Some(false),
            official: Some(false),
        };
        indexes.insert(name.clone(), index);
    }
    let docker_hub = IndexInfo {
        name: Some("docker.io".to_owned()),
        mirrors: Some(mirrors.clone()),
        secure: Some(true),
        official: Some(true),
    };
    indexes.insert("docker.io".to_owned(), docker_hub);
    RegistryServiceConfig {
        insecure_registry_cidrs: Some(strings(&registries.insecure_subnets)),
        index_configs: Some(indexes),
        mirrors: Some(mirrors),
    }
}

/// Returns the part of `/info` that is the same for every daemon: its drivers and features.
fn constant_info() -> SystemInfo {
    SystemInfo {
        server_version: Some(SERVER_VERSION.to_owned()),
        operating_system: Some("Bulkhead".to_owned()),
        os_type: Some(OS.to_owned()),
        driver: Some(STORAGE_DRIVER.to_owned()),
        logging_driver: Some("json-file".to_owned()),
        cgroup_driver: Some(SystemInfoCgroupDriverEnum::CGROUPFS),
        cgroup_version: Some(SystemInfoCgroupVersionEnum::_2),
        plugins: Some(PluginsInfo {
            volume: Some(strings(&["local"])),
            network: Some(strings(&["bridge", "null"])),
            log: Some(strings(&["json-file", "local"])),
            authorization: None,
        }),
        runtimes: Some([(RUNTIME.to_owned(), Runtime::default())].into()),
        default_runtime: Some(RUNTIME.to_owned()),
        index_server_address: Some("https://index.docker.io/v1/".to_owned()),
        swarm: Some(SwarmInfo {
            local_node_state: Some(LocalNodeState::INACTIVE),
            ..Default::default()
        }),
        // Docker's other entries are for seccomp, AppArmor, SELinux and user namespaces, none of which a guest uses.
        security_options: Some(strings(&["name=cgroupns"])),
        labels: Some(Vec::new()),
        memory_limit: Some(true),
        swap_limit: Some(true),
        cpu_cfs_period: Some(true),
        cpu_cfs_quota: Some(true),
        cpu_set: Some(true),
        pids_limit: Some(true),
        ipv4_forwarding: Some(true),
        live_restore_enabled: Some(true),
        experimental_build: Some(true),
        debug: Some(false),
        ..Default::default()
    }
}

/// Handles `GET /info`.
pub async fn info(Request { engine, .. }: Request) -> Result<Answer> {
    let uname = rustix::system::uname();
    let phases: Vec<_> = engine
        .containers
        .all()
        .iter()
        .map(|container| container.view().status.phase)
        .collect();
    let count =
        |wanted: &[Phase]| int64(phases.iter().filter(|phase| wanted.contains(phase)).count());
    let warnings = engine
        .warnings()
        .into_iter()
        .chain(engine.store.damaged.messages())
        .map(|warning| format!("WARNING: {warning}"))
        .collect();
    Ok(response::json(&SystemInfo {
        id: Some(engine.id.to_string()),
        name: Some(uname.nodename().to_string_lossy().into_owned()),
        kernel_version: Some(uname.release().to_string_lossy().into_owned()),
        architecture: Some(uname.machine().to_string_lossy().into_owned()),
        containers: Some(int64(phases.len())),
        containers_running: Some(count(&[Phase::Running, Phase::Restarting])),
        containers_paused: Some(count(&[Phase::Paused])),
        containers_stopped: Some(count(&[Phase::Created, Phase::Exited])),
        images: Some(int64(engine.images.count())),
        driver_status: Some(driver_status(&engine)),
        docker_root_dir: Some(engine.store.root().display().to_string()),
        ncpu: Some(engine.host.cpus.into()),
        mem_total: Some(int64(engine.host.memory)),
        system_time: Some(format::time(Some(SystemTime::now()))),
        n_events_listener: Some(int64(engine.events.subscriber_count())),
        registry_config: Some(registry_config(&engine.images.registries)),
        warnings: Some(warnings),
        ..constant_info()
    }))
}
