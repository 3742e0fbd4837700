//! The volume routes, and what is shown of a container's mounts.

use hyper::StatusCode;
use serde_json::{Value, json};

use super::format;
use super::request::{Request, decode};
use super::response::{self, Answer};
use crate::error::{Error, Result};
use crate::filters::Filters;
use crate::mounts::{Mount, Source};
use crate::volumes::{DRIVER, Volume, VolumeRequest, Volumes};

fn describe(volumes: &Volumes, volume: &Volume) -> Value {
    json!({
        "Name": volume.name,
        "Driver": DRIVER,
        "Mountpoint": volumes.path(&volume.name).to_string_lossy(),
        "CreatedAt": format!("{:.0}", format::timestamp(volume.created)),
        "Labels": (!volume.labels.is_empty()).then_some(&volume.labels),
        "Options": (!volume.options.is_empty()).then_some(&volume.options),
        "Scope": "local",
    })
}

pub fn disk_usage(volumes: &Volumes) -> Result<Vec<Value>> {
    let usage = |volume: &std::sync::Arc<Volume>| {
        let mut described = describe(volumes, volume);
        described["UsageData"] =
            json!({"RefCount": volumes.user_count(volume), "Size": volumes.size(volume)});
        described
    };
    Ok(volumes
        .list(&Filters::default())?
        .iter()
        .map(usage)
        .collect())
}

pub fn mounts(volumes: &Volumes, mounts: &[Mount]) -> Value {
    let describe = |mount: &Mount| {
        let mut described = match &mount.source {
            Source::Volume { name, .. } => {
                json!({"Type": "volume", "Name": name, "Driver": DRIVER, "Source": volumes.path(name).to_string_lossy()})
            }
            Source::Bind { path, .. } | Source::Socket(path) => {
                json!({"Type": "bind", "Source": path.given})
            }
            Source::Engine(path) => json!({"Type": "bind", "Source": path}),
            Source::Tmpfs(_) => json!({"Type": "tmpfs", "Source": ""}),
        };
        described["Destination"] = json!(mount.target);
        described["Mode"] = json!(mount.mode);
        described["RW"] = json!(!mount.read_only);
        described["Propagation"] = json!(mount.propagation);
        described
    };
    mounts.iter().map(describe).collect()
}

pub async fn list(request: Request) -> Result<Answer> {
    let volumes = &request.engine.volumes;
    let found: Vec<_> = volumes
        .list(&request.filters()?)?
        .iter()
        .map(|volume| describe(volumes, volume))
        .collect();
    Ok(response::json(&json!({"Volumes": found, "Warnings": null})))
}

pub async fn create(mut request: Request) -> Result<Answer> {
    let body = request.json().await?;
    super::create::refuse_if(
        super::create::uses(&body, "ClusterVolumeSpec"),
        "ClusterVolumeSpec",
        "there is no swarm",
    )?;
    let (wanted, volumes): (VolumeRequest, _) = (decode(&body)?, &request.engine.volumes);
    let volume = volumes.create(
        &wanted,
        request.caller.admit_device(wanted.device()?)?,
        None,
    )?;
    Ok(response::json_with(
        StatusCode::CREATED,
        &describe(volumes, &volume),
    ))
}

pub async fn inspect(request: Request) -> Result<Answer> {
    let volumes = &request.engine.volumes;
    Ok(response::json(&describe(
        volumes,
        &*volumes.find(&request.name)?,
    )))
}

pub async fn remove(request: Request) -> Result<Answer> {
    match request.engine.volumes.remove(&request.name) {
        Err(Error::NotFound(_)) if request.flag("force") => {}
        removed => removed?,
    }
    Ok(response::empty(StatusCode::NO_CONTENT))
}

pub async fn prune(request: Request) -> Result<Answer> {
    let mut filters = request.filters()?;
    if request.version.is_some_and(|version| version < (1, 42)) {
        filters.0.insert("all".to_owned(), vec!["true".to_owned()]);
    }
    let (removed, reclaimed) = request.engine.volumes.prune(&filters)?;
    Ok(response::json(
        &json!({"VolumesDeleted": removed, "SpaceReclaimed": reclaimed}),
    ))
}
