//! `/build`: the front end of Docker's classic builder.

mod transcript;

use std::collections::BTreeMap;

use futures_util::FutureExt;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use self::transcript::Transcript;
use super::create::refuse_if;
use super::endpoints::attachments;
use super::pull::credentials_by_registry;
use super::request::{Request, decode};
use super::response::{self, Answer, JSON};
use crate::build::{self, Build, BuildContext, BuildRequest, CacheUse, Cleanup, Plan, Sandbox};
use crate::error::{Error, Result};
use crate::filters::Labels;
use crate::images::Reference;

/// The query's numbers, with their names in `HostConfig`.
const LIMITS: [(&str, &str); 5] = [
    ("memory", "Memory"),
    ("memswap", "MemorySwap"),
    ("cpuperiod", "CpuPeriod"),
    ("cpuquota", "CpuQuota"),
    ("shmsize", "ShmSize"),
];
const SETTINGS: [(&str, &str); 3] = [
    ("networkmode", "NetworkMode"),
    ("cpusetcpus", "CpusetCpus"),
    ("isolation", "Isolation"),
];
/// A create request discards these too.
const DISCARDED: [&str; 2] = ["cpushares", "cpusetmems"];

fn encoded<T: DeserializeOwned + Default>(request: &Request, key: &str) -> Result<T> {
    let value = serde_json::from_str::<Option<T>>(request.text(key).unwrap_or("null"));
    value
        .map(Option::unwrap_or_default)
        .map_err(|error| Error::Invalid(format!("error reading {key}: {error}")))
}

/// With the warnings.
fn sandbox(request: &Request) -> Result<(Sandbox, Vec<String>)> {
    let mut host_config = json!({
        "Ulimits": encoded::<Value>(request, "ulimits")?,
        "ExtraHosts": request.texts("extrahosts"),
        "SecurityOpt": request.texts("securityopt"),
        "LogConfig": {"Type": "none"},
    });
    for (key, field) in LIMITS {
        host_config[field] = json!(request.number::<i64>(key)?);
    }
    for (key, field) in SETTINGS {
        host_config[field] = json!(request.text(key));
    }
    refuse_if(
        request.text("cgroupparent").is_some(),
        "cgroupparent",
        "each step has a kernel of its own",
    )?;
    let discarded = DISCARDED.iter().filter(|key| request.flag(key));
    let warnings = discarded
        .map(|key| format!("Bulkhead does not support {key}, so it was discarded"))
        .collect();
    let options = decode(&host_config)?;
    let attachments = attachments(&request.engine.networks, &Value::Null, &options)?;
    Ok((
        Sandbox {
            caller: request.caller.clone(),
            options,
            resources: decode(&host_config)?,
            attachments,
        },
        warnings,
    ))
}

fn build_request(request: &Request, sandbox: Sandbox) -> Result<BuildRequest> {
    let no_buildkit = "it has the classic builder only; set DOCKER_BUILDKIT=0";
    refuse_if(
        request
            .text("version")
            .is_some_and(|version| version != "1"),
        "BuildKit",
        no_buildkit,
    )?;
    refuse_if(
        !encoded::<Vec<Value>>(request, "outputs")?.is_empty(),
        "outputs",
        no_buildkit,
    )?;
    refuse_if(
        request.flag("squash"),
        "squash",
        "copy the files into a last stage FROM scratch instead",
    )?;
    let tag = |name: &String| {
        name.parse::<Reference>()
            .and_then(|tag| tag.require_tag().map(|()| tag))
    };
    let arguments: BTreeMap<String, Option<String>> = encoded(request, "buildargs")?;
    Ok(BuildRequest {
        tags: request.texts("t").iter().map(tag).collect::<Result<_>>()?,
        arguments: arguments
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?)))
            .collect(),
        platform: request.parsed("platform")?,
        pull: request.flag("pull"),
        keyring: credentials_by_registry(request),
        cache: match encoded::<Vec<String>>(request, "cachefrom")? {
            _ if request.flag("nocache") => CacheUse::Off,
            names if names.is_empty() => CacheUse::On,
            names => CacheUse::Only(names),
        },
        sandbox,
        cleanup: match (
            request.flag("forcerm"),
            request.text("rm").is_none() || request.flag("rm"),
        ) {
            (true, _) => Cleanup::Always,
            (false, true) => Cleanup::OnSuccess,
            (false, false) => Cleanup::Never,
        },
    })
}

pub async fn build(request: Request) -> Result<Answer> {
    let (sandbox, warnings) = sandbox(&request)?;
    let (wanted, labels) = (
        build_request(&request, sandbox)?,
        encoded::<Labels>(&request, "labels")?,
    );
    let [remote, dockerfile, target] =
        ["remote", "dockerfile", "target"].map(|key| request.text(key).map(str::to_owned));
    let (is_quiet, Request { engine, body, .. }) = (request.flag("q"), request);
    let mut context = match remote {
        Some(url) => BuildContext::download(&engine, &wanted.sandbox.caller, &url).await?,
        None => BuildContext::receive(&engine, body).await?,
    };
    let mut plan = Plan::new(
        &context.take_dockerfile(dockerfile.as_deref())?,
        target.as_deref(),
        &labels,
    )?;
    plan.warnings.extend(warnings);
    let (sender, mut reports) = mpsc::channel(8);
    let building = Build::new(engine, wanted, context, sender)?
        .run(plan)
        .boxed();
    Ok(response::streamed(JSON, async move |sink| {
        let mut transcript = Transcript::new(sink, is_quiet);
        let relay = async {
            while let Some(report) = reports.recv().await {
                transcript.tell(report).await;
            }
        };
        if let (Err(failure), ()) = tokio::join!(building, relay) {
            transcript.fail(failure).await;
        }
        Ok(())
    }))
}

pub async fn prune(request: Request) -> Result<Answer> {
    for key in ["max-used-space", "min-free-space"] {
        refuse_if(
            request.number::<u64>(key)?.is_some_and(|bytes| bytes > 0),
            key,
            "use keep-storage",
        )?;
    }
    let keep = request
        .number("keep-storage")?
        .max(request.number("reserved-space")?)
        .unwrap_or(0);
    let (keys, bytes) = build::prune(
        &request.engine,
        request.flag("all"),
        &request.filters()?,
        keep,
    )?;
    Ok(response::json(
        &json!({"CachesDeleted": (!keys.is_empty()).then_some(keys), "SpaceReclaimed": bytes}),
    ))
}
