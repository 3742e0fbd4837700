//! One stage of a build, from its `FROM` to the next. Each step makes an image on top of the last one, or finds that
//! image in the cache.

use std::sync::Arc;

use bulkhead_dockerfile::{ConfigChange, Dockerfile, Instruction};

use super::args::{BuildArgs, Values};
use super::bases::{Origin, PinnedImage};
use super::cache::{CacheHit, KeyInputs, StepKeys};
use super::configure::ConfigEditor;
use super::file_ops::FileOps;
use super::plan::check_classic;
use super::stage_disk::StageDisk;
use super::stages::Stages;
use super::{Build, BuildResult, CacheUse, Report, Reporter};
use crate::containers::{DEFAULT_PATH, variable_name};
use crate::digest::Digest;
use crate::error::{Error, Result};
use crate::images::derive::Derivation;
use crate::images::{HistoryStep, Image, LeasedLayer, Platform, RunConfig};
use crate::keyed_mutex::KeyGuard;

/// A stage whose steps have all run. Other stages can start from it, or copy from it.
pub struct FinishedStage {
    /// The image after the stage's last step.
    pub result: PinnedImage,
    /// The arguments that it has declared. With BuildKit, a stage that starts from it has them too.
    args: Values,
}

/// The stage that is being built. `run.rs` and `copy.rs` add the steps that change files.
pub struct Stage<'a> {
    pub build: &'a Build,
    stages: &'a Stages<'a>,
    /// Its position among the Dockerfile's stages.
    position: usize,
    pub reporter: Reporter,
    pub args: &'a mut BuildArgs,
    /// The image that the steps so far have made.
    pub current: PinnedImage,
    /// The configuration that the next image will have.
    pub config: RunConfig,
    pub disk: StageDisk<'a>,
    pub file_ops: FileOps<'a>,
    platform: Platform,
    /// What `MAINTAINER` has set.
    author: String,
    config_editor: ConfigEditor,
    /// Whether `--no-cache-filter` names it.
    is_uncached: bool,
    /// Makes other builds wait for the step that is under way, so that they need not run it too.
    claims: Vec<KeyGuard>,
}

/// A step as the image's history shows it, word by word. Together with the image before the step, it decides the image
/// after it. It is part of the step's cache key, so its wording must not change.
pub struct CreatedBy(pub Vec<String>);

impl CreatedBy {
    /// Marks a step that gives other files with BuildKit than with the classic builder, so that they do not share it.
    pub fn for_buildkit_only(mut self) -> Self {
        self.0.push("# buildkit".to_owned());
        self
    }

    fn text(&self) -> String {
        self.0.join(" ")
    }
}

impl<'a> Stage<'a> {
    /// Does the stage's `FROM`: finds its base image, and runs that image's `ONBUILD` instructions.
    pub async fn begin(
        build: &'a Build,
        stages: &'a Stages<'a>,
        position: usize,
        args: &'a mut BuildArgs,
        reporter: Reporter,
    ) -> BuildResult<Self> {
        let base = &stages.plan.stages[position].base;
        let expander = args.expander_for_from();
        let name = expander.word(&base.image)?;
        if name.is_empty() {
            let message = format!("base name ({}) should not be blank", base.image);
            return Err(Error::Invalid(message).into());
        }
        let platform = match &base.platform {
            Some(word) => Some(expander.word(word)?.parse::<Platform>()?),
            None => None,
        };
        let mut inherited = Values::new();
        let origin = match stages.find_base(position, &name) {
            Some(other) => {
                let finished = stages.result(other).await;
                if build.is_buildkit() {
                    inherited.clone_from(&finished.args);
                }
                Origin::Image(finished.result.clone())
            }
            None => build.resolve(&name, platform.as_ref(), &reporter).await?,
        };
        args.begin_stage(inherited);
        let (current, files) = match origin {
            Origin::Image(image) => (image, None),
            Origin::Context(files) => (build.scratch()?, Some(files)),
        };
        let platform = match &current.image {
            Some(image) => image.config.platform(),
            None => platform
                .or(build.request.platform.clone())
                .unwrap_or_else(Platform::host),
        };
        let mut config = inherited_config(current.image.as_deref());
        let triggers = config.on_build.take().unwrap_or_default();
        let mut stage = Self {
            build,
            stages,
            position,
            reporter,
            args,
            current,
            config,
            disk: StageDisk::new(&build.services.images),
            file_ops: FileOps::new(&build.services),
            platform,
            author: String::new(),
            config_editor: ConfigEditor::default(),
            is_uncached: matches!(
                (&build.request.cache, &base.name),
                (CacheUse::Selected { uncached_stages, .. }, Some(name)) if uncached_stages.contains(name)
            ),
            claims: Vec::new(),
        };
        if let Some(files) = files {
            stage.copy_whole_context(files).await?;
            stage.claims.clear();
        }
        stage.run_triggers(&triggers).await?;
        stage.report_image().await;
        Ok(stage)
    }

