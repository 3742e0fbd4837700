//! `RUN`: runs a command in an ordinary container, and makes a layer of what it changed.

use std::io::Cursor;
use std::slice;

use bulkhead_dockerfile::{Command, Mount, MountKind, Run};
use bulkhead_protocol::BUILD_SCRIPT;
use futures_util::StreamExt;

use super::bases::{Origin, PinnedImage};
use super::configure::{absolute_path, command_line};
use super::run_mounts::{AttachedMounts, RunMounts, tar_of_file};
use super::source::{CopyMode, Source, content_summary};
use super::stage::{CreatedBy, Stage};
use super::step_container::StepContainer;
use super::{BuildError, BuildResult, Report, on_blocking_thread};
use crate::containers::{
    Container, CreateRequest, Purpose, WaitCondition, WriteOptions, variable_name,
};
use crate::digest::Digest;
use crate::error::{Context, Error, Result};
use crate::images::{Healthcheck, LeasedLayer, RunConfig};
use crate::networks::{Attachment, HOST};

/// The host name that BuildKit gives a step, unless this build argument sets another.
const HOSTNAME: (&str, &str) = ("buildkitsandbox", "BUILDKIT_SANDBOX_HOSTNAME");

/// A `--mount` of which enough is known to look the step up in the cache.
struct PlannedMount {
    mount: Mount,
    /// What stands for it in the step's history: its text, and for a bind a digest of its files.
    description: String,
    files: BindFiles,
}

enum BindFiles {
    /// The mount is no bind.
    None,
    Selected(Box<Source>),
    /// They are at this path in an image, which takes a VM to read.
    InImage(PinnedImage, String),
}

