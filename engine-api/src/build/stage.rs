//! One stage of a build: each step makes an image on top of the last, or finds it in the cache.

use std::sync::Arc;

use bulkhead_dockerfile::{Base, Dockerfile, Instruction, Setting};

use super::bases::Origin;
use super::cache::{Hit, Key};
use super::configure::Configurer;
use super::variables::Variables;
use super::workbench::Workbench;
use super::{Build, Outcome, Report};
use crate::containers::{DEFAULT_PATH, variable_name};
use crate::digest::Digest;
use crate::error::{Error, Result};
use crate::images::derive::Derivation;
use crate::images::{HeldLayer, Image, Platform, RunConfig, Step};

pub struct Finished {
    pub name: Option<String>,
    pub origin: Origin,
}

pub struct Stage<'a> {
    pub build: &'a Build,
    pub name: Option<String>,
    pub earlier: &'a [Finished],
    pub variables: &'a mut Variables,
    /// What the steps so far have made.
    pub current: Origin,
    pub config: RunConfig,
    pub workbench: Workbench<'a>,
    platform: Platform,
    author: String,
    configurer: Configurer,
}

/// What a step does, in the words of the image's history. With the image before it, this decides the image after.
pub struct Action(pub Vec<String>);

impl<'a> Stage<'a> {
    pub async fn begin(
        build: &'a Build,
        base: &Base,
        earlier: &'a [Finished],
        variables: &'a mut Variables,
    ) -> Outcome<Self> {
        variables.begin_stage();
        let (expander, written) = (variables.for_base(), &base.image);
        let name = Some(expander.word(written)?).filter(|name| !name.is_empty());
        let name = name
            .ok_or_else(|| Error::Invalid(format!("base name ({written}) should not be blank")))?;
        let wanted = base
            .platform
            .as_ref()
            .map(|word| expander.word(word)?.parse::<Platform>())
            .transpose()?;
        let current = build.origin(&name, wanted.as_ref(), earlier).await?;
        let (mut config, platform) = match &current.image {
            Some(image) => (image.config.config.clone(), image.config.platform()),
            None => (
                RunConfig::default(),
                wanted
                    .or(build.request.platform.clone())
                    .unwrap_or_else(Platform::host),
            ),
        };
        if !config
            .env
            .iter()
            .any(|entry| variable_name(entry) == "PATH")
        {
            config.env.push(DEFAULT_PATH.to_owned());
        }
        (config.open_stdin, config.stdin_once) = (false, false);
        let triggers = config.on_build.take().unwrap_or_default();
        let (workbench, author, configurer) = (
            Workbench::new(&build.engine),
            String::new(),
            Configurer::default(),
        );
        let mut stage = Self {
            build,
            name: base.name.clone(),
            earlier,
            variables,
            current,
            config,
            workbench,
            platform,
            author,
            configurer,
        };
        if !triggers.is_empty() {
            build.report(Report::Triggers(triggers.len())).await;
        }
        for trigger in &triggers {
            let parsed = Dockerfile::parse(trigger)
                .map_err(|error| Error::from(error).prefixed(format_args!("ONBUILD {trigger}")))?;
            for statement in &parsed.statements {
                stage.perform(&statement.instruction).await?;
            }
        }
        stage.report_image().await;
        Ok(stage)
    }

    pub async fn take(&mut self, instruction: &Instruction) -> Outcome<()> {
        self.perform(instruction).await?;
        self.report_image().await;
        Ok(())
    }

    pub async fn finish(self) -> Result<Finished> {
        self.workbench.close(&self.current.layers).await?;
        if let Some(image) = &self.current.image {
            self.build
                .report(Report::StageBuilt(image.id.clone()))
                .await;
        }
        Ok(Finished {
            name: self.name,
            origin: self.current,
        })
    }

    async fn report_image(&self) {
        self.build
            .report(Report::Reached(
                self.current.image.as_ref().map(|image| image.id.clone()),
            ))
            .await;
    }

    async fn perform(&mut self, instruction: &Instruction) -> Outcome<()> {
        let shown = match instruction {
            Instruction::From(_) => {
                return Err(Error::invalid("FROM isn't allowed as an ONBUILD trigger").into());
            }
            Instruction::Run(run) => return self.run(run).await,
            Instruction::Copy(copy) => return Ok(self.copy(copy).await?),
            Instruction::Maintainer(name) => {
                self.author.clone_from(name);
                format!("MAINTAINER {name}")
            }
            Instruction::Arg(declarations) => {
                let declare = |(name, default): &(String, Option<String>)| {
                    self.variables
                        .declare(name, default.as_deref(), &self.config.env)
                };
                format!(
                    "ARG {}",
                    declarations
                        .iter()
                        .map(declare)
                        .collect::<Result<Vec<_>>>()?
                        .join(" ")
                )
            }
            Instruction::Set(setting) => {
                let expander = self.variables.for_step(&self.config.env);
                let shown = self
                    .configurer
                    .apply(&mut self.config, setting, &expander)?;
                if matches!(setting, Setting::Workdir(_)) {
                    return Ok(self.make_working_directory(shown).await?);
                }
                shown
            }
        };
        let action = self.without_command(format!(" {shown}"));
        if !self.reuse(&action).await? {
            self.record(&action, None)?;
        }
        Ok(())
    }

    /// Docker writes a step that runs nothing as a comment to the shell.
    pub fn without_command(&self, shown: String) -> Action {
        Action([self.config.shell(), vec![format!("#(nop) {shown}")]].concat())
    }

    pub fn key(&self, Action(words): &Action) -> Key {
        Key::of(&(
            self.current.image.as_ref().map(|image| &image.id),
            &self.platform,
            &self.config,
            &self.author,
            words,
        ))
    }

    /// Takes the step from the cache, if it is there.
    pub async fn reuse(&mut self, action: &Action) -> Result<bool> {
        let (key, parent) = (self.key(action), self.current.image.as_deref());
        match self.build.cache.find(&key, parent, &action.0.join(" ")) {
            None => return Ok(false),
            Some(Hit::Local(origin)) => self.current = origin,
            Some(Hit::Foreign { step, layer, _held }) => {
                let image = self.derive(step, layer.as_ref())?;
                self.advance(&key, image)?;
            }
        }
        self.build.report(Report::Cached).await;
        Ok(true)
    }

    /// Makes the image for a step that has been taken.
    pub fn record(&mut self, action: &Action, layer: Option<HeldLayer>) -> Result<()> {
        let step = Step {
            created_by: action.0.join(" "),
            author: self.author.clone(),
            ..Step::default()
        };
        let image = self.derive(step, layer.as_ref().map(|layer| &layer.diff_id))?;
        self.advance(&self.key(action), image)
    }

    fn derive(&self, step: Step, layer: Option<&Digest>) -> Result<Arc<Image>> {
        let parent = self.current.image.as_deref();
        let config = RunConfig {
            image: parent
                .map(|parent| parent.id.to_string())
                .unwrap_or_default(),
            ..self.config.clone()
        };
        self.build.engine.images.derive(Derivation {
            parent,
            below: &self.current.layers,
            layer,
            platform: self.platform.clone(),
            config,
            step,
        })
    }

    fn advance(&mut self, key: &Key, image: Arc<Image>) -> Result<()> {
        self.build.cache.keep(key, &image.id)?;
        self.current = Origin {
            layers: self.build.engine.images.pin(&image.config.rootfs.diff_ids),
            image: Some(image),
        };
        Ok(())
    }
}
