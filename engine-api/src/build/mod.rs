//! `docker build`. A front end gives it a context and a plan, and renders its reports.

mod bases;
mod cache;
mod configure;
mod context;
mod copy;
mod fetch;
mod ignore;
mod plan;
mod run;
mod source;
mod stage;
mod variables;
mod workbench;

use std::collections::BTreeMap;
use std::sync::Arc;

use bulkhead_vmm::records::Stream;
use bytes::Bytes;
use tokio::sync::mpsc;

use self::cache::Cache;
pub use self::cache::{CacheUse, prune};
pub use self::configure::apply_changes;
pub use self::context::BuildContext;
pub use self::fetch::fetch;
pub use self::plan::Plan;
pub use self::run::{Cleanup, Sandbox};
use self::stage::{Finished, Stage};
use self::variables::Variables;
use crate::digest::{Digest, Id};
use crate::engine::Engine;
use crate::error::{Context, Error, Result};
use crate::images::{Keyring, Platform, Progress, Reference};
use crate::policy::Policy;

pub struct BuildRequest {
    pub tags: Vec<Reference>,
    pub arguments: BTreeMap<String, String>,
    pub platform: Option<Platform>,
    /// Whether to ask the registry even for an image that we have.
    pub pull: bool,
    pub keyring: Keyring,
    pub cache: CacheUse,
    pub sandbox: Sandbox,
    pub cleanup: Cleanup,
}

pub enum Report {
    Step {
        number: usize,
        count: usize,
        text: String,
    },
    /// The base image has this many `ONBUILD` steps.
    Triggers(usize),
    Pull(Progress),
    Cached,
    Running(Id),
    Output(Stream, Bytes),
    Removed(Id),
    /// The image after a step; none after `FROM scratch`.
    Reached(Option<Digest>),
    StageBuilt(Digest),
    Warning(String),
    Built(Digest),
    Tagged(Reference),
}

pub struct Failure {
    pub error: Error,
    /// Of the `RUN` that failed.
    pub exit_code: Option<u8>,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self {
            error,
            exit_code: None,
        }
    }
}

impl From<bulkhead_dockerfile::Error> for Failure {
    fn from(error: bulkhead_dockerfile::Error) -> Self {
        Error::from(error).into()
    }
}

impl Failure {
    fn on_line(self, line: usize) -> Self {
        let message = format!("{} (Dockerfile line {line})", self.error);
        let error = match self.error {
            Error::Refused { limit, .. } => Error::Refused { limit, message },
            _ => Error::Invalid(message),
        };
        Self { error, ..self }
    }
}

type Outcome<T> = std::result::Result<T, Failure>;

/// One build. Dropping its future ends its VMs, and keeps the steps that it has finished in the cache.
pub struct Build {
    engine: Arc<Engine>,
    request: BuildRequest,
    context: Arc<BuildContext>,
    cache: Cache,
    policy: Policy,
    /// Bounded, so a slow listener slows the step that writes to it.
    reports: mpsc::Sender<Report>,
}

/// Does work that waits for the disk, or takes long, without keeping the build from being cancelled.
async fn in_background<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .context("read the build's files")?
}

impl Build {
    pub fn new(
        engine: Arc<Engine>,
        request: BuildRequest,
        context: BuildContext,
        reports: mpsc::Sender<Report>,
    ) -> Result<Self> {
        let cache = Cache::load(&engine, &request.cache)?;
        let policy = engine.containers.policy_for(&request.sandbox.caller)?;
        Ok(Self {
            engine,
            request,
            context: Arc::new(context),
            cache,
            policy,
            reports,
        })
    }

    async fn report(&self, report: Report) {
        let _ = self.reports.send(report).await;
    }

    pub async fn run(self, plan: Plan) -> Outcome<()> {
        let note = |failure: &Failure| {
            self.engine.audit.note_failure(
                &self.request.sandbox.caller.who,
                "POST /build",
                &failure.error,
            )
        };
        self.follow(plan).await.inspect_err(note)
    }

    async fn follow(&self, plan: Plan) -> Outcome<()> {
        for warning in &plan.warnings {
            self.report(Report::Warning(warning.clone())).await;
        }
        let mut variables = Variables::new(&self.request, plan.escape);
        let (mut number, count) = (0, plan.step_count());
        let mut next_step = |text: &String| {
            number += 1;
            self.report(Report::Step {
                number,
                count,
                text: text.clone(),
            })
        };
        for statement in &plan.preamble {
            next_step(&statement.text).await;
            variables
                .declare_global(&statement.instruction)
                .map_err(|error| Failure::from(error).on_line(statement.line))?;
        }
        let mut finished: Vec<Finished> = Vec::new();
        for planned in &plan.stages {
            next_step(&planned.from.text).await;
            let begun = Stage::begin(self, &planned.base, &finished, &mut variables).await;
            let mut stage = begun.map_err(|failure| failure.on_line(planned.from.line))?;
            for statement in &planned.steps {
                next_step(&statement.text).await;
                stage
                    .take(&statement.instruction)
                    .await
                    .map_err(|failure| failure.on_line(statement.line))?;
            }
            let result = stage.finish().await?;
            finished.push(result);
        }
        let unused = variables.unused();
        if !unused.is_empty() {
            self.report(Report::Warning(format!(
                "One or more build-args [{}] were not consumed",
                unused.join(" ")
            )))
            .await;
        }
        let image = finished
            .last()
            .and_then(|stage| stage.origin.image.as_ref());
        Ok(self
            .publish(
                &image
                    .ok_or_else(|| {
                        Error::invalid("No image was generated. Is your Dockerfile empty?")
                    })?
                    .id,
            )
            .await?)
    }

    async fn publish(&self, id: &Digest) -> Result<()> {
        self.cache.note_result(id)?;
        // Before the word of success, on which a client may hang up.
        self.request
            .tags
            .iter()
            .try_for_each(|tag| self.engine.images.tag(&id.to_string(), tag))?;
        self.report(Report::Built(id.clone())).await;
        for tag in &self.request.tags {
            self.report(Report::Tagged(tag.clone())).await;
        }
        Ok(())
    }
}
