//! Creating a container and updating its limits, with the fields of `HostConfig` that Bulkhead cannot honour.

use bollard_stubs::models::{ContainerCreateResponse, ContainerUpdateResponse};
use hyper::StatusCode;
use serde_json::Value;

use super::request::{Request, decode};
use super::response::{self, Answer};
use super::unsupported::{is_used, refuse_field, unsupported};
use super::version::ApiVersion;
use crate::containers::{CreateRequest, Options, Purpose};
use crate::error::{Error, Result};
use crate::go_json::member;
use crate::images::RunConfig;

/// The fields that are refused because they would share something of the host's kernel.
const SHARED_KERNEL_FIELDS: [&str; 2] = ["Cgroup", "DeviceRequests"];

/// The fields that an update is refused for, since they are set when a process starts.
const FIXED_FIELDS: [&str; 4] = ["Ulimits", "CgroupParent", "Devices", "DeviceCgroupRules"];

/// The fields that are refused because the guest's kernel has no such settings.
const REALTIME_FIELDS: [&str; 2] = ["CpuRealtimePeriod", "CpuRealtimeRuntime"];

/// The fields that only get a warning. Docker too discards them on a host that cannot apply them.
const DISCARDED_FIELDS: [&str; 16] = [
    "CpuShares",
    "CpusetMems",
    "BlkioWeight",
    "BlkioWeightDevice",
    "BlkioDeviceReadBps",
    "BlkioDeviceWriteBps",
    "BlkioDeviceReadIOps",
    "BlkioDeviceWriteIOps",
    "KernelMemory",
    "KernelMemoryTCP",
    "MemorySwappiness",
    "OomKillDisable",
    "CpuCount",
    "CpuPercent",
    "IOMaximumIOps",
    "IOMaximumBandwidth",
];

/// Fails if `host_config` uses a field that is refused, and returns a warning for each that is discarded.
fn check_supported(host_config: &Value) -> Result<Vec<String>> {
    for field in SHARED_KERNEL_FIELDS {
        refuse_field(
            host_config,
            field,
            "a VM has a kernel of its own, and none of the host's hardware",
        )?;
    }
    for field in REALTIME_FIELDS {
        refuse_field(host_config, field, "the guest has no such setting")?;
    }
    Ok(DISCARDED_FIELDS
        .iter()
        .filter(|field| is_used(host_config, field))
        .map(|field| format!("Bulkhead does not support {field}, so it has no effect"))
        .collect())
}

/// Handles `POST /containers/create`. The body is the container's configuration, with `HostConfig` inside it.
pub async fn create(mut request: Request) -> Result<Answer> {
    let body = request.json().await?;
    let host_config = member(&body, "HostConfig").unwrap_or(&Value::Null);
    let config: RunConfig = decode(&body)?;
    if config.image.is_empty() {
        return Err(Error::invalid(
            "config cannot be empty in order to create a container: it needs an Image",
        ));
    }
    let mut warnings = check_supported(host_config)?;

    let options: Options = decode(host_config)?;
    if request.is_at_least(ApiVersion::new(1, 48))
        && !options.volume_driver.is_empty()
        && options.mounts.iter().any(|mount| mount.kind == "volume")
    {
        warnings.push(
            "VolumeDriver has no effect on the volumes in Mounts: give each its own DriverConfig"
                .to_owned(),
        );
    }
    let attachments = super::endpoints::attachments(&request.engine.networks, &body, &options)?;
    let name = request.parsed("name")?;
    let platform = request.parsed("platform")?;
    let creation = CreateRequest {
        caller: request.caller.clone(),
        purpose: Purpose::Ordinary,
        name,
        platform,
        config,
        options,
        attachments,
        resources: decode(host_config)?,
    };
    let (container, more_warnings) = request.engine.containers.create(creation)?;
    container.fill_volumes().await;
    warnings.extend(more_warnings);
    Ok(response::json_with(
        StatusCode::CREATED,
        &ContainerCreateResponse {
            id: container.id.to_string(),
            warnings,
        },
    ))
}

/// Handles `POST /containers/{name}/update`. The body has the fields of `HostConfig` at its top level.
pub async fn update(mut request: Request) -> Result<Answer> {
    let body = request.json().await?;
    let warnings = check_supported(&body)?;
    if let Some(field) = FIXED_FIELDS.iter().find(|field| is_used(&body, field)) {
        return Err(unsupported(
            &format!("{field} in an update"),
            "they are set when a process starts",
        ));
    }
    let container = request.container()?;
    let resources = decode(&body)?;
    let restart_policy = decode(member(&body, "RestartPolicy").unwrap_or(&Value::Null))?;
    container.update(resources, restart_policy).await?;
    Ok(response::json(&ContainerUpdateResponse {
        warnings: Some(warnings),
    }))
}
