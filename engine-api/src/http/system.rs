//! The routes on the engine as a whole.

use std::time::SystemTime;

use bulkhead_vmm::jail::has_landlock;
use bulkhead_vmm::task::Phase;
use hyper::StatusCode;
use serde_json::{Value, json};

use super::request::Request;
use super::response::{self, Answer};
use super::routes::{API_VERSION, MIN_API_VERSION};
use super::{format, images, inspect};
use crate::error::Result;
use crate::filters::Filters;

/// Clients compare this with Docker's releases, so it is the one whose API we speak, with our own version after it.
const VERSION: &str = concat!("26.1.0+bulkhead.", env!("CARGO_PKG_VERSION"));

pub async fn ping(_: Request) -> Result<Answer> {
    let headers = [
        ("content-type", "text/plain; charset=utf-8"),
        ("cache-control", "no-store"),
        ("builder-version", "1"),
        ("swarm", "inactive"),
    ];
    Ok(headers.iter().fold(
        response::whole(StatusCode::OK, "OK"),
        |answer, (name, value)| answer.with_header(name, value),
    ))
}

pub async fn version(request: Request) -> Result<Answer> {
    let details = json!({
        "ApiVersion": API_VERSION,
        "MinAPIVersion": MIN_API_VERSION,
        "Os": "linux",
        "Arch": "amd64",
        "KernelVersion": rustix::system::uname().release().to_string_lossy(),
        "GitCommit": "",
        "GoVersion": "",
    });
    let mut version = details.clone();
    version["Experimental"] = json!(true);
    version["Version"] = json!(VERSION);
    version["Platform"] = json!({"Name": "Bulkhead"});
    let own = json!({"CPU engine": request.engine.host.engine_name()});
    version["Components"] = json!([
        {"Name": "Engine", "Version": VERSION, "Details": details},
        {"Name": "Bulkhead", "Version": env!("CARGO_PKG_VERSION"), "Details": own},
    ]);
    Ok(response::json(&version))
}

pub async fn info(Request { engine, .. }: Request) -> Result<Answer> {
    let (host, registries, system) = (
        &engine.host,
        &engine.images.registries,
        rustix::system::uname(),
    );
    let phases: Vec<_> = engine
        .containers
        .all()
        .iter()
        .map(|container| container.view().status.phase)
        .collect();
    let count = |wanted: &[Phase]| phases.iter().filter(|phase| wanted.contains(phase)).count();
    let mirrors: Vec<_> = registries.mirrors.iter().map(ToString::to_string).collect();
    let index = |name: &str, mirrors: &[String], is_hub: bool| {
        (
            name.to_owned(),
            json!({"Name": name, "Mirrors": mirrors, "Secure": is_hub, "Official": is_hub}),
        )
    };
    let indexes: Value = registries
        .insecure
        .iter()
        .map(|name| index(name, &[], false))
        .chain([index("docker.io", &mirrors, true)])
        .collect();
    let warnings: Vec<_> = host
        .warnings()
        .iter()
        .map(|warning| format!("WARNING: {warning}"))
        .collect();
    let landlock = if has_landlock() {
        "available"
    } else {
        "missing"
    };
    let mut info = json!({
        "ID": engine.id,
        "Name": system.nodename().to_string_lossy(),
        "ServerVersion": VERSION,
        "Containers": phases.len(),
        "ContainersRunning": count(&[Phase::Running, Phase::Restarting]),
        "ContainersPaused": count(&[Phase::Paused]),
        "ContainersStopped": count(&[Phase::Created, Phase::Exited]),
        "Images": engine.images.count(),
        "Driver": inspect::STORAGE_DRIVER,
        "DriverStatus": [["CPU engine", host.engine_name()], ["Chosen because", host.reason], ["Landlock", landlock],
            ["Warm pool", engine.containers.supply.describe_pool()]],
        "DockerRootDir": engine.store.root().to_string_lossy(),
        "LoggingDriver": "json-file",
        "CgroupDriver": "cgroupfs",
        "CgroupVersion": "2",
        "Plugins": {"Volume": ["local"], "Network": ["bridge", "null"], "Log": ["json-file", "local"]},
        "Runtimes": {"bulkhead": {}},
        "DefaultRuntime": "bulkhead",
        "OperatingSystem": "Bulkhead",
        "OSType": "linux",
        "KernelVersion": system.release().to_string_lossy(),
        "Architecture": system.machine().to_string_lossy(),
        "NCPU": host.cpus,
        "MemTotal": host.memory,
        "SystemTime": format::time(Some(SystemTime::now())),
        "NEventsListener": engine.events.followers(),
        "IndexServerAddress": "https://index.docker.io/v1/",
        "RegistryConfig": {"InsecureRegistryCIDRs": ["127.0.0.0/8"], "IndexConfigs": indexes, "Mirrors": mirrors},
        "Swarm": {"LocalNodeState": "inactive"},
        "SecurityOptions": [],
        "Labels": [],
        "Warnings": warnings,
    });
    for feature in [
        "MemoryLimit",
        "SwapLimit",
        "CpuCfsPeriod",
        "CpuCfsQuota",
        "CPUSet",
        "PidsLimit",
        "IPv4Forwarding",
        "LiveRestoreEnabled",
        "ExperimentalBuild",
    ] {
        info[feature] = json!(true);
    }
    if let Some(rows) = info["DriverStatus"].as_array_mut() {
        rows.extend(host.settings.limits().iter().map(|row| json!(row)));
    }
    info["Debug"] = json!(false);
    Ok(response::json(&info))
}

pub async fn disk_usage(Request { engine, .. }: Request) -> Result<Answer> {
    let (uses, users) = (engine.images.layer_uses(), engine.containers.image_users());
    let mut images = Vec::new();
    for description in engine.images.list(&Filters::default(), false)? {
        let shared = description
            .image
            .config
            .rootfs
            .diff_ids
            .iter()
            .filter(|layer| uses.get(layer) > Some(&1));
        let mut summary = images::summary(&description);
        summary["SharedSize"] = json!(engine.images.size_of(shared));
        summary["Containers"] = json!(
            users
                .iter()
                .filter(|user| user.image == description.image.id)
                .count()
        );
        images.push(summary);
    }
    let mut containers = Vec::new();
    for (container, view) in engine.containers.list(&Filters::default(), true, None)? {
        containers.push(inspect::summary(&engine, &container, &view, true).await);
    }
    Ok(response::json(&json!({
        "LayersSize": engine.images.size_of(uses.keys()),
        "Images": images,
        "Containers": containers,
        "Volumes": super::volumes::disk_usage(&engine.volumes)?,
        "BuildCache": [],
    })))
}
