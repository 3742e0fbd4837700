//! What inspect and the list say of a container. Clients dereference the objects blindly, so all are always there.

use bulkhead_vmm::task::{Health, Phase, Probe};
use serde_json::{Map, Value, json};

use super::request::Request;
use super::response::{self, Answer};
use super::{endpoints, format, volumes};
use crate::containers::{Container, View};
use crate::engine::Engine;
use crate::error::Result;
use crate::policy::Policy;

pub const STORAGE_DRIVER: &str = "bulkhead";

/// The members of all these objects.
fn merged<const N: usize>(objects: [Value; N]) -> Value {
    let members = |object| {
        if let Value::Object(members) = object {
            members
        } else {
            Map::new()
        }
    };
    Value::Object(objects.into_iter().flat_map(members).collect())
}

async fn sizes(engine: &Engine, container: &Container, wanted: bool) -> Value {
    if !wanted {
        return Value::Null;
    }
    let written = container.written_size().await;
    json!({"SizeRw": written, "SizeRootFs": written.saturating_add(engine.images.size_of(&container.view().layers))})
}

fn health(view: &View, health: &Health) -> Value {
    let probe = |probe: &Probe| {
        json!({
            "Start": format::time(Some(probe.start)),
            "End": format::time(Some(probe.end)),
            "ExitCode": probe.exit_code.map_or(-1, i32::from),
            "Output": probe.output,
        })
    };
    let log: Vec<_> = health.probes.iter().map(probe).collect();
    json!({"Health": {"Status": view.health_name(), "FailingStreak": health.failing_streak, "Log": log}})
}

fn state(view: &View) -> Value {
    let status = &view.status;
    let state = json!({
        "Status": view.state_name(),
        "Running": status.is_active(),
        "Paused": status.phase == Phase::Paused,
        "Restarting": status.phase == Phase::Restarting,
        "OOMKilled": status.out_of_memory,
        "Dead": false,
        "Pid": view.runner.as_ref().map_or(0, |runner| runner.pid()),
        "ExitCode": status.exit_code,
        "Error": status.error,
        "StartedAt": format::time(status.started_at),
        "FinishedAt": format::time(status.finished_at),
    });
    merged([
        state,
        status
            .health
            .as_ref()
            .map_or(Value::Null, |found| health(view, found)),
    ])
}

/// The fields that create refuses or discards, as Docker shows them when they are not set.
fn unset_host_config() -> Value {
    let kinds = [
        ("Devices DeviceCgroupRules DeviceRequests", json!([])),
        (
            "BlkioWeightDevice BlkioDeviceReadBps BlkioDeviceWriteBps BlkioDeviceReadIOps BlkioDeviceWriteIOps",
            json!([]),
        ),
        ("Cgroup CgroupParent PidMode UTSMode CpusetMems", json!("")),
        (
            "BlkioWeight CpuRealtimePeriod CpuRealtimeRuntime CpuCount CpuPercent",
            json!(0),
        ),
        ("IOMaximumIOps IOMaximumBandwidth", json!(0)),
        ("OomKillDisable", json!(false)),
        ("MemorySwappiness", Value::Null),
    ];
    kinds
        .iter()
        .flat_map(|(fields, unset)| fields.split(' ').map(|field| (field, unset.clone())))
        .collect()
}

fn policy(policy: &Policy) -> Value {
    json!({
        "Profile": policy.profile,
        "Ttl": policy.ttl,
        "ExpiresAt": policy.expires.map(|time| format::time(Some(time))),
        "IdleTimeout": policy.idle_timeout,
        "Egress": policy.egress.rules,
        "SecretEnv": policy.secret_env,
        "RestartUnhealthy": policy.restart_unhealthy,
        "MaxCpus": policy.ceiling.cpus,
        "MaxMemory": policy.ceiling.memory.map(|size| size.0),
        "Disk": policy.disk.map(|size| size.0),
    })
}

