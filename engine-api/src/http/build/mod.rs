//! `docker build` with the classic builder, whose options come in the query and whose context is the body, and
//! `docker builder prune`.

mod transcript;

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::FutureExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use self::transcript::Transcript;
use super::credentials::credentials_by_registry;
use super::endpoints::attachments;
use super::models::non_empty;
use super::request::{Request, decode};
use super::response::{self, Answer, JSON};
use super::unsupported::unsupported;
use crate::build::{
    self, Build, BuildContext, BuildRequest, CacheUse, Cleanup, ContextSource, Inputs, Plan,
    PruneRequest, Reporter, RunOptions,
};
use crate::containers::{Caller, Options, Ulimit};
use crate::engine::Engine;
use crate::error::{Context, Error, Result};
use crate::filters::Labels;
use crate::networks::HOST;
use crate::reference::Reference;

/// The query's parameters that only get a warning, as their fields do in a request to create a container.
const DISCARDED_PARAMS: [&str; 2] = ["cpushares", "cpusetmems"];

/// A build's options for the containers of `RUN` steps. They are put in the form of a create request's `HostConfig`, so
/// that they are decoded by the same rules.
#[derive(Default, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct StepHostConfig {
    pub ulimits: Vec<Ulimit>,
    pub extra_hosts: Vec<String>,
    pub security_opt: Vec<String>,
    pub memory: Option<i64>,
    pub memory_swap: Option<i64>,
    pub cpu_period: Option<i64>,
    pub cpu_quota: Option<i64>,
    pub shm_size: Option<i64>,
    pub network_mode: Option<String>,
    pub cpuset_cpus: Option<String>,
    pub isolation: Option<String>,
}

impl StepHostConfig {
    pub fn into_run_options(self, engine: &Engine, caller: Caller) -> Result<RunOptions> {
        let host_config = serde_json::to_value(self).context("encode the build's options")?;
        let mut options: Options = decode(&host_config)?;
        // The output goes to the client only. It may hold a secret.
        "none".clone_into(&mut options.log_config.driver);
        Ok(RunOptions {
            caller,
            attachments: attachments(&engine.networks, &Value::Null, &options)?,
            allows_host_network: options.network_mode == HOST,
            options,
            resources: decode(&host_config)?,
        })
    }
}

/// The answer of `POST /build/prune`.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct PruneResponse {
    /// This is `null` if nothing was removed.
    caches_deleted: Option<Vec<String>>,
    space_reclaimed: u64,
}

/// Parses a query parameter that holds JSON. One that is missing or null gives the default.
fn json_param<T: DeserializeOwned + Default>(request: &Request, key: &str) -> Result<T> {
    serde_json::from_str::<Option<T>>(request.param(key).unwrap_or("null"))
        .map(Option::unwrap_or_default)
        .map_err(|error| Error::Invalid(format!("error reading {key}: {error}")))
}

/// Parses the options for the containers of `RUN` steps.
fn run_options(request: &Request) -> Result<RunOptions> {
    let host_config = StepHostConfig {
        ulimits: decode::<Option<_>>(&json_param(request, "ulimits")?)?.unwrap_or_default(),
        extra_hosts: request.params("extrahosts"),
        security_opt: request.params("securityopt"),
        memory: request.number("memory")?,
        memory_swap: request.number("memswap")?,
        cpu_period: request.number("cpuperiod")?,
        cpu_quota: request.number("cpuquota")?,
        shm_size: request.number("shmsize")?,
        network_mode: request.param("networkmode").map(str::to_owned),
        cpuset_cpus: request.param("cpusetcpus").map(str::to_owned),
        isolation: request.param("isolation").map(str::to_owned),
    };
    if request.param("cgroupparent").is_some() {
        return Err(unsupported(
            "cgroupparent",
            "each step has a kernel of its own",
        ));
    }
    host_config.into_run_options(&request.engine, request.caller.clone())
}

/// Returns a warning for each parameter that is used but discarded.
fn warnings(request: &Request) -> Vec<String> {
    DISCARDED_PARAMS
        .iter()
        .filter(|key| request.flag(key))
        .map(|key| format!("Bulkhead does not support {key}, so it was discarded"))
        .collect()
}

