//! Create and update, with the options that we cannot honour. Clients send every option, so only a value counts.

use hyper::StatusCode;
use serde_json::{Value, json};

use super::request::{Request, decode};
use super::response::{self, Answer};
use crate::containers::CreateRequest;
use crate::error::{Error, Result};
use crate::go_json::member;
use crate::images::RunConfig;

const OWN_KERNEL: &str = "each container has a kernel of its own";

/// Fields of `HostConfig`, and why they are refused.
const REFUSED: [(&str, &str); 2] = [
    (
        "PidMode UTSMode Cgroup CgroupParent Devices DeviceCgroupRules DeviceRequests",
        OWN_KERNEL,
    ),
    (
        "CpuRealtimePeriod CpuRealtimeRuntime",
        "the guest has no such setting",
    ),
];

/// Fields that Docker too discards, with at most a warning, on a host that cannot apply them.
const DISCARDED: &str = "CpuShares CpusetMems BlkioWeight BlkioWeightDevice BlkioDeviceReadBps BlkioDeviceWriteBps \
    BlkioDeviceReadIOps BlkioDeviceWriteIOps KernelMemory KernelMemoryTCP MemorySwappiness OomKillDisable \
    CpuCount CpuPercent IOMaximumIOps IOMaximumBandwidth";

pub fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(set) => *set,
        // -1 is how the CLI leaves swappiness alone.
        Value::Number(number) => !matches!(number.as_i64(), Some(0 | -1)),
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(members) => !members.is_empty(),
    }
}

pub fn uses(object: &Value, field: &str) -> bool {
    member(object, field).is_some_and(is_set)
}

pub fn refuse_if(used: bool, field: &str, reason: &str) -> Result<()> {
    if used {
        Err(Error::Invalid(format!(
            "Bulkhead does not support {field}: {reason}"
        )))
    } else {
        Ok(())
    }
}

/// Returns the warnings.
fn screen(host_config: &Value) -> Result<Vec<String>> {
    for (fields, reason) in REFUSED {
        fields
            .split(' ')
            .try_for_each(|field| refuse_if(uses(host_config, field), field, reason))?;
    }
    let discarded = DISCARDED
        .split_whitespace()
        .filter(|field| uses(host_config, field));
    Ok(discarded
        .map(|field| format!("Bulkhead does not support {field}, so it has no effect"))
        .collect())
}

pub async fn create(mut request: Request) -> Result<Answer> {
    let body = request.json().await?;
    let host_config = member(&body, "HostConfig").unwrap_or(&Value::Null);
    let config: RunConfig = decode(&body)?;
    if config.image.is_empty() {
        return Err(Error::invalid(
            "config cannot be empty in order to create a container: it needs an Image",
        ));
    }
    let mut warnings = screen(host_config)?;

    let options = decode(host_config)?;
    let attachments = super::endpoints::attachments(&request.engine.networks, &body, &options)?;
    let (name, platform) = (request.parsed("name")?, request.parsed("platform")?);
    let creation = CreateRequest {
        caller: request.caller.clone(),
        is_build_step: false,
        name,
        platform,
        config,
        options,
        attachments,
        resources: decode(host_config)?,
    };
    let (container, more) = request.engine.containers.create(creation)?;
    request.engine.containers.fill_volumes(&container).await;
    warnings.extend(more);
    Ok(response::json_with(
        StatusCode::CREATED,
        &json!({"Id": container.id, "Warnings": warnings}),
    ))
}

pub async fn update(mut request: Request) -> Result<Answer> {
    let body = request.json().await?;
    let warnings = screen(&body)?;
    refuse_if(
        uses(&body, "Ulimits"),
        "Ulimits in an update",
        "they are set when a process starts",
    )?;
    request
        .container()?
        .update(
            decode(&body)?,
            decode(member(&body, "RestartPolicy").unwrap_or(&Value::Null))?,
        )
        .await?;
    Ok(response::json(&json!({"Warnings": warnings})))
}
