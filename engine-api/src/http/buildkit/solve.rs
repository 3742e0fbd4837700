//! The calls that make up a build. `jobs.rs` describes how they fit together.

use std::collections::HashMap;
use std::sync::Arc;

use bollard_buildkit_proto::moby::buildkit::v1::apicaps::ApiCap;
use bollard_buildkit_proto::moby::buildkit::v1::frontend::{
    self, EvaluateRequest, EvaluateResponse, PingRequest, PongResponse, ReturnRequest,
    ReturnResponse,
};
use bollard_buildkit_proto::moby::buildkit::v1::{SolveRequest, SolveResponse, StatusRequest};
use bollard_buildkit_proto::pb;
use futures_util::{Stream, stream};
use prost::Message;
use tonic::Status;

use super::export::Outputs;
use super::failure::{self, status_of, status_with_source};
use super::jobs::{EndOnDrop, Job, Solved};
use super::options::{OptionMap, Options, check_frontend};
use super::rpc::Server;
use super::sessions;
use super::status::Statuses;
use crate::build::{Build, BuildError, BuildResult, PinnedImage, Plan};
use crate::digest::{Digest, Id};
use crate::error::{Error, Result};
use crate::http::unsupported::unsupported;

/// What a client may use of the service `LLBBridge`.
const FRONTEND_CAPABILITIES: [&str; 4] = [
    "return",
    "proto.refarray",
    "reference.output",
    "gateway.evaluate",
];
/// What it may ask of the daemon otherwise: several outputs, and a prune down to a size.
const LLB_CAPABILITIES: [&str; 2] = ["exporter.multiple", "gc.freespacefilter"];
/// The start of the identifier by which a [`token`] names a build's result.
const TOKEN_SCHEME: &str = "bulkhead://";

/// Makes the LLB that stands for a build's result. Bake passes it to the targets that have that build as a context.
fn token(id: &Id) -> pb::Definition {
    let source = pb::Op {
        op: Some(pb::op::Op::Source(pb::SourceOp {
            identifier: format!("{TOKEN_SCHEME}{id}"),
            ..pb::SourceOp::default()
        })),
        ..pb::Op::default()
    };
    let source = source.encode_to_vec();
    let digest = Digest::of(&source).to_string();
    // The last operation of a definition only points to the result.
    let last = pb::Op {
        inputs: vec![pb::Input {
            digest: digest.clone(),
            index: 0,
        }],
        ..pb::Op::default()
    };
    pb::Definition {
        def: vec![source, last.encode_to_vec()],
        metadata: [(digest, pb::OpMetadata::default())].into(),
        source: None,
    }
}

/// Returns the id in a [`token`], or `None` for any other LLB.
fn id_in_token(definition: &pb::Definition) -> Option<String> {
    let [source, _last] = &definition.def[..] else {
        return None;
    };
    match pb::Op::decode(&source[..]).ok()?.op? {
        pb::op::Op::Source(source) => {
            Some(source.identifier.strip_prefix(TOKEN_SCHEME)?.to_owned())
        }
        _ => None,
    }
}

fn no_llb() -> Error {
    unsupported(
        "LLB definitions, which a Dockerfile or a bake file from a URL needs",
        "download the file first",
    )
}