fn check_supported(request: &Request) -> Result<()> {
    let no_buildkit =
        "this route is the classic builder; use docker buildx, or set DOCKER_BUILDKIT=0";
    if request
        .param("version")
        .is_some_and(|version| version != "1")
    {
        return Err(unsupported("BuildKit through POST /build", no_buildkit));
    }
    if !json_param::<Vec<Value>>(request, "outputs")?.is_empty() {
        return Err(unsupported("outputs", no_buildkit));
    }
    if request.flag("squash") {
        return Err(unsupported(
            "squash",
            "copy the files into a last stage FROM scratch instead",
        ));
    }
    Ok(())
}

fn build_request(request: &Request) -> Result<BuildRequest> {
    let run_options = run_options(request)?;
    check_supported(request)?;
    // An argument is null if the user named it without a value, and the client's environment has none.
    let arguments: BTreeMap<String, Option<String>> = json_param(request, "buildargs")?;
    let mut tags = Vec::new();
    for name in request.params("t") {
        let tag: Reference = name.parse()?;
        tag.require_tag()?;
        tags.push(tag);
    }
    Ok(BuildRequest {
        tags,
        arguments: arguments
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?)))
            .collect(),
        platform: request.parsed("platform")?,
        pull: request.flag("pull"),
        keyring: credentials_by_registry(request),
        cache: match json_param::<Vec<String>>(request, "cachefrom")? {
            _ if request.flag("nocache") => CacheUse::Off,
            names if names.is_empty() => CacheUse::On,
            names => CacheUse::Only(names),
        },
        run_options,
        cleanup: if request.flag("forcerm") {
            Cleanup::Always
        } else if request.flag_unless_off("rm") {
            Cleanup::OnSuccess
        } else {
            Cleanup::Never
        },
    })
}

/// Handles `POST /build`. A mistake in the options, the context or the Dockerfile's syntax gets a status code, and a
/// step's failure is the last line of the stream.
pub async fn build(request: Request) -> Result<Answer> {
    let wanted = build_request(&request)?;
    let labels: Labels = json_param(&request, "labels")?;
    let warnings = warnings(&request);
    let remote = request.param("remote").map(str::to_owned);
    let dockerfile = request.param("dockerfile").map(str::to_owned);
    let target = request.param("target").map(str::to_owned);
    let is_quiet = request.flag("q");
    let Request { engine, body, .. } = request;
    let services = engine.build_services();

    let mut context = match remote {
        Some(url) => BuildContext::from_url(&services, &wanted.run_options.caller, &url).await?,
        None => BuildContext::from_tar(&services.store, body).await?,
    };
    let mut plan = Plan::new(
        &context.take_dockerfile(dockerfile.as_deref())?,
        target.as_deref(),
        &labels,
    )
    .map_err(|failure| failure.error)?;
    plan.check_classic()?;
    plan.warnings.extend(warnings);
    let inputs = Inputs {
        context: ContextSource::Received(Arc::new(context)),
        buildkit: None,
    };
    let (reporter, mut reports) = Reporter::channel();
    let building = Build::new(services, wanted, inputs, reporter)
        .run_classic(plan)
        .boxed();
    Ok(response::streamed(JSON, async move |sink| {
        let mut transcript = Transcript::new(sink, is_quiet);
        let relay = async {
            while let Some((_, report)) = reports.recv().await {
                transcript.report(report).await;
            }
        };
        if let (Err(failure), ()) = tokio::join!(building, relay) {
            transcript.fail(failure).await;
        }
        Ok(())
    }))
}

/// Handles `POST /build/prune`.
pub async fn prune(request: Request) -> Result<Answer> {
    if request.number::<u64>("min-free-space")? > Some(0) {
        return Err(unsupported("min-free-space", "use max-used-space"));
    }
    // `reserved-space` is the newer name of `keep-storage`.
    let mut keep = 0;
    for key in ["keep-storage", "reserved-space", "max-used-space"] {
        keep = keep.max(request.number(key)?.unwrap_or(0));
    }
    let prune = PruneRequest {
        all: request.flag("all"),
        filters: &request.filters()?,
        keep_storage: keep,
    };
    let pruned = build::prune_cache(&request.engine.build_services(), &prune)?;
    let ids = pruned.entries.iter().map(|entry| entry.id.to_string());
    Ok(response::json(&PruneResponse {
        caches_deleted: non_empty(ids.collect()),
        space_reclaimed: pruned.bytes(),
    }))
}