impl Stage<'_> {
    /// Does a `RUN` step, unless the cache has it.
    pub async fn run(&mut self, run: &Run) -> BuildResult<()> {
        let command = command_line(&run.command, &self.config);
        let mut planned = Vec::new();
        for word in &run.mounts {
            planned.push(self.plan_mount(word).await?);
        }
        let created_by = self.describe_run(&planned, &command);
        if self.try_cache(&created_by).await? {
            return Ok(());
        }
        // The semaphore is never closed.
        let _turn = self.build.running_steps.acquire().await;
        let mounts = self.gather_mounts(planned).await?;
        let request = self.container_request(run, &command, mounts.as_ref())?;
        // The stage's VM applies the image's new layers. The container's start would otherwise boot another for that.
        self.disk.update(&self.current.layers).await?;
        let step = StepContainer::create(self.build, &self.reporter, request).await?;
        let mut attached = match mounts {
            Some(mounts) => Some(mounts.attach(self.build, &step.container).await?),
            None => None,
        };
        let layer = self
            .run_to_exit(&step.container, run, &command, attached.as_mut())
            .await;
        step.finish(layer.is_ok()).await;
        Ok(self.commit(&created_by, layer?)?)
    }

    async fn plan_mount(&self, word: &str) -> Result<PlannedMount> {
        let text = self.args.expander_for_step(&self.config.env).word(word)?;
        let mount = Mount::parse(&text)?;
        let mut description = format!("--mount={text}");
        let mut files = BindFiles::None;
        if let MountKind::Bind { from, source } = &mount.kind {
            let summary;
            (summary, files) = match self.resolve_from(from.as_deref()).await? {
                Origin::Image(image) => {
                    let layers = serde_json::json!(image.layers[..]).to_string();
                    let summary = format!("layers:{}", Digest::of(layers.as_bytes()).id());
                    (summary, BindFiles::InImage(image, source.clone()))
                }
                Origin::Context(context) => {
                    let context = self.build.files(context, slice::from_ref(source)).await?;
                    let source = Source::at(&context, source.as_ref(), CopyMode::Plain)?;
                    on_blocking_thread(move || {
                        let summary = content_summary(slice::from_ref(&source))?;
                        Ok((summary, BindFiles::Selected(Box::new(source))))
                    })
                    .await?
                }
            };
            description += &format!(",{summary}");
        }
        Ok(PlannedMount {
            mount,
            description,
            files,
        })
    }

    /// Returns `None` for a step that has no mounts.
    async fn gather_mounts(&self, planned: Vec<PlannedMount>) -> Result<Option<RunMounts>> {
        let mut mounts = None;
        for PlannedMount { mount, files, .. } in planned {
            let files = match files {
                BindFiles::None => None,
                BindFiles::Selected(source) => Some(*source),
                BindFiles::InImage(image, path) => {
                    let context = self.build.read_trees(&image, vec![path.clone()]).await?;
                    Some(Source::at(&context, path.as_ref(), CopyMode::KeepOwners)?)
                }
            };
            let target = mount.target.as_deref();
            let target = target.map(|path| absolute_path(&self.config, path));
            if target.as_deref() == Some("/") {
                return Err(Error::invalid("invalid mount target \"/\""));
            }
            let mounts: &mut RunMounts = mounts.get_or_insert_default();
            mounts.add(self.build, &mount, target, files).await?;
        }
        Ok(mounts)
    }

    /// Words the step as Docker does: the command, after the number and the values of its build arguments, as in
    /// `|1 A=b /bin/sh -c make`. Arguments that policy marks as secret are left out, since the image keeps this text.
    fn describe_run(&self, mounts: &[PlannedMount], command: &[String]) -> CreatedBy {
        let mut words = self.args.stage_entries(&self.config.env);
        let policy = self.build.policy();
        words.retain(|entry| !policy.is_secret(variable_name(entry)));
        if !words.is_empty() {
            words.insert(0, format!("|{}", words.len()));
        }
        words.extend(mounts.iter().map(|mount| mount.description.clone()));
        words.extend_from_slice(command);
        // Only BuildKit keeps what a step writes to a volume's path.
        if self.build.is_buildkit() && self.config.volumes.is_some() {
            return CreatedBy(words).for_buildkit_only();
        }
        CreatedBy(words)
    }

    /// Returns the request for the step's container. What its configuration leaves unset comes from the image.
    fn container_request(
        &self,
        run: &Run,
        command: &[String],
        mounts: Option<&RunMounts>,
    ) -> Result<CreateRequest> {
        let image = match self.current_id() {
            Some(id) => id.clone(),
            // The program may be in a mount.
            None if mounts.is_some() => self.build.cache.empty_image()?,
            None => {
                return Err(Error::invalid(
                    "RUN has nothing to run: the image is still empty",
                ));
            }
        };
        let mut env = self.config.env.clone();
        env.extend(self.args.stage_entries(&self.config.env));
        env.extend(self.args.proxy_entries(&self.config.env));
        let cmd = if run.is_script {
            vec![format!("/{BUILD_SCRIPT}")]
        } else {
            command.to_vec()
        };
        let mut config = RunConfig {
            image: image.to_string(),
            env,
            cmd: Some(cmd),
            // These values turn the image's entrypoint and health check off.
            entrypoint: Some(vec![String::new()]),
            healthcheck: Some(Healthcheck {
                test: vec!["NONE".to_owned()],
                ..Healthcheck::default()
            }),
            ..RunConfig::default()
        };
        let mut purpose = Purpose::ClassicStep;
        if self.build.is_buildkit() {
            let has_secrets = mounts.is_some_and(RunMounts::has_secrets);
            purpose = Purpose::BuildKitStep { has_secrets };
            let (default, argument) = HOSTNAME;
            let hostname = self.build.request.arguments.get(argument);
            config.hostname = hostname.map_or(default, String::as_str).to_owned();
        }
        let mut request = self.build.create_request(purpose, config);
        if let Some(network) = &run.network {
            // A Dockerfile does not get the host's network by its own word.
            if network == HOST && !self.build.request.run_options.allows_host_network {
                return Err(Error::invalid(
                    "network.host is not allowed: RUN --network=host needs a build with --allow network.host",
                ));
            }
            request.options.network_mode.clone_from(network);
            request.attachments = vec![Attachment {
                network: network.clone(),
                ..Attachment::default()
            }];
        }
        Ok(request)
    }

    /// Starts the container and reports its output. If its command succeeds, this stores and returns the layer of its
    /// changes, or `None` if it made none.
    async fn run_to_exit(
        &self,
        container: &Container,
        run: &Run,
        command: &[String],
        attached: Option<&mut AttachedMounts>,
    ) -> BuildResult<Option<LeasedLayer>> {
        if run.is_script
            && let Command::Shell(script) = &run.command
        {
            install_script(container, script).await?;
        }
        // The changes are asked for before the start, so that the VM which runs the step stays to send them.
        let changes = container.reserve_changes().await?;
        let mut output = container.attach(container.id.as_str())?;
        let exit = container.wait(WaitCondition::NextExit);
        container.start().await?;
        while let Some((stream, bytes)) = output.next().await {
            self.reporter.send(Report::Output(stream, bytes)).await;
        }
        let exit_code = exit.await;
        // A cache keeps what a failed step has put there too.
        let released = match attached {
            Some(attached) => attached.release().await,
            None => Ok(()),
        };
        if exit_code != 0 {
            return Err(self.command_failed(container, command, exit_code));
        }
        released?;
        let images = &self.build.services.images;
        Ok(container.store_changes(changes, images).await?)
    }

    /// Words a non-zero exit as Docker does, and adds the cause if the container's status has one.
    fn command_failed(&self, container: &Container, command: &[String], code: u8) -> BuildError {
        let command = command.join(" ");
        let mut message = if self.build.is_buildkit() {
            format!("process {command:?} did not complete successfully: exit code: {code}")
        } else {
            format!("The command '{command}' returned a non-zero code: {code}")
        };
        let cause = &container.view().status.error;
        if !cause.is_empty() {
            message = format!("{message}: {cause}");
        }
        BuildError {
            exit_code: Some(code),
            ..Error::Invalid(message).into()
        }
    }
}

/// Writes a heredoc that starts with `#!` into the container, because the kernel reads such a line only from a file.
async fn install_script(container: &Container, script: &str) -> Result<()> {
    let tar = tar_of_file(BUILD_SCRIPT, 0o755, script.as_bytes()).context("pack the script")?;
    container
        .write_archive(
            "/",
            WriteOptions {
                allow_type_change: true,
                owned_by_user: false,
            },
            Cursor::new(tar),
        )
        .await
}