/// Refuses what a `Control.Solve` asks for beside its outputs, if we cannot do it.
fn check_request(request: &SolveRequest) -> Result<()> {
    let has_policy = request
        .source_policy
        .as_ref()
        .is_some_and(|policy| !policy.rules.is_empty());
    if has_policy || !request.source_policy_session.is_empty() {
        return Err(unsupported(
            "source policies",
            "use the setting allowed-images",
        ));
    }
    if request.proxy_network {
        return Err(unsupported("the network proxy", "use an egress list"));
    }
    if request
        .definition
        .as_ref()
        .is_some_and(|llb| !llb.def.is_empty())
    {
        return Err(no_llb());
    }
    // Every image has what an inline cache needs, in its history.
    let mut exports = request.cache.iter().flat_map(|cache| &cache.exports);
    match exports.find(|export| export.r#type != "inline") {
        Some(export) => Err(unsupported(
            &format!("--cache-to type={}", export.r#type),
            "use type=inline",
        )),
        None => Ok(()),
    }
}

fn enabled(ids: &[&str]) -> Vec<ApiCap> {
    let capability = |id: &&str| ApiCap {
        id: (*id).to_owned(),
        enabled: true,
        ..ApiCap::default()
    };
    ids.iter().map(capability).collect()
}

impl Server {
    /// Serves `Control.Solve`.
    pub(super) async fn solve(&self, request: SolveRequest) -> Result<SolveResponse, Status> {
        let job = self.jobs.get(&request.r#ref).map_err(status_of)?;
        let registered = job.request.set(request);
        registered.map_err(|_| Status::already_exists("a build with this id exists"))?;
        let _end = EndOnDrop(&job);
        let request = job.request.wait().await;
        check_request(request).map_err(status_of)?;
        let outputs = Outputs::parse(request).map_err(status_of)?;
        let solved = if request.frontend.is_empty() {
            if let Some(error) = &job.returned.wait().await.error {
                return Err(failure::from_message(error.clone()));
            }
            job.solved()
        } else {
            let call = frontend::SolveRequest {
                frontend: request.frontend.clone(),
                frontend_opt: request.frontend_attrs.clone(),
                cache_imports: request
                    .cache
                    .iter()
                    .flat_map(|cache| &cache.imports)
                    .map(|import| frontend::CacheOptionsEntry {
                        r#type: import.r#type.clone(),
                        attrs: import.attrs.clone(),
                    })
                    .collect(),
                ..frontend::SolveRequest::default()
            };
            Some(self.build_dockerfile(&job, call).await?)
        };
        // A client begins with a build of nothing, to learn the daemon's capabilities.
        let Some(solved) = solved else {
            return Ok(SolveResponse::default());
        };
        let export = async {
            let session = sessions::find(&self.who, &request.session).await?;
            Ok(outputs
                .export(&solved, &session, &job.progress.reporter)
                .await?)
        };
        let exported = job.progress.show(export).await;
        let exporter_response =
            exported.map_err(|failure| status_of(self.audited(failure).error))?;
        Ok(SolveResponse { exporter_response })
    }

    /// Serves `Control.Status`.
    pub(super) fn status(
        &self,
        request: StatusRequest,
    ) -> Result<impl Stream<Item = Result<Statuses, Status>> + use<>> {
        let job = self.jobs.get(&request.r#ref)?;
        let messages = job.take_statuses();
        let messages = messages.ok_or_else(|| Error::invalid("another call follows this build"))?;
        Ok(stream::unfold(
            (job, messages),
            |(job, mut messages)| async {
                let message = tokio::select! {
                    biased;
                    message = messages.recv() => message,
                    _ = job.ended.wait() => messages.try_recv().ok(),
                };
                Some((Ok(message?), (job, messages)))
            },
        ))
    }

    /// Serves `LLBBridge.Ping`.
    pub(super) async fn ping(&self, _: PingRequest) -> Result<PongResponse, Status> {
        Ok(PongResponse {
            frontend_api_caps: enabled(&FRONTEND_CAPABILITIES),
            llb_caps: enabled(&LLB_CAPABILITIES),
            workers: vec![self.worker()],
        })
    }

    /// Serves `LLBBridge.Solve`. BuildKit only plans here and builds later, which a client cannot tell from this.
    pub(super) async fn solve_frontend(
        &self,
        id: &str,
        call: frontend::SolveRequest,
    ) -> Result<frontend::SolveResponse, Status> {
        let job = self.jobs.get(id).map_err(status_of)?;
        let solved = tokio::select! {
            biased;
            _ = job.ended.wait() => return Err(Status::cancelled("context canceled")),
            solved = self.build_dockerfile(&job, call) => solved?,
        };
        job.set_solved(solved.clone());
        let reference = frontend::Ref {
            id: solved.id.to_string(),
            def: Some(token(&solved.id)),
        };
        Ok(frontend::SolveResponse {
            result: Some(frontend::Result {
                result: Some(frontend::result::Result::Ref(reference)),
                ..frontend::Result::default()
            }),
            ..frontend::SolveResponse::default()
        })
    }

    /// Serves `LLBBridge.Evaluate`, which asks that a result be built. Each has been by the time that a client knows it.
    pub(super) async fn evaluate(&self, call: EvaluateRequest) -> Result<EvaluateResponse, Status> {
        let solved = self.jobs.find_solved(&call.r#ref);
        solved.ok_or_else(|| Status::not_found("no such result"))?;
        Ok(EvaluateResponse {})
    }

    /// Serves `LLBBridge.Return`.
    pub(super) async fn take_return(
        &self,
        id: &str,
        call: ReturnRequest,
    ) -> Result<ReturnResponse, Status> {
        let job = self.jobs.get(id).map_err(status_of)?;
        let taken = job.returned.set(call);
        taken.map_err(|_| Status::already_exists("the build has returned already"))?;
        Ok(ReturnResponse {})
    }

    async fn parse_options(&self, job: &Job, call: frontend::SolveRequest) -> Result<Options> {
        let mut options = OptionMap::new(call.frontend_opt);
        match call.frontend.as_str() {
            "" => return Err(no_llb()),
            "dockerfile.v0" => {}
            "gateway.v0" => {
                check_frontend(&options.take("source").unwrap_or_default())?;
                options.take("cmdline");
            }
            other => check_frontend(other)?,
        }
        let inputs: HashMap<_, _> = call.frontend_inputs;
        if inputs.values().any(|input| id_in_token(input).is_none()) {
            return Err(no_llb());
        }
        let linked = |key: &str| {
            let solved = inputs.get(key).and_then(id_in_token);
            let solved = solved.and_then(|id| self.jobs.find_solved(&id));
            let missing = || Error::Invalid(format!("the build for the context {key} has ended"));
            Ok(solved.ok_or_else(missing)?.result.clone())
        };
        let solve = job.request.wait().await;
        let session = sessions::find(&self.who, &solve.session).await?;
        let mut options = options.parse(
            &self.engine,
            self.caller()?,
            session,
            &call.cache_imports,
            linked,
        )?;
        options.request.run_options.allows_host_network |=
            solve.entitlements.iter().any(|name| name == "network.host");
        Ok(options)
    }

    async fn build_dockerfile(
        &self,
        job: &Job,
        call: frontend::SolveRequest,
    ) -> Result<Arc<Solved>, Status> {
        let options = self.parse_options(job, call).await.map_err(status_of)?;
        let services = self.engine.build_services();
        let reporter = job.progress.reporter.clone();
        let build = Build::new(services, options.request, options.inputs, reporter);
        let mut text = String::new();
        let work = async {
            let folder = options.dockerfile_folder.as_deref();
            text = build.read_dockerfile(folder, &options.filename).await?;
            let mut plan = Plan::new(&text, options.target.as_deref(), &options.labels)?;
            plan.warnings.extend(options.warnings);
            plan.syntax.as_deref().map(check_frontend).transpose()?;
            build.solve(&plan).await
        };
        let outcome: BuildResult<PinnedImage> = job.progress.show(Box::pin(work)).await;
        match outcome.map_err(|failure| self.audited(failure)) {
            Ok(result) => Ok(Arc::new(Solved {
                id: Id::random(),
                build,
                result,
            })),
            Err(BuildError {
                error,
                location: Some(location),
                ..
            }) => Err(status_with_source(
                &error,
                &options.filename,
                &text,
                &location.lines,
            )),
            Err(failure) => Err(status_of(failure.error)),
        }
    }

    /// Records a failure in the audit log if it is a refusal by policy.
    fn audited(&self, failure: BuildError) -> BuildError {
        let audit = &self.engine.audit;
        audit.record_if_refusal(&self.who, "POST /grpc", &failure.error);
        failure
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_gives_its_id_back() {
        let id = Id::random();
        assert_eq!(id_in_token(&token(&id)), Some(id.to_string()));
        assert_eq!(id_in_token(&pb::Definition::default()), None);
    }
}
