//! `GET /containers/{name}/json`, which is `docker inspect`. Clients dereference its objects without checking, so each
//! is there even when it has nothing to say.

use std::collections::BTreeSet;

use bollard_stubs::models::{
    self, ContainerInspectResponse, ContainerState, ContainerStateStatusEnum, HealthStatusEnum,
    HealthcheckResult, MountPoint, MountPointTypeEnum,
};
use bulkhead_vmm::egress::Rule;
use bulkhead_vmm::task::{Health, HealthStatus, Phase, ProbeResult};
use serde::Serialize;

use super::format;
use super::models::{STORAGE_DRIVER, graph_driver, non_empty};
use super::network_settings::{NetworkSettings, network_settings};
use super::request::Request;
use super::response::{self, Answer};
use crate::containers::{Container, Options, Resources, View};
use crate::digest::Id;
use crate::engine::Engine;
use crate::error::Result;
use crate::images::RunConfig;
use crate::mounts::{Mount, Source};
use crate::policy::Policy;
use crate::settings::{Cpus, Profile, SecretHosts, TimeSpan};
use crate::volumes::{DRIVER, Volumes};

/// The whole answer. The fields beside the model can be `null`, or have types of ours.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct ContainerDetails<'a> {
    #[serde(flatten)]
    model: ContainerInspectResponse,
    #[serde(flatten)]
    sizes: Option<Sizes>,
    state: State,
    path: Option<&'a String>,
    args: Option<&'a [String]>,
    #[serde(rename = "ExecIDs")]
    exec_ids: Option<Vec<Id>>,
    config: &'a RunConfig,
    host_config: HostConfig<'a>,
    network_settings: NetworkSettings,
    policy: PolicyDetails<'a>,
}

/// Docker's state of a container, with a field of ours.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct State {
    #[serde(flatten)]
    model: ContainerState,
    suspended: bool,
}

/// The bytes that a container has written, and those together with its image's. They are there only on request.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Sizes {
    size_rw: u64,
    size_root_fs: u64,
}

/// The options that the container was created with, and zero values for those that create refuses or discards.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct HostConfig<'a> {
    #[serde(flatten)]
    unsupported: models::HostConfig,
    /// This is unsupported too, and always `null`.
    memory_swappiness: (),
    #[serde(flatten)]
    options: Options,
    #[serde(flatten)]
    resources: &'a Resources,
}

/// The limits on a container, which is an object that Docker lacks. What is not limited is `null`, and sizes are bytes.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct PolicyDetails<'a> {
    profile: Profile,
    ttl: Option<TimeSpan>,
    expires_at: Option<String>,
    idle_timeout: Option<TimeSpan>,
    suspend_after: Option<TimeSpan>,
    egress: Option<&'a [Rule]>,
    secret_env: &'a BTreeSet<String>,
    secret_hosts: &'a SecretHosts,
    restart_unhealthy: bool,
    max_cpus: Option<Cpus>,
    max_memory: Option<u64>,
    disk: Option<u64>,
}

/// Measures a container's files.
pub async fn sizes(engine: &Engine, container: &Container) -> Sizes {
    let written = container.written_size().await;
    Sizes {
        size_rw: written,
        size_root_fs: written.saturating_add(engine.images.size_of(&container.view().layers)),
    }
}

fn health(health: &Health) -> models::Health {
    let result = |probe: &ProbeResult| HealthcheckResult {
        start: Some(format::time(Some(probe.start))),
        end: Some(format::time(Some(probe.end))),
        exit_code: Some(probe.exit_code.map_or(-1, i64::from)),
        output: Some(probe.output.clone()),
    };
    models::Health {
        status: Some(match health.verdict {
            HealthStatus::Starting => HealthStatusEnum::STARTING,
            HealthStatus::Healthy => HealthStatusEnum::HEALTHY,
            HealthStatus::Unhealthy => HealthStatusEnum::UNHEALTHY,
        }),
        failing_streak: Some(health.failing_streak.into()),
        log: Some(health.probes.iter().map(result).collect()),
    }
}

fn state(view: &View) -> ContainerState {
    let status = &view.status;
    ContainerState {
        status: Some(match status.phase {
            Phase::Created => ContainerStateStatusEnum::CREATED,
            Phase::Running => ContainerStateStatusEnum::RUNNING,
            Phase::Paused => ContainerStateStatusEnum::PAUSED,
            Phase::Restarting => ContainerStateStatusEnum::RESTARTING,
            Phase::Exited => ContainerStateStatusEnum::EXITED,
        }),
        running: Some(status.is_active()),
        paused: Some(status.phase == Phase::Paused),
        restarting: Some(status.phase == Phase::Restarting),
        oom_killed: Some(status.out_of_memory),
        dead: Some(false),
        pid: Some(view.runner.as_ref().map_or(0, |runner| runner.pid().into())),
        exit_code: Some(status.exit_code.into()),
        error: Some(status.error.clone()),
        started_at: Some(format::time(status.started_at)),
        finished_at: Some(format::time(status.finished_at)),
        health: status.health.as_ref().map(health),
    }
}

