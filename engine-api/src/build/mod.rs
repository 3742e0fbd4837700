//! `docker build`: runs the stages and steps of a Dockerfile.
//!
//! A front end (`http/build/`) receives the [`BuildContext`], makes a [`Plan`] from its Dockerfile, runs a [`Build`],
//! and renders the [`Report`]s that this sends. Each step makes an image on top of the last one: `stage.rs` has what
//! all steps share, `run.rs` does `RUN`, `copy.rs` the steps that write files, and `configure.rs` the rest.

mod args;
mod bases;
mod cache;
mod configure;
mod context;
mod copy;
mod fetch;
mod file_ops;
mod plan;
mod report;
mod request;
mod run;
mod source;
mod stage;
mod stage_disk;

use std::sync::Arc;

use bulkhead_dockerfile::Statement;
use tokio::sync::mpsc;

use self::args::BuildArgs;
use self::cache::Cache;
pub use self::cache::{PruneRequest, Pruned, prune_cache};
pub use self::configure::apply_changes;
pub use self::context::BuildContext;
pub use self::fetch::fetch;
pub use self::plan::Plan;
use self::report::BuildResult;
pub use self::report::{BuildError, Report};
pub use self::request::{BuildRequest, CacheUse, Cleanup, RunOptions};
use self::stage::{FinishedStage, Stage};
use crate::audit::Audit;
use crate::containers::Containers;
use crate::digest::Digest;
use crate::error::{Context, Error, Result};
use crate::images::{BuilderVms, Images};
use crate::policy::Policy;
use crate::store::Store;

/// The parts of the daemon that builds use.
pub struct Services {
    /// Holds the cache's records, and the directory for temporary files.
    pub store: Arc<Store>,
    pub images: Arc<Images>,
    /// Runs each `RUN` step, and knows each caller's policy.
    pub containers: Arc<Containers>,
    /// Starts the VMs for `COPY`, `ADD` and `WORKDIR`.
    pub builders: Arc<dyn BuilderVms>,
    /// Is told when policy refuses a step.
    pub audit: Arc<Audit>,
}

/// One build. Dropping the future of [`Build::run`] cancels it: its VMs end, and the steps that it has finished stay
/// in the cache.
pub struct Build {
    services: Services,
    request: BuildRequest,
    context: Arc<BuildContext>,
    cache: Cache,
    /// The limits on the client that asked for the build.
    policy: Policy,
    /// The channel is bounded, so a client that reads slowly slows the step that writes to it.
    reports: mpsc::Sender<Report>,
}

/// Runs `work` on one of the runtime's blocking threads. Unlike with `block_in_place`, the build can be cancelled
/// meanwhile, so this is for work that may take long.
async fn on_blocking_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .context("read the build's files")?
}

impl Build {
    /// Loads the cache and the caller's policy, so that a failure of either comes before any progress is reported.
    pub fn prepare(
        services: Services,
        request: BuildRequest,
        context: BuildContext,
        reports: mpsc::Sender<Report>,
    ) -> Result<Self> {
        let cache = Cache::load(&services, &request.cache)?;
        let policy = services.containers.policy_for(&request.run_options.caller);
        Ok(Self {
            services,
            request,
            context: Arc::new(context),
            cache,
            policy,
            reports,
        })
    }

    /// Builds every stage of the plan, and tags the last one's image.
    pub async fn run(self, plan: Plan) -> BuildResult<()> {
        let outcome = self.run_plan(&plan).await;
        // The answer began with a success status, so the HTTP layer cannot audit a refusal as it does for others.
        if let Err(BuildError { error, .. }) = &outcome {
            let who = &self.request.run_options.caller.who;
            self.services
                .audit
                .record_if_refusal(who, "POST /build", error);
        }
        outcome
    }

    async fn run_plan(&self, plan: &Plan) -> BuildResult<()> {
        for warning in &plan.warnings {
            self.report(Report::Warning(warning.clone())).await;
        }
        let mut args = BuildArgs::new(&self.request, plan.escape);
        let stages = self.run_stages(plan, &mut args).await?;
        let unused = args.unused();
        if !unused.is_empty() {
            let names = unused.join(" ");
            let warning = format!("One or more build-args [{names}] were not consumed");
            self.report(Report::Warning(warning)).await;
        }
        let Some(image) = stages.last().and_then(|stage| stage.result.image.as_ref()) else {
            return Err(Error::invalid("No image was generated. Is your Dockerfile empty?").into());
        };
        self.services.images.publish_event(image, "create");
        Ok(self.tag_result(&image.id).await?)
    }

    async fn run_stages(
        &self,
        plan: &Plan,
        args: &mut BuildArgs,
    ) -> BuildResult<Vec<FinishedStage>> {
        let count = plan.step_count();
        let mut number = 0;
        let mut report_step = |statement: &Statement| {
            number += 1;
            self.report(Report::Step {
                number,
                count,
                text: statement.text.clone(),
            })
        };
        for statement in &plan.global_args {
            report_step(statement).await;
            args.declare_global(&statement.instruction)
                .map_err(|error| BuildError::from(error).on_line(statement.line))?;
        }
        let mut finished = Vec::new();
        for planned in &plan.stages {
            report_step(&planned.from).await;
            let mut stage = Stage::begin(self, &planned.base, &finished, args)
                .await
                .map_err(|error| error.on_line(planned.from.line))?;
            for statement in &planned.steps {
                report_step(statement).await;
                stage
                    .run_step(&statement.instruction)
                    .await
                    .map_err(|error| error.on_line(statement.line))?;
            }
            let stage = stage.finish().await?;
            finished.push(stage);
        }
        Ok(finished)
    }

    async fn tag_result(&self, id: &Digest) -> Result<()> {
        self.cache.record_success(id)?;
        // The tags are set before success is reported, because a client may hang up as soon as it reads that.
        for tag in &self.request.tags {
            self.services.images.tag(&id.to_string(), tag)?;
        }
        self.report(Report::Built(id.clone())).await;
        for tag in &self.request.tags {
            self.report(Report::Tagged(tag.clone())).await;
        }
        Ok(())
    }

    async fn report(&self, report: Report) {
        // Sending fails only if the front end has gone, and then it has dropped the build too.
        let _ = self.reports.send(report).await;
    }
}