    /// Runs one of the Dockerfile's instructions, and reports the image that it gives.
    pub async fn run_step(&mut self, instruction: &Instruction) -> BuildResult<()> {
        self.execute(instruction).await?;
        self.report_image().await;
        Ok(())
    }

    /// Finds what a step's `--from` means: another stage by its number or its name, or else a named context or an image.
    /// Without a `name`, it is the build's own context.
    pub async fn resolve_from(&self, name: Option<&str>) -> Result<Origin<'a>> {
        let Some(name) = name else {
            return Ok(Origin::Context(&self.build.inputs.context));
        };
        let resolve = async {
            match self.stages.find_source(self.position, name)? {
                Some(other) => {
                    let finished = self.stages.result(other).await;
                    Ok(Origin::Image(finished.result.clone()))
                }
                None => self.build.resolve(name, None, &self.reporter).await,
            }
        };
        let resolved: Result<_> = resolve.await;
        resolved.map_err(|error| error.prefixed(format_args!("invalid from flag value {name}")))
    }

    /// Ends the stage's VMs, and reports its image.
    pub async fn finish(self) -> Result<FinishedStage> {
        drop(self.file_ops);
        self.disk.finish(&self.current.layers).await?;
        if let Some(image) = &self.current.image {
            let report = Report::StageBuilt(image.id.clone());
            self.reporter.send(report).await;
        }
        Ok(FinishedStage {
            args: self.args.of_stage(),
            result: self.current,
        })
    }

    async fn run_triggers(&mut self, triggers: &[String]) -> BuildResult<()> {
        if !triggers.is_empty() {
            self.reporter.send(Report::Triggers(triggers.len())).await;
        }
        for trigger in triggers {
            let parsed = Dockerfile::parse(trigger)
                .map_err(|error| Error::from(error).prefixed(format_args!("ONBUILD {trigger}")))?;
            for statement in &parsed.statements {
                if !self.build.is_buildkit() {
                    check_classic(&statement.instruction)?;
                }
                self.execute(&statement.instruction).await?;
            }
        }
        Ok(())
    }

    async fn report_image(&self) {
        let id = self.current_id().cloned();
        self.reporter.send(Report::Reached(id)).await;
    }

    /// Returns the id of the current image, or `None` right after `FROM scratch`.
    pub fn current_id(&self) -> Option<&Digest> {
        self.current.image.as_ref().map(|image| &image.id)
    }

    async fn execute(&mut self, instruction: &Instruction) -> BuildResult<()> {
        match instruction {
            // The plan has split the Dockerfile at each `FROM`, so this one is from a base image's triggers.
            Instruction::From(_) => {
                return Err(Error::invalid("FROM isn't allowed as an ONBUILD trigger").into());
            }
            Instruction::Run(run) => self.run(run).await?,
            Instruction::Copy(copy) => self.copy(copy).await?,
            Instruction::Maintainer(name) => {
                self.author.clone_from(name);
                self.commit_config(&format!("MAINTAINER {name}")).await?;
            }
            Instruction::Arg(declarations) => {
                let mut words = Vec::new();
                for declaration in declarations {
                    words.push(self.args.declare(declaration, &self.config.env)?);
                }
                self.commit_config(&format!("ARG {}", words.join(" ")))
                    .await?;
            }
            Instruction::Config(change) => {
                let expander = self.args.expander_for_step(&self.config.env);
                let text = self
                    .config_editor
                    .apply(&mut self.config, change, &expander)?;
                match change {
                    ConfigChange::Workdir(_) => self.create_working_directory(&text).await?,
                    _ => self.commit_config(&text).await?,
                }
            }
        }
        self.claims.clear();
        Ok(())
    }

    /// Ends a step that changes no file. `text` is its instruction as the history shows it.
    async fn commit_config(&mut self, text: &str) -> Result<()> {
        // Docker's histories have a second space before these instructions.
        let created_by = self.nop(&format!(" {text}"));
        if !self.try_cache(&created_by).await? {
            self.commit(&created_by, None)?;
        }
        Ok(())
    }

    /// Words a step that runs no command as Docker does: as a comment to the shell, which starts with `#(nop)`.
    pub fn nop(&self, text: &str) -> CreatedBy {
        let mut words = self.config.shell();
        words.push(format!("#(nop) {text}"));
        CreatedBy(words)
    }

    /// Returns the cache keys that this step has if it comes next.
    pub fn cache_keys(&self, created_by: &CreatedBy) -> StepKeys {
        let inputs = KeyInputs {
            parent: self.current_id(),
            platform: &self.platform,
            layers: &self.current.layers,
            history: self
                .current
                .image
                .as_ref()
                .map_or(&[], |image| &image.config.history),
            config: &self.config,
            author: &self.author,
            created_by: &created_by.0,
        };
        inputs.keys(self.build.is_buildkit())
    }

    /// Looks the next step up in the cache. If it is there, its image becomes the current one, and this returns true.
    /// Otherwise the caller has to run it and [`commit`](Self::commit).
    pub async fn try_cache(&mut self, created_by: &CreatedBy) -> Result<bool> {
        if self.is_uncached {
            return Ok(false);
        }
        let keys = self.cache_keys(created_by);
        let cache = &self.build.cache;
        self.claims.extend(cache.claim(&keys).await);
        match cache.find(&keys, self.current.image.as_deref(), &created_by.text()) {
            None => return Ok(false),
            Some(CacheHit::Image(image)) => self.current = image,
            Some(CacheHit::Layer {
                step,
                layer,
                _source,
            }) => {
                let image = self.derive_image(step, layer.as_ref())?;
                self.advance_to(image, &keys)?;
            }
        }
        self.reporter.send(Report::Cached).await;
        Ok(true)
    }

    /// Makes the image for a step that has run, with the `layer` of its changes if it made any.
    pub fn commit(&mut self, created_by: &CreatedBy, layer: Option<LeasedLayer>) -> Result<()> {
        let step = HistoryStep {
            created_by: created_by.text(),
            author: self.author.clone(),
            ..HistoryStep::default()
        };
        let image = self.derive_image(step, layer.as_ref().map(|layer| &layer.diff_id))?;
        self.advance_to(image, &self.cache_keys(created_by))
    }

    /// Stores a new image: the current one with the stage's configuration, one more `step`, and perhaps a `layer`.
    fn derive_image(&self, step: HistoryStep, layer: Option<&Digest>) -> Result<Arc<Image>> {
        let config = RunConfig {
            image: self.current_id().map(Digest::to_string).unwrap_or_default(),
            ..self.config.clone()
        };
        let derivation = Derivation {
            parent: self.current.image.as_deref(),
            below: &self.current.layers,
            layer,
            platform: self.platform.clone(),
            config,
            step,
        };
        let images = &self.build.services.images;
        if self.build.is_buildkit() {
            images.derive_cached_step(derivation)
        } else {
            images.derive(derivation)
        }
    }

    /// Caches a new image under `keys`, and makes it the current one.
    fn advance_to(&mut self, image: Arc<Image>, keys: &StepKeys) -> Result<()> {
        self.build.cache.insert(keys, &image.id)?;
        let layers = self
            .build
            .services
            .images
            .lease(&image.config.rootfs.diff_ids);
        self.current = PinnedImage::new(image, layers);
        Ok(())
    }
}

/// Returns the configuration with which a stage starts: its base image's, with a `PATH` and without standard input.
fn inherited_config(base: Option<&Image>) -> RunConfig {
    let mut config = match base {
        Some(image) => image.config.config.clone(),
        None => RunConfig::default(),
    };
    if !config
        .env
        .iter()
        .any(|entry| variable_name(entry) == "PATH")
    {
        config.env.push(DEFAULT_PATH.to_owned());
    }
    config.open_stdin = false;
    config.stdin_once = false;
    config
}