/// Returns the fields that create refuses or discards, as Docker shows them when they are not set.
fn unsupported_host_config() -> models::HostConfig {
    models::HostConfig {
        device_requests: Some(Vec::new()),
        blkio_weight: Some(0),
        blkio_weight_device: Some(Vec::new()),
        blkio_device_read_bps: Some(Vec::new()),
        blkio_device_write_bps: Some(Vec::new()),
        blkio_device_read_iops: Some(Vec::new()),
        blkio_device_write_iops: Some(Vec::new()),
        cgroup: Some(String::new()),
        cpuset_mems: Some(String::new()),
        cpu_realtime_period: Some(0),
        cpu_realtime_runtime: Some(0),
        cpu_count: Some(0),
        cpu_percent: Some(0),
        io_maximum_iops: Some(0),
        io_maximum_bandwidth: Some(0),
        oom_kill_disable: Some(false),
        ..Default::default()
    }
}

/// Returns the container's options, with its links on the default bridge in Docker's form, such as `/db:/web/database`.
fn options(engine: &Engine, view: &View) -> Options {
    let linked = engine.containers.linked_by(view);
    let mut options = view.options.clone();
    if !linked.is_empty() {
        options.links = linked
            .iter()
            .map(|(target, name)| format!("{}:{name}", target.name))
            .collect();
        options.links.sort();
    }
    options
}

fn policy(policy: &Policy) -> PolicyDetails<'_> {
    PolicyDetails {
        profile: policy.profile,
        ttl: policy.ttl,
        expires_at: policy.expires.map(|time| format::time(Some(time))),
        idle_timeout: policy.idle_timeout,
        suspend_after: policy.suspend_after,
        egress: policy.egress.rules.as_deref(),
        secret_env: &policy.secret_env,
        secret_hosts: &policy.secret_hosts,
        restart_unhealthy: policy.restart_unhealthy,
        max_cpus: policy.max.cpus,
        max_memory: policy.max.memory.map(|size| size.0),
        disk: policy.disk.map(|size| size.0),
    }
}

fn mount_point(volumes: &Volumes, mount: &Mount) -> MountPoint {
    let (kind, source) = match &mount.source {
        Source::Volume { name, .. } => (
            MountPointTypeEnum::VOLUME,
            volumes.path(name).display().to_string(),
        ),
        Source::Bind { path, .. } | Source::Socket(path) => {
            (MountPointTypeEnum::BIND, path.given.display().to_string())
        }
        Source::ApiSocket(path) => (MountPointTypeEnum::BIND, path.clone()),
        Source::Tmpfs(_) => (MountPointTypeEnum::TMPFS, String::new()),
    };
    MountPoint {
        typ: Some(kind),
        name: mount.volume().map(ToString::to_string),
        driver: mount.volume().map(|_| DRIVER.to_owned()),
        source: Some(source),
        destination: Some(mount.target.clone()),
        mode: Some(mount.mode.clone()),
        rw: Some(!mount.read_only),
        propagation: Some(mount.propagation.clone()),
    }
}

/// Renders a container's `Mounts`, which are the same in the list of containers.
pub fn mount_points(volumes: &Volumes, view: &View) -> Vec<MountPoint> {
    view.mounts
        .iter()
        .map(|mount| mount_point(volumes, mount))
        .collect()
}

/// Handles `GET /containers/{name}/json`.
pub async fn inspect(request: Request) -> Result<Answer> {
    let engine = &request.engine;
    let container = request.container()?;
    let sizes = if request.flag("size") {
        Some(sizes(engine, &container).await)
    } else {
        None
    };
    let view = container.view();
    let command = view.command();
    Ok(response::json(&ContainerDetails {
        model: ContainerInspectResponse {
            id: Some(view.id.to_string()),
            name: Some(view.name.to_string()),
            created: Some(format::time(Some(view.created))),
            image: Some(view.image.to_string()),
            restart_count: Some(view.status.restart_count.into()),
            driver: Some(STORAGE_DRIVER.to_owned()),
            graph_driver: Some(graph_driver()),
            platform: Some("linux".to_owned()),
            mounts: Some(mount_points(&engine.volumes, &view)),
            resolv_conf_path: Some(String::new()),
            hostname_path: Some(String::new()),
            hosts_path: Some(String::new()),
            log_path: Some(String::new()),
            mount_label: Some(String::new()),
            process_label: Some(String::new()),
            app_armor_profile: Some(String::new()),
            ..Default::default()
        },
        sizes,
        state: State {
            model: state(&view),
            suspended: view.status.is_suspended,
        },
        path: command.first(),
        args: command.get(1..),
        exec_ids: non_empty(engine.containers.execs.unfinished_in(&view.id)),
        config: &view.config,
        host_config: HostConfig {
            unsupported: unsupported_host_config(),
            memory_swappiness: (),
            options: options(engine, &view),
            resources: &view.resources,
        },
        network_settings: network_settings(&engine.networks, &view),
        policy: policy(&view.policy),
    }))
}
