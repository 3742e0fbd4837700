//! The routes of `docker volume`.

use std::collections::HashMap;

use bollard_stubs::models::{VolumePruneResponse, VolumeScopeEnum};
use hyper::StatusCode;
use serde::Serialize;

use super::format;
use super::models::{int64, non_empty_map, strings};
use super::request::{Request, decode};
use super::response::{self, Answer};
use super::unsupported::refuse_field;
use super::version::ApiVersion;
use crate::error::{Error, Result};
use crate::filters::Filters;
use crate::volumes::{DRIVER, Volume, VolumeRequest, Volumes};

/// From this version of the API on, a prune removes only anonymous volumes unless it has the filter `all`.
const PRUNE_SPARES_NAMED_SINCE: ApiVersion = ApiVersion::new(1, 42);

/// One volume. bollard-stubs' model has no room for the `null` of a volume without labels or options.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct VolumeDetails {
    name: String,
    driver: &'static str,
    mountpoint: String,
    created_at: String,
    labels: Option<HashMap<String, String>>,
    options: Option<HashMap<String, String>>,
    scope: VolumeScopeEnum,
    /// Only `docker system df` has this, because measuring a volume walks all its files.
    #[serde(skip_serializing_if = "Option::is_none")]
    usage_data: Option<UsageData>,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct UsageData {
    /// How many containers use the volume.
    ref_count: usize,
    size: u64,
}

/// The answer of `GET /volumes`.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct VolumeList {
    volumes: Vec<VolumeDetails>,
    /// This is always `null`.
    warnings: (),
}

fn render(volumes: &Volumes, volume: &Volume) -> VolumeDetails {
    VolumeDetails {
        name: volume.name.to_string(),
        driver: DRIVER,
        mountpoint: volumes.path(&volume.name).display().to_string(),
        created_at: format!("{:.0}", format::timestamp(volume.created)),
        labels: non_empty_map(&volume.labels),
        options: non_empty_map(&volume.options),
        scope: VolumeScopeEnum::LOCAL,
        usage_data: None,
    }
}

/// Renders every volume with its size, for `docker system df`.
pub fn disk_usage(volumes: &Volumes) -> Result<Vec<VolumeDetails>> {
    let all = volumes.list(&Filters::default())?;
    let measured = all.iter().map(|volume| VolumeDetails {
        usage_data: Some(UsageData {
            ref_count: volumes.user_count(volume),
            size: volumes.size(volume),
        }),
        ..render(volumes, volume)
    });
    Ok(measured.collect())
}

/// Handles `GET /volumes`.
pub async fn list(request: Request) -> Result<Answer> {
    let volumes = &request.engine.volumes;
    let found = volumes.list(&request.filters()?)?;
    Ok(response::json(&VolumeList {
        volumes: found.iter().map(|volume| render(volumes, volume)).collect(),
        warnings: (),
    }))
}

/// Handles `POST /volumes/create`.
pub async fn create(mut request: Request) -> Result<Answer> {
    let body = request.json().await?;
    refuse_field(&body, "ClusterVolumeSpec", "there is no swarm")?;
    let wanted: VolumeRequest = decode(&body)?;
    let device = request.caller.admit_device(wanted.device()?)?;
    let volumes = &request.engine.volumes;
    let volume = volumes.create(&wanted, device, None)?;
    Ok(response::json_with(
        StatusCode::CREATED,
        &render(volumes, &volume),
    ))
}

/// Handles `GET /volumes/{name}`.
pub async fn inspect(request: Request) -> Result<Answer> {
    let volumes = &request.engine.volumes;
    let volume = volumes.find(&request.name)?;
    Ok(response::json(&render(volumes, &volume)))
}

/// Handles `DELETE /volumes/{name}`. All that `force` does is to excuse a volume that does not exist.
pub async fn remove(request: Request) -> Result<Answer> {
    match request.engine.volumes.remove(&request.name) {
        Err(Error::NotFound(_)) if request.flag("force") => {}
        removed => removed?,
    }
    Ok(response::empty(StatusCode::NO_CONTENT))
}

/// Handles `POST /volumes/prune`.
pub async fn prune(request: Request) -> Result<Answer> {
    let mut filters = request.filters()?;
    if request
        .version
        .is_some_and(|version| version < PRUNE_SPARES_NAMED_SINCE)
    {
        filters.0.insert("all".to_owned(), vec!["true".to_owned()]);
    }
    let (removed, reclaimed) = request.engine.volumes.prune(&filters)?;
    Ok(response::json(&VolumePruneResponse {
        volumes_deleted: Some(strings(&removed)),
        space_reclaimed: Some(int64(reclaimed)),
    }))
}