pub async fn inspect(request: Request) -> Result<Answer> {
    let container = request.container()?;
    let sizes = sizes(&request.engine, &container, request.flag("size")).await;
    let view = container.view();
    let (command, execs) = (view.command(), request.engine.containers.execs_of(&view.id));
    let details = json!({
        "Id": view.id,
        "Name": view.name.to_string(),
        "Created": format::time(Some(view.created)),
        "Path": command.first(),
        "Args": command.get(1..),
        "State": state(&view),
        "Image": view.image,
        "RestartCount": view.status.restart_count,
        "Driver": STORAGE_DRIVER,
        "GraphDriver": {"Name": STORAGE_DRIVER, "Data": {}},
        "Platform": "linux",
        "ExecIDs": (!execs.is_empty()).then_some(execs),
        "Config": view.config,
        "Policy": policy(&view.policy),
        "HostConfig": merged([unset_host_config(), json!(view.options), json!(view.resources)]),
        "Mounts": volumes::mounts(&request.engine.volumes, &view.mounts),
        "NetworkSettings": endpoints::network_settings(&request.engine.networks, &view),
        "ResolvConfPath": "", "HostnamePath": "", "HostsPath": "", "LogPath": "",
        "MountLabel": "", "ProcessLabel": "", "AppArmorProfile": "",
    });
    Ok(response::json(&merged([details, sizes])))
}

fn status_line(view: &View) -> String {
    let status = &view.status;
    let (up, down, code) = (
        format::age(status.started_at),
        format::age(status.finished_at),
        status.exit_code,
    );
    match (status.phase, view.health_name()) {
        (Phase::Created, _) => "Created".to_owned(),
        (Phase::Running, "none") => format!("Up {up}"),
        (Phase::Running, "starting") => format!("Up {up} (health: starting)"),
        (Phase::Running, health) => format!("Up {up} ({health})"),
        (Phase::Paused, _) => format!("Up {up} (Paused)"),
        (Phase::Restarting, _) => format!("Restarting ({code}) {down} ago"),
        (Phase::Exited, _) => format!("Exited ({code}) {down} ago"),
    }
}

pub async fn summary(
    engine: &Engine,
    container: &Container,
    view: &View,
    with_sizes: bool,
) -> Value {
    let quoted = |(index, word): (usize, String)| {
        if index > 0 && word.contains(' ') {
            format!("'{word}'")
        } else {
            word
        }
    };
    let command: Vec<_> = view.command().into_iter().enumerate().map(quoted).collect();
    // The name may since have been given to another image.
    let name_holds = engine
        .images
        .id_of(&view.config.image)
        .is_ok_and(|id| id == view.image);
    let summary = json!({
        "Id": view.id,
        "Names": [view.name.to_string()],
        "Image": if name_holds { view.config.image.clone() } else { view.image.to_string() },
        "ImageID": view.image,
        "Command": command.join(" "),
        "Created": format::since_epoch(view.created).as_secs(),
        "Ports": endpoints::listed_ports(view),
        "Labels": view.config.labels,
        "State": view.state_name(),
        "Status": status_line(view),
        "HostConfig": {"NetworkMode": view.options.network_mode},
        "NetworkSettings": {"Networks": endpoints::by_network(&engine.networks, view)},
        "Mounts": volumes::mounts(&engine.volumes, &view.mounts),
    });
    merged([summary, sizes(engine, container, with_sizes).await])
}

pub async fn list(request: Request) -> Result<Answer> {
    let limit = request
        .number::<i64>("limit")?
        .and_then(|limit| limit.try_into().ok())
        .filter(|limit| *limit > 0);
    let mut summaries = Vec::new();
    for (container, view) in
        request
            .engine
            .containers
            .list(&request.filters()?, request.flag("all"), limit)?
    {
        summaries.push(summary(&request.engine, &container, &view, request.flag("size")).await);
    }
    Ok(response::json(&summaries.into()))
}
