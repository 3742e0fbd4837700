//! `docker build`: runs the stages and steps of a Dockerfile.
//!
//! There are two front ends: the classic one (`http/build/`), which receives a whole context, and BuildKit's
//! (`http/buildkit/`), whose [`Client`] sends files and secrets when they are needed. Each makes a [`Plan`] from the
//! Dockerfile, runs a [`Build`], and renders the [`Report`]s that this sends.
//!
//! `stages.rs` decides which stages run when. Each step makes an image on top of the last one: `stage.rs` has what all
//! steps share, `run.rs` does `RUN`, `copy.rs` the steps that write files, and `configure.rs` the rest.

mod args;
mod bases;
mod cache;
mod client;
mod configure;
mod context;
mod copy;
mod fetch;
mod file_ops;
mod git;
mod inputs;
mod plan;
mod report;
mod request;
mod run;
mod run_mounts;
mod selection;
mod source;
mod stage;
mod stage_disk;
mod stages;
mod step_container;
mod tree_layer;

use std::sync::Arc;

use jiff::Timestamp;
use tokio::sync::Semaphore;

use self::args::BuildArgs;
pub use self::bases::PinnedImage;
use self::cache::CacheView;
pub use self::cache::{
    Cache, CacheEntry, EntryKind, EntrySelector, PruneRequest, cache_usage, prune_cache,
};
pub use self::client::{Client, FolderRequest, Transferred};
pub use self::configure::apply_changes;
pub use self::context::{BuildContext, FolderTransfer};
pub use self::fetch::fetch;
pub use self::inputs::{BuildKitInputs, ContextSource, Inputs, NamedContext};
pub use self::plan::Plan;
pub use self::report::{BuildError, BuildResult, Report, Reporter, Track};
pub use self::request::{BuildRequest, CacheUse, Cleanup, RunOptions};
pub use self::source::Source;
use self::stages::Stages;
use crate::audit::Audit;
use crate::containers::Containers;
use crate::digest::Digest;
use crate::error::{Context, Error, Result};
use crate::images::{BuilderVms, Image, Images};
use crate::policy::Policy;
use crate::reference::Reference;
use crate::sandboxes::Sandboxes;
use crate::store::Store;

/// The most `RUN` steps of one build that run at a time.
const MAX_RUNNING_STEPS: usize = 8;

/// The parts of the daemon that builds use.
#[derive(Clone)]
pub struct Services {
    /// Holds the cache's records, and the directory for temporary files.
    pub store: Arc<Store>,
    pub images: Arc<Images>,
    /// Runs each `RUN` step, and knows each caller's policy.
    pub containers: Arc<Containers>,
    /// Starts the VMs for `COPY`, `ADD` and `WORKDIR`.
    pub builders: Arc<dyn BuilderVms>,
    /// Makes the disks of cache mounts.
    pub sandboxes: Arc<Sandboxes>,
    /// Is told when policy refuses a step.
    pub audit: Arc<Audit>,
    pub cache: Arc<Cache>,
}

/// One build. Dropping one of its futures cancels that: its VMs end, and the steps that it has finished stay in the
/// cache. No step that a build has used is pruned while the build lives.
pub struct Build {
    services: Services,
    request: BuildRequest,
    inputs: Inputs,
    cache: CacheView,
    reporter: Reporter,
    running_steps: Semaphore,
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
    /// Returns the present limits on the client that asked for the build.
    fn policy(&self) -> Policy {
        (self.services.containers).policy_for(&self.request.run_options.caller)
    }

    pub fn new(
        services: Services,
        request: BuildRequest,
        inputs: Inputs,
        reporter: Reporter,
    ) -> Self {
        Self {
            cache: CacheView::new(&services, &request.cache, inputs.buildkit.is_some()),
            running_steps: Semaphore::new(MAX_RUNNING_STEPS),
            services,
            request,
            inputs,
            reporter,
        }
    }

    fn is_buildkit(&self) -> bool {
        self.inputs.buildkit.is_some()
    }

    /// Builds as the classic builder does: every stage up to the target, whose image is then tagged.
    pub async fn run_classic(self, plan: Plan) -> BuildResult<()> {
        let outcome = self.run_and_tag(&plan).await;
        // The answer began with a success status, so the HTTP layer cannot audit a refusal as it does for others.
        if let Err(BuildError { error, .. }) = &outcome {
            let who = &self.request.run_options.caller.who;
            self.services
                .audit
                .record_if_refusal(who, "POST /build", error);
        }
        outcome
    }

    async fn run_and_tag(&self, plan: &Plan) -> BuildResult<()> {
        let mut args = self.begin(plan).await;
        let result = Stages::new(self, plan).run_in_order(&mut args).await?;
        let unused = args.unused();
        if !unused.is_empty() {
            let names = unused.join(" ");
            let warning = format!("One or more build-args [{names}] were not consumed");
            self.reporter.send(Report::Warning(warning)).await;
        }
        let image = image_of(&result)?;
        self.cache.record_success(Some(&image.id))?;
        self.services.images.release_from_cache(&image.id)?;
        // The tags are set before success is reported, because a client may hang up as soon as it reads that.
        self.publish(image, &self.request.tags)?;
        self.reporter.send(Report::Built(image.id.clone())).await;
        for tag in &self.request.tags {
            self.reporter.send(Report::Tagged(tag.clone())).await;
        }
        Ok(())
    }

    /// Builds as BuildKit does: the stages that the target needs. The result is only in the cache until it is exported.
    pub async fn solve(&self, plan: &Plan) -> BuildResult<PinnedImage> {
        let mut args = self.begin(plan).await;
        args.set_target_stage(plan.stages[plan.target].base.name.as_deref());
        self.import_caches().await;
        let result = Stages::new(self, plan).run_needed(&mut args).await?;
        self.cache.record_success(None)?;
        Ok(result)
    }

    async fn begin(&self, plan: &Plan) -> BuildArgs {
        for warning in &plan.warnings {
            self.reporter.send(Report::Warning(warning.clone())).await;
        }
        BuildArgs::new(&self.request, plan.escape)
    }

    /// Makes an image with these `tags` of what [`solve`](Self::solve) has returned, and returns its id. `epoch` is the
    /// value of `SOURCE_DATE_EPOCH`.
    pub fn export_image(
        &self,
        result: &PinnedImage,
        tags: &[Reference],
        epoch: Option<Timestamp>,
    ) -> Result<Digest> {
        let images = &self.services.images;
        let mut image = image_of(result)?.clone();
        // A Dockerfile that has nothing but a `FROM` gives that image itself.
        if image.is_cached_step() || image.parent().is_some() || epoch.is_some() {
            image = images.derive_result(&image, epoch)?;
        }
        self.publish(&image, tags)?;
        Ok(image.id.clone())
    }

    /// Reads all the files of what [`solve`](Self::solve) has returned.
    pub async fn export_files(&self, result: &PinnedImage) -> Result<Source> {
        let files = self.read_trees(result, vec![String::new()]).await?;
        Source::at(&files, "".as_ref(), source::CopyMode::KeepOwners)
    }

    fn publish(&self, image: &Image, tags: &[Reference]) -> Result<()> {
        let images = &self.services.images;
        images.publish_event(image, "create");
        let id = image.id.to_string();
        tags.iter().try_for_each(|tag| images.tag(&id, tag))
    }
}

fn image_of(result: &PinnedImage) -> Result<&Arc<Image>> {
    let image = result.image.as_ref();
    image.ok_or_else(|| Error::invalid("No image was generated. Is your Dockerfile empty?"))
}
